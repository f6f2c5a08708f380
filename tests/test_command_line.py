import json
import shutil
import site
import statistics
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import NADIRLAB, ROOT, TRAIN, parse_markdown_table, read_records, read_wandb_records, run_command


@pytest.fixture(scope="module")
def installed_command(tmp_path_factory):
    """The command of a new environment that has the wheel. It borrows this one's libraries, but not the checkout."""
    environment_directory = tmp_path_factory.mktemp("an énvironment")
    venv.create(environment_directory, symlinks=sys.platform != "win32")
    scripts, libraries = (
        Path(sysconfig.get_path(key, "venv", {"base": environment_directory})) for key in ("scripts", "purelib")
    )
    run_command(
        [sys.executable, "-m", "hatchling"],
        "build",
        "--target",
        "wheel",
        "--directory",
        environment_directory,
        cwd=ROOT,
    )
    pip = [sys.executable, "-m", "pip", "--python", environment_directory]
    run_command(
        pip, "install", "--no-index", "--no-deps", *environment_directory.glob("*.whl"), cwd=environment_directory
    )
    (libraries / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        location = run_command(
            [scripts / "python", "-c", "import nadirlab; print(nadirlab.__file__)"], cwd=environment_directory
        ).stdout
        assert Path(location.strip()).is_relative_to(libraries)
        yield [scripts / "nadirlab"]


@pytest.fixture(scope="module")
def sweep(installed_command, quick, tiny, tmp_path_factory):
    """From the wheel, in an empty directory, with Windows' encoding for redirected output."""
    directory, data = tmp_path_factory.mktemp("a földer"), tmp_path_factory.mktemp("données (中)") / "tiny"
    arguments = ["-m", *quick, f"data.root={shutil.copytree(tiny, data)}", "epochs=2", "neck=se,none", "seed=0,1"]
    arguments += ["figures=true"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONIOENCODING", "cp1252")
        return directory, arguments, run_command(installed_command, "train", *arguments, cwd=directory)


def test_two_configs_and_two_seeds_give_two_rows(sweep):
    directory, _, process = sweep
    text, records = (
        (directory / "results/tiny/ablation.md").read_text(encoding="utf-8"),
        read_records(directory / "results/tiny"),
    )
    assert text in process.stdout and "report.html" in process.stdout.splitlines()[-1]
    assert process.stdout.count("epoch 2/2") == 4 and process.stderr == ""
    rows = parse_markdown_table(text)
    assert [(row["SE"], row["n"]) for row in rows] == [("", "2"), ("✓", "2")]
    recalls = [100 * record["metrics"]["recall"] for record in records[:2]]
    assert rows[1]["R"] == f"{statistics.mean(recalls):.1f} ± {statistics.stdev(recalls):.1f}"
    assert records[0]["cost"]["params"] - records[2]["cost"]["params"] == (64**2 + 128**2) // 8
    assert all(record["cost"]["fps"] > 0 for record in records)
    assert [path.name for path in directory.iterdir()] == ["results"]


def test_each_job_has_one_offline_wandb_run(sweep):
    study = sweep[0] / "results/tiny"
    expected = {record["name"]: record for record in read_records(study)}
    logs = [
        log for record in expected.values() for log in study.glob(f"wandb/offline-run-*/run-{record['wandb_id']}.wandb")
    ]
    (summary_run,) = {log.parent for log in study.glob("wandb/offline-run-*/*.wandb")} - {log.parent for log in logs}
    table = json.loads(next(summary_run.rglob("ablation*.table.json")).read_bytes())
    assert [dict(zip(table["columns"], line))["neck"] for line in table["data"]] == ["none", "se"]
    assert len(logs) == 4
    groups = {}
    for log in logs:
        messages = list(read_wandb_records(log))
        run = next(message.run for message in messages if message.HasField("run"))
        record = expected.pop(run.display_name)
        config = {item.key: json.loads(item.value_json) for item in run.config.update}
        assert config["seed"] == record["seed"] and config.items() >= record["choices"].items()
        groups.setdefault(run.run_group, []).append(config["neck"])
        assert len(list(log.parent.rglob("*.boxes2D.json"))) >= 3 and list(log.parent.rglob("precision_recall*.json"))

        def parse_items(items):
            return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

        history = [parse_items(message.history.item) for message in messages if message.HasField("history")][:2]
        assert [point["epoch"] for point in history] == [1, 2] and history[0]["loss/box"] > 0
        assert history[-1]["val/map50"] == record["metrics"]["map50"]
        summary = parse_items(item for message in messages for item in message.summary.update)
        assert summary["cost"]["params"] == record["cost"]["params"]
        assert summary["metrics"]["map"] == record["metrics"]["map"]
        assert [message.exit.exit_code for message in messages if message.HasField("exit")] == [0]
    assert sorted(groups.values()) == [["none", "none"], ["se", "se"]]


def test_repeating_a_sweep_trains_nothing_and_report_gives_the_same_table(sweep):
    directory, arguments, _ = sweep
    before, table = read_records(directory / "results/tiny"), directory / "results/tiny/ablation.md"
    page = (table.with_name("report.html")).stat().st_mtime_ns
    assert run_command(TRAIN, *arguments, cwd=directory).stdout.count("already finished") == 4
    assert table.with_name("report.html").stat().st_mtime_ns == page
    assert read_records(directory / "results/tiny") == before
    text = table.read_bytes()
    table.unlink()
    script = "import sys; from nadirlab.cli import main; main(['report', 'results/tiny']); "
    script += "assert not {'torch', 'multiprocessing.popen_spawn_posix'} & set(sys.modules)"
    run_command([sys.executable, "-c", script], cwd=directory)
    assert table.read_bytes() == text


def test_another_table_reuses_a_finished_run(sweep, quick, tmp_path):
    shutil.copytree(sweep[0] / "results", tmp_path / "results")
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments/other.yaml").write_text("rows: {mine: {neck: se}}")
    printed = run_command(TRAIN, *quick, "epochs=2", "experiment=other-mine", cwd=tmp_path).stdout
    assert "epoch 1/" not in printed and parse_markdown_table(printed)[0]["Method"] == "mine"
    assert len(list(tmp_path.glob("results/other/wandb/offline-run-*"))) == 2  # the run and the summary
    (copy,), original = read_records(tmp_path / "results/other"), read_records(tmp_path / "results/tiny")[0]
    assert copy["cost"]["latency_ms"] != original["cost"]["latency_ms"]  # measured again, in its new study
    assert copy["metrics"] == original["metrics"] and original["config"]["row"] is None
    assert (tmp_path / "results/other/runs" / copy["name"] / "model.ckpt").exists()


def test_speed_times_all_rows_and_reports_skipped_ones(sweep, tmp_path):
    study = shutil.copytree(sweep[0] / "results/tiny", tmp_path / "tiny")
    before = read_records(study)
    (study / "report.html").unlink()
    (study / "runs" / before[0]["name"] / "model.ckpt").write_text("damaged")
    assert f"latency not measured: {before[0]['name']}" in run_command(NADIRLAB, "speed", study, cwd=tmp_path).stdout
    changed = [new["cost"]["latency_ms"] != old["cost"]["latency_ms"] for new, old in zip(read_records(study), before)]
    assert changed == [False, False, True, True]


def test_online_without_a_key_logs_offline_instead_of_prompting(quick, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert "logged offline" in run_command(TRAIN, *quick, "wandb.mode=online", cwd=tmp_path).stdout
    assert len(list(tmp_path.glob("results/tiny/wandb/offline-run-*"))) == 2


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("train epoch=3", "did you mean epochs"),
        ("train data=simd", "needs data.root"),
        ("train data.root=.", "add data=custom"),
        ("train devices=3", "must be a multiple"),
        ("train hydra/launcher=joblib hydra.launcher.n_jobs=0", "at least 1"),
        ("train +hydra.sweeper.params.seed=1", "needs hydra/sweeper=optuna"),
        ("speed nowhere", "no finished runs"),
        ("report nowhere", "is not a study"),
        ("trian", "there is no command"),
    ],
)
def test_bad_input_prints_an_error(tmp_path, arguments, reason):
    assert reason in run_command(NADIRLAB, *arguments.split(), cwd=tmp_path, ok=False).stderr
    assert not any(tmp_path.iterdir())


def test_the_wheel_has_the_groups_and_the_papers_rows(installed_command, tmp_path):
    assert "sed_yolo-full" in run_command(installed_command, "train", "--help", cwd=tmp_path).stdout


def test_help_needs_no_torch(tmp_path):
    script = """
import contextlib, sys
from nadirlab.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert not {"torch", "matplotlib", "scipy", "cv2"} & set(sys.modules)
"""
    assert run_command([sys.executable, "-c", script], cwd=tmp_path).stdout.count("usage: nadirlab") == 8


@pytest.mark.slow
def test_report_lists_deviations_from_the_paper(installed_command, real_data, tmp_path):
    small = ["model=yolov9t", "imgsz=64", "epochs=1", "batch=64", "figures=false", f"data.root={real_data / 'simd'}"]
    printed = run_command(installed_command, "train", "experiment=improved_yolov9-se", *small, cwd=tmp_path).stdout
    assert parse_markdown_table(printed)[0]["Reported mAP50"] == "86.6"
    for departure in (
        "model=yolov9t (paper: yolov9c)",
        "412 training and 88 validation images (paper: 4,000 and 1,000)",
        "no test split",
    ):
        assert departure in printed
