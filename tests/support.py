"""Helpers that the tests share."""

import csv
import json
import re
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path

import cv2
import torch
from wandb.proto.wandb_internal_pb2 import Record

from nadirlab.cli import main
from nadirlab.config.composition import Composer
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.models.detector import Detector
from nadirlab.runs.storage import load_record
from nadirlab.structures import Instances, Targets
from nadirlab.training.concurrency import use_new_stream
from nadirlab.training.data_module import DetectionDataModule
from nadirlab.training.hardware import choose_hardware
from nadirlab.training.module import DetectionModule
from nadirlab.training.preflight import Preflight
from nadirlab.training.run import run_job
from nadirlab.training.spec_checks import build_checked_detector

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, str(ROOT / "train.py")]
NADIRLAB = [str(Path(sys.executable).with_name("nadirlab"))]
get_composer = cache(Composer)


def compose_spec(*overrides):
    (spec,) = get_composer().compose_runs(overrides)
    return spec


def build_test_detector(*overrides, classes=15):
    return build_checked_detector(compose_spec(*overrides), classes)


def train_run(results, *overrides):
    """One job in this process; returns its record and its run directory."""
    job = Preflight().prepare_job(compose_spec(*overrides, f"results_dir={results}", "logger=none"))
    job.run_directory.mkdir(parents=True, exist_ok=True)
    record, config = job.create_record(), job.spec.config
    hardware = choose_hardware(config.device, config.precision, config.workers)
    with use_new_stream(hardware.device):
        run_job(job, record, hardware)
    return load_record(job.run_directory), job.run_directory


def build_module(root, *overrides, module_type=DetectionModule):
    config = compose_spec(*overrides).config
    dataset = read_dataset(root, task=config.task)
    train, val = (TileDataset(samples, config.imgsz).cache_pixels(1) for samples in (dataset.train, dataset.val))
    hardware = choose_hardware(config.device, config.precision, config.workers or 0)
    return module_type(config, DetectionDataModule(config, dataset.classes, train, val, hardware))


def run_command(program, *arguments, cwd, ok=True):
    process = subprocess.run(
        [*program, *map(str, arguments)], cwd=cwd, capture_output=True, encoding="utf-8", timeout=600
    )
    assert (process.returncode == 0) == ok, process.stdout + process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def run_cli(capsys, *arguments):
    """A command in this process; returns what it printed, parsed if that is JSON."""
    capsys.readouterr()
    main(list(map(str, arguments)))
    printed = capsys.readouterr().out
    return json.loads(printed) if "--json" in arguments else printed


def read_records(study):
    results = [json.loads(path.read_text()) for path in study.glob("runs/*/run.json")]
    return sorted(results, key=lambda record: record["started"])


def load_state_dict(run_directory):
    return torch.load(run_directory / "model.ckpt", weights_only=True)["state_dict"]


def assert_same_runs(study, reference):
    """The same runs, finished, with the same weights to the bit and the same scores."""
    actual_records, expected_records = (
        {path.parent.name: json.loads(path.read_text()) for path in directory.glob("runs/*/run.json")}
        for directory in (study, reference)
    )
    assert actual_records.keys() == expected_records.keys()
    for name, record in actual_records.items():
        for key in ("status", "fingerprints", "metrics"):
            assert record[key] == expected_records[name][key]
        ran, expected = (directory / "runs" / name for directory in (study, reference))
        torch.testing.assert_close(load_state_dict(ran), load_state_dict(expected), atol=0, rtol=0)
        assert sorted(path.name for path in ran.iterdir()) == sorted(path.name for path in expected.iterdir())
        curves = (csv.DictReader((run / "curves.csv").read_text().splitlines()) for run in (ran, expected))
        assert all(one | {"seconds": 0} == other | {"seconds": 0} for one, other in zip(*curves, strict=True))


def parse_markdown_table(text):
    """The first Markdown table in `text`, without its bold."""
    table = re.search(r"(^\| .*\n?)+", text.replace("**", ""), re.MULTILINE)[0]
    lines = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in table.splitlines()]
    return [dict(zip(lines[0], line)) for line in lines[2:]]


def read_wandb_records(path):
    """The messages in an offline run's log: 32 KiB blocks of fragments, each behind a 7-byte header."""
    data, position, message = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (remaining := -position % 32768) in range(1, 7):
            position += remaining
            continue
        size, kind = struct.unpack_from("<HB", data, position + 4)
        message += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            yield Record.FromString(message)
            message = b""


def make_instances(boxes, labels=None, scores=None, ignore=None):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    labels = torch.zeros(len(boxes), dtype=torch.long) if labels is None else torch.as_tensor(labels).long()
    scores = None if scores is None else torch.as_tensor(scores, dtype=torch.float32)
    return Instances(boxes, labels, scores, None if ignore is None else torch.as_tensor(ignore, dtype=torch.int8))


class RectangleDetector(Detector):
    """Detects each bright rectangle exactly, and records the sizes in `seen`."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.calls = torch.nn.Parameter(torch.zeros(1)), [], 0

    def loss(self, images, targets):
        raise NotImplementedError

    def predict(self, images, nms_config):
        results, self.calls = [], self.calls + 1
        for image in images:
            rectangles = cv2.connectedComponentsWithStats((image[0] > 0.55).byte().numpy())[2][1:, :4].tolist()
            self.seen += [(w, h) for _, _, w, h in rectangles]
            results.append(
                make_instances([(x, y, x + w, y + h) for x, y, w, h in rectangles], scores=[1] * len(rectangles))
            )
        return results


def make_random_targets(counts, width, height, classes, sides=(3, 60)):
    batch = []
    for count in counts:
        size = torch.rand(count, 2) * (sides[1] - sides[0]) + sides[0]
        corner = torch.rand(count, 2) * (torch.tensor([width, height]) - size)
        batch.append(Instances(torch.cat([corner, corner + size], 1), torch.randint(classes, (count,))))
    return Targets.from_instances(batch)
