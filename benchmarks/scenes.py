"""Whole-scene prediction beside SAHI with Ultralytics, from the same YOLOv8n weights, trained at imgsz=320.

    python benchmarks/scenes.py speed DATA_YAML WEIGHTS WORK_DIRECTORY --peer-python PYTHON [--device cuda --side 20000]
    python benchmarks/scenes.py memory DATA_YAML WEIGHTS WORK_DIRECTORY [--side 16000]

The scene is a tiled GeoTIFF mosaic of the validation frames, at the scale of training.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np
import rasterio
import torch

from nadirlab.config.composition import Composer
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.data.imagery.resolution import TrainingScale
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.inference.inference_config import InferenceConfig, is_local
from nadirlab.inference.predictor import Predictor
from nadirlab.models.weights.weight_import import load_weights
from nadirlab.structures import Instances
from nadirlab.training.hardware import keep_freed_memory
from nadirlab.training.spec_checks import build_checked_detector

IMGSZ = 320
EVALUATED_SIDE = 3840
EVALUATION_CONFIDENCE, TIMING_CONFIDENCE = 0.01, 0.3  # the second is SAHI's default
GEOREFERENCE = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)}


def write_scene(dataset, path, side):
    """Write an uncompressed mosaic of `side` × `side` px, with black margins, and return its ground truth."""
    tiles = TileDataset(dataset.val, IMGSZ)
    frames = [tiles.read_pixels(index).transpose(2, 0, 1).copy() for index in range(len(tiles))]
    frame_width, frame_height = tiles.sizes.max(0).tolist()
    indices, boxes, labels = cycle(range(len(tiles))), [], []
    strip = np.empty((3, frame_height, side), np.uint8)
    profile = {"dtype": "uint8", "tiled": True, "photometric": "RGB", **GEOREFERENCE}
    with rasterio.Env(GDAL_CACHEMAX=2**26), rasterio.open(path, "w", "GTiff", side, side, 3, **profile) as file:
        for top in range(0, side - frame_height + 1, frame_height):
            strip[:] = 0
            for left, index in zip(range(0, side - frame_width + 1, frame_width), indices):
                frame, objects = frames[index], tiles.get_object_range(index)
                strip[:, : frame.shape[1], left : left + frame.shape[2]] = frame
                boxes.append(tiles.boxes[objects] * tiles.scales[index] + [left, top] * 2)
                labels.append(tiles.labels[objects])
            file.write(strip, window=((top, top + frame_height), (0, side)))
    return Instances(torch.from_numpy(np.concatenate(boxes)).float(), torch.from_numpy(np.concatenate(labels)))


def build_predictor(dataset, weights, device):
    """The predictor that a default run with these weights would give, for scenes that are already at its scale."""
    (spec,) = Composer().compose_runs(["model=yolov8n", f"imgsz={IMGSZ}"])
    detector = build_checked_detector(spec, len(dataset.classes))
    if (loaded := load_weights(detector, weights)).new:
        raise ValueError(f"{weights} is not a YOLOv8n with {len(dataset.classes)} classes: {loaded.describe()}")
    detector = detector.copy_for_inference().to(device)
    overlap = min(spec.config.data.overlap / max(sample.metadata.long_side for sample in dataset.train), 0.5)
    settings = overlap, is_local(detector), TIMING_CONFIDENCE, spec.config.recipe.nms_iou
    return Predictor(
        detector,
        InferenceConfig(dataset.classes, IMGSZ, ImagePreprocessor(), None, TrainingScale([IMGSZ] * 3), *settings),
    )


def evaluate_scene(ground_truth, detections, classes):
    metrics = compute_metrics([ground_truth], [detections], classes)
    return {"map50": metrics.map50, "map": metrics.map}


def measure_scene(peer_python, data_yaml, weights, work_directory, side=EVALUATED_SIDE, device="cpu", precision="auto"):
    """Return {"nadirlab": {...}, "sahi": {...}, "speedup": ...}, with `seconds`, `map50` and `map` (0–1) for each.

    Times are for one pass over the scene of `side` px at confidence 0.3, with file reading and merging, and with models
    loaded and warm. Both use as many threads as torch has here. `repeat_seconds` is our second pass, in which cuDNN
    already has plans for this scene's window size, as it has for SAHI's in its only pass.

    The mAP is at confidence 0.01 on a scene of at most 3,840 px, since SAHI would take minutes on a large one at that
    confidence. That pass is also the warm-up.
    """
    work_directory = Path(work_directory).resolve()
    work_directory.mkdir(parents=True, exist_ok=True)
    dataset, evaluated_side = read_dataset(Path(data_yaml)), min(side, EVALUATED_SIDE)
    paths = {length: work_directory / f"scene-{length}.tif" for length in (evaluated_side, side)}
    ground_truths = {length: write_scene(dataset, path, length) for length, path in paths.items()}

    keep_freed_memory()
    predictor = build_predictor(dataset, weights, device)
    (detections,) = predictor.predict(
        paths[evaluated_side], confidence=EVALUATION_CONFIDENCE, precision=precision
    ).by_scene
    ours = evaluate_scene(ground_truths[evaluated_side], detections, dataset.classes)
    ours["precision"] = predictor.choose_precision(precision)
    for key in ("seconds", "repeat_seconds"):
        start, cpu_start = time.perf_counter(), time.process_time()
        ours["detection_count"] = len(predictor.predict(paths[side], precision=precision))
        ours |= {key: time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}

    output_path = work_directory / "sahi.json"
    arguments = [weights, paths[evaluated_side], paths[side], output_path, "--device", device]
    arguments += ["--threads", torch.get_num_threads(), "--confidences", EVALUATION_CONFIDENCE, TIMING_CONFIDENCE]
    subprocess.run([peer_python, Path(__file__).with_name("peer_scenes.py"), *map(str, arguments)], check=True)
    peer = json.loads(output_path.read_text())
    rows = torch.tensor(peer.pop("detections")).reshape(-1, 6)
    peer |= evaluate_scene(
        ground_truths[evaluated_side], Instances(rows[:, :4], rows[:, 4].long(), rows[:, 5]), dataset.classes
    )
    scene = {"side": side, "evaluated_side": evaluated_side, "object_count": len(ground_truths[side]), "device": device}
    return scene | {"nadirlab": ours, "sahi": peer, "speedup": peer["seconds"] / ours["seconds"]}


def measure_peak_memory(data_yaml, weights, scene_path, device, precision):
    """The peak resident memory of this process, in MB, after predicting on the scene as the command does."""
    keep_freed_memory()
    build_predictor(read_dataset(data_yaml), weights, device).predict(scene_path, precision=precision)
    # Unlike ru_maxrss, VmHWM does not start at the parent's size.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 2**10


def measure_memory(data_yaml, weights, work_directory, side, device, precision):
    """Return the peak memory in MB for scenes of 3,840 px and of `side` px, by side."""
    work_directory.mkdir(parents=True, exist_ok=True)
    path, peaks = work_directory / "memory.tif", {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for length in (EVALUATED_SIDE, side):
            write_scene(read_dataset(data_yaml), path, length)
            peaks[length] = pool.submit(measure_peak_memory, data_yaml, weights, path, device, precision).result()
    path.unlink()
    return peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=("speed", "memory"))
    parser.add_argument("data_yaml", type=Path)
    parser.add_argument("weights", type=Path, help="Ultralytics' YOLOv8n, trained at imgsz=320")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter with SAHI and Ultralytics")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--side", type=int, default=EVALUATED_SIDE, help="of the scene, in pixels")
    parser.add_argument("--precision", default="auto", help="of nadirlab's network")
    flags = parser.parse_args()
    arguments = flags.data_yaml, flags.weights, flags.work_directory, flags.side, flags.device, flags.precision
    is_speed = flags.measurement == "speed"
    print(
        json.dumps(measure_scene(flags.peer_python, *arguments) if is_speed else measure_memory(*arguments), indent=2)
    )
