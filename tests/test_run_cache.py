"""The Python API, the reuse of finished runs, and the files in a run directory."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from support import get_composer, load_state_dict, read_wandb_records
from sweep_support import SMALL_MODEL, run_tasks_inline, skip_latency

import nadirlab
from nadirlab.errors import ConfigError
from nadirlab.sweeps import sweep
from nadirlab.sweeps.api import format_override
from nadirlab.sweeps.run_files import has_complete_checkpoint, remove_failure_files, save_traceback

USER_FILES = {"notes.txt": "notes", ".20270101-notes": "hidden", "error.txt": "my errors", "exports/model.onnx": "onnx"}


@pytest.fixture(scope="module")
def options(quick):
    return [*quick, *SMALL_MODEL, "workers=0", "wandb.mode=disabled"]


@pytest.fixture(scope="module")
def original_run(options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    with run_tasks_inline(), skip_latency(directory):
        (run,) = nadirlab.train(*options, results_dir=directory / "results").runs
    return run


@pytest.fixture
def run_directory(original_run, tmp_path, monkeypatch):
    """A copy of `original_run` in the working directory's results."""
    shutil.copytree(original_run.directory.parents[1], tmp_path / "results/tiny")
    monkeypatch.chdir(tmp_path)
    with run_tasks_inline(), skip_latency(tmp_path):
        yield tmp_path / "results/tiny/runs" / original_run.directory.name


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def assert_files_unchanged(directory, contents):
    assert {name: (directory / name).read_text() for name in contents} == contents


def test_train_returns_reused_and_new_runs(options, original_run, run_directory):
    result = nadirlab.train(*options, seed=range(2))
    assert result.study_directory == run_directory.parents[1]
    assert [run.label for run in result.runs] == ["seed=0", "seed=1"]
    assert (result.runs[0].directory, result.runs[0].record.started) == (run_directory, original_run.record.started)
    assert result.runs[1].metrics.protocol == "coco" and not result.failed_directories


def test_rounds_return_their_own_runs_and_share_one_report(options, run_directory):
    with closing(sweep.Sweep()) as rounds:
        for seeds, expected_seeds in (("0", [0]), ("0,1", [0, 1]), ("1", [1])):
            result = rounds.train_round(get_composer().compose_runs([*options, f"seed={seeds}"]))
            assert [run.record.seed for run in result.runs] == expected_seeds
        assert [run.record.seed for run in rounds.publish_studies().runs] == [0, 1]


def test_preflight_error_keeps_its_type(options, run_directory):
    with pytest.raises(ConfigError, match="baseline"):
        nadirlab.train(*options, baseline={"neck": "se"})


@pytest.mark.parametrize(
    ("keyword", "value", "key", "expected_values"),
    [
        ("recipe__lr", 1e-05, "recipe.lr", [1e-05]),
        ("figures", False, "figures", [False]),
        ("seed", "0,1", "seed", [0, 1]),
        ("weights", [None, "null", Path("a, é.pt")], "weights", [None, "null", "a, é.pt"]),
        ("data__classes", ["a b", "7", "true"], "data.classes", [["a b", "7", "true"]]),
        ("baseline", {"neck": "se"}, "baseline.neck", ["se"]),
        ("loss", ("giou", "iou"), "loss._target_", ["nadirlab.losses.giou", "nadirlab.losses.iou"]),
    ],
)
def test_keyword_reaches_the_config(keyword, value, key, expected_values):
    specs = get_composer().compose_runs([format_override(keyword, value)])
    assert [spec.config.flatten_keys()[key] for spec in specs] == expected_values


def test_truncated_checkpoint_is_detected_at_any_length(original_run, tmp_path):
    content = (original_run.directory / "model.ckpt").read_bytes()
    assert has_complete_checkpoint(original_run.directory) and not has_complete_checkpoint(tmp_path)
    for length in (0, 3, len(content) // 2, len(content) - 100, len(content) - 1):
        (tmp_path / "model.ckpt").write_bytes(content[:length])
        assert not has_complete_checkpoint(tmp_path)


def test_run_with_truncated_checkpoint_is_retrained_without_losing_files(options, original_run, run_directory):
    run_directory = run_directory.rename(run_directory.with_name("renamed"))
    replaced_files = {"model.ckpt": "PK", "predictions.jpg": "annotated by the user"}
    write_files(run_directory, USER_FILES | replaced_files)
    (run,) = nadirlab.train(*options).runs
    assert run.directory == run_directory
    torch.testing.assert_close(load_state_dict(run_directory), load_state_dict(original_run.directory), atol=0, rtol=0)
    assert_files_unchanged(run_directory, USER_FILES)
    assert_files_unchanged(run_directory / "previous-1", replaced_files)


def test_missing_checkpoint_is_restored_from_another_study(options, run_directory, capsys):
    (copied_run,) = nadirlab.train(*options, study="other").runs
    (run_directory / "model.ckpt").unlink()
    write_files(run_directory, {"batch.jpg": "annotated by the user"})
    nadirlab.train(*options)
    assert capsys.readouterr().out.count("already finished") == 2
    assert (run_directory / "model.ckpt").read_bytes() == (copied_run.directory / "model.ckpt").read_bytes()
    assert [path.name for path in (run_directory / "previous-1").iterdir()] == ["batch.jpg"]


def test_reuse_deletes_only_nadirlabs_temporary_files(options, run_directory):
    user_files = USER_FILES | {"resume.ckpt": "a copy that the user kept"}
    write_files(run_directory, user_files | {".0123abcd-run.json": "{"})
    nadirlab.train(*options)
    assert_files_unchanged(run_directory, user_files)
    assert not (run_directory / ".0123abcd-run.json").exists()


def test_traceback_is_deleted_unless_the_user_edited_it(tmp_path, capsys):
    save_traceback(tmp_path, "first trace")
    remove_failure_files(tmp_path)
    assert not (tmp_path / "error.txt").exists()
    (tmp_path / "error.txt").write_text("first trace, with a note")
    remove_failure_files(tmp_path)
    save_traceback(tmp_path, "second trace")
    assert (tmp_path / "error.txt").read_text() == "first trace, with a note"
    assert "second trace" in capsys.readouterr().err


def test_wandb_error_does_not_end_the_sweep(options, run_directory, monkeypatch, capsys):
    def raise_service_error(*arguments):
        raise RuntimeError("the service is unavailable")

    monkeypatch.setattr(sweep, "log_study_tables", raise_service_error)
    assert len(nadirlab.train(*options, study=["tiny", "other"]).study_directories) == 2
    assert capsys.readouterr().err.count("the service is unavailable") == 2


def test_copied_run_is_logged_once_to_the_new_study(options, original_run, run_directory):
    for _ in range(2):
        result = nadirlab.train(*options, study="other", wandb__mode="offline")
    wandb_id = result.runs[0].record.wandb_id
    assert wandb_id not in (None, original_run.record.wandb_id)
    assert len(list(result.study_directory.glob("wandb/offline-run-*"))) == 2  # with the summary
    (log_path,) = result.study_directory.glob(f"wandb/offline-run-*/run-{wandb_id}.wandb")
    messages = list(read_wandb_records(log_path))
    run_message = next(message.run for message in messages if message.HasField("run"))
    assert {item.key: json.loads(item.value_json) for item in run_message.config.update}["study"] == "other"
    assert sum(message.HasField("history") for message in messages) == 1  # one epoch
