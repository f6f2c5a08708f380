"""Tests whether the effect of a module changes between a study's shortest and longest training schedule."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from nadirlab.report.comparison_plan import get_varying_settings, is_architecture_key
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section
from nadirlab.report.verdicts import ComparisonResult
from nadirlab.stats import RowComparison, compare_pairs

SIGNS = {"better": 1, "worse": -1}

type TrendLabel = Literal[
    "holds", "persists", "grows", "shrinks", "reverses", "emerges", "no effect", "unresolved", "noise unknown"
]


@dataclass(frozen=True)
class ScheduleTrend:
    comparisons: Sequence[ComparisonResult]  # of one method with its reference, by increasing epochs
    change: RowComparison | None  # the last effect minus the first; None if a row's two schedules share no seed
    label: TrendLabel


def get_epochs(comparison: ComparisonResult) -> int:
    return comparison.variant.first_run.config.epochs


def compute_schedule_trends(section: Section, comparisons: Sequence[ComparisonResult]) -> list[ScheduleTrend]:
    """One trend for each comparison of architectures that the section has at two or more values of `epochs`."""
    method_settings = {}
    for row, settings in zip(section.rows, get_varying_settings(section)):
        method_settings[row] = frozenset(item for item in settings.items() if item[0] != "epochs")
    series_by_pair = defaultdict(list)
    for comparison in sorted(comparisons, key=get_epochs):
        pair = (method_settings[comparison.reference], method_settings[comparison.variant])
        if any(is_architecture_key(key) for key, _ in pair[0] ^ pair[1]):
            series_by_pair[pair].append(comparison)

    families: dict[Hashable, list[list[ComparisonResult]]] = defaultdict(list)
    for (reference_settings, _), series in series_by_pair.items():
        if get_epochs(series[0]) < get_epochs(series[-1]):
            training_settings = frozenset(item for item in reference_settings if not is_architecture_key(item[0]))
            families[get_epochs(series[0]), get_epochs(series[-1]), training_settings].append(series)
    return [trend for family in families.values() for trend in _test_family(section, family)]


def _test_family(section: Section, family: Sequence[Sequence[ComparisonResult]]) -> list[ScheduleTrend]:
    """Compares each method's per-seed gain from the longer schedule with its reference's gain.

    That is the difference of the paired differences. Pooling the paired differences themselves would underestimate
    the variance, because those of one schedule share their reference.
    """
    gains: dict[RunGroup, dict[int, float]] = {}  # by the row of the shortest schedule
    for first, *_, last in family:
        for short_row, long_row in ((first.reference, last.reference), (first.variant, last.variant)):
            short_scores, long_scores = short_row.get_scores(section.metric), long_row.get_scores(section.metric)
            shared_seeds = sorted(short_scores.keys() & long_scores.keys())
            if shared_seeds:
                gains[short_row] = {seed: long_scores[seed] - short_scores[seed] for seed in shared_seeds}

    pairs = [(series[0].reference, series[0].variant) for series in family]
    testable_pairs = [pair for pair in pairs if gains.keys() >= set(pair)]
    is_sequential = any(comparison.is_sequential for series in family for comparison in series)
    changes = dict(zip(testable_pairs, compare_pairs(gains, testable_pairs, section.options.margin, is_sequential)))
    return [
        ScheduleTrend(series, change, classify_trend(series[0].comparison, series[-1].comparison, change))
        for series, change in zip(family, map(changes.get, pairs))
    ]


def classify_trend(short: RowComparison, long: RowComparison, change: RowComparison | None) -> TrendLabel:
    """A significant effect next to a nonsignificant one is no evidence of a change, so only `change` can show one."""
    if change is None or math.isnan(change.p):
        return "noise unknown"
    short_sign, long_sign, change_sign = (SIGNS.get(result.verdict, 0) for result in (short, long, change))
    if short.verdict == long.verdict == "equivalent":
        return "no effect"
    if short_sign and change_sign == short_sign:
        return "grows"
    if short_sign and change_sign:
        return "reverses" if long_sign == -short_sign else "shrinks"
    if long_sign and change_sign == long_sign:
        return "emerges"
    if change.verdict == "equivalent" and (short_sign or long_sign):
        return "holds"
    return "persists" if short_sign and short_sign == long_sign else "unresolved"
