"""A section of a report: the rows that share their data, evaluation protocol and code."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nadirlab.report.display_names import DisplayNames
from nadirlab.report.method_labels import MethodLabeler
from nadirlab.report.options import METRIC_LABELS, ReportOptions
from nadirlab.report.row_labels import RowLabels, build_row_names, compute_row_labels, matches_row_name
from nadirlab.report.run_groups import RunGroup, find_baseline
from nadirlab.runs.data_summary import NO_TEST_SPLIT
from nadirlab.runs.measurements import Latency, LatencyProtocol
from nadirlab.runs.records import ExternalResult, FinishedRun, RunRecord

MAX_PLOTTED_ROWS = 6  # in a figure that gives each row its own color
BOX_TYPES = {"detect": "horizontal bounding boxes (HBB)", "obb": "oriented bounding boxes (OBB)"}
MAX_LISTED_CODE_CHANGES = 4


@dataclass(frozen=True)
class Section:
    rows: Sequence[RunGroup]  # the first is the baseline
    external_results: Sequence[ExternalResult]
    code_changes: Sequence[str]  # the definitions that differ from those of the preceding sections
    options: ReportOptions
    study_directory: Path

    @cached_property
    def labels(self) -> RowLabels:
        return compute_row_labels(self.rows)

    @cached_property
    def row_names(self) -> dict[RunGroup, str]:
        """The names in CSV files, in W&B and on the command line."""
        baseline = find_baseline(self.rows, self.options.baseline)
        return dict(zip(self.rows, build_row_names(self.rows, self.labels, baseline)))

    @cached_property
    def names(self) -> DisplayNames:
        return DisplayNames(self.options.names)

    @cached_property
    def labeler(self) -> MethodLabeler:
        return MethodLabeler(self.rows, self.labels, self.row_names, self.names)

    @cached_property
    def method_labels(self) -> dict[RunGroup, str]:
        """The names that tables and figures display."""
        return self.labeler.build_labels()

    @cached_property
    def evaluated_rows(self) -> list[RunGroup]:
        """The rows with at least one finished run."""
        return [row for row in self.rows if row.finished_runs]

    @property
    def has_figures(self) -> bool:
        return bool(self.evaluated_rows) and not self.code_changes

    @property
    def metric(self) -> str:
        """The metric that is tested. Results under the YOLO and DOTA protocols are conventionally mAP50."""
        return self.options.metric or ("map" if self.rows[0].first_run.config.protocol == "coco" else "map50")

    @property
    def metric_label(self) -> str:
        return METRIC_LABELS[self.metric]

    @property
    def split_label(self) -> str:
        """The evaluated split, as a paper names it."""
        run = self.rows[0].first_run
        if run.config.data.split == "test" and not any(NO_TEST_SPLIT in warning for warning in run.data.warnings):
            return "test"
        return "held-out" if run.config.data.split == "holdout" else "validation"

    @cached_property
    def proposed_row(self) -> RunGroup:
        """The row that figures compare with the baseline: the one that --ours names, or else the best other row."""

        def get_priority(row: RunGroup) -> tuple[bool, float]:
            return self.is_row_named(row, self.options.ours), row.compute_mean_score(self.metric)

        return max(self.evaluated_rows[1:] or self.evaluated_rows, key=get_priority)

    @cached_property
    def plotted_rows(self) -> list[RunGroup]:
        """The baseline, the proposed row and the best other rows, in table order."""
        required_rows = (self.evaluated_rows[0], self.proposed_row)
        ranked_rows = sorted(
            self.evaluated_rows, key=lambda row: (row not in required_rows, -row.compute_mean_score(self.metric))
        )
        return [row for row in self.evaluated_rows if row in ranked_rows[:MAX_PLOTTED_ROWS]]

    @cached_property
    def latency_protocol(self) -> LatencyProtocol | None:
        """The protocol of the most recent measurement. Latencies from any other are not comparable with it."""
        protocols = [run.latency.speed_protocol for row in self.rows for run in row.finished_runs if run.latency]
        return max(protocols, key=lambda protocol: protocol.timed, default=None)

    @property
    def dataset_label(self) -> str:
        data = self.rows[0].first_run.data
        name = self.names.format_value("data", data.name)
        return f"synthetic {name}" if data.synthetic else name

    def format_caption(self, title: str) -> str:
        run = self.rows[0].first_run
        split = run.data.splits["val"]
        caption = (
            f"{title} on {'tiles of ' if run.evaluation_key.tiling else ''}the {self.dataset_label} "
            f"{self.split_label} set ({split.images:,} images, {split.boxes:,} instances), "
            f"with {BOX_TYPES[run.config.task]} and the {run.config.protocol.upper()} protocol."
        )
        if self.code_changes:
            names = ", ".join(self.code_changes[:MAX_LISTED_CODE_CHANGES])
            caption += f" Not comparable with the preceding tables: trained with another version of {names}."
        return caption

    def describe_in_sentence(self, row: RunGroup) -> str:
        """The row's label, after what it extends if it lists only additions."""
        label = self.method_labels[row]
        return f"{self.labeler.describe_base(row, label)} {label}" if label.startswith("+ ") else label

    def is_row_named(self, row: RunGroup, query: str | None) -> bool:
        return matches_row_name(self.row_names[row], query) or self.method_labels[row] == query

    def get_latencies(self, row: RunGroup) -> list[Latency]:
        """Only those that were measured under `latency_protocol`."""
        latencies = [run.latency for run in row.finished_runs if run.latency]
        return [latency for latency in latencies if latency.speed_protocol == self.latency_protocol]

    def get_example_run(self, row: RunGroup) -> FinishedRun:
        """The run that single-seed figures show: the one with the baseline's lowest seed, if the row has that seed."""
        seed = min(run.seed for run in self.evaluated_rows[0].finished_runs)
        return min(row.finished_runs, key=lambda run: (run.seed != seed, run.seed))

    def get_run_directory(self, run: RunRecord) -> Path:
        return self.study_directory / "runs" / run.name
