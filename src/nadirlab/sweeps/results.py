"""What a sweep returns."""

from dataclasses import dataclass, field
from pathlib import Path

from nadirlab.errors import TrainingError
from nadirlab.runs.measurements import Metrics
from nadirlab.runs.records import FinishedRun


@dataclass(frozen=True)
class RunResult:
    directory: Path  # absolute; `nadirlab.load` and `nadirlab.evaluate` take it
    label: str  # the swept overrides, such as "neck=se seed=0"
    record: FinishedRun = field(repr=False)  # the content of run.json

    @property
    def metrics(self) -> Metrics:
        return self.record.metrics


@dataclass(frozen=True)
class SweepResult:
    runs: list[RunResult]  # the finished runs, trained or reused, in the sweep's order
    failed_directories: list[Path]
    study_directories: list[Path]

    @property
    def study_directory(self) -> Path:
        if len(self.study_directories) != 1:
            raise ValueError(f"this sweep has {len(self.study_directories)} studies; use study_directories")
        return self.study_directories[0]


class SweepError(TrainingError):
    """Some runs failed. `result` has the others."""

    def __init__(self, message: str, result: SweepResult) -> None:
        super().__init__(message)
        self.result = result
