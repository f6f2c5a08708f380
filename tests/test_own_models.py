"""A user's whole model, through `--config-dir`."""

import shutil
import sys

import pytest
from support import ROOT, parse_markdown_table, read_records, run_cli
from sweep_support import run_tasks_inline, skip_latency

import nadirlab
from nadirlab.errors import ConfigError

FAMILY_KEYS = "widths: [8, 16, 16, 16, 32]\ndepths: [1, 1, 1, 1]\nneck_depth: 1"


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/own_models.py", tmp_path / "my_models.py")
    (tmp_path / "options/model").mkdir(parents=True)
    (tmp_path / "options/model/center.yaml").write_text("_target_: my_models.CenterCell\nwidth: 16")
    (tmp_path / "options/model/family.yaml").write_text(f"_target_: my_models.C3k2Yolo\n{FAMILY_KEYS}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with run_tasks_inline(), skip_latency(tmp_path):
        yield
    sys.modules.pop("my_models", None)


def test_own_detector_and_family_make_a_table_and_predict(quick, tiny, tmp_path, capsys):
    options = ["--config-dir", "options"]
    run_cli(capsys, "train", "-m", *options, *quick, "model=center,family", "study=own", "workers=0", "logger=none")
    study = tmp_path / "results/own"
    assert len(parse_markdown_table((study / "ablation.md").read_text())) == 2
    center, family = read_records(study)
    assert (center["status"], family["status"]) == ("finished", "finished")
    class_count = len(center["data"]["classes"])
    assert center["cost"]["params"] == (3 + 16 + 16) * 16 * 9 + 3 * 16 + 17 * (2 + class_count)
    (run_directory,) = study.glob("runs/center-*")
    run_cli(
        capsys,
        "predict",
        *options,
        run_directory,
        next(tiny.rglob("*.png")),
        "-o",
        "boxes.csv",
        "--confidence",
        "0.001",
    )
    assert len((tmp_path / "boxes.csv").read_text().splitlines()) > 1


def test_own_family_takes_slot_options(capsys):
    plan = run_cli(capsys, "plan", "--costs", "--json", "--config-dir", "options", "model=family", "head=p3,p2,no_p5")
    stock, p2, no_p5 = (run["cost"]["params"] for run in plan)
    assert no_p5 < stock < p2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model._target_=my_models.ReturnsLogits", "ReturnsLogits.forward must return scores from 0 to 1"),
        ("model._target_=my_models.ReturnsOneTensor", r"forward must return boxes \(B, N, 4\) and scores"),
        ("model._target_=my_models.SumsItsTerms", "SumsItsTerms.loss must return a dict of scalar tensors"),
        ("model._target_=my_models.DividesByBoxCount", "not finite for a batch without objects"),
        ("model._target_=my_models.HasUnusedLayer", "size_output.weight gets no gradient"),
        ("model._target_=my_models.PlainModule", "must subclass nadirlab.models.Detector or Family"),
        ("attention=se", "CenterCell .* refuses attention=se"),
        ("model=family model._target_=my_models.IncompleteFamily", "IncompleteFamily must define build_stage"),
    ],
)
def test_contract_violation_is_reported_before_training(quick, tmp_path, overrides, message):
    model = [] if overrides.startswith("model=") else ["model=center"]
    with pytest.raises(ConfigError, match=message):
        nadirlab.train(*quick, *model, *overrides.split(), config_dir="options")
    assert not list(tmp_path.rglob("run.json"))
