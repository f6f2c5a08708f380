"""Ultralytics' default 50 epochs against nadirlab's default recipe: YOLOv8n from scratch, with equal threads.

    python benchmarks/time_to_accuracy.py DATA PEER_PYTHON OUTPUT_DIRECTORY --epochs 3 4

The peer's runs are kept in OUTPUT_DIRECTORY and made only once. pycocotools scores both sides; with
`--task obb`, nadirlab does, by exact polygon IoU against the labeled quadrilaterals.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np

from nadirlab.data.annotations.reader import read_dataset

NADIRLAB = Path(sys.executable).with_name("nadirlab")
PEER_EPOCHS = 50
SCORING_OPTIONS = {"detect": ["scorer=pycocotools"], "obb": ["task=obb"]}  # of both `train` and `evaluate`


def list_label_values(sample):
    """For each object, its normalized center and size, or its four corners."""
    size = np.array([sample.metadata.width, sample.metadata.height])
    if sample.polygons is not None:
        return (sample.polygons / size).reshape(-1, 8)
    low, high = sample.boxes[:, :2] / size, sample.boxes[:, 2:] / size
    return np.c_[(low + high) / 2, high - low]


def write_yolo(data, directory, task="detect"):
    """The same images and labels for both sides, in the one layout that the peer reads."""
    dataset = read_dataset(data, task=task)
    # A set in DOTA's form may use only some of DOTA's classes.
    samples = dataset.train + dataset.val
    used_labels = np.unique(np.concatenate([sample.labels[sample.ignore == 0] for sample in samples]))
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
        for sample in dataset.splits[split]:
            shutil.copyfile(sample.path, directory / "images" / split / sample.path.name)
            kept = sample.ignore == 0
            rows = zip(np.searchsorted(used_labels, sample.labels[kept]), list_label_values(sample)[kept])
            lines = [f"{label} {' '.join(map(str, values))}\n" for label, values in rows]
            (directory / "labels" / split / f"{sample.path.stem}.txt").write_text("".join(lines))
    description = {"train": "images/train", "val": "images/val", "names": [dataset.classes[x] for x in used_labels]}
    (directory / "data.yaml").write_text(json.dumps(description))


def train_peer(peer_python, data_yaml, device, imgsz, thread_count, seed=0, epochs=PEER_EPOCHS, task="detect"):
    """The run's time and scores. It is kept beside `data_yaml`."""
    run_directory = data_yaml.with_name(f"peer{seed}")
    if not (run_directory / "peer.json").exists():
        run_directory.mkdir(exist_ok=True)
        script = Path(__file__).with_name("peer_training.py")
        arguments = [script, data_yaml, run_directory, device, task, imgsz, epochs, thread_count, seed]
        with (run_directory / "peer.log").open("w") as log:
            subprocess.run([peer_python, *map(str, arguments)], stdout=log, stderr=log, check=True)
    scoring = ["evaluate", data_yaml, "--predictions", run_directory / "val/labels", "--json"]
    scoring += [f"--{option}" for option in SCORING_OPTIONS[task]]
    scores = json.loads(subprocess.check_output([NADIRLAB, *scoring]))
    return json.loads((run_directory / "peer.json").read_text()) | scores


def get_child_cpu_seconds():
    return os.times().children_user + os.times().children_system


def train_nadirlab(data_yaml, overrides, clock=time.perf_counter):
    """The whole command's seconds from an empty cache, and each run's record. No figures, as the peer has no plots."""
    with tempfile.TemporaryDirectory() as directory:
        options = [
            "model=yolov8n",
            "data=custom",
            f"data.root={data_yaml}",
            f"results_dir={directory}",
            "figures=false",
        ]
        environment = os.environ | {"NADIRLAB_CACHE": f"{directory}/.cache"}
        start = clock()
        command = [NADIRLAB, "train", "-m", *options, *overrides]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True, env=environment)
        seconds = clock() - start
        return seconds, [json.loads(path.read_text()) for path in sorted(Path(directory).glob("*/runs/*/run.json"))]


def format_results(seconds, scores):
    maps = [100 * metrics["map"] for metrics in scores]
    map50 = 100 * fmean(metrics["map50"] for metrics in scores)
    return f"{seconds:.0f} s, mAP50 {map50:.1f}, mAP50-95 {fmean(maps):.1f} ({', '.join(f'{x:.1f}' for x in maps)})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "peer_python", "output_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--task", choices=SCORING_OPTIONS, default="detect")
    parser.add_argument("--epochs", type=int, nargs="*", default=[], help="nadirlab's: each seed at each")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peer-seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--device", default="cpu", help="or cuda:0")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="compare CPU seconds, for one thread on a busy machine")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="more overrides for nadirlab")
    flags = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(flags.threads)
    data_yaml = flags.output_directory / "data.yaml"
    if not data_yaml.exists():
        write_yolo(flags.data, flags.output_directory, flags.task)
    peer_arguments = flags.peer_python, data_yaml, flags.device, flags.imgsz, flags.threads
    peer_runs = [train_peer(*peer_arguments, seed, task=flags.task) for seed in flags.peer_seeds]
    peer_seconds = fmean(run["cpu_seconds" if flags.cpu_time else "seconds"] for run in peer_runs)
    clock = get_child_cpu_seconds if flags.cpu_time else time.perf_counter
    print(f"peer: {format_results(peer_seconds, peer_runs)}", flush=True)
    for epochs in flags.epochs:
        overrides = [f"imgsz={flags.imgsz}", f"epochs={epochs}", f"device={flags.device}", *SCORING_OPTIONS[flags.task]]
        runs = [train_nadirlab(data_yaml, [*overrides, f"seed={seed}", *flags.set], clock) for seed in flags.seeds]
        seconds = fmean(seconds for seconds, _ in runs)
        results = format_results(seconds, [record["metrics"] for _, (record,) in runs])
        print(f"nadirlab, {epochs} epochs: {results}; {peer_seconds / seconds:.1f}× less time", flush=True)
