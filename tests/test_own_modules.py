"""A user's modules, through `--config-dir`."""

import shutil
import sys

import pytest
from support import ROOT, parse_markdown_table, read_records, run_cli
from sweep_support import SMALL_MODEL, run_tasks_inline, skip_latency

import nadirlab
from nadirlab.code_versions import module_source
from nadirlab.errors import ConfigError
from nadirlab.sweeps.results import SweepError

OPTIONS = {
    "attention/gate": "_target_: mine.Gate\n_partial_: true\nkernel: 3",
    "backbone/plain": "_target_: mine.PoolingBackbone\nwidth: 16",
    "neck/project": "_target_: mine.ProjectionNeck",
    "neck/gated": "defaults: [/attention@attention: gate]",
    "head/onebox": "_target_: mine.OneBox",
    "head/tower": "tower: {_target_: mine.ProjectionNeck}",
    "loss/l1": "_target_: mine.L1",
    "attention/drops_channel": "_target_: mine.DropsChannel",
    "attention/unused": "_target_: mine.HasUnusedParameter",
    "attention/typo": "_target_: mine.HasTypo",
    "attention/fails": "_target_: mine.FailsAtSecondStep\nfailure: exit",
    "neck/misdeclared": "_target_: mine.MisdeclaredNeck",
    "loss/reduced": "_target_: mine.compute_reduced_l1",
}


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/own_modules.py", tmp_path / "mine.py")
    for name, text in OPTIONS.items():
        (tmp_path / "options" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "options" / f"{name}.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within a second would leave the bytecode valid
    with run_tasks_inline(), skip_latency(tmp_path):
        yield
    unload_module()


def unload_module():
    """Reach the state of a new worker process."""
    sys.modules.pop("mine", None)
    for function in (module_source.find_module_spec, module_source.parse_module, module_source._parse_definition):
        function.cache_clear()


def edit_module(path, old_text, new_text):
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))
    unload_module()


def write_experiment(path, rows):
    path.parent.mkdir()
    path.write_text("\n".join(["rows:", *(f"  {name}: {{{settings}}}" for name, settings in rows.items())]))


def test_attention_option_adapts_to_each_width_and_position(capsys):
    overrides = ["model=yolov5n,yolov5s", "attention=none,gate", "neck=none,gated"]
    plan = run_cli(capsys, "plan", "--costs", "--json", "--config-dir", "options", *overrides)
    counts = [run["cost"]["params"] for run in plan]
    for model_counts, (p3, p4, p5) in ((counts[:4], (64, 128, 256)), (counts[4:], (128, 256, 512))):
        neck_count, backbone_count = 9 * (p3 + p4) + 2, 9 * p5 + 1
        added_counts = [count - model_counts[0] for count in model_counts[1:]]
        assert added_counts == [neck_count, backbone_count, neck_count + backbone_count]


def test_only_runs_that_use_an_edited_module_become_stale(quick, tmp_path, capsys):
    overrides = [*quick, "model=yolov9t", "backbone=plain", "neck=project", "attention=gate", "loss=l1"]
    overrides += ["head=onebox,tower", "workers=0", "wandb.mode=disabled"]
    module_path = tmp_path / "mine.py"
    original = nadirlab.train(*overrides, config_dir="options")
    original_directories = [run.directory for run in original.runs]

    edit_module(module_path, "+ 30", "+ 20")
    module_path.write_text(module_path.read_text() + "\n\nclass Unrelated(Gate):\n    pass\n")
    plan = run_cli(capsys, "plan", "--json", "-cd", "options", *overrides)
    assert [(run["status"], run["edited"]) for run in plan] == [("stale", ["mine.OneBox"]), ("finished", [])]
    assert plan[0]["seconds"] > plan[1]["seconds"] == 0

    edited = nadirlab.train(*overrides, config_dir="options")
    assert "1 of 2 runs are stale after changes to mine.OneBox" in capsys.readouterr().out
    assert edited.runs[0].directory not in original_directories and edited.runs[1] == original.runs[1]
    table = (original.study_directory / "ablation.md").read_text(encoding="utf-8")
    assert {row["Head"] for row in parse_markdown_table(table)} == {"onebox", "tower"}
    assert "mine.OneBox" in table and original_directories[0].name[-8:] in table

    edit_module(module_path, "+ 20", "+ 30")
    assert nadirlab.train(*overrides, config_dir="options").runs == original.runs
    table = (original.study_directory / "ablation.md").read_text(encoding="utf-8")
    assert table.index(original_directories[0].name[-8:]) < table.index(edited.runs[0].directory.name[-8:])

    edit_module(module_path, "/ 32", "/ 16")
    accepted = nadirlab.train(*overrides, config_dir="options", accept_stale=True)
    assert "accept_stale" in capsys.readouterr().out
    assert [run.directory for run in accepted.runs] == original_directories
    assert [record["accepted"] is not None for record in read_records(original.study_directory)] == [True, True, False]
    copied = nadirlab.train(*overrides, config_dir="options", study="other")
    assert [run.record.fingerprints for run in copied.runs] == [run.record.fingerprints for run in original.runs]


def test_all_invalid_modules_are_reported_before_training(quick, tmp_path):
    expected_messages = {
        "attention: drops_channel": "DropsChannel",
        "attention: unused": "attention.unused",
        "attention: typo": "AttributeError: 'HasTypo' object has no attribute 'missing'",
        "neck: misdeclared": "(2, 32, 12, 16)",
        "loss: reduced": "pair",
        "backbone: plain, head: p2": "P2",
    }
    rows = {f"row{index}": settings for index, settings in enumerate(["attention: gate", *expected_messages])}
    write_experiment(tmp_path / "experiments/invalid.yaml", rows)
    with pytest.raises(ConfigError) as raised:
        nadirlab.train(*quick, experiment="glob(invalid-*)", config_dir="options")
    message = str(raised.value)
    assert [text for text in ("mine.py:", *expected_messages.values()) if text not in message] == []
    assert "invalid-row0" not in message and not (tmp_path / "results/invalid").exists()


def test_failed_runs_are_reported_and_the_sweep_continues(quick, tmp_path, capsys):
    expected_errors = {"divergence": "nan", "exit": "sys.exit", "memory": "out of memory; lower batch"}
    rows = {failure: f"attention: fails, attention.failure: {failure}" for failure in expected_errors} | {
        "baseline": ""
    }
    write_experiment(tmp_path / "experiments/t.yaml", rows)
    options = [*quick, *SMALL_MODEL, "workers=0", "wandb.mode=disabled"]
    with pytest.raises(SweepError, match="3 of 4 runs failed") as raised:
        nadirlab.train(*options, experiment=[f"t-{name}" for name in rows], config_dir="options")
    result, output = raised.value.result, capsys.readouterr()
    assert [run.label for run in result.runs] == ["experiment=t-baseline"]
    assert all((directory / "error.txt").exists() for directory in result.failed_directories)
    records = read_records(result.study_directory)
    assert [record["status"] for record in records] == ["failed"] * 3 + ["finished"]
    for record, expected_error in zip(records, expected_errors.values()):
        assert expected_error in record["error"] and record["error"] in output.err and expected_error in output.out
        assert record["config"]["batch"] == 4
