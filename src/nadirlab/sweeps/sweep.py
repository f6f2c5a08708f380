"""Runs a sweep: reuses finished runs, trains the rest, and writes each study's report."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from nadirlab.config.composition import RunSpec
from nadirlab.config.schema import Config
from nadirlab.report.study import prepare_study
from nadirlab.runs.code_versions import save_code_hashes
from nadirlab.runs.layout import CHECKPOINT_FILE, TRACEBACK_FILE
from nadirlab.runs.storage import load_finished_run
from nadirlab.sweeps import tasks
from nadirlab.sweeps.latency import measure_study_latency
from nadirlab.sweeps.launcher import count_slots, launch_runs
from nadirlab.sweeps.report_builder import build_report
from nadirlab.sweeps.results import RunResult, SweepError, SweepResult
from nadirlab.sweeps.run_cache import CacheStatus, find_cached_runs, reuse_run
from nadirlab.sweeps.run_request import RunRequest, count_active_runs, is_locked
from nadirlab.sweeps.wandb_summary import log_reused_run, log_study_tables
from nadirlab.sweeps.workers import WorkerError, WorkerPool
from nadirlab.training.wandb_run import report_wandb_errors

MAX_LISTED_NAMES = 4


def run_sweep(specs: Sequence[RunSpec], overwrite: bool = False) -> SweepResult:
    """If a run fails, raises `SweepError` after the other runs and the report are done."""
    failed_trials: list[Path] = []
    with closing(Sweep()) as sweep:
        if specs[0].tuning:
            from nadirlab.sweeps.tuning import tune_rows  # Optuna is slow to import

            specs, failed_trials = tune_rows(specs, sweep, overwrite)
        if specs[0].has_auto_seed:
            from nadirlab.sweeps.auto_seed import train_until_resolved  # SciPy is slow to import

            train_until_resolved(specs, sweep.train_round)
        else:
            sweep.train_round(specs)
        result = sweep.publish_studies(overwrite)
    result = replace(result, failed_directories=[*result.failed_directories, *failed_trials])
    if failed := result.failed_directories:
        message = f"{len(failed)} of {len(failed) + len(result.runs)} runs failed; see {failed[0] / TRACEBACK_FILE}"
        raise SweepError(message, result)
    return result


class Sweep:
    """Any number of rounds, each of which can depend on the results so far, and then one report."""

    def __init__(self) -> None:
        self._workers = WorkerPool()
        self._requests: list[RunRequest] = []  # of all rounds
        self._has_gpu = False

    def train_round(self, specs: Sequence[RunSpec]) -> SweepResult:
        """Returns the results of `specs` alone."""
        requests = self.train_unpublished(specs)
        self._requests += requests
        return _collect_results(requests)

    def prepare_requests(self, specs: Sequence[RunSpec]) -> tuple[list[RunRequest], tasks.Machine]:
        """Check `specs` without training them."""
        try:
            return self._workers.call(tasks.prepare_requests, specs, specs[0].launcher.is_local)
        except WorkerError as error:
            raise error.error_type(str(error)) from None

    def train_unpublished(self, specs: Sequence[RunSpec]) -> list[RunRequest]:
        """Train runs that `publish_studies` leaves out. Returns a request for each spec."""
        requests, machine = self.prepare_requests(specs)
        statuses = find_cached_runs(requests)
        requests = [replace(request, run_directory=status.run_directory) for request, status in zip(requests, statuses)]
        self._has_gpu = machine.gpu_count > 0
        pending = _reuse_finished_runs(requests, statuses)
        for study_directory, study_requests in _group_by_study(requests).items():
            config = study_requests[-1].spec.config
            prepare_study(study_directory, config.baseline, config.margin)
            save_code_hashes(study_directory, (request.record for request in study_requests))
        # From all specs, so that a resumed run gets the same thread count, and so the same weights.
        slot_count = count_slots(specs, machine)
        while pending:
            pending = _wait_for_other_processes(self._train_unlocked(pending, machine, slot_count))
        return requests

    def publish_studies(self, overwrite: bool = False) -> SweepResult:
        """Measure latency, write the report and log the tables of each study. Returns the results of all rounds.

        `overwrite` replaces the report files that the user edited.
        """
        for study_directory, requests in _group_by_study(self._requests).items():
            config = requests[-1].spec.config
            if requests[-1].spec.launcher.is_local and not count_active_runs(study_directory.parent):
                self._measure_latency(study_directory, config, [request.run_directory.name for request in requests])
            else:
                print(f"To measure latency, run `nadirlab speed {shlex.quote(str(study_directory))}` on an idle device")
            sections = build_report(study_directory, self._workers, config.figures, False, overwrite=overwrite)
            for request in requests:
                with report_wandb_errors():
                    log_reused_run(request)
            with report_wandb_errors():
                log_study_tables(study_directory, config, sections)
        return _collect_results(self._requests)

    def close(self) -> None:
        self._workers.close()

    def _train_unlocked(
        self, requests: Sequence[RunRequest], machine: tasks.Machine, slot_count: int
    ) -> list[RunRequest]:
        """Returns the requests that another process has locked."""
        locked, unlocked = [], []
        for request in requests:
            if is_locked(request.get_lock()):
                locked.append(request)
            else:
                unlocked.append(request)
        try:
            outcomes = launch_runs(unlocked, machine, slot_count, self._workers) if unlocked else []
        except (KeyboardInterrupt, SystemExit):
            print("Interrupted. Repeat the command to resume.", file=sys.stderr, flush=True)
            raise
        return locked + [request for request, outcome in zip(unlocked, outcomes) if outcome == "locked"]

    def _measure_latency(self, study_directory: Path, config: Config, run_names: Sequence[str]) -> None:
        # CPU latency is measured in a process that has not trained. CUDA graph replays do not depend on that.
        if not self._has_gpu or config.device == "cpu":
            self._workers.close()
        try:
            measure_study_latency(study_directory, config.device, self._workers, run_names)
        except WorkerError as error:
            print(f"The latency could not be measured: {error}", file=sys.stderr, flush=True)


def _group_by_study(requests: Sequence[RunRequest]) -> dict[Path, list[RunRequest]]:
    groups: dict[Path, list[RunRequest]] = {}
    for request in requests:
        groups.setdefault(request.study_directory, []).append(request)
    return groups


def _reuse_finished_runs(requests: Sequence[RunRequest], statuses: Sequence[CacheStatus]) -> list[RunRequest]:
    """Returns the requests that remain to be trained."""
    pending = []
    for request, status in zip(requests, statuses):
        if status.source:
            with request.get_lock():
                reuse_run(request, status.source)
            continue
        pending.append(request)
        if status.has_damaged_checkpoint:
            print(f"{request.run_directory / CHECKPOINT_FILE} is missing or truncated; retraining the run", flush=True)
    if stale_statuses := [status for status in statuses if status.state == "stale"]:
        names = sorted(set().union(*(status.edited_names for status in stale_statuses)))
        listed_names = ", ".join(names[:MAX_LISTED_NAMES])
        if len(names) > MAX_LISTED_NAMES:
            listed_names += f" and {len(names) - MAX_LISTED_NAMES} more"
        print(
            f"{len(stale_statuses)} of {len(requests)} runs are stale after changes to {listed_names}. They will be "
            "retrained, and the old runs kept. To reuse the old runs instead, stop now and add accept_stale=true.",
            flush=True,
        )
    return pending


def _wait_for_other_processes(requests: Sequence[RunRequest]) -> list[RunRequest]:
    """Returns the requests that those processes left unfinished."""
    unfinished = []
    for request in requests:
        print(f"{request.title}\n  waiting for the process that is training this run", flush=True)
        with request.get_lock():
            status = request.read_status()
        if status in ("finished", "failed"):
            print(f"  {request.describe_status()}", flush=True)
        else:
            unfinished.append(request)
    return unfinished


def _collect_results(requests: Sequence[RunRequest]) -> SweepResult:
    runs, failed_directories = [], []
    for directory, request in {request.run_directory.absolute(): request for request in requests}.items():
        if request.read_status() == "finished":
            runs.append(RunResult(directory, request.spec.label, load_finished_run(directory)))
        else:
            failed_directories.append(directory)
    return SweepResult(runs, failed_directories, [directory.absolute() for directory in _group_by_study(requests)])
