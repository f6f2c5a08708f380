"""Runs a sweep's jobs as `hydra/launcher` specifies: in sequence, in parallel, or through submitit."""

import multiprocessing
from collections.abc import Sequence
from queue import SimpleQueue

import joblib

from nadirlab.config.composition import RunSpec
from nadirlab.errors import TrainingError
from nadirlab.sweeps.grouping import group_requests
from nadirlab.sweeps.job_runner import JobRunner, RunOutcome
from nadirlab.sweeps.run_request import RunRequest
from nadirlab.sweeps.tasks import Machine
from nadirlab.sweeps.workers import WorkerPool
from nadirlab.training.placement import ProcessPlacement

MAX_DEFAULT_CPU_JOBS = 4  # each needs a gigabyte or more


def count_slots(specs: Sequence[RunSpec], machine: Machine) -> int:
    """The number of jobs that run in parallel on this machine: by default, one for each GPU."""
    launcher = specs[0].launcher
    devices_per_job = max(spec.config.devices for spec in specs)
    if launcher.kind == "slurm":
        return 1
    if launcher.kind == "basic":
        can_use_any_gpu = all(spec.config.device in ("auto", "cuda") for spec in specs)
        device_count = machine.gpu_count if can_use_any_gpu and not launcher.is_explicit else 1
    elif (job_count := launcher.options.get("n_jobs", -1)) > 0:
        return min(job_count, len(specs))
    elif not machine.gpu_count or all(spec.config.device == "cpu" for spec in specs):
        device_count = min(machine.thread_count, MAX_DEFAULT_CPU_JOBS)
    else:
        device_count = min(machine.gpu_count, launcher.options.get("gpus_per_node") or machine.gpu_count)
    return min(max(device_count // devices_per_job, 1), len(specs))


def launch_runs(
    requests: Sequence[RunRequest], machine: Machine, slot_count: int, workers: WorkerPool
) -> list[RunOutcome]:
    """The outcome of each request. `workers` serves the first slot, and stays open if it is the only one."""
    kind = requests[0].spec.launcher.kind
    if kind in ("basic", "joblib"):
        groups = group_requests(requests, machine.gpu_count > 0, slot_count)
        group_outcomes = _run_jobs(groups, machine, slot_count, workers)
    else:
        from nadirlab.sweeps import submission

        workers.close()
        if kind == "slurm":
            jobs = submission.run_slurm_jobs(requests)
        else:
            jobs = submission.run_local_jobs(requests, machine, slot_count)
        groups = [list(job.requests) for job in jobs]
        group_outcomes = [job.outcomes for job in jobs]
    outcomes_by_counter: dict[str, RunOutcome] = {}
    for group, outcomes in zip(groups, group_outcomes):
        outcomes_by_counter |= {request.counter: outcome for request, outcome in zip(group, outcomes)}
    return [outcomes_by_counter[request.counter] for request in requests]


def _run_jobs(
    groups: Sequence[Sequence[RunRequest]], machine: Machine, slot_count: int, workers: WorkerPool
) -> list[list[RunOutcome]]:
    """Each slot is a thread that holds the locks and waits, and a worker process that trains."""
    if slot_count == 1:
        runner = JobRunner(workers, thread_count=machine.thread_count)
        return [runner.run_job(group) for group in groups]
    pools = [workers, *(WorkerPool() for _ in range(slot_count - 1))]
    idle_runners: SimpleQueue[JobRunner] = SimpleQueue()
    for index, pool in enumerate(pools):
        idle_runners.put(JobRunner(pool, ProcessPlacement(index, slot_count), machine.thread_count))

    def run_in_idle_slot(group: Sequence[RunRequest]) -> list[RunOutcome]:
        runner = idle_runners.get()
        try:
            return runner.run_job(group)
        finally:
            idle_runners.put(runner)

    options = groups[0][0].spec.launcher.options
    joblib_options = {key: options[key] for key in ("verbose", "timeout", "pre_dispatch") if key in options}
    parallel = joblib.Parallel(slot_count, backend="threading", batch_size=1, **joblib_options)
    try:
        return parallel(joblib.delayed(run_in_idle_slot)(group) for group in groups)
    except BaseException as error:
        for pool in pools:
            pool.cancel()
        for _ in pools:
            idle_runners.get()  # waits until the slot's job has recorded the interruption
        if isinstance(error, TimeoutError | multiprocessing.TimeoutError):
            raise TrainingError(f"a job exceeded hydra.launcher.timeout={options.get('timeout')} seconds") from error
        raise
    finally:
        for pool in pools:
            pool.close()  # an idle worker would hold its GPU, and has only its share of the threads
