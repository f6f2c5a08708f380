"""A sweep's overhead: the time, memory and open files of 30 short runs, and the time to repeat a finished sweep.

python benchmarks/sweeps.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py"), "-m", "epochs=1", "imgsz=128", "workers=1"]


class ResourceSample(NamedTuple):
    seconds: float
    megabytes: float
    file_count: int
    process_count: int


def sample_resources(process_id):
    parent = psutil.Process(process_id)
    processes = [parent, *parent.children(recursive=True)]
    megabytes = sum(process.memory_info().rss for process in processes) / 2**20
    file_count = sum(process.num_fds() for process in processes)
    return ResourceSample(time.perf_counter(), megabytes, file_count, len(processes))


def measure_run_overhead(directory):
    arguments = [*TRAIN, "neck=se,none", "seed=range(15)"]
    with subprocess.Popen(arguments, cwd=directory, stdout=subprocess.PIPE, text=True) as sweep:
        samples = [sample_resources(sweep.pid) for line in sweep.stdout if line.startswith("  mAP50")]
    for number in (2, 5, 10, 20, 29):
        _, megabytes, file_count, process_count = samples[number - 1]
        print(f"after run {number}: {megabytes:.0f} MB, {file_count} open files, {process_count} processes")
    training_seconds = [
        json.loads(path.read_text())["training"]["seconds"] for path in Path(directory).rglob("run.json")
    ]
    seconds_per_run = (samples[-1].seconds - samples[0].seconds) / (len(samples) - 1)
    print(
        f"overhead beyond training and evaluation: {seconds_per_run - statistics.mean(training_seconds):.1f} s per run"
    )


def measure_repeated_sweep(directory):
    arguments = [*TRAIN, "neck=se,none", "head=p2,p3", "results_dir=repeated"]
    for title in ("four runs", "the same command again"):
        start = time.perf_counter()
        subprocess.run(arguments, cwd=directory, stdout=subprocess.DEVNULL, check=True)
        print(f"{title}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        measure_run_overhead(directory)
        measure_repeated_sweep(directory)
