"""Runs that released versions wrote on the `tiny` dataset. tests/released/format2 also has an ONNX export."""

import shutil

import numpy as np
import pytest
import torch
from support import ROOT, compose_spec, load_state_dict, parse_markdown_table, run_cli

import nadirlab
from nadirlab.config.identity import get_identity_config
from nadirlab.errors import DataError
from nadirlab.runs.storage import load_finished_run
from nadirlab.serialization import compute_digest
from nadirlab.training.checkpoint import load_checkpoint

MODEL_OVERRIDES = ["model.widths=[8,8,8,8,8]", "model.depths=[1,1,1,1]", "neck=se"]
OVERRIDES = {
    "format1": ["imgsz=96", "epochs=1", "recipe.transpose=0", "recipe.hold=0", "recipe.collage=0", "recipe.rarity=0"],
    "format2": ["model=yolov8n", "imgsz=192", "epochs=30"],
}


@pytest.fixture(params=["format1", "format2"])
def format_name(request):
    return request.param


@pytest.fixture
def run_directory(format_name, tiny, tmp_path, monkeypatch):
    """A copy. The records' `data.root` is the relative path `tiny`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, tmp_path / "tiny")
    (directory,) = shutil.copytree(ROOT / "tests/released" / format_name, tmp_path / "study").glob("runs/*")
    return directory


only_format2 = pytest.mark.parametrize("format_name", ["format2"])


def test_checkpoint_and_config_fingerprint_are_unchanged(format_name, run_directory):
    checkpoint = load_checkpoint(run_directory / "model.ckpt")
    assert len(checkpoint.classes) == 6
    torch.testing.assert_close(checkpoint.detector.state_dict(), load_state_dict(run_directory), atol=0, rtol=0)
    # `accept_stale` requires an equal config fingerprint.
    config = compose_spec("data=custom", "data.root=tiny", "batch=4", *OVERRIDES[format_name], *MODEL_OVERRIDES).config
    assert compute_digest(get_identity_config(config)) == load_finished_run(run_directory).fingerprints.config


def test_report_has_the_recorded_values(format_name, run_directory, capsys):
    rows = parse_markdown_table(run_cli(capsys, "report", "--tables", run_directory.parents[1]))
    expected = {"format1": ("0.008", "518.4", "0.0"), "format2": ("0.149", "164.0", "50.1")}[format_name]
    assert (rows[0]["Params (M)"], rows[0]["FPS"], rows[0]["mAP50"]) == expected
    if format_name == "format1":
        assert rows[1]["Model"] == r"other \*"


def test_evaluation_reproduces_the_metrics_and_excludes_training_images(run_directory, tmp_path):
    moved = (tmp_path / "tiny").rename(tmp_path / "moved")
    recorded = load_finished_run(run_directory).metrics
    assert nadirlab.evaluate(moved, run_directory).metrics.map == pytest.approx(recorded.map, abs=1e-4)
    with pytest.raises(DataError, match="trained on 6 of the 6 train images"):
        nadirlab.evaluate(moved, run_directory, split="train")


@only_format2
def test_other_images_are_evaluated_only_if_the_training_images_are_known(run_directory, tmp_path):
    mixed = shutil.copytree(tmp_path / "tiny", tmp_path / "mixed")
    for kind in ("images", "labels"):
        path = min((mixed / kind / "train").iterdir())
        path.rename(mixed / kind / "val" / f"moved{path.suffix}")
    assert [path.stem for path in nadirlab.evaluate(mixed, run_directory).excluded_image_paths] == ["moved"]

    for kind in ("images", "labels"):
        shutil.rmtree(tmp_path / "tiny" / kind / "train")
    assert len(nadirlab.evaluate(tmp_path / "tiny", run_directory).image_paths) == 3
    with pytest.raises(DataError, match="no hashes of its training images"):
        nadirlab.evaluate(mixed, run_directory)
    assert len(nadirlab.evaluate(mixed, run_directory, include_training_images=True).image_paths) == 4


@only_format2
def test_stored_export_predicts_like_its_run(run_directory, tmp_path):
    image = min((tmp_path / "tiny/images/val").iterdir())
    expected = nadirlab.load(run_directory).predict(image, confidence=0.2, precision="float32")
    detections = nadirlab.load(run_directory / "model.onnx").predict(image, confidence=0.2)
    assert detections.names == expected.names != []
    np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.01)
    metrics = nadirlab.evaluate("tiny", run_directory / "model.onnx").metrics
    assert metrics.map50 == pytest.approx(load_finished_run(run_directory).metrics.map50, abs=1e-3)
    with pytest.raises(DataError, match="export the run again"):
        nadirlab.evaluate("tiny", shutil.copy(run_directory / "model.onnx", tmp_path))


def test_run_predicts_and_exports_with_its_training_hashes(run_directory, tmp_path, capsys):
    run_cli(capsys, "export", run_directory, "-o", tmp_path / "new.onnx")
    image = min((tmp_path / "tiny/images/val").iterdir())
    expected = nadirlab.load(run_directory).predict(image, confidence=0.0001, precision="float32")
    detections = nadirlab.load(tmp_path / "new.onnx").predict(image, confidence=0.0001)
    assert max(detections.scores) == pytest.approx(max(expected.scores), rel=1e-3)
    shutil.rmtree(tmp_path / "tiny/labels/val")  # the hashes can no longer be recovered from the dataset
    with pytest.raises(DataError, match="trained on 6 of the 6 train images"):
        nadirlab.evaluate("tiny", tmp_path / "new.onnx", split="train")
