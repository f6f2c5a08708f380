"""Startup time and loader memory on a generated dataset of DOTA's size: 21,000 tiles and 400,000 boxes.

    python benchmarks/large_dataset.py DIRECTORY [scenes|tiles] [--times N]

`scenes` writes scenes of nine tiles each, and `tiles` writes one file per tile. Measuring memory requires Linux.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

TILE_COUNT = 21_000
BOX_COUNT = 400_000
STOP_AT_FIRST_BATCH = """
import os, sys
from nadirlab.cli import main
from nadirlab.training.module import DetectionModule
DetectionModule.training_step = lambda *_: os._exit(42)
main(sys.argv[1:])
"""


def generate_dataset(root: Path, form: str, size_factor: float) -> None:
    side = 2672 if form == "scenes" else 1024
    tiles_per_image = 9 if form == "scenes" else 1
    image_count = round(size_factor * TILE_COUNT / tiles_per_image)
    rng = np.random.default_rng(0)
    pixels = cv2.resize(rng.integers(0, 255, (8, 8, 3), np.uint8), (side, side))
    jpeg = cv2.imencode(".jpg", pixels)[1].tobytes()
    for index in range(image_count):
        split_directory = root / ("val" if index % 4 == 0 else "train")
        for name in ("images", "labelTxt"):
            (split_directory / name).mkdir(parents=True, exist_ok=True)
        # Trailing bytes give each file its own digest, and thus its own cache entry.
        (split_directory / f"images/P{index}.jpg").write_bytes(jpeg + str(index).encode())
        corners = rng.integers(0, side - 60, (round(size_factor * BOX_COUNT / image_count), 2)).tolist()
        rows = [f"{x} {y} {x + 40} {y} {x + 40} {y + 30} {x} {y + 30} ship {int(x % 10 == 0)}\n" for x, y in corners]
        (split_directory / f"labelTxt/P{index}.txt").write_text("".join(rows))


def measure_startup_seconds(overrides: list[str]) -> float:
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", STOP_AT_FIRST_BATCH, "train", *overrides], stdout=subprocess.DEVNULL
    )
    assert process.returncode == 42
    return time.perf_counter() - start


def read_memory_megabytes(pid: int, *fields: str) -> float:
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(int(re.search(rf"^{field}:\s+(\d+)", text, re.MULTILINE)[1]) for field in fields) / 1024


def print_loader_memory(overrides: list[str], worker_count: int) -> None:
    from torch.utils.data import DataLoader

    from nadirlab.config.composition import Composer
    from nadirlab.data.datasets.batch_dataset import BlockRequest
    from nadirlab.training.data_module import get_training_batches
    from nadirlab.training.preflight import Preflight

    (job,) = Preflight().prepare_jobs(Composer().compose_runs(overrides))
    config = job.spec.config
    batches = get_training_batches(config, job.train)
    requests = []
    loader = DataLoader(
        batches,
        None,
        sampler=requests,
        num_workers=worker_count,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    for epoch in range(4):
        requests[:] = [BlockRequest(epoch, index) for index in range(min(batches.count_blocks(epoch), 8))]
        batch_count = sum(len(block.order) for block in loader)
        worker_memory = [
            read_memory_megabytes(child.pid, "Private_Dirty") for child in multiprocessing.active_children()
        ]
        main_memory = read_memory_megabytes(os.getpid(), "Rss")
        print(f"epoch {epoch + 1}, {batch_count} batches: {main_memory:.0f} MB, {np.mean(worker_memory):.0f} MB/worker")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("form", choices=("scenes", "tiles"), nargs="?", default="scenes")
    parser.add_argument("--times", type=float, default=1, help="the factor for the tile and box counts")
    arguments = parser.parse_args()
    root = arguments.directory / f"{arguments.form}-{arguments.times:g}"
    if not root.exists():
        generate_dataset(root, arguments.form, arguments.times)
    os.environ["NADIRLAB_CACHE"] = str(arguments.directory / "cache")
    # A small imgsz keeps the cache to 1.6 GB; a repeated start reads none of it.
    overrides = ["data=dota", f"data.root={root}", "imgsz=160", f"results_dir={arguments.directory / 'results'}"]
    for ordinal in ("first", "second", "third"):
        print(f"{ordinal} start: {measure_startup_seconds(overrides):.1f} s", flush=True)
    print_loader_memory(overrides, worker_count=4)


if __name__ == "__main__":
    main()
