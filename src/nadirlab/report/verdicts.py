"""Runs the statistical tests of a section: each planned comparison, and the effects of a factorial grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nadirlab.errors import DataError
from nadirlab.file_io import load_arrays
from nadirlab.report.comparison_plan import find_factors, plan_comparison_families
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section
from nadirlab.runs.layout import ANALYSIS_FILE
from nadirlab.runs.records import FinishedRun
from nadirlab.stats import RowComparison, compare_pairs
from nadirlab.stats.effects import Effect, estimate_effects, is_full_grid

MAX_GRID_CELLS = 256


@dataclass(frozen=True)
class BootstrapInterval:
    """The 95% percentile CI of a difference, over resamples of the evaluated scenes."""

    low: float
    high: float
    scene_count: int


@dataclass(frozen=True)
class BootstrapScores:
    scores: np.ndarray  # (resamples,), in percent
    scene_count: int


@dataclass(frozen=True)
class ComparisonResult:
    """All differences are in percentage points."""

    name: str
    reference_name: str
    reference: RunGroup
    variant: RunGroup
    comparison: RowComparison
    family_size: int
    is_sequential: bool
    bootstrap_interval: BootstrapInterval | None
    is_below_margin: bool  # equivalence was withheld, because both rows score less than the margin

    @property
    def runs(self) -> list[FinishedRun]:
        """The variant's and then the reference's runs that the comparison used."""
        return _select_runs(self.variant, self.comparison) + _select_runs(self.reference, self.comparison)


def compute_comparisons(section: Section) -> list[ComparisonResult]:
    metric, margin = section.metric, section.options.margin
    families = plan_comparison_families(section)
    bootstrap_scores = _load_bootstrap_scores(section) if families else {}
    results = []
    for pairs in families:
        scores = {row: row.get_scores(metric) for pair in pairs for row in pair}
        is_sequential = any(run.config.sequential for _, variant in pairs for run in variant.runs)
        for (reference, variant), comparison in zip(pairs, compare_pairs(scores, pairs, margin, is_sequential)):
            best_score = max(reference.compute_mean_score(metric), variant.compute_mean_score(metric))
            is_below_margin = comparison.verdict == "equivalent" and best_score < margin
            runs = _select_runs(reference, comparison), _select_runs(variant, comparison)
            results.append(
                ComparisonResult(
                    name=section.row_names[variant],
                    reference_name=section.row_names[reference],
                    reference=reference,
                    variant=variant,
                    comparison=replace(comparison, verdict="unresolved") if is_below_margin else comparison,
                    family_size=len(pairs),
                    is_sequential=is_sequential,
                    bootstrap_interval=_compute_bootstrap_interval(*runs, bootstrap_scores),
                    is_below_margin=is_below_margin,
                )
            )
    return results


def _select_runs(row: RunGroup, comparison: RowComparison) -> list[FinishedRun]:
    runs = {run.seed: run for run in row.finished_runs}
    return [runs[seed] for seed in comparison.seeds or runs]


def _load_bootstrap_scores(section: Section) -> dict[str, BootstrapScores]:
    """By run name. A run is omitted if its analysis is missing or unreadable, or has only one scene."""
    bootstrap_scores = {}
    for row in section.rows:
        for run in row.finished_runs:
            try:
                arrays = load_arrays(section.get_run_directory(run) / ANALYSIS_FILE, ("scenes", section.metric))
            except (OSError, DataError):
                continue
            if arrays["scenes"] > 1:
                bootstrap_scores[run.name] = BootstrapScores(100 * arrays[section.metric], int(arrays["scenes"]))
    return bootstrap_scores


def _compute_bootstrap_interval(
    reference_runs: Sequence[FinishedRun],
    variant_runs: Sequence[FinishedRun],
    bootstrap_scores: dict[str, BootstrapScores],
) -> BootstrapInterval | None:
    if any(run.name not in bootstrap_scores for run in (*reference_runs, *variant_runs)):
        return None

    def average_over_seeds(runs: Sequence[FinishedRun]) -> np.ndarray:
        return np.mean([bootstrap_scores[run.name].scores for run in runs], axis=0)

    differences = average_over_seeds(variant_runs) - average_over_seeds(reference_runs)
    low, high = np.nanpercentile(differences, [2.5, 97.5]).tolist()
    return BootstrapInterval(low, high, bootstrap_scores[variant_runs[0].name].scene_count)


def compute_effects(section: Section) -> list[Effect]:
    """Empty unless the rows are a full factorial grid, and every row has a finished run."""
    if not len(section.evaluated_rows) == len(section.rows) <= MAX_GRID_CELLS:
        return []
    factors = find_factors(section)
    cell_levels = list(zip(*factors.values()))
    if not is_full_grid(cell_levels):
        return []
    cells = {levels: row.get_scores(section.metric) for levels, row in zip(cell_levels, section.rows)}
    return estimate_effects(list(factors), cells)


def describe_effect(section: Section, effect: Effect) -> str:
    return " × ".join(section.names.describe_setting(factor, level) for factor, level in effect.levels.items())


def format_effect_name(effect: Effect) -> str:
    return " × ".join(f"{factor}={level}" for factor, level in effect.levels.items())
