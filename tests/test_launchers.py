"""How runs are grouped into jobs, what the jobs request, and when a run is retried."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import compose_spec, get_composer
from sweep_support import SMALL_MODEL, run_tasks_inline

from nadirlab.errors import ConfigError, GpuPathError
from nadirlab.sweeps import submission, tasks
from nadirlab.sweeps.grouping import group_requests
from nadirlab.sweeps.job_runner import JobRunner
from nadirlab.sweeps.launcher import count_slots
from nadirlab.sweeps.run_request import RunRequest
from nadirlab.sweeps.tasks import Machine
from nadirlab.sweeps.workers import WorkerPool

CROP_PIXELS, MOSAIC_PIXELS = 16 * 128**2, 16 * 640**2


def build_requests(overrides, repeat_count=1, batch_pixels=CROP_PIXELS):
    specs = [spec for spec in get_composer().compose_runs(overrides) for _ in range(repeat_count)]
    return [RunRequest(spec, None, Path(f"run{index}"), str(index), batch_pixels) for index, spec in enumerate(specs)]


@pytest.mark.parametrize(
    ("overrides", "repeat_count", "batch_pixels", "has_gpu", "slot_count", "expected_sizes"),
    [
        ([], 12, CROP_PIXELS, True, 1, [6, 6]),
        ([], 9, CROP_PIXELS, True, 4, [2, 2, 2, 3]),
        ([], 5, MOSAIC_PIXELS, True, 1, [1, 2, 2]),
        ([], 3, CROP_PIXELS, False, 1, [1, 1, 1]),
        (["device=cpu"], 3, CROP_PIXELS, True, 1, [1, 1, 1]),
        (["devices=2"], 3, CROP_PIXELS, True, 1, [1, 1, 1]),
        (["concurrent_runs=2"], 4, CROP_PIXELS, False, 1, [2, 2]),
        (["device=cuda:0,cuda:1"], 3, CROP_PIXELS, True, 1, [3, 3]),
    ],
)
def test_groups_hold_every_run_once_in_order(
    overrides, repeat_count, batch_pixels, has_gpu, slot_count, expected_sizes
):
    requests = build_requests(overrides, repeat_count, batch_pixels)
    groups = group_requests(requests, has_gpu, slot_count)
    assert list(map(len, groups)) == expected_sizes
    assert [request for group in groups for request in group] == requests


@pytest.mark.parametrize(
    ("overrides", "gpu_count", "expected_count"),
    [
        ("device=auto", 2, 2),
        ("device=auto", 0, 1),
        ("device=cuda:1", 2, 1),
        ("devices=1,2", 4, 2),
        ("hydra/launcher=basic", 2, 1),
        ("hydra/launcher=joblib", 0, 4),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=3", 2, 3),
        ("hydra/launcher=submitit_local", 2, 2),
        ("hydra/launcher=submitit_local hydra.launcher.gpus_per_node=1", 2, 1),
        ("hydra/launcher=slurm", 2, 1),
    ],
)
def test_slot_count_defaults_to_one_job_per_gpu(overrides, gpu_count, expected_count):
    specs = get_composer().compose_runs(overrides.split()) * 10
    assert count_slots(specs, Machine(8, gpu_count)) == expected_count


@pytest.mark.parametrize(
    ("error", "expected_attempts"),
    [
        (torch.OutOfMemoryError("CUDA"), [False, True]),
        (GpuPathError("the capture failed"), [False, True]),
        (ValueError("torch.OutOfMemoryError in graph_runner.py"), [False]),
    ],
)
def test_gpu_error_is_retried_once_without_graphs(quick, tmp_path, monkeypatch, error, expected_attempts):
    attempts = []

    def fail_training(request, placement, log_prefix):
        attempts.append(placement.saves_memory)
        raise error

    monkeypatch.setattr(tasks, "_run_request", fail_training)
    with run_tasks_inline():
        (request,), _ = tasks.prepare_requests([compose_spec(*quick, *SMALL_MODEL, f"results_dir={tmp_path}")], True)
        assert JobRunner(WorkerPool()).run_job([request]) == ["failed"]
    assert attempts == expected_attempts and request.read_status() == "failed"
    assert str(error) in (request.run_directory / "error.txt").read_text()


@pytest.fixture
def submit_to_fake_slurm(tmp_path, monkeypatch):
    """A function that returns the #SBATCH options of each script that sbatch received."""
    if sys.platform == "win32":
        pytest.skip("shell scripts")
    commands = {
        "srun": "",
        "sbatch": f'cat "$1" >> "{tmp_path}/scripts"; echo "Submitted batch job $$"',
        "scontrol": 'echo "$FAKE_SLURM_CONFIG"',
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(submission, "_wait_for_jobs", lambda jobs: None)

    def submit_runs(overrides, repeat_count=1):
        overrides = ["hydra/launcher=slurm", f"results_dir={tmp_path}", "concurrent_runs=1", *overrides.split()]
        submission.run_slurm_jobs(build_requests(overrides, repeat_count))
        scripts = (tmp_path / "scripts").read_text().split("#!/bin/bash")[1:]
        return [dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", script)) for script in scripts]

    return submit_runs


@pytest.mark.parametrize(
    ("overrides", "option", "expected_values"),
    [
        ("devices=1,4", "gpus-per-node", ["1", "4"]),
        ("device=cpu,cuda", "gpus-per-node", [None, "1"]),
        ("hydra/launcher=submitit_slurm devices=2", "gpus-per-node", ["2"]),
        ("hydra.launcher.gpus_per_node=null", "gpus-per-node", [None]),
        ("device=cpu,auto hydra.launcher.gres='gpu:a100:1,tmp:9'", "gres", ["tmp:9", "gpu:a100:1,tmp:9"]),
        ("hydra.launcher.partition=long", "partition", ["long"]),
    ],
)
def test_slurm_job_requests_its_own_resources(submit_to_fake_slurm, overrides, option, expected_values):
    assert [script.get(option) for script in submit_to_fake_slurm(overrides)] == expected_values


def test_slurm_refuses_a_device_index_outside_the_allocation(submit_to_fake_slurm):
    with pytest.raises(ConfigError, match="device=cuda:1"):
        submit_to_fake_slurm("device=cuda:1")


@pytest.mark.parametrize(
    ("slurm_config", "run_count", "expected_arrays"),
    [
        ("", 1003, ["0-1000%256", "0-1%2"]),
        ("MaxArraySize            = 3", 5, ["0-2%3", "0-1%2"]),
        ("MaxArraySize = 9\nSchedulerParameters = bf_window=1,max_array_tasks=2", 3, ["0-1%2", None]),
        ("MaxArraySize            = 0", 2, [None, None]),
    ],
)
def test_slurm_arrays_respect_the_size_limit(
    submit_to_fake_slurm, monkeypatch, slurm_config, run_count, expected_arrays
):
    monkeypatch.setenv("FAKE_SLURM_CONFIG", slurm_config)
    assert [script.get("array") for script in submit_to_fake_slurm("", run_count)] == expected_arrays


@pytest.mark.parametrize("visible_devices", [None, "GPU-1a,GPU-2b"])
def test_local_jobs_see_the_gpus_and_wait_for_a_slot(monkeypatch, visible_devices):
    active_slots, observations = [], []

    def observe_job(runner, requests):
        observations.append((os.environ.get("CUDA_VISIBLE_DEVICES"), runner.placement.slot_index, len(active_slots)))
        return ["finished"]

    def submit_job(function, requests):
        active_slots.append(function.placement.slot_index)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as submitit does
        outcomes = function(requests)

        def collect_result():
            active_slots.remove(function.placement.slot_index)
            return outcomes

        return SimpleNamespace(done=lambda: True, exception=lambda: None, result=collect_result)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(JobRunner, "run_job", observe_job)
    monkeypatch.setattr(submission, "_create_executor", lambda *arguments: SimpleNamespace(submit=submit_job))
    monkeypatch.setattr(submission, "POLL_SECONDS", 0)
    submission.run_local_jobs(
        build_requests(["hydra/launcher=submitit_local", "concurrent_runs=1"], 4), Machine(8, 2), 2
    )
    assert observations == [(visible_devices, 0, 1), (visible_devices, 1, 2)] * 2
