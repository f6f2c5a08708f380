"""Each stage of training beside Ultralytics', in turn, with equal threads and each in a process of its own.

python benchmarks/stages.py PEER_PYTHON steps
python benchmarks/stages.py PEER_PYTHON loader --data SIMD
python benchmarks/stages.py PEER_PYTHON validation --data DIRECTORY     (time_to_accuracy.py's, for HIT-UAV)
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from time_to_accuracy import write_yolo

from nadirlab.data.annotations.reader import read_dataset

BENCHMARK_DIRECTORY = Path(__file__).parent
MOSAICS = ["recipe.crop=0", "recipe.mosaic=1", "recipe.scale=0.5", "recipe.transpose=0", "recipe.flip_y=0"]
WHOLE_IMAGES = ["recipe.crop=0", "recipe.scale=0", "recipe.translate=0"]


def write_dataset(directory, images, names):
    """`images` are (pixels, rows of class, x, y, width, height in fractions), and serve as both splits."""
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for number, (pixels, rows) in enumerate(images):
            # The files must differ, or the validation images would be dropped as copies of training images.
            options = [cv2.IMWRITE_PNG_COMPRESSION, 1 if split == "train" else 0]
            cv2.imwrite(str(directory / f"images/{split}/{number}.png"), pixels, options)
            np.savetxt(directory / f"labels/{split}/{number}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    (directory / "data.yaml").write_text(json.dumps({"train": "images/train", "val": "images/val", "names": names}))
    return directory / "data.yaml"


def write_noise_dataset(directory, boxes, count):
    """640 px images with boxes of 8 to 32 px."""
    rng = np.random.default_rng(0)

    def sample_label_rows():
        return np.c_[
            rng.integers(15, size=boxes), rng.uniform(0.03, 0.97, (boxes, 2)), rng.uniform(8, 32, (boxes, 2)) / 640
        ]

    images = [(rng.integers(256, size=(640, 640, 3), dtype=np.uint8), sample_label_rows()) for _ in range(count)]
    return write_dataset(directory, images, [f"c{label}" for label in range(15)])


def write_dense_dataset(directory, data):
    """Tiles of 960 px, each of 3 × 4 of the fullest frames at the scale of training, cut to a square."""
    dataset, rng, tiles = read_dataset(data), np.random.default_rng(0), []
    frames = sorted([*dataset.train, *dataset.val], key=lambda sample: -len(sample.boxes))[:100]
    for _ in range(32):
        pixels, rows = np.zeros((1024, 960, 3), np.uint8), []
        for position, index in enumerate(rng.choice(len(frames), 12, replace=False)):
            frame, left, top = frames[index], position % 3 * 320, position // 3 * 256
            pixels[top : top + 256, left : left + 320] = cv2.resize(
                cv2.imread(str(frame.path)), (320, 256), None, 0, 0, cv2.INTER_AREA
            )
            boxes = (frame.boxes / 2 + [left, top] * 2) / 960
            rows.append(
                np.c_[frame.labels, (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]][boxes[:, 3] <= 1]
            )
        tiles.append((pixels[:960], np.concatenate(rows)))
    print(f"{np.mean([len(rows) for _, rows in tiles]):.0f} boxes a tile")
    return write_dataset(directory, tiles, list(dataset.classes))


def run_stage(python, script, task):
    output = subprocess.check_output([python, BENCHMARK_DIRECTORY / script, json.dumps(task, default=str)])
    return json.loads(output.splitlines()[-1])


def compare_stage(flags, title, **task):
    task = {"imgsz": 640, "threads": flags.threads, "device": "cpu"} | task
    task["overrides"] = [*task["overrides"], *flags.set]
    peer, ours = run_stage(flags.peer_python, "peer_stages.py", task), run_stage(sys.executable, "own_stages.py", task)
    sides = [
        f"{name} {side['seconds']:.3f} s, {side['peak_gb']:.2f} GB"
        + (f", mAP50 {side['map50']:.3f}" if side["map50"] else "")
        for name, side in (("peer", peer), ("ours", ours))
    ]
    print(f"{title}: {'; '.join(sides)}; {peer['seconds'] / ours['seconds']:.2f}×", flush=True)


def compare_steps(flags, work_directory):
    for head, box_count in (("p3", 10), ("p2", 10), ("p2", 500), ("p2", 1000)):
        compare_stage(
            flags,
            f"step, head={head}, {box_count} boxes",
            stage="steps",
            data=write_noise_dataset(work_directory / f"{head}-{box_count}", box_count, 12),
            batch=4,
            warmup_epochs=1,
            timed_epochs=2,
            peer_model=f"yolov8n{'-p2' * (head == 'p2')}.yaml",
            peer_options={"mosaic": 0, "scale": 0, "translate": 0, "nbs": 4},
            overrides=["model=yolov8n", f"head={head}", *WHOLE_IMAGES],
        )


def compare_loaders(flags, work_directory):
    write_yolo(flags.data, work_directory)
    task = {"data": work_directory / "data.yaml", "batch": 16, "steps": 20}
    compare_stage(flags, "16 mosaics", stage="loader", overrides=MOSAICS, **task)


def compare_validation(flags, work_directory):
    weights = (flags.data / "peer0/train/weights/last.pt").resolve()
    task = {
        "data": write_dense_dataset(work_directory, flags.data / "data.yaml"),
        "imgsz": 960,
        "batch": 4,
        "weights": weights,
    }
    compare_stage(flags, "32 tiles", stage="validation", overrides=["model=yolov8n", f"weights='{weights}'"], **task)


if __name__ == "__main__":
    stages = {"steps": compare_steps, "loader": compare_loaders, "validation": compare_validation}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_python", type=Path)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="more overrides for ours")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.environ |= {"OMP_NUM_THREADS": str(flags.threads), "NADIRLAB_CACHE": f"{work}/.cache"}
        os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
        stages[flags.stage](flags, Path(work))
