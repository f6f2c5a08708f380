"""Times each criterion, forward plus backward, on a P2 head's outputs for 4 images of 640 px, by box count.

Arguments are overrides, as in: python benchmarks/losses.py task=obb model=yolov8n assigner=stock,atss
"""

import math
import sys
import time

import torch
from torch.utils._pytree import tree_map
from torch.utils.benchmark import Timer

from nadirlab.boxes.geometry import compute_bounds, normalize_boxes
from nadirlab.config.composition import Composer
from nadirlab.structures import Targets
from nadirlab.training.spec_checks import build_checked_detector

BATCH_SIZE, IMGSZ, CLASS_COUNT = 4, 640, 15


def make_random_targets(box_count, task):
    """`box_count` boxes per image, of 4 to 32 px."""
    total = BATCH_SIZE * box_count
    sizes = torch.rand(total, 2) * 28 + 4
    centers = torch.rand(total, 2) * (IMGSZ - sizes) + sizes / 2
    boxes = torch.cat([centers, sizes, torch.rand(total, 1) * math.pi * (task == "obb")], 1)
    boxes = normalize_boxes(boxes) if task == "obb" else compute_bounds(boxes)
    return Targets(boxes, torch.randint(CLASS_COUNT, (total,)), torch.arange(BATCH_SIZE).repeat_interleave(box_count))


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for spec in Composer().compose_runs(["head=p2", *(sys.argv[1:] or ["model=yolov5n,yolov8n"])]):
        detector = build_checked_detector(spec, CLASS_COUNT).to(memory_format=torch.channels_last)
        with torch.no_grad():
            raw = detector.compute_raw_outputs(torch.rand(BATCH_SIZE, 3, IMGSZ, IMGSZ))[0]
        raw = tree_map(torch.Tensor.requires_grad_, raw)
        for box_count in (10, 100, 1000, 10_000):
            scope = {"model": detector, "raw": raw, "targets": make_random_targets(box_count, spec.config.task)}
            statement = "sum(model.head.loss(raw, targets, model.box_loss).values()).backward()"
            timer = Timer(statement, globals=scope, timer=time.process_time)
            milliseconds = 1000 * timer.timeit(3 if box_count < 10_000 else 1).median
            print(f"{spec.label}, {box_count} boxes per image: {milliseconds:.0f} ms")


if __name__ == "__main__":
    main()
