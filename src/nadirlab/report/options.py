"""The options of a study's report. The study stores them, so that later sweeps write the report in the same way."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from nadirlab.config.baseline import Baseline
from nadirlab.errors import DataError
from nadirlab.file_io import write_text
from nadirlab.serialization import from_builtins, to_builtins

OPTIONS_FILE = "report.json"
METRIC_LABELS = {"map50": "mAP50", "map": "mAP50–95"}


@dataclass(frozen=True)
class ReportOptions:
    """The field names are the keys of report.json and the flags of `nadirlab report`."""

    baseline: Baseline = None
    metric: str | None = None
    margin: float = 0.5  # the equivalence margin, in percentage points
    ours: str | None = None
    layer: str | None = None
    columns: list[str] | None = None  # of ablation.tex
    names: dict[str, str] = field(default_factory=dict)  # KEY or KEY=VALUE → display name

    def __post_init__(self) -> None:
        if self.metric not in (None, *METRIC_LABELS):
            raise ValueError(f"metric must be one of {', '.join(METRIC_LABELS)}, but is {self.metric!r}")
        if not 0 < self.margin < math.inf:
            raise ValueError(f"margin must be a positive number, but is {self.margin}")


def load_options(study_directory: Path) -> ReportOptions:
    path = study_directory / OPTIONS_FILE
    if not path.exists():
        return ReportOptions()
    try:
        content = json.loads(path.read_bytes())
        options = from_builtins(content, ReportOptions)
        if unknown_keys := content.keys() - vars(options).keys():
            raise ValueError(f"unknown keys: {', '.join(sorted(unknown_keys))}")
    except ValueError as error:
        raise DataError(f"{path} is not valid ({error}); correct it, or delete it to use the defaults") from error
    return options


def save_options(options: ReportOptions, study_directory: Path) -> None:
    write_text(study_directory / OPTIONS_FILE, json.dumps(to_builtins(options), indent=2) + "\n")
