"""Submits jobs through submitit, to SLURM or to local processes, and waits for them."""

import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import submitit
from filelock import Timeout

from nadirlab.config.composition import RunSpec
from nadirlab.errors import ConfigError, TrainingError
from nadirlab.serialization import compute_digest
from nadirlab.sweeps.grouping import group_requests
from nadirlab.sweeps.job_runner import JobRunner, RunOutcome
from nadirlab.sweeps.run_request import RunRequest
from nadirlab.sweeps.tasks import Machine
from nadirlab.sweeps.workers import WorkerPool
from nadirlab.training.placement import SINGLE_PROCESS, ProcessPlacement

POLL_SECONDS = 1
DEFAULT_MAX_ARRAY_SIZE = 1001  # slurm.conf(5)
GPU_OPTIONS = ("gpus_per_node", "gpus_per_task", "cpus_per_gpu", "mem_per_gpu")
# AutoExecutor takes these as they are, and every other option with the cluster's name as a prefix.
GENERIC_OPTIONS = (
    "name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node", "stderr_to_stdout",
)  # fmt: skip
CONSTRUCTOR_OPTIONS = ("max_num_timeout", "python")


@dataclass
class _JobFunction(submitit.helpers.Checkpointable):
    """Runs in the submitted process. After a timeout or preemption, submitit calls it again and the runs resume."""

    module_paths: Sequence[str]
    placement: ProcessPlacement = SINGLE_PROCESS
    thread_count: int | None = None
    environment: Mapping[str, str | None] = field(default_factory=dict)  # None unsets a variable

    def __call__(self, requests: Sequence[RunRequest]) -> list[RunOutcome]:
        sys.path += [path for path in self.module_paths if path not in sys.path]
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        with closing(WorkerPool()) as workers:
            return JobRunner(workers, self.placement, self.thread_count).run_job(requests)


class SubmittedJob:
    """A group of runs. Its process prints to a file, so its progress is read from the records."""

    def __init__(self, requests: Sequence[RunRequest]) -> None:
        self.requests = requests
        self.outcomes: list[RunOutcome] = []  # empty until the job has ended
        self.handle: submitit.Job | None = None
        self._statuses = [request.read_status() for request in requests]

    def poll(self) -> None:
        if self.handle is None or self.outcomes:
            return
        if self.handle.done():
            if error := self.handle.exception():
                message = f"job {self.handle.job_id} ended without a result; see {self.handle.paths.stdout}"
                self.outcomes = [_record_job_failure(request, message, str(error)) for request in self.requests]
            else:
                self.outcomes = self.handle.result()
        for index, request in enumerate(self.requests):
            if self._statuses[index] != "finished" and (status := request.read_status()) != self._statuses[index]:
                self._statuses[index] = status
                stream = sys.stderr if status == "failed" else sys.stdout
                print(f"{request.title}: {request.describe_status()}", file=stream, flush=True)


def _record_job_failure(request: RunRequest, message: str, trace: str) -> RunOutcome:
    try:
        with request.get_lock().acquire(blocking=False):
            if request.read_status() == "finished":
                return "finished"
            request.record_stop("failed", message, trace)
            return "failed"
    except Timeout:
        return "locked"


def run_local_jobs(requests: Sequence[RunRequest], machine: Machine, slot_count: int) -> list[SubmittedJob]:
    """submitit's local executor has no queue, so a job is submitted only when a slot is free."""
    jobs = [SubmittedJob(group) for group in group_requests(requests, machine.gpu_count > 0, slot_count)]
    executor = _create_executor("local", requests[0].spec.launcher.options)
    # submitit overwrites this variable, by default with no devices.
    environment = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    unsubmitted_jobs = iter(jobs)
    jobs_by_slot: dict[int, SubmittedJob] = {}

    def fill_slots() -> None:
        for slot_index in range(slot_count):
            is_free = slot_index not in jobs_by_slot or jobs_by_slot[slot_index].outcomes
            if is_free and (job := next(unsubmitted_jobs, None)):
                placement = ProcessPlacement(slot_index, slot_count)
                function = _JobFunction(_get_module_paths(job), placement, machine.thread_count, environment)
                job.handle = executor.submit(function, job.requests)
                jobs_by_slot[slot_index] = job

    _wait_for_jobs(jobs, fill_slots)
    return jobs


def run_slurm_jobs(requests: Sequence[RunRequest]) -> list[SubmittedJob]:
    """All tasks of an array get the same resources, so runs that need different ones go in different arrays."""
    requests_by_options: dict[str, list[RunRequest]] = defaultdict(list)
    for request in requests:
        requests_by_options[compute_digest(get_slurm_options(request.spec))].append(request)
    max_array_size = read_max_array_size()
    all_jobs = []
    for members in requests_by_options.values():
        options = get_slurm_options(members[0].spec)
        jobs = [SubmittedJob(group) for group in group_requests(members, _requests_gpu(options), 1)]
        function = _JobFunction(_get_module_paths(jobs[0]))
        for array in batched(jobs, max_array_size):
            try:
                handles = _create_executor("slurm", options).map_array(function, [job.requests for job in array])
            except RuntimeError as error:
                raise TrainingError(f"cannot submit to SLURM: {error}") from error
            for job, handle in zip(array, handles):
                job.handle = handle
        all_jobs += jobs
    _wait_for_jobs(all_jobs)
    return all_jobs


def get_slurm_options(spec: RunSpec) -> dict[str, Any]:
    """The launcher's options with this run's GPU request."""
    options, config = dict(spec.launcher.options), spec.config
    if config.device == "cpu":
        other_resources = [name for name in (options["gres"] or "").split(",") if name.partition(":")[0] != "gpu"]
        return options | dict.fromkeys(GPU_OPTIONS) | {"gres": ",".join(other_resources) or None}
    # Hydra's own `submitit_slurm` requests no GPU by default, unlike conf/hydra/launcher/slurm.yaml.
    is_overridden = any("hydra.launcher.gpus_per_node" in override for override in spec.overrides)
    if spec.launcher.name == "submitit_slurm" and not is_overridden and not _requests_gpu(options):
        options["gpus_per_node"] = config.devices
    first_index = int(config.device.partition(":")[2] or 0)
    if options["gpus_per_node"] and first_index + config.devices > options["gpus_per_node"]:
        raise ConfigError(
            f"device={config.device} devices={config.devices} does not fit a job with "
            f"hydra.launcher.gpus_per_node={options['gpus_per_node']}; SLURM numbers a job's GPUs from 0"
        )
    return options


def _requests_gpu(options: Mapping[str, Any]) -> bool:
    return bool(options["gpus_per_node"] or options["gpus_per_task"] or "gpu" in (options["gres"] or ""))


def read_max_array_size() -> int:
    """The cluster's limit on the tasks of one array. 0 disables arrays, and submitit submits a single job as such."""
    output = ""
    with suppress(OSError):
        output = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", output)
    return max(min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE), 1)


def _create_executor(cluster: str, options: Mapping[str, Any]) -> submitit.AutoExecutor:
    constructor_arguments, parameters = {}, {}
    for key, value in options.items():
        if key in CONSTRUCTOR_OPTIONS:
            constructor_arguments[f"{cluster}_{key}"] = value
        elif key != "submitit_folder":
            parameters[key if key in GENERIC_OPTIONS else f"{cluster}_{key}"] = value
    executor = submitit.AutoExecutor(options["submitit_folder"], cluster, **constructor_arguments)
    try:
        executor.update_parameters(**parameters)
    except (NameError, ValueError) as error:  # submitit raises NameError for an unknown parameter
        raise ConfigError(f"hydra.launcher: {error}") from error
    return executor


def _get_module_paths(job: SubmittedJob) -> list[str]:
    return [str(directory) for directory in job.requests[0].spec.module_directories]


def _wait_for_jobs(jobs: Sequence[SubmittedJob], submit_more: Callable[[], None] = lambda: None) -> None:
    log_directory = jobs[0].requests[0].spec.launcher.options["submitit_folder"].removesuffix("/%j")
    print(f"Waiting for {len(jobs)} jobs; their logs are in {log_directory}", flush=True)
    while not all(job.outcomes for job in jobs):
        submit_more()
        time.sleep(POLL_SECONDS)
        for job in jobs:
            job.poll()
