"""How long a run would take on this machine, from a few measured steps."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nadirlab.config.identity import get_identity_config
from nadirlab.data.datasets.batch_dataset import BlockRequest
from nadirlab.data.imagery.image_ops import round_up_to_stride
from nadirlab.models.detector import to_network_input
from nadirlab.training.concurrency import use_new_stream
from nadirlab.training.data_module import DetectionDataModule
from nadirlab.training.hardware import Hardware, choose_hardware, keep_freed_memory
from nadirlab.training.job import Job
from nadirlab.training.module import DetectionModule
from nadirlab.training.validation import is_validation_epoch

CPU_PIXELS = 2 * 640**2  # on a CPU time grows with the pixels, so part of a large batch is representative
REPEATS, MAX_SECONDS = 3, 1.0


class Estimator:
    """Measures each row once, however many seeds it has."""

    def __init__(self) -> None:
        self.seconds_by_row: dict[str, float] = {}

    def estimate_seconds(self, job: Job) -> float:
        config = job.spec.config
        key = json.dumps(get_identity_config(config))
        if key not in self.seconds_by_row:
            hardware = choose_hardware(config.device, config.precision, config.workers)
            with use_new_stream(hardware.device):
                self.seconds_by_row[key] = _estimate_run(job, hardware)
        return self.seconds_by_row[key]


def _estimate_run(job: Job, hardware: Hardware) -> float:
    config = replace(job.spec.config, compile=False)
    device = hardware.device
    keep_freed_memory()
    module = DetectionModule(config, DetectionDataModule(config, job.dataset.classes, job.train, job.val, hardware))
    step_seconds = _time_gpu_step(module) / config.devices if device.type == "cuda" else _time_cpu_step(module)
    module.close()
    batches = module.data.batches
    pixel_count = sum(batches.count_steps(epoch) * batches.count_batch_pixels(epoch) for epoch in range(config.epochs))

    detector, batch_size = module.step.ema.detector.copy_for_inference(), config.batch // config.devices
    width, height = map(round_up_to_stride, job.val.sizes[0])
    count = min(batch_size, len(job.val), batch_size if device.type == "cuda" else 2)
    blank = to_network_input(torch.zeros(count, height, width, job.val.band_count, dtype=torch.uint8, device=device))
    with torch.inference_mode():
        validation = (
            _time_call(lambda: detector.predict(blank, module.metric.nms_config), device) / count * len(job.val)
        )
    validation += config.recipe.norm_batches * step_seconds / 3  # forward passes only
    validation_count = sum(is_validation_epoch(config, epoch) for epoch in range(1, config.epochs + 1))
    return step_seconds * pixel_count / batches.count_batch_pixels(0) + validation * validation_count


def _time_gpu_step(module: DetectionModule) -> float:
    request = BlockRequest(0, 0, renders_on_device=module.data.renderer is not None)
    block, device = module.data.batches[request], module.hardware.device
    training = _time_call(lambda: module.training_step(block, 0), device)
    loading = _time_call(lambda: module.data.batches[request], device) / max(module.hardware.workers, 1)
    return max(training, loading) / len(block.order)


def _time_cpu_step(module: DetectionModule) -> float:
    batches, step, device = module.data.batches, module.step, module.hardware.device
    pixel_count, group = batches.count_batch_pixels(0), batches.build_batch(0, 0)
    canvases = np.arange(0, group.batch_size, math.ceil(pixel_count / CPU_PIXELS))
    group = batches.build_group(group.plan.select_canvases(canvases))
    pixels, targets = group.host_pixels, group.get_targets(0)
    training = _time_call(lambda: step.accumulate_gradients(pixels, targets, 1), device)
    loading = _time_call(lambda: batches.build_group(group.plan), device)
    worker_count = module.hardware.workers
    seconds = max(training, loading / worker_count) if worker_count else training + loading
    hyperparameters = torch.tensor(module.schedule.compute_hyperparameters(0, 0))
    updating = _time_call(lambda: step.apply_update(hyperparameters), device) / module.schedule.accumulation
    return seconds * pixel_count / pixels[..., 0].numel() + updating


def _time_call(function: Callable[[], Any], device: torch.device) -> float:
    """The minimum over a few calls, in seconds; the first also warms up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= REPEATS and sum(times) < MAX_SECONDS):
        start = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
