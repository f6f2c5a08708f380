"""`seed=auto`: adds seeds in rounds, to the rows whose comparisons have no verdict yet.

It keeps no state. The verdicts are a function of the study's records, so a repeated command continues the same test.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from nadirlab.config.composition import RunSpec
from nadirlab.errors import ConfigError
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.study import read_study
from nadirlab.report.verdicts import ComparisonResult, compute_comparisons
from nadirlab.stats.sequential import ANALYSIS_SEED_COUNTS
from nadirlab.stats.verdicts import RESOLVED_VERDICTS
from nadirlab.sweeps.results import SweepResult

DEFAULT_MAX_SEEDS = 20


def train_until_resolved(first_round: Sequence[RunSpec], train_round: Callable[[list[RunSpec]], SweepResult]) -> None:
    config = first_round[0].config
    max_seeds = DEFAULT_MAX_SEEDS if config.max_seeds is None else config.max_seeds
    if max_seeds not in ANALYSIS_SEED_COUNTS:
        counts = ", ".join(map(str, ANALYSIS_SEED_COUNTS))
        raise ConfigError(f"max_seeds={max_seeds}: comparisons are tested at {counts} seeds; choose one of these")
    start_time, start_date = time.monotonic(), datetime.now(UTC)
    open_specs = [spec for spec in first_round if spec.config.seed == 0]
    specs, training_seconds = list(first_round), 0.0
    for seed_count, next_count in zip(ANALYSIS_SEED_COUNTS, (*ANALYSIS_SEED_COUNTS[1:], None)):
        result = train_round(specs)
        new_runs = [run.record for run in result.runs if datetime.fromisoformat(run.record.started) >= start_date]
        training_seconds += sum(record.training.seconds for record in new_runs)
        open_rows = _find_open_rows(open_specs, result, seed_count, next_count or seed_count)
        open_specs = [spec for spec, _ in open_rows]
        if not open_rows:
            reasons = "is resolved, has a failed or absent row, or has both scores below the margin"
            return print(f"Stopping after {seed_count} seeds: every comparison {reasons}.", flush=True)
        status = f"After {seed_count} seeds, {len(open_rows)} rows are in unresolved comparisons"
        if seed_count == max_seeds or next_count is None:
            return print(f"{status}. To continue, raise max_seeds.", flush=True)

        elapsed = time.monotonic() - start_time
        next_seconds = sum(_estimate_training_seconds(row, next_count) for _, row in open_rows)
        if training_seconds:  # the ratio covers overheads and parallel jobs
            next_seconds *= elapsed / training_seconds
        if config.max_hours and next_seconds and elapsed + next_seconds > 3600 * config.max_hours:
            hours = next_seconds / 3600
            return print(f"{status}. The next round needs about {hours:.2g} h, which exceeds max_hours.", flush=True)
        print(f"{status}; extending them to {next_count}.", flush=True)
        specs = [_replace_seed(spec, seed) for seed in range(seed_count, next_count) for spec in open_specs]


def _replace_seed(spec: RunSpec, seed: int) -> RunSpec:
    """`spec` has seed 0."""
    overrides = [f"seed={seed}" if override == "seed=0" else override for override in spec.overrides]
    label = " ".join(f"seed={seed}" if word == "seed=0" else word for word in spec.label.split(" "))
    return replace(spec, config=replace(spec.config, seed=seed), overrides=overrides, label=label)


def _find_open_rows(
    specs: Sequence[RunSpec], result: SweepResult, seed_count: int, next_count: int
) -> list[tuple[RunSpec, RunGroup]]:
    """The specs whose rows need more than `seed_count` seeds. A row stops if one of its runs failed."""
    directories = {run.label: run.directory for run in result.runs}
    rows_by_directory: dict[Path, RunGroup] = {}
    open_pairs: list[tuple[RunGroup, RunGroup]] = []
    for study_directory in result.study_directories:
        for section in read_study(study_directory).sections:
            for row in section.rows:
                if _has_seeds(row, seed_count):
                    rows_by_directory |= {section.get_run_directory(run): row for run in row.runs}
            open_pairs += _iterate_open_pairs(compute_comparisons(section), seed_count)
    specs_by_row = {}
    for spec in specs:
        directory = directories.get(_replace_seed(spec, seed_count - 1).label)
        if directory in rows_by_directory:
            specs_by_row[rows_by_directory[directory]] = spec
    open_rows: set[RunGroup] = set()
    for pair in open_pairs:
        # A row that this command does not train must have the seeds already.
        if all(row in specs_by_row or _has_seeds(row, next_count) for row in pair):
            open_rows.update(pair)
    return [(spec, row) for row, spec in specs_by_row.items() if row in open_rows]


def _iterate_open_pairs(results: Sequence[ComparisonResult], seed_count: int) -> Iterator[tuple[RunGroup, RunGroup]]:
    for result in results:
        is_resolved = result.comparison.verdict in RESOLVED_VERDICTS or result.is_below_margin
        # An earlier command may have resolved it in a later round.
        if not is_resolved or result.comparison.seed_count > seed_count:
            yield result.reference, result.variant


def _has_seeds(row: RunGroup, seed_count: int) -> bool:
    return {run.seed for run in row.finished_runs} >= set(range(seed_count))


def _estimate_training_seconds(row: RunGroup, seed_count: int) -> float:
    missing_seeds = set(range(seed_count)) - {run.seed for run in row.finished_runs}
    return len(missing_seeds) * fmean(run.training.seconds for run in row.finished_runs)
