"""Measures the latency of finished runs together, and stores it in their records."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from nadirlab.data.imagery.image_ops import pad_image
from nadirlab.errors import NadirlabError
from nadirlab.evaluation.latency import LatencyTarget, measure_latencies
from nadirlab.inference.runtimes import EXPORT_SUFFIXES, RUNTIME_PACKAGES, ExportedDetector, require_packages
from nadirlab.runs.storage import load_record, save_record
from nadirlab.training.hardware import choose_hardware, get_device_name, keep_freed_memory
from nadirlab.workflows.export import write_checked_export
from nadirlab.workflows.integrity import load_unchanged_run, load_validation_tiles
from nadirlab.workflows.loader import build_predictor


def measure_row_latencies(run_groups: Sequence[Sequence[Path]], device_option: str, runtime: str) -> int:
    """Each group is the run directories of one row's seeds, of which the first is measured for all.

    Returns the number of groups that were measured.
    """
    device = choose_hardware(device_option if runtime == "pytorch" else "cpu", "auto", 0).device
    require_packages(*RUNTIME_PACKAGES.get(runtime, ()))
    keep_freed_memory()
    # Autotuning takes seconds for each architecture, and its choice of kernels varies between processes.
    torch.backends.cudnn.benchmark = False
    targets = {}
    for run_directories in run_groups:
        try:
            targets[run_directories] = _build_latency_target(run_directories[0], device, runtime)
        except NadirlabError as error:
            print(f"  latency not measured: {run_directories[0].name}: {error}", flush=True)
    latencies = measure_latencies(list(targets.values()), get_device_name(device)) if targets else []
    for run_directories, latency in zip(targets, latencies):
        for run_directory in run_directories:
            save_record(replace(load_record(run_directory), latency=latency), run_directory)
    return len(targets)


def _build_latency_target(run_directory: Path, device: torch.device, runtime: str) -> LatencyTarget:
    record, checkpoint = load_unchanged_run(run_directory)
    image = load_validation_tiles(record, checkpoint.imgsz).read_pixels(0)
    pixels = torch.from_numpy(pad_image(image, checkpoint.imgsz, checkpoint.imgsz)[0])
    predictor = build_predictor(record, checkpoint, str(device))
    detector = predictor.detector
    if runtime != "pytorch":
        print(f"  exporting {run_directory.name}", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / f"model{EXPORT_SUFFIXES[runtime]}"
            write_checked_export(record, predictor, path)
            detector = ExportedDetector(path)
    return LatencyTarget(detector, detector.prepare_images(pixels[None]), predictor.config.nms_iou)
