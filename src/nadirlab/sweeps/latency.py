"""Decides which of a study's rows need a latency measurement, and runs it in a worker."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from nadirlab.report.run_groups import group_comparable_runs
from nadirlab.runs.code_versions import load_code_hashes
from nadirlab.runs.records import FinishedRun, RunRecord
from nadirlab.runs.storage import load_study, save_record, select_finished
from nadirlab.sweeps import tasks
from nadirlab.sweeps.workers import WorkerPool


def measure_study_latency(
    study_directory: Path,
    device: str,
    workers: WorkerPool,
    run_names: Sequence[str] | None = None,
    runtime: str = "pytorch",
) -> int:
    """Returns the number of rows measured.

    With `run_names`, measures only the tables that contain those runs, and only if the runs share no measurement.
    """
    with FileLock(study_directory / ".timing"):
        rows = _select_rows(study_directory, run_names)
        if run_names is not None:
            for runs in rows:
                _copy_latency_to_new_seeds(study_directory, runs)
            if _has_common_measurement([run for run in _load_finished_runs(study_directory) if run.name in run_names]):
                return 0
        row_directories = set()
        for runs in rows:
            row_directories.add(tuple(study_directory / "runs" / run.name for run in runs))
        print("Measuring the latency of all rows", flush=True)
        return workers.call(tasks.measure_row_latencies, sorted(row_directories), device, runtime)


def _load_finished_runs(study_directory: Path) -> list[FinishedRun]:
    records, _ = load_study(study_directory)
    return select_finished(records)


def _select_rows(study_directory: Path, run_names: Sequence[str] | None) -> list[Sequence[RunRecord]]:
    """The runs of each row, for every table that contains one of `run_names`."""
    selected_rows: list[Sequence[RunRecord]] = []
    for table in group_comparable_runs(_load_finished_runs(study_directory), None, load_code_hashes(study_directory)):
        rows = [row.runs for row in table]
        if run_names is None or any(run.name in run_names for runs in rows for run in runs):
            selected_rows += rows
    return selected_rows


def _copy_latency_to_new_seeds(study_directory: Path, runs: Sequence[RunRecord]) -> None:
    """The seeds of a row share one measurement, so a new seed gets the row's latest."""
    latencies = [run.latency for run in runs if run.latency]
    latest = max(latencies, key=lambda latency: latency.speed_protocol.timed, default=None)
    for run in runs:
        if latest and not run.latency:
            save_record(replace(run, latency=latest), study_directory / "runs" / run.name)


def _has_common_measurement(records: Sequence[RunRecord]) -> bool:
    timestamps = {record.latency and record.latency.speed_protocol.timed for record in records}
    return None not in timestamps and len(timestamps) < 2
