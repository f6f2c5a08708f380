"""Time one stage of nadirlab and print JSON, as peer_stages.py does for the peer."""

import json
import os
import resource
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median

import lightning
import numpy as np

from nadirlab.config.composition import Composer
from nadirlab.data.datasets.batch_dataset import BlockRequest
from nadirlab.training.concurrency import run_concurrently
from nadirlab.training.data_module import DetectionDataModule, get_training_batches
from nadirlab.training.hardware import choose_hardware, keep_freed_memory
from nadirlab.training.module import DetectionModule
from nadirlab.training.placement import ProcessPlacement
from nadirlab.training.preflight import Preflight
from nadirlab.training.trainer import fit_module

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # as in a sweep
task = json.loads(sys.argv[1])
run_count = task.get("run_count", 1)
options = [f"{key}={task[key]}" for key in ("imgsz", "batch", "device")] + task["overrides"]
(row,) = Composer().compose_runs(
    ["data=custom", f"data.root='{task['data']}'", "epochs=500", "val_interval=500", "compile=false", *options]
)
job, config = Preflight().prepare_job(row), row.config
hardware = choose_hardware(config.device, config.precision, config.workers, ProcessPlacement(concurrent_runs=run_count))


def build_module(seed=0):
    seeded_config = replace(config, seed=seed)
    data = DetectionDataModule(seeded_config, job.dataset.classes, job.train, job.val, hardware)
    return DetectionModule(seeded_config, data)


class MeasurementComplete(Exception):
    pass


def time_steps():
    """Seconds for each step of all runs together, loader included, once every run has warmed up."""
    epoch_counts, step_counts, marks = np.zeros(run_count), np.zeros(run_count), []

    class EpochClock(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, block, block_index):
            step_counts[module.config.seed] += len(block.order)

        def on_train_epoch_end(self, trainer, module):
            module.wait_for_losses()
            epoch_counts[module.config.seed] += 1
            task["cuda_graphs"] = module.uses_graphs
            if module.config.seed == 0 and epoch_counts.min() >= task["warmup_epochs"]:
                marks.append((time.perf_counter(), step_counts.sum()))
            if len(marks) > task["timed_epochs"]:
                raise MeasurementComplete

    def train_seed(seed):
        with suppress(MeasurementComplete):
            fit_module(build_module(seed), [EpochClock()])

    run_concurrently([partial(train_seed, seed) for seed in range(run_count)], hardware.device)
    seconds, step_count = np.subtract(marks[task["timed_epochs"]], marks[0])
    return seconds / step_count


def time_loader():
    keep_freed_memory()  # as in training
    batches, times = get_training_batches(config, job.train), []
    for epoch in range(task["steps"]):
        start = time.process_time()
        block = batches[BlockRequest(epoch, 0)]
        times.append((time.process_time() - start) / len(block.order))
    return median(times)


def time_validation():
    keep_freed_memory()
    module, times = build_module(), []
    for _ in range(2):
        start = time.perf_counter()
        module.evaluate_detector(module.detector)
        task["map50"] = module.metric.evaluation.metrics.map50
        times.append(time.perf_counter() - start)
    return min(times)


seconds = {"steps": time_steps, "loader": time_loader, "validation": time_validation}[task["stage"]]()
result = {"seconds": seconds, "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
print("\n" + json.dumps(result | {key: task.get(key) for key in ("map50", "cuda_graphs")}))
