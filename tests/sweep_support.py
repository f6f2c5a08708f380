"""Runs sweeps cheaply: a worker process takes about ten seconds to import torch."""

import gc
from contextlib import contextmanager

import pytest
import torch
from filelock import FileLock

from nadirlab.sweeps import tasks, workers

SMALL_MODEL = ["model.widths=[8,16,16,16,32]", "model.depths=[1,1,1,1]"]


@contextmanager
def use_one_thread():
    """Weights are bit-identical only for equal thread counts."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def run_tasks_inline():
    """Run the workers' tasks in this process."""

    def call_in_sequence(pool, function, argument_tuples):
        return [workers._run_task(function, arguments) for arguments in argument_tuples]

    def clear_worker_state(pool=None):
        tasks._get_preflight.cache_clear()
        tasks._detect_machine.cache_clear()

    with use_one_thread(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers.WorkerPool, "call_in_parallel", call_in_sequence)
        patch.setattr(workers.WorkerPool, "close", clear_worker_state)
        try:
            yield
        finally:
            clear_worker_state()
            gc.unfreeze()


def skip_latency(working_directory):
    """A context manager. A sweep measures no latency while another run in its results_dir holds a lock."""
    return FileLock(working_directory / "results/.locks/another_run")
