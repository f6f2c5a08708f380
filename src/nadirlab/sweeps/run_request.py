"""A run that a sweep requests: its lock, and the changes of status in its record."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from nadirlab.config.composition import RunSpec
from nadirlab.runs.layout import RECORD_FILE
from nadirlab.runs.records import FinishedRun, RunRecord, RunStatus
from nadirlab.runs.storage import load_record, save_record
from nadirlab.sweeps.run_files import back_up_files, has_complete_checkpoint, remove_failure_files, save_traceback

LOCK_DIRECTORY = ".locks"


@dataclass(frozen=True)
class RunRequest:
    spec: RunSpec
    record: RunRecord  # as it is before the run starts
    run_directory: Path
    counter: str = ""  # such as [2/4]
    batch_pixels: int = 0  # in one training step

    @property
    def title(self) -> str:
        return f"{self.counter} {self.spec.label or self.run_directory.name}"

    @property
    def study_directory(self) -> Path:
        return self.run_directory.parents[1]

    def get_lock(self) -> BaseFileLock:
        """Held by the process that writes to the run, in any study. The OS releases it when that process dies."""
        return FileLock(self.study_directory.parent / LOCK_DIRECTORY / self.record.identity)

    def load_saved_record(self) -> RunRecord | None:
        return load_record(self.run_directory) if (self.run_directory / RECORD_FILE).exists() else None

    def read_status(self) -> RunStatus | Literal["new"]:
        """A finished run whose checkpoint is missing or truncated is `new`."""
        record = self.load_saved_record()
        if record is None or (record.status == "finished" and not has_complete_checkpoint(self.run_directory)):
            return "new"
        return record.status

    def record_start(self) -> "RunRequest":
        """Save the record as `running`. A resumed run keeps its start time and its W&B id."""
        self.run_directory.mkdir(parents=True, exist_ok=True)
        remove_failure_files(self.run_directory)
        if self.read_status() == "new":
            back_up_files(self.run_directory)
        previous = self.load_saved_record() or self.record
        record = replace(self.record, started=previous.started, wandb_id=previous.wandb_id)
        save_record(record, self.run_directory)
        return replace(self, record=record)

    def record_stop(self, status: RunStatus, error: str | None = None, trace: str | None = None) -> None:
        """Save why an unfinished run stopped. The caller holds its lock."""
        with suppress(OSError):  # on a full disk the status stays `running`, which is resumed too
            request = self.record_start() if self.read_status() == "new" else self
            record = request.load_saved_record() or request.record
            save_record(replace(record, status=status, error=error), self.run_directory)
            if trace:
                save_traceback(self.run_directory, trace)

    def describe_status(self) -> str:
        record = self.load_saved_record() or self.record
        if not isinstance(record, FinishedRun):
            return f"FAILED: {record.error}" if record.status == "failed" else record.status
        metrics = f"mAP50 {100 * record.metrics.map50:.1f}, mAP50-95 {100 * record.metrics.map:.1f}"
        return f"{metrics} after {record.training.seconds:.0f} s: {self.run_directory}"


def is_locked(lock: BaseFileLock) -> bool:
    try:
        with lock.acquire(blocking=False):
            return False
    except Timeout:
        return True


def count_active_runs(results_directory: Path) -> int:
    """The number of runs that any process is training, in all studies."""
    return sum(is_locked(FileLock(path)) for path in results_directory.glob(f"{LOCK_DIRECTORY}/*"))
