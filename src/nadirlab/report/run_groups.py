"""Groups a study's runs into table rows, and its rows into sets that are comparable."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from nadirlab.config.baseline import Baseline, matches_baseline
from nadirlab.config.schema import DEFAULT_OPTIONS, get_default_options, select_changed_options
from nadirlab.runs.code_versions import find_hash_conflicts
from nadirlab.runs.records import FinishedRun, RunRecord
from nadirlab.runs.storage import select_finished


@dataclass(frozen=True, eq=False)
class RunGroup:
    """One table row: the runs that differ only in their seed, oldest first."""

    runs: Sequence[RunRecord]

    @cached_property
    def finished_runs(self) -> list[FinishedRun]:
        return select_finished(self.runs)

    @property
    def first_run(self) -> RunRecord:
        return self.runs[0]

    @property
    def model_name(self) -> str:
        return self.first_run.choices["model"]

    @property
    def default_options(self) -> dict[str, str]:
        return get_default_options(self.first_run.config.task)

    @property
    def changed_options(self) -> dict[str, str]:
        """The ablation groups that do not have their default option."""
        return select_changed_options(self.first_run.choices, self.first_run.config.task)

    @property
    def change_count(self) -> int:
        return len(self.changed_options)

    def get_scores(self, metric: str) -> dict[int, float]:
        """Seed → score in percent, for the finished runs."""
        return {run.seed: 100 * getattr(run.metrics, metric) for run in self.finished_runs}

    def compute_mean_score(self, metric: str) -> float:
        """In percent."""
        return fmean(self.get_scores(metric).values())


def group_comparable_runs(
    records: Sequence[RunRecord], baseline: Baseline, current_code_hashes: Mapping[str, str]
) -> list[list[RunGroup]]:
    """Returns the sorted rows for each combination of dataset, evaluation key and code version."""
    row_sets = []
    for runs in _group_records(records, lambda run: (run.fingerprints.data, run.evaluation_key)):
        rows = [RunGroup(seed_runs) for seed_runs in _group_records(runs, lambda run: run.version.fingerprints)]
        for comparable_rows in _split_by_code_version(_drop_superseded_rows(rows), baseline, current_code_hashes):
            row_sets.append(_sort_rows(comparable_rows, baseline))
    return row_sets


def find_baseline(rows: Sequence[RunGroup], baseline: Baseline) -> RunGroup | None:
    """The row that matches `baseline`; else the row named baseline; else the row with default options."""

    def count_overrides(row: RunGroup) -> int:
        return len(row.first_run.changes)

    for selector in filter(None, (baseline, "baseline")):
        if matches := [row for row in rows if matches_baseline(selector, row.first_run.choices, row.first_run.config)]:
            return min(matches, key=count_overrides)

    candidates = list(rows)
    for group in DEFAULT_OPTIONS:
        if len({row.first_run.choices[group] for row in rows}) > 1:
            candidates = [row for row in candidates if group not in row.changed_options]
    return min(candidates, key=count_overrides, default=None)


def _group_records(records: Iterable[RunRecord], get_key: Callable[[RunRecord], Hashable]) -> list[list[RunRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[get_key(record)].append(record)
    return list(groups.values())


def _drop_superseded_rows(rows: Sequence[RunGroup]) -> list[RunGroup]:
    """Drops a row with no finished run if its config was run again later, as happens after a bug fix."""
    latest_by_config = {row.first_run.fingerprints.config: row for row in rows}
    return [row for row in rows if row.finished_runs or latest_by_config[row.first_run.fingerprints.config] is row]


def _split_by_code_version(
    rows: Sequence[RunGroup], baseline: Baseline, current_code_hashes: Mapping[str, str]
) -> list[list[RunGroup]]:
    """Returns sets of rows whose shared code is identical: the current code first, then the newest.

    A baseline row is repeated in every set that it is compatible with.
    """
    remaining = sorted(rows, key=lambda row: row.runs[-1].started, reverse=True)
    remaining.sort(key=lambda row: bool(find_hash_conflicts(row.first_run.code_hashes, current_code_hashes)))
    row_sets = []
    earlier_baselines: list[RunGroup] = []
    while remaining:
        members = set()
        code_hashes: dict[str, str] = {}
        for row in (*remaining, *earlier_baselines):
            if not find_hash_conflicts(row.first_run.code_hashes, code_hashes):
                members.add(row)
                code_hashes |= row.first_run.code_hashes
        row_sets.append([row for row in rows if row in members])
        remaining = [row for row in remaining if row not in members]
        if baseline_row := find_baseline(row_sets[-1], baseline):
            earlier_baselines.append(baseline_row)
    return row_sets


def _sort_rows(rows: Sequence[RunGroup], baseline: Baseline) -> list[RunGroup]:
    """The baseline comes first. The rest follow in experiment order, then by model, then by number of changes."""
    baseline_row = find_baseline(rows, baseline)
    model_names = [row.model_name for row in (baseline_row, *rows) if row]

    def get_sort_key(row: RunGroup) -> tuple[bool, float, int, int]:
        row_number = row.first_run.config.row_number or math.inf
        return row is not baseline_row, row_number, model_names.index(row.model_name), row.change_count

    return sorted(rows, key=get_sort_key)
