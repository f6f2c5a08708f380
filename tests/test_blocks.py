import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import SqueezeExcitation, deform_conv2d

from nadirlab.blocks import CBAM, ECA, EMA, SE, AdaptiveConcat, CoordinateAttention, SimAM
from nadirlab.blocks.conv import fuse_modules
from nadirlab.blocks.deform import deform_conv, deform_conv_channels_last
from nadirlab.blocks.dyhead import DyBlock
from nadirlab.blocks.sac import SAC
from nadirlab.evaluation.complexity import count_flops, count_parameters


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("block", "count"),
    [
        (SE(512), 512**2 // 8),
        (EMA(512), 2624),
        (EMA(512, groups=8), 41_216),
        (SAC(32, 5), 20 * 32**2 + 5 * 32 + 1),
        (DyBlock(64), 132_012),
        (CBAM(256), 256**2 // 8 + 98),
        (ECA(64), 3),
        (ECA(512), 5),
        (CoordinateAttention(256), 3 * 256 * 8 + 2 * 8 + 2 * 256),
        (SimAM(64), 0),
    ],
)
def test_parameter_count_matches_formula(block, count):
    assert count_parameters(block) == count


def test_se_equals_torchvision():
    block, reference = SE(32), SqueezeExcitation(32, 2)
    x = torch.randn(2, 32, 5, 7)
    for layer, linear in ((reference.fc1, block.excite[0]), (reference.fc2, block.excite[2])):
        layer.weight.data, layer.bias = linear.weight.data[..., None, None], None
    torch.testing.assert_close(block(x), reference(x))


def test_cbam_and_eca_equal_timm():
    from timm.layers.cbam import CbamModule
    from timm.layers.eca import EcaModule

    x = torch.randn(2, 64, 5, 7)
    cbam, eca = CBAM(64), ECA(64)
    timm_cbam, timm_eca = CbamModule(64), EcaModule(64)
    timm_cbam.channel.fc1.weight.data = cbam.excite[0].weight.data[..., None, None]
    timm_cbam.channel.fc2.weight.data = cbam.excite[2].weight.data[..., None, None]
    timm_cbam.spatial.conv, timm_eca.conv = cbam.spatial, eca.conv
    torch.testing.assert_close(cbam(x), timm_cbam(x))
    torch.testing.assert_close(eca(x), timm_eca(x))


def test_ema_matches_per_group_equations():
    block = EMA(12, groups=3)
    x = torch.randn(2, 12, 5, 7).contiguous(memory_format=torch.channels_last)
    torch.nn.init.normal_(block.norm.bias)
    groups = []
    for z in x.chunk(3, 1):
        rows, columns = block.strips(z.mean(3, keepdim=True)), block.strips(z.mean(2, keepdim=True))
        u, v = block.norm(z * rows.sigmoid() * columns.sigmoid()), block.local(z)
        gate = sum((a.mean((2, 3), keepdim=True).softmax(1) * b).sum(1, keepdim=True) for a, b in ((u, v), (v, u)))
        groups.append(z * gate.sigmoid())
    torch.testing.assert_close(block(x), torch.cat(groups, 1))


def test_simam_matches_manual_calculation():
    x = torch.tensor([0.0, 0, 0, 4]).view(1, 1, 2, 2)  # mean 1, unbiased variance 4
    torch.testing.assert_close(SimAM(1, 0)(x)[0, 0, 1, 1], 4 * torch.tensor(9 / 16 + 0.5).sigmoid())


def test_coordinate_attention_is_a_row_gate_times_a_column_gate():
    x = torch.rand(1, 16, 5, 7) + 1
    gates = CoordinateAttention(16).eval()(x) / x
    assert (torch.linalg.matrix_rank(gates[0], rtol=1e-5) == 1).all()
    assert gates.std(2).min() > 0 and gates.std(3).min() > 0


def test_sac_matches_paper_equations():
    block = SAC(8, 5).eval()
    x = torch.randn(2, 8, 12, 9)
    weight = block.conv.weight
    weight = (weight - weight.mean((1, 2, 3), True)) / (weight.var((1, 2, 3), keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(block(x), F.silu(block.norm(F.conv2d(x, weight, padding=1))))

    for name, parameter in block.named_parameters():
        if not name.startswith(("conv", "norm")):
            torch.nn.init.normal_(parameter, std=0.2)
    z = x + block.pre_context(F.adaptive_avg_pool2d(x, 1))
    switch = block.switch(F.avg_pool2d(F.pad(z, [2] * 4, "reflect"), 5, 1))
    y = switch * F.conv2d(z, weight, padding=1) + (1 - switch) * F.conv2d(z, weight + block.weight_diff, None, 1, 5, 5)
    y = y + block.post_context(F.adaptive_avg_pool2d(y, 1))
    torch.testing.assert_close(block(x), F.silu(block.norm(y)), atol=1e-4, rtol=1e-4)


def test_adaptive_concat_normalizes_weights():
    fusion = AdaptiveConcat([1, 1, 1])
    fusion.weight.data = torch.tensor([1.0, 2, 5])
    assert fusion([torch.ones(1, 1, 1, 1)] * 3).flatten().tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], rel=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("convolve", [deform_conv, deform_conv_channels_last])
def test_deformable_convolution_equals_torchvision(convolve, stride):
    size = (12 // stride, 16 // stride)
    inputs = [
        torch.randn(2, 6, 12, 16),
        3 * torch.randn(2, 18, *size),
        torch.rand(2, 9, *size),
        torch.randn(5, 6, 3, 3),
    ]
    x, offsets, masks, weight = (tensor.requires_grad_() for tensor in inputs)
    outputs = (
        convolve(x, offsets, masks, weight, stride),
        deform_conv2d(x, offsets, weight, None, stride, 1, 1, masks),
    )
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(out.square().mean(), inputs) for out in outputs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_dyhead_terms_are_spatially_aligned():
    def make_coordinate_map(stride):
        """A map that holds the y and x, in pixels, of each of its cells' centers."""
        centers = (torch.arange(256 // stride) + 0.5) * stride
        return F.pad(torch.stack(torch.meshgrid(centers, centers, indexing="ij")), [0, 0, 0, 0, 0, 14])[None]

    block = DyBlock(16)
    block.offsets.bias.data = torch.tensor([1.0] * 18 + [30.0] * 9)
    for term in (block.same, block.finer, block.coarser):
        term.norm = torch.nn.Identity()
        torch.nn.init.dirac_(term.conv.weight)
    terms = block.compute_terms([make_coordinate_map(8), make_coordinate_map(16), make_coordinate_map(32)], 1)
    assert len(terms) == 3
    for term in terms:
        torch.testing.assert_close(
            term[:, :2, 2:-4, 2:-4], make_coordinate_map(16)[:, :2, 2:-4, 2:-4] + 16, atol=1e-3, rtol=0
        )


def test_fused_dyhead_keeps_outputs_and_flops():
    block = DyBlock(16).eval().requires_grad_(False)
    maps = [torch.randn(2, 16, 8, 12), torch.randn(2, 16, 4, 6)]
    torch.nn.init.normal_(block.offsets.weight, std=0.3)
    expected, flops = block(maps), count_flops(block, maps)[0]
    fuse_modules(block)
    torch.testing.assert_close(block(maps), expected, atol=1e-4, rtol=1e-4)
    assert count_flops(block, maps) == (flops, set())

    block.offsets.bias.fill_(torch.nan)
    assert block(maps)[0].isnan().all()


def test_exported_dyhead_matches_eager_output():
    block = fuse_modules(DyBlock(16).eval())
    maps = [torch.randn(1, 16, 8, 12), torch.randn(1, 16, 4, 6)]
    torch.nn.init.normal_(block.offsets.weight, std=0.1)
    program = torch.export.export(block, (maps,))
    assert "torchvision" not in str(program.graph) and "embedding_bag" not in str(program.graph)
    torch.testing.assert_close(program.module()(maps), block(maps))
