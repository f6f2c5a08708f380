"""Parameters and FLOPs, counted in a forward pass: two FLOPs per multiply-add of a convolution or matrix product."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torchvision  # noqa: F401  (registers deform_conv2d)
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from nadirlab.models.detector import Detector
from nadirlab.runs.measurements import Complexity

aten = torch.ops.aten

# By convention these count no FLOPs, like pointwise operators, reductions and views. Entries are substrings of names.
ZERO_COST_OPERATORS = (
    "alias", "all", "any", "arange", "batch_norm", "cat", "copy", "cumsum", "empty", "fill", "flip", "full", "gather",
    "glu", "grid_sampler", "group_norm", "hard", "index", "layer_norm", "lift", "linspace", "max", "mean", "min", "nms",
    "nonzero", "ones", "pad", "pixel_", "pool", "prelu", "repeat", "roi_align", "roll", "scalar", "scatter", "softmax",
    "sort", "split", "stack", "topk", "unique", "upsample", "view", "where", "zero", "floor_divide", "embedding",
)  # fmt: skip


def _count_deformable_flops(input_shape: Any, weight_shape: Any, *_: Any, out_shape: Any, **__: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight_shape[1:])


def _count_matrix_vector_flops(matrix_shape: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(matrix_shape)


def _compute_convolution_shape(inputs: Tensor, weight: Tensor, *geometry: Sequence[int]) -> list[int]:
    """`geometry` is the stride, the padding and the dilation, each with one value or one per spatial axis."""
    shape = [len(inputs), len(weight)]
    for axis, (length, kernel_size) in enumerate(zip(inputs.shape[2:], weight.shape[2:])):
        stride, padding, dilation = (values[axis % len(values)] for values in geometry)
        shape.append((length + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1)
    return shape


def _is_zero_cost(operator: Any) -> bool:
    if operator.is_view or {torch.Tag.pointwise, torch.Tag.reduction} & set(operator.tags):
        return True
    name = operator.overloadpacket.__name__
    # Some in-place operators lack the tag of their out-of-place form.
    if name.endswith("_") and (overload := getattr(getattr(aten, name[:-1], None), "default", None)):
        return _is_zero_cost(overload)
    return any(fragment in name for fragment in ZERO_COST_OPERATORS)


class _UncountedOperatorMode(TorchDispatchMode):
    """Records the operators that have no FLOP formula. Convolutions return zeros, since only their shapes matter."""

    def __init__(self, counted_operators: Container[Any]) -> None:
        super().__init__()
        self.counted_operators = counted_operators
        self.uncounted_names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.convolution.default:
            inputs, weight, _, stride, padding, dilation, transposed = args[:7]
            if not transposed:
                return inputs.new_zeros(_compute_convolution_shape(inputs, weight, stride, padding, dilation))
        if not _is_zero_cost(func) and func.overloadpacket not in self.counted_operators:
            self.uncounted_names.add(str(func.overloadpacket))
        return func(*args, **(kwargs or {}))


def count_flops(function: Callable[[Tensor], Any], example: Tensor) -> tuple[int, set[str]]:
    """The FLOPs of `function(example)`, and the names of the operators that this count omits."""
    formulas = {
        torch.ops.torchvision.deform_conv2d: _count_deformable_flops,
        aten.mv: _count_matrix_vector_flops,
        aten.dot: _count_matrix_vector_flops,
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    recorder = _UncountedOperatorMode(counter.flop_registry)
    # The counter does not see the matrix products inside fused attention kernels.
    was_fast_path_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), recorder, counter:
            function(example)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast_path_enabled)
    return counter.get_total_flops(), recorder.uncounted_names


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def compute_complexity(detector: Detector, imgsz: int, band_count: int = 3) -> Complexity:
    """For one imgsz × imgsz image, on the fused inference graph and on the fused training graph."""
    image = torch.zeros(1, band_count, imgsz, imgsz)
    inference_detector = detector.copy_for_inference().requires_grad_(False)
    training_detector = detector.copy_fused().requires_grad_(False)
    parameter_count = count_parameters(inference_detector)
    train_parameter_count = count_parameters(training_detector)
    flops, uncounted = count_flops(inference_detector, image)
    train_flops = flops
    if train_parameter_count != parameter_count:
        train_flops, train_uncounted = count_flops(training_detector.run_training_graph, image)
        uncounted |= train_uncounted
    return Complexity(
        params=parameter_count,
        gflops=flops / 1e9,
        train_params=train_parameter_count,
        train_gflops=train_flops / 1e9,
        imgsz=imgsz,
        uncounted=sorted(uncounted),
        uses_nms=detector.uses_nms,
    )
