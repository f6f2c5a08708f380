"""Times DyHead's deformable convolution and torchvision's, forward plus backward, on the CPU."""

import torch
from torch.utils.benchmark import Timer
from torchvision.ops import deform_conv2d

from nadirlab.blocks.deform import deform_conv


def run_torchvision(x, offsets, masks, weight):
    return deform_conv2d(x, offsets, weight, padding=1, mask=masks)


def measure_milliseconds(function, inputs):
    scope = {"function": function, "inputs": inputs}
    timer = Timer("function(*inputs).sum().backward()", globals=scope, num_threads=torch.get_num_threads())
    return 1000 * timer.blocked_autorange(min_run_time=2).median


def main():
    print(f"{torch.get_num_threads()} threads")
    for batch_size, channels, side in [(1, 128, 80), (4, 64, 80), (16, 32, 32), (16, 64, 8)]:
        shapes = [(batch_size, count, side, side) for count in (channels, 18, 9)] + [(channels, channels, 3, 3)]
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        nadirlab_ms, torchvision_ms = (
            measure_milliseconds(deform_conv, inputs),
            measure_milliseconds(run_torchvision, inputs),
        )
        speedup = torchvision_ms / nadirlab_ms
        print(f"{shapes[0]}: {nadirlab_ms:.0f} ms, torchvision {torchvision_ms:.0f} ms, {speedup:.1f}×")


if __name__ == "__main__":
    main()
