"""Runs one job: acquires the locks of its runs, trains them, and records how each ended."""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import Timeout

from nadirlab.errors import DataError
from nadirlab.report.writer import write_ablation
from nadirlab.sweeps import tasks
from nadirlab.sweeps.run_cache import find_finished_copy, reuse_run
from nadirlab.sweeps.run_files import remove_temporary_files
from nadirlab.sweeps.run_request import RunRequest, count_active_runs
from nadirlab.sweeps.workers import WorkerError, WorkerPool
from nadirlab.training.placement import SINGLE_PROCESS, ProcessPlacement

RunOutcome = Literal["finished", "failed", "locked"]  # `locked`: another process is training the run


@dataclass(frozen=True)
class JobRunner:
    workers: WorkerPool
    placement: ProcessPlacement = SINGLE_PROCESS
    thread_count: int | None = None  # of the whole machine; None if the worker is to detect it

    def run_job(self, requests: Sequence[RunRequest]) -> list[RunOutcome]:
        """Train runs that share a device."""
        with ExitStack() as locks:
            outcomes = [self._acquire_run(request, locks) for request in requests]
            pending = [request for request, outcome in zip(requests, outcomes) if outcome is None]
            try:
                if len(pending) > 1:
                    self._train_concurrently(pending)
                return [outcome or self._finish_run(request) for request, outcome in zip(requests, outcomes)]
            except BaseException:
                for request in pending:
                    if request.read_status() == "running":
                        request.record_stop("interrupted")
                raise
            finally:
                for study_directory in {request.study_directory for request in pending}:
                    with suppress(OSError, DataError):  # the sweep writes the table again at its end, and raises then
                        write_ablation(study_directory)

    def _acquire_run(self, request: RunRequest, locks: ExitStack) -> RunOutcome | None:
        """Returns None if this job is to train the run."""
        try:
            locks.enter_context(request.get_lock().acquire(blocking=False))
        except Timeout:
            return "locked"
        if source := find_finished_copy(request):
            reuse_run(request, source)
            return "finished"
        print(f"{request.title}\n", end="", flush=True)  # one write, because parallel jobs share the stream
        return None

    def _train_concurrently(self, requests: Sequence[RunRequest]) -> None:
        """Records no failure: one run's crash or memory use can stop another, so each is retried alone first."""
        placement = replace(self.placement, concurrent_runs=len(requests))
        try:
            started_requests = [request.record_start() for request in requests]
            if not self.workers.call(tasks.train_concurrently, started_requests, placement, self.thread_count):
                self.workers.close()  # a CUDA error leaves the process unusable
        except (WorkerError, OSError) as error:
            print(f"  The concurrent runs failed, and will be retried alone: {error}", file=sys.stderr, flush=True)

    def _finish_run(self, request: RunRequest) -> RunOutcome:
        """Train the run alone, unless it has finished, and record how it ended."""
        is_finished = request.read_status() == "finished"
        log_prefix = f"{request.counter} " if self.placement.slot_count > 1 or is_finished else ""
        try:
            if not is_finished:
                self._train_with_fallback(request, log_prefix)
        except (WorkerError, OSError) as error:
            if request.read_status() != "finished":
                request.record_stop("failed", str(error), getattr(error, "trace", str(error)))
                print(f"  {log_prefix}FAILED: {error}", file=sys.stderr, flush=True)
                return "failed"
            message = f"The run is saved, but its analysis or logging failed: {error}"
            print(f"  {log_prefix}{message}", file=sys.stderr, flush=True)
        remove_temporary_files(request.run_directory)
        print(f"  {log_prefix}{request.describe_status()}", flush=True)
        return "finished"

    def _train_with_fallback(self, request: RunRequest, log_prefix: str) -> None:
        try:
            self._train_alone(request, self.placement, log_prefix)
        except WorkerError as error:
            if error.error_type is not tasks.GpuExecutionError or request.read_status() == "finished":
                raise
            print(f"  {log_prefix}retrying without CUDA graphs or images on the GPU: {error}", flush=True)
            self._train_alone(request, replace(self.placement, saves_memory=True), log_prefix)

    def _train_alone(self, request: RunRequest, placement: ProcessPlacement, log_prefix: str) -> None:
        request = request.record_start()
        if placement.slot_count == 1 and (self.thread_count or 1) > 1:  # parallel jobs divide the threads instead
            self.workers.set_passive_wait(count_active_runs(request.study_directory.parent) > 1)
        rank_count = request.spec.config.devices
        with tempfile.TemporaryDirectory() as directory:
            placement = replace(placement, rank_count=rank_count, rendezvous_file=str(Path(directory, "ddp")))
            arguments = [
                (request, replace(placement, rank=rank), self.thread_count, log_prefix) for rank in range(rank_count)
            ]
            self.workers.call_in_parallel(tasks.train_run, arguments)
            if rank_count > 1:
                self.workers.close()  # a process can join only one process group
