"""Compares each option's CPU time with a roofline prediction from its FLOPs and memory traffic.

Every operator is predicted to take the longer of FLOPs / peak rate and bytes / bandwidth, with both constants measured
here. Times and predictions are relative to the baseline's, so an option that uses the machine as well as the baseline
does has a ratio of 1.
"""

import argparse
import math
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from nadirlab.boxes.geometry import normalize_boxes
from nadirlab.config.composition import Composer
from nadirlab.config.schema import DEFAULT_OPTIONS
from nadirlab.errors import ConfigError
from nadirlab.structures import Targets
from nadirlab.training.hardware import keep_freed_memory
from nadirlab.training.spec_checks import build_checked_detector

aten = torch.ops.aten

CONF = Path(__file__).parents[1] / "conf"
GROUPS = ("block", "downsample", "upsample", "fusion", "spp", "attention", "backbone", "neck", "head", "activation")
TRAINING_GROUPS = ("loss", "assigner")  # these do not change the inference graph
CLASS_COUNT, BOXES_PER_IMAGE = 15, 8


@dataclass(frozen=True)
class Machine:
    flops_per_second: float
    bytes_per_second: float


def measure_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_machine():
    """The rates of a large matrix product, and of a sum of tensors about as large as a feature map."""
    matrix, (first, second, output) = torch.rand(1024, 1024), torch.rand(3, 2**20)
    product_seconds = min(measure_seconds(lambda: matrix @ matrix) for _ in range(10))
    sum_seconds = min(measure_seconds(lambda: torch.add(first, second, out=output)) for _ in range(50))
    return Machine(2 * 1024**3 / product_seconds, 3 * output.nbytes / sum_seconds)


def count_operator_flops(operator, args, kwargs, output):
    if operator is aten.convolution:
        return 2 * output.numel() * math.prod(args[1].shape[1:])
    if operator is aten.convolution_backward:
        gradient, _, weight, *_, output_mask = args
        return 2 * gradient.numel() * math.prod(weight.shape[1:]) * sum(output_mask[:2])
    return flop_registry[operator](*args, **kwargs, out_val=output) if operator in flop_registry else 0


class RooflineMode(TorchDispatchMode):
    """Sums predicted and measured seconds by operator. An operator reads each input and writes each output once."""

    def __init__(self, machine):
        super().__init__()
        self.machine, self.predicted, self.measured = machine, Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operator = kwargs or {}, func.overloadpacket
        start = time.process_time()
        output = func(*args, **kwargs)
        seconds = time.process_time() - start
        if func.is_view or operator is aten._unsafe_view:
            return output
        name = operator.__name__
        if operator in (aten.convolution, aten.convolution_backward):
            weight = args[1 if operator is aten.convolution else 2]
            name += " (depthwise)" if weight.shape[1] == 1 else ""
        tensors = [leaf for leaf in tree_leaves((args, kwargs, output)) if isinstance(leaf, torch.Tensor)]
        byte_count = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
        flops = count_operator_flops(operator, args, kwargs, output)
        self.predicted[name] += max(flops / self.machine.flops_per_second, byte_count / self.machine.bytes_per_second)
        self.measured[name] += seconds
        return output


def trace_operators(function, machine):
    function()  # kernels are compiled on the first call
    with RooflineMode(machine) as mode:
        function()
    return mode


def build_workloads(overrides, arguments):
    """A training step without the optimizer, and the fused network on one image."""
    (spec,) = Composer().compose_runs([*arguments.baseline.split(), *overrides])
    detector = build_checked_detector(spec, CLASS_COUNT).train().to(memory_format=torch.channels_last)
    network = detector.copy_for_inference()
    torch.manual_seed(0)
    image = torch.rand(1, arguments.imgsz, arguments.imgsz, 3).permute(0, 3, 1, 2)
    crops = torch.rand(arguments.batch, arguments.crop, arguments.crop, 3).permute(0, 3, 1, 2)
    image_indices = torch.arange(arguments.batch).repeat_interleave(BOXES_PER_IMAGE)
    sizes = torch.rand(len(image_indices), 2) * 40 + 8
    corners = torch.rand_like(sizes) * (arguments.crop - sizes)
    boxes = torch.cat([corners, corners + sizes], 1)
    if detector.task == "obb":
        boxes = normalize_boxes(torch.cat([corners + sizes / 2, sizes, math.pi * torch.rand(len(sizes), 1)], 1))
    targets = Targets(boxes, image_indices % CLASS_COUNT, image_indices)

    def run_step():
        detector.zero_grad()
        sum(detector.loss(crops, targets).values()).backward()

    return {"step": run_step, "latency": torch.no_grad()(lambda: network(image))}


def list_options():
    paths = (path for group in GROUPS + TRAINING_GROUPS for path in sorted((CONF / group).glob("*.yaml")))
    options = [f"{path.parent.name}={path.stem}" for path in paths if path.stem != DEFAULT_OPTIONS[path.parent.name]]
    return [option for option in options if option != "backbone=timm"]


def print_operator_excess(trace, baseline_trace, row_count=6):
    """The operators that add the most time beyond their prediction."""
    rows = [
        (trace.measured[name] - baseline_trace.measured[name], seconds - baseline_trace.predicted[name], name)
        for name, seconds in trace.predicted.items()
    ]
    for measured, predicted, name in sorted(rows, key=lambda row: row[1] - row[0])[:row_count]:
        print(f"    {name}: {1000 * measured:+.1f} ms, predicted {1000 * predicted:+.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="*", help="such as block=pconv; by default, every built-in option")
    parser.add_argument("--baseline", default="model=yolov8n", help="overrides, separated by spaces")
    parser.add_argument("--imgsz", type=int, default=640, help="the side of the image for latency")
    parser.add_argument("--crop", type=int, default=160, help="the side of a training crop")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also list the operators that exceed their prediction")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    keep_freed_memory()
    machine = measure_machine()
    print(f"{machine.flops_per_second / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.0f} GB/s")
    baseline = build_workloads([], arguments)
    baseline_traces = {kind: trace_operators(function, machine) for kind, function in baseline.items()}
    for kind, trace in baseline_traces.items():
        seconds = statistics.median(measure_seconds(baseline[kind]) for _ in range(arguments.rounds))
        print(f"Baseline {kind}: {1000 * seconds:.0f} ms, predicted {1000 * trace.predicted.total():.0f} ms")

    for option in arguments.options or list_options():
        try:
            workloads = build_workloads(option.split(), arguments)
        except ConfigError as error:
            print(f"{option:24} refused: {error}")
            continue
        for kind, function in workloads.items():
            if kind == "latency" and option.startswith(TRAINING_GROUPS):
                continue
            trace = trace_operators(function, machine)
            predicted = trace.predicted.total() / baseline_traces[kind].predicted.total()
            # Alternating with the baseline cancels changes in the machine's speed.
            measured = statistics.median(
                measure_seconds(function) / measure_seconds(baseline[kind]) for _ in range(arguments.rounds)
            )
            ratio = measured / predicted
            print(f"{option:24} {kind:8} {measured:.2f}×, predicted {predicted:.2f}×, ratio {ratio:.2f}", flush=True)
            if arguments.profile:
                print_operator_excess(trace, baseline_traces[kind])


if __name__ == "__main__":
    main()
