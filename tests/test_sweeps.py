"""A sweep gives the same runs however it is interrupted and whichever launcher runs it."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from support import (
    ROOT,
    TRAIN,
    assert_same_runs,
    load_state_dict,
    parse_markdown_table,
    read_records,
    run_cli,
    run_command,
    train_run,
)
from sweep_support import SMALL_MODEL, run_tasks_inline, skip_latency, use_one_thread

import nadirlab
from nadirlab.data.synthetic import write_demo
from nadirlab.sweeps.results import SweepError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="POSIX signals and limits")
STUDY = "results/tiny"
MODULE_DIRECTORY = str(ROOT / "tests")
NO_WANDB = "wandb.mode=disabled"
RECIPES = ("yolov5", "default")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    with use_one_thread():
        yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_latency(tmp_path):
    with skip_latency(tmp_path):
        yield


@pytest.fixture(scope="module")
def stateful_overrides(quick):
    """With dropout, a loss that has state, and gradients that accumulate across epoch boundaries."""
    modules = ["+attention._target_=own_modules.Noisy", "loss=wiou", "neck=se"]
    recipe = ["recipe.nominal_batch=12", "recipe.warmup_steps=0", "recipe.warmup_epochs=0"]
    return [*quick, *SMALL_MODEL, "epochs=6", "workers=1", *modules, *recipe]


@pytest.fixture(scope="module")
def overrides(stateful_overrides):
    return [*stateful_overrides, f"recipe={','.join(RECIPES)}"]


@pytest.fixture(scope="module")
def reference_study(stateful_overrides, tmp_path_factory):
    """The same runs, trained without a sweep."""
    results_directory = tmp_path_factory.mktemp("reference")
    for recipe in RECIPES:
        _, run_directory = train_run(results_directory, *stateful_overrides, f"recipe={recipe}")
        (run_directory / "resume.ckpt").unlink()
    return results_directory / "tiny"


def start_sweep(*overrides):
    return subprocess.Popen(
        [*TRAIN, "-m", "-cd", MODULE_DIRECTORY, *overrides],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores SIGINT
    )


def run_sweep_command(*overrides, ok=True):
    return run_command(TRAIN, "-m", "-cd", MODULE_DIRECTORY, *overrides, cwd=".", ok=ok)


def read_until(process, *texts):
    output = ""
    for text in texts:
        while text not in (line := process.stdout.readline()):
            assert line, f"the sweep ended before printing {text!r}:\n{output}"
            output += line


def stop_sweep(process, send_signal, signal_number):
    """Also asserts that no process outlives the sweep."""
    children = psutil.Process(process.pid).children(recursive=True)
    send_signal(process.pid, signal_number)
    output, _ = process.communicate(timeout=60)
    assert "Traceback" not in output, output
    deadline = time.monotonic() + 10
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_statuses(directory):
    return [record["status"] for record in read_records(directory / STUDY)]


def write_failing_experiment(directory, failure):
    (directory / "experiments").mkdir()
    row = f"{{attention._target_: own_modules.FailsAtSecondStep, attention.failure: {failure}}}"
    (directory / "experiments/tiny.yaml").write_text(f"rows: {{failing: {row}, baseline: {{}}}}")
    return "experiment=tiny-failing,tiny-baseline"


def test_sweep_resumes_to_identical_weights_after_each_signal(overrides, reference_study, tmp_path, no_latency):
    stops = [
        (["[1/2]", "epoch 2/"], os.kill, signal.SIGTERM, 143, ["interrupted"]),
        (["resumed after", "[2/2]", "epoch 2/"], os.kill, signal.SIGKILL, -9, ["finished", "running"]),
    ]
    for texts, send_signal, signal_number, exit_status, expected_statuses in stops:
        with start_sweep(*overrides) as process:
            read_until(process, *texts)
            stop_sweep(process, send_signal, signal_number)
        assert process.returncode == exit_status
        assert read_statuses(tmp_path) == expected_statuses
    output = run_sweep_command(*overrides).stdout
    assert output.count("already finished") == 1 and "resumed after" in output and "epoch 1/" not in output
    assert_same_runs(tmp_path / STUDY, reference_study)
    assert len(list(tmp_path.glob(f"{STUDY}/wandb/offline-run-*"))) == 3  # with the summary
    assert not list(tmp_path.rglob("resume.ckpt"))


@pytest.mark.slow
def test_full_disk_fails_the_run_and_keeps_its_checkpoint(overrides, reference_study, tmp_path, no_latency):
    with start_sweep(*overrides, NO_WANDB) as process:
        read_until(process, "[1/2]", "epoch 2/")
        for child in psutil.Process(process.pid).children():
            child.rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
        output, _ = process.communicate()
    assert process.returncode == 1 and "FAILED: [Errno 27] File too large" in output
    assert read_statuses(tmp_path) == ["failed", "finished"]
    run_directory = next(tmp_path.rglob("resume.ckpt")).parent
    renamed_directory = run_directory.rename(run_directory.with_name("my run"))
    assert "resumed after" in run_sweep_command(*overrides, NO_WANDB).stdout
    renamed_directory.rename(run_directory)
    shutil.rmtree(run_directory / ".outputs")  # the hash of error.txt
    assert_same_runs(tmp_path / STUDY, reference_study)


def test_two_shells_train_each_run_once(overrides, reference_study, tmp_path):
    with start_sweep(*overrides, NO_WANDB) as first, start_sweep(*overrides, NO_WANDB) as second:
        outputs = [first.communicate()[0], second.communicate()[0]]
    assert first.returncode == second.returncode == 0, outputs
    assert sum(output.count("epoch 1/") for output in outputs) == 2
    assert sum(output.count("Measuring the latency") for output in outputs) == 1
    assert all(record["cost"]["fps"] > 0 for record in read_records(tmp_path / STUDY))
    assert_same_runs(tmp_path / STUDY, reference_study)


@pytest.mark.slow
def test_parallel_sweep_resumes_after_ctrl_c_from_an_unguarded_script(overrides, reference_study, tmp_path, no_latency):
    overrides = [*overrides, NO_WANDB, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    with start_sweep(*overrides) as process:
        read_until(process, "epoch 2/")
        stop_sweep(process, os.killpg, signal.SIGINT)
    assert process.returncode == 130
    assert read_statuses(tmp_path) == ["interrupted"] * 2
    (tmp_path / "script.py").write_text(
        "import nadirlab\n"
        "print('script started')\n"
        f"result = nadirlab.train(*{overrides}, config_dir={MODULE_DIRECTORY!r})\n"
        "print([run.label for run in result.runs])\n"
    )
    output = run_command([sys.executable, "script.py"], cwd=tmp_path).stdout
    assert output.count("script started") == 1 and "resumed after" in output
    assert output.endswith("['recipe=yolov5', 'recipe=default']\n")
    assert_same_runs(tmp_path / STUDY, reference_study)


@pytest.mark.slow
def test_submitit_local_gives_identical_runs(overrides, reference_study, tmp_path, no_latency):
    output = run_sweep_command(*overrides, NO_WANDB, "hydra/launcher=submitit_local").stdout
    assert output.count(", mAP50-95 ") >= 2
    assert_same_runs(tmp_path / STUDY, reference_study)


def test_concurrent_runs_resume_and_match_runs_trained_alone(overrides, reference_study, tmp_path, no_latency):
    overrides = [*overrides, "concurrent_runs=2"]
    with start_sweep(*overrides) as process:
        read_until(process, "epoch 3/")
        stop_sweep(process, os.kill, signal.SIGKILL)
    assert read_statuses(tmp_path) == ["running"] * 2
    assert "resumed after" in run_sweep_command(*overrides).stdout
    assert_same_runs(tmp_path / STUDY, reference_study)
    assert len(list(tmp_path.glob(f"{STUDY}/wandb/offline-run-*"))) == 3  # with the summary


def test_failure_of_one_concurrent_run_leaves_the_other_finished(quick, tmp_path, no_latency, capsys):
    experiment = write_failing_experiment(tmp_path, "divergence")
    with run_tasks_inline(), pytest.raises(SweepError, match="1 of 2 runs failed"):
        nadirlab.train(*quick, *SMALL_MODEL, NO_WANDB, experiment, concurrent_runs=2, batch=2, workers=0)
    assert "retried alone" in capsys.readouterr().err
    assert read_statuses(tmp_path) == ["failed", "finished"]


@pytest.mark.parametrize(
    "launch_overrides",
    [
        [],
        pytest.param(["concurrent_runs=2"], marks=pytest.mark.slow),
        pytest.param(["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], marks=pytest.mark.slow),
    ],
)
def test_crashed_run_fails_and_the_sweep_continues(quick, tmp_path, no_latency, launch_overrides):
    experiment = write_failing_experiment(tmp_path, "crash")
    options = [*quick, *SMALL_MODEL, NO_WANDB, "batch=2", "workers=1", *launch_overrides]
    result = run_sweep_command(*options, experiment, ok=False)
    assert "FAILED: the worker process was killed by signal 6" in result.stderr
    assert "1 of 2 runs failed" in result.stderr
    assert read_statuses(tmp_path) == ["failed", "finished"]


@pytest.mark.slow
def test_parallel_jobs_divide_the_threads(quick, tmp_path, no_latency, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    result = nadirlab.train(*quick, *SMALL_MODEL, NO_WANDB, "hydra/launcher=joblib", seed=[0, 1])
    assert [run.record.environment.threads for run in result.runs] == [1, 1]


@pytest.mark.slow  # test_lightning.py has the quick check
def test_ddp_evaluates_each_image_once(tmp_path, no_latency, capsys):
    write_demo(tmp_path / "tiny", {"train": 7, "val": 5})
    options = ["data=custom", "data.root=tiny", *SMALL_MODEL, NO_WANDB, "figures=false"]
    options += ["imgsz=96", "epochs=2", "batch=6", "devices=2", "workers=1"]
    (run,) = nadirlab.train(*options).runs
    saved = np.load(run.directory / "predictions.npz")
    assert run.record.training.steps == 4
    assert len(set(saved["names"])) == len(saved["names"]) == 5 and set(saved["images"]) == set(range(5))
    assert len(saved["truth_boxes"]) == run.record.data.splits["val"].boxes
    metrics = run_cli(capsys, "evaluate", "tiny", "--run", run.directory, "--json", "-o", "detections.json")
    assert metrics["map50"] == pytest.approx(run.metrics.map50, abs=1e-6)
    assert len(json.loads((tmp_path / "detections.json").read_text())) == pytest.approx(len(saved["boxes"]), abs=5)
    with run_tasks_inline():
        assert nadirlab.train(*options).runs == [run]


def test_ddp_step_equals_single_process_step(quick, no_latency):
    """With a detector that has no batch norm, and a loss that is a mean over images."""
    model = ["model._target_=own_modules.BandMeanDetector", "~model.widths", "~model.depths", "~model.neck_depth"]
    recipe = [
        "recipe=yolov5",
        "recipe.nominal_batch=0",
        "recipe.select=last",
        "recipe.warmup_steps=0",
        "recipe.clip=1e9",
    ]
    single_run, ddp_run = nadirlab.train(*quick, *model, *recipe, NO_WANDB, batch=2, devices=[1, 2]).runs
    expected_weights = load_state_dict(single_run.directory)
    assert expected_weights["means"].abs().min() > 1e-3
    torch.testing.assert_close(load_state_dict(ddp_run.directory), expected_weights)


@pytest.mark.slow
def test_twenty_random_kills_do_not_change_the_results(overrides, tmp_path, no_latency):
    overrides, rng = [*overrides, "epochs=160"], random.Random(0)
    expected_output = run_sweep_command(*overrides, "results_dir=uninterrupted").stdout
    for _ in range(20):
        with start_sweep(*overrides) as process:
            read_until(process, rng.choice(["train images", "epoch", "epoch"]))
            time.sleep(rng.uniform(0, 2))
            rng.choice([os.kill, os.killpg])(process.pid, rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            process.communicate()
        assert process.returncode != 0 and "failed" not in read_statuses(tmp_path)
    output = run_sweep_command(*overrides).stdout
    assert_same_runs(tmp_path / STUDY, tmp_path / "uninterrupted/tiny")
    for row, expected_row in zip(parse_markdown_table(output), parse_markdown_table(expected_output), strict=True):
        assert row["mAP50"] == expected_row["mAP50"]
