"""The built-in options of the block, downsample, upsample, fusion and spp groups, each as a module on its own."""

import copy
import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hydra.utils import get_class
from omegaconf import OmegaConf
from torch import nn
from torchvision.models.segmentation.deeplabv3 import ASPP as ReferenceASPP

from nadirlab.blocks import ASFF, ASPP, CARAFE, BiFPNFusion, BilinearUpsample, DySample, SPDConv
from nadirlab.blocks.conv import fuse_modules
from nadirlab.blocks.lightweight import FasterNetUnit, GhostConv, GSBottleneck
from nadirlab.blocks.lsk import DilatedDepthwiseConv, LSKUnit
from nadirlab.blocks.rfa import RFAConv
from nadirlab.errors import ConfigError
from nadirlab.evaluation.complexity import count_flops
from nadirlab.models.weights.weight_init import initialize_weights

CONF = Path(__file__).parents[1] / "conf"
GROUPS = ("block", "downsample", "upsample", "fusion", "spp")
OPTIONS = [
    f"{group}/{path.stem}" for group in GROUPS for path in sorted((CONF / group).glob("*.yaml")) if path.stem != "stock"
]


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def build_option(option, channels, out_channels, **keys):
    config = OmegaConf.load(CONF / f"{option}.yaml")
    arguments = {
        "block": (channels, out_channels, 2),
        "upsample": (channels,),
        "fusion": ([channels, out_channels],),
    }.get(option.split("/")[0], (channels, out_channels))
    constructor_keys = {key: value for key, value in config.items() if key not in ("parts", "levels", "skip")}
    module_class = get_class(constructor_keys.pop("_target_"))
    return module_class(*arguments, **constructor_keys | keys).to(memory_format=torch.channels_last)


def make_map(channels, height=5, width=7, batch_size=2):
    return torch.randn(batch_size, channels, height, width).contiguous(memory_format=torch.channels_last)


def make_input(option, channels, out_channels, *shape):
    x = make_map(channels, *shape)
    return [x, make_map(out_channels, *shape)] if option.startswith("fusion") else x


def randomize_state(module):
    """Moves every tensor off its initial value, since zeros and ones hide errors. Returns the module in eval mode."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("running_var") else tensor.add_(0.1 * torch.randn_like(tensor))
    return module.eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("option", OPTIONS)
def test_option_trains_fuses_and_is_counted(option):
    module = build_option(option, 16, 24)
    inputs = make_input(option, 16, 24, 2, 2)
    output = module(inputs)
    side = {"downsample": 1, "upsample": 4}.get(option.split("/")[0], 2)
    channels = 16 if option.startswith("upsample") else 40 if option == "fusion/adaptive" else 24
    assert output.shape == (2, channels, side, side)
    if parameters := list(module.parameters()):
        gradients = torch.autograd.grad((output * torch.randn_like(output)).sum(), parameters)
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)

    inputs = make_input(option, 16, 24, 6, 10)
    expected = randomize_state(module)(inputs)
    assert expected.is_contiguous(memory_format=torch.channels_last)
    fused = fuse_modules(copy.deepcopy(module)).requires_grad_(False)
    assert_close(fused(inputs), expected)
    assert count_flops(fused, inputs)[1] == set()


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("option", OPTIONS)
def test_option_keeps_half_precision_under_autocast(option, dtype):
    module = build_option(option, 16, 16)
    inputs = make_input(option, 16, 16, 4, 4)
    half = (
        [x.to(dtype).requires_grad_() for x in inputs]
        if isinstance(inputs, list)
        else inputs.to(dtype).requires_grad_()
    )
    with torch.autocast("cpu", dtype):
        output = module(half)
    assert output.dtype == dtype
    expected = module(inputs)
    assert (output - expected).norm() < 0.15 * expected.norm()
    output.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("option", OPTIONS)
def test_initial_weights_depend_only_on_the_seed(option):
    modules = [build_option(option, 16, 16) for _ in range(2)]
    for module in modules:
        initialize_weights(module, seed=3)
    torch.testing.assert_close(*(module.state_dict() for module in modules), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_option_exports_with_dynamic_sizes(option):
    import onnxruntime

    module = fuse_modules(randomize_state(build_option(option, 16, 24)))
    example, inputs = make_input(option, 16, 24, 12, 16), make_input(option, 16, 24, 4, 10, 3)
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    is_list = isinstance(inputs, list)
    with torch.no_grad():
        program = torch.onnx.export(
            module, (example,), dynamic_shapes=([axes] * 2 if is_list else axes,), opset_version=20, verbose=False
        )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feeds = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs if is_list else [inputs])}
    assert_close(torch.from_numpy(session.run(None, feeds)[0]), module(inputs))


@pytest.mark.parametrize(
    ("option", "key", "value"),
    [
        ("block/pconv", "divisor", 9),
        ("block/ghost", "kernel", 4),
        ("block/lsk", "mlp_ratio", 0),
        ("upsample/dysample", "groups", 3),
        ("upsample/carafe", "kernel", 4),
        ("upsample/carafe", "encoder_kernel", 2),
        ("upsample/carafe", "hidden", 0),
        ("fusion/asff", "hidden", 0),
        ("spp/aspp", "rates", [0]),
    ],
)
def test_invalid_value_is_refused_with_its_key(option, key, value):
    with pytest.raises(ConfigError, match=rf"{option.split('/')[0]}\.{key}="):
        build_option(option, 16, 16, **{key: value})


@pytest.mark.parametrize("fusion_class", [BiFPNFusion, ASFF])
def test_weighted_fusion_of_one_map_is_refused(fusion_class):
    with pytest.raises(ConfigError, match="at least two"):
        fusion_class([16])


@pytest.mark.parametrize("option", ["block/pconv", "block/ghost", "block/gsconv", "block/rfaconv", "block/lsk"])
def test_block_accepts_odd_inner_widths(option):
    assert build_option(option, 18, 22)(make_map(18, 2, 2)).shape == (2, 22, 2, 2)


def test_fasternet_unit_convolves_a_quarter_of_the_channels():
    unit, x = randomize_state(FasterNetUnit(12, 4)), make_map(12)
    weight = nn.init.dirac_(torch.empty(12, 12, 3, 3))
    weight[:3, :3] = unit.partial.weight
    assert_close(unit(x), x + unit.project(unit.expand(F.conv2d(x, weight, padding=1))))


@pytest.mark.parametrize("out_channels", [12, 7])
def test_ghost_convolution_equals_timm(out_channels):
    from timm.models.ghostnet import GhostModule

    ghost, x = randomize_state(GhostConv(6, out_channels)), make_map(6)
    reference = GhostModule(6, out_channels, dw_size=5, act_layer=nn.SiLU)
    for layers, conv in ((reference.primary_conv, ghost.dense), (reference.cheap_operation, ghost.depthwise)):
        layers[0].weight, layers[1] = conv.conv.weight, conv.norm
    assert_close(ghost(x), reference(x))


def test_gs_bottleneck_matches_paper_equations():
    def run_gsconv(layer, x, activation):
        dense = activation(layer.dense.norm(layer.dense.conv(x)))
        depthwise = F.conv2d(dense, layer.depthwise.conv.weight, padding=2, groups=dense.shape[1])
        return F.channel_shuffle(torch.cat([dense, activation(layer.depthwise.norm(depthwise))], 1), 2)

    unit, x = randomize_state(GSBottleneck(12)), make_map(12)
    expected = run_gsconv(unit.second, run_gsconv(unit.first, x, F.silu), nn.Identity())
    assert_close(unit(x), expected + unit.shortcut.norm(unit.shortcut.conv(x)))


def test_rfaconv_equals_a_stride_3_convolution_of_the_weighted_receptive_fields():
    layer, x = randomize_state(RFAConv(4, 6)), make_map(4)
    order = torch.arange(36).reshape(9, 4).T.flatten()  # the paper's channel order: each channel's nine taps together
    norm = layer.features.norm
    statistics = (tensor[order] for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias))
    features = F.conv2d(x, layer.features.conv.weight[order], padding=1, groups=4)
    features = F.batch_norm(features, *statistics, eps=norm.eps).relu()
    logits = F.conv2d(F.avg_pool2d(x, 3, 1, 1), layer.attention_weight.T.reshape(36, 1, 1, 1), groups=4)
    fields = F.pixel_shuffle(features * logits.reshape(2, 4, 9, 5, 7).softmax(2).flatten(1, 2), 3)
    output = F.conv2d(fields, layer.merge.conv.weight[:, order].reshape(6, 4, 3, 3), stride=3)
    assert_close(layer(x), F.silu(layer.merge.norm(output)))


def test_lsk_unit_matches_paper_equations():
    def run_depthwise(conv, x, dilation):
        return F.conv2d(x, conv.weight, conv.bias, padding="same", dilation=dilation, groups=x.shape[1])

    unit, x = randomize_state(LSKUnit(6, 4)), make_map(6, 11, 13)
    selection, normalized = unit.selection, unit.selection_norm(x)
    z = F.gelu(unit.enter(normalized))
    context = run_depthwise(selection.small, z, 1)
    contexts = [selection.reduce_small(context), selection.reduce_large(run_depthwise(selection.large, context, 3))]
    both = torch.cat(contexts, 1)
    gates = selection.select(torch.stack([both.mean(1), both.max(1).values], 1)).sigmoid()
    attention = selection.expand(sum(gates[:, [index]] * contexts[index] for index in range(2)))
    y = x + unit.selection_scale.reshape(6, 1, 1) * (normalized + unit.project(z * attention))
    assert_close(unit(x), y + unit.mlp_scale.reshape(6, 1, 1) * unit.mlp(unit.mlp_norm(y)))


@pytest.mark.parametrize("size", [(2, 2), (9, 13), (11, 12)])
def test_dilated_depthwise_training_form_equals_a_dilated_convolution(size):
    conv, x = DilatedDepthwiseConv(4), make_map(4, *size).requires_grad_()
    outputs = conv(x), F.conv2d(x, conv.weight, conv.bias, padding=9, dilation=3, groups=4)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), [x, conv.weight]) for output in outputs))


def test_spd_conv_equals_a_6_by_6_convolution_at_stride_2():
    layer, x = randomize_state(SPDConv(3, 5)), make_map(3, 6, 8)
    output = F.conv2d(x, F.pixel_shuffle(layer.merge.conv.weight, 2), stride=2, padding=2)
    assert_close(layer(x), F.silu(layer.merge.norm(output)))


def sample_bilinearly(x, row, column):
    """x (C, H, W) at a position in cell indices, clamped to the map."""
    row, column = min(max(row, 0), x.shape[1] - 1), min(max(column, 0), x.shape[2] - 1)
    return sum(
        x[:, i, j] * max(1 - abs(row - i), 0) * max(1 - abs(column - j), 0)
        for i, j in itertools.product({math.floor(row), math.ceil(row)}, {math.floor(column), math.ceil(column)})
    )


@torch.no_grad()
def test_dysample_samples_each_group_at_its_offset():
    layer, x = DySample(6, groups=2), make_map(6, 3, 4)
    assert (layer(x) - BilinearUpsample(6)(x)).abs().max() < 0.02
    nn.init.normal_(layer.offsets.weight)
    offsets = 0.25 * layer.offsets(x).reshape(2, 2, 2, 2, 2, 3, 4)  # image, axis, group, subrow, subcolumn, row, column
    expected = torch.empty(2, 6, 6, 8)
    for image, group, row, column in itertools.product(range(2), range(2), range(6), range(8)):
        dx, dy = offsets[image, :, group, row % 2, column % 2, row // 2, column // 2].tolist()
        channels = slice(3 * group, 3 * group + 3)
        expected[image, channels, row, column] = sample_bilinearly(
            x[image, channels], row / 2 - 0.25 + dy, column / 2 - 0.25 + dx
        )
    assert_close(layer(x), expected)


@torch.no_grad()
def test_carafe_reassembles_each_neighborhood_and_counts_that():
    layer, x = randomize_state(CARAFE(6, hidden=8)), make_map(6, 3, 4)
    logits = layer.encoder(layer.compress(x)).reshape(2, 2, 2, 25, 3, 4)
    padded, expected = F.pad(x, [2] * 4), torch.empty(2, 6, 6, 8)
    for row, column in itertools.product(range(6), range(8)):
        i, j = row // 2, column // 2
        kernel = logits[:, row % 2, column % 2, :, i, j].softmax(1).reshape(2, 1, 5, 5)
        expected[:, :, row, column] = (padded[:, :, i : i + 5, j : j + 5] * kernel).sum((2, 3))
    assert_close(layer(x), expected)
    assert count_flops(layer, x)[0] == 2 * (2 * 3 * 4) * (6 * 8 + 8 * 9 * 100 + 4 * 25 * 6)


def test_bifpn_drops_negative_weights_and_normalizes_the_rest():
    fusion = BiFPNFusion([1, 1, 1])
    fusion.weight.data = torch.tensor([1.0, -2, 3])
    maps = [torch.full((1, 1, 1, 1), value) for value in (10.0, 100.0, 1000.0)]
    assert fusion(maps).item() == pytest.approx(3010 / 4.0001)


def test_asff_sums_with_per_pixel_softmax_weights():
    fusion, maps = randomize_state(ASFF([6, 4, 4])), [make_map(6), make_map(4), make_map(4)]
    resized = [fusion.project[0](maps[0]), *maps[1:]]
    exponentials = fusion.logits(torch.cat([fusion.compress[index](resized[index]) for index in range(3)], 1)).exp()
    total = torch.einsum("blhw,lbchw->bchw", exponentials / exponentials.sum(1, keepdim=True), torch.stack(resized))
    assert_close(fusion(maps), fusion.merge(total))


def test_aspp_equals_torchvision():
    aspp, x = randomize_state(ASPP(6, 8)), make_map(6, 11, 13)
    reference = ReferenceASPP(6, [3, 6, 9], 4).eval()
    for layers, branch in zip(reference.convs, aspp.branches):
        layers[0].weight, layers[1], layers[2] = branch.conv.weight, branch.norm, nn.SiLU()
    pooling = reference.convs[-1]
    pooling[1], pooling[2], pooling[3] = aspp.pooled, nn.Identity(), nn.SiLU()
    reference.project = aspp.merge
    assert_close(aspp(x), reference(x))


def test_aspp_taps_that_small_crops_cannot_train_start_at_zero():
    aspp = ASPP(6, 8)
    initialize_weights(aspp, seed=0)
    for branch in aspp.branches[1:]:
        assert branch.conv.weight.abs().sum((0, 1)).nonzero().tolist() == [[1, 1]]
