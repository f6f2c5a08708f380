"""Verdicts on a family of comparisons between rows, for a fixed number of seeds or under sequential testing."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from numpy.typing import ArrayLike

from nadirlab.stats.pooling import PooledNoise, SeedScores
from nadirlab.stats.sequential import ANALYSIS_SEED_COUNTS, adjust_for_interim_analyses, get_nominal_level
from nadirlab.stats.t_tests import (
    ALPHA,
    Comparison,
    apply_holm_correction,
    compare,
    compute_equivalence_p,
    estimate_seed_count,
    validate_scores,
)

type VerdictLabel = Literal["better", "worse", "equivalent", "unresolved", "noise unknown"]
RESOLVED_VERDICTS = ("better", "worse", "equivalent")


@dataclass(frozen=True, kw_only=True)
class RowComparison(Comparison):
    """`p` is Holm-adjusted over the family. The CI is not, but both allow for any sequential testing."""

    verdict: VerdictLabel
    seeds: tuple[int, ...]  # those that were paired; empty for Welch's test, which uses all seeds of both rows
    required_seed_count: int | None = None  # per row, if unresolved


def compare_rows(
    scores: Mapping[str, ArrayLike | SeedScores], baseline: str, margin: float, sequential: bool = False
) -> dict[str, RowComparison]:
    """Compares every other row with `baseline`. The probability of any false `better` or `worse` is at most 5%.

    `scores` has each row's scores as seed → score, or as a list for seeds 0, 1, 2 and so on. `margin` is the largest
    difference that counts as `equivalent`, in the unit of the scores.
    Pass `sequential=True` if seeds are added until the verdicts resolve.
    """
    if baseline not in scores:
        raise ValueError(f"baseline={baseline!r} is not a key of scores; the keys are {list(scores)}")
    seed_scores = {}
    for name, values in scores.items():
        array = validate_scores(list(values.values()) if isinstance(values, Mapping) else values, f"scores[{name!r}]")
        seed_scores[name] = dict(zip(values if isinstance(values, Mapping) else range(len(array)), array.tolist()))
    variants = [name for name in scores if name != baseline]
    results = compare_pairs(seed_scores, [(baseline, name) for name in variants], margin, sequential)
    return dict(zip(variants, results))


def compare_pairs[Row: Hashable](
    scores: Mapping[Row, SeedScores], pairs: Sequence[tuple[Row, Row]], margin: float, sequential: bool = False
) -> list[RowComparison]:
    """One result for each (reference, variant) of `pairs`. The noise is pooled over all rows of `scores`."""
    if not 0 <= margin < math.inf:
        raise ValueError(f"margin={margin} must be a finite number, at least 0")
    pool_noise = cache(lambda seeds: PooledNoise(scores, seeds))  # type: ignore[arg-type]
    shared_seeds = [tuple(sorted(scores[reference].keys() & scores[variant].keys())) for reference, variant in pairs]
    if not sequential:
        comparisons = []
        for (reference, variant), seeds in zip(pairs, shared_seeds):
            if len(seeds) > 1 and len(seeds) == min(len(scores[reference]), len(scores[variant])):
                comparisons.append((pool_noise(seeds).compare_pair(reference, variant, ALPHA), seeds))
            else:
                comparisons.append(_compare_without_pooling(scores[reference], scores[variant], seeds))
        return _assign_verdicts(comparisons, margin, sequential=False)

    # The analyses are replayed in order, and a comparison keeps the data of the one that resolved it.
    comparisons = [
        _compare_without_pooling(scores[reference], scores[variant], seeds, is_tested=False)
        for (reference, variant), seeds in zip(pairs, shared_seeds)
    ]
    results, nominal_level = _assign_verdicts(comparisons, margin, sequential=True), get_nominal_level(ALPHA)
    for seed_count in ANALYSIS_SEED_COUNTS:
        open_indices = [
            index
            for index, result in enumerate(results)
            if result.verdict not in RESOLVED_VERDICTS and len(shared_seeds[index]) >= seed_count
        ]
        if not open_indices:
            break
        for index in open_indices:
            seeds = shared_seeds[index][:seed_count]
            comparisons[index] = pool_noise(seeds).compare_pair(*pairs[index], nominal_level), seeds
        updated = _assign_verdicts(comparisons, margin, sequential=True)
        results = [old if old.verdict in RESOLVED_VERDICTS else new for old, new in zip(results, updated)]
    return results


def _compare_without_pooling(
    reference: SeedScores, variant: SeedScores, shared_seeds: tuple[int, ...], is_tested: bool = True
) -> tuple[Comparison, tuple[int, ...]]:
    seeds = shared_seeds if len(shared_seeds) == min(len(reference), len(variant)) else ()
    samples = [[row_scores[seed] for seed in seeds or row_scores] for row_scores in (reference, variant)]
    comparison = compare(samples[0], samples[1], paired=bool(seeds))
    if not is_tested:
        comparison = Comparison(comparison.difference, seed_count=comparison.seed_count, paired=comparison.paired)
    return comparison, seeds


def _assign_verdicts(
    comparisons: Sequence[tuple[Comparison, tuple[int, ...]]], margin: float, sequential: bool
) -> list[RowComparison]:
    p_values = [comparison.p for comparison, _ in comparisons]
    equivalence_p_values = [compute_equivalence_p(comparison, margin) for comparison, _ in comparisons]
    if sequential:
        # A comparison that has not reached its first analysis still belongs to the family.
        p_values = [1 if math.isnan(p) else adjust_for_interim_analyses(p) for p in p_values]
        # One boundary is crossed at most about half as often as either of two.
        equivalence_p_values = [adjust_for_interim_analyses(2 * p) / 2 if p < 0.5 else 1 for p in equivalence_p_values]
    test_count = sum(not math.isnan(p) for p in p_values)
    adjusted = zip(apply_holm_correction(p_values), apply_holm_correction(equivalence_p_values))
    results = []
    for (comparison, seeds), (p, equivalence_p) in zip(comparisons, adjusted):
        verdict: VerdictLabel = "unresolved"
        required_seed_count = None
        if math.isnan(comparison.p):
            verdict, p = "noise unknown", math.nan
        elif equivalence_p < ALPHA or (p < ALPHA and -margin < comparison.low and comparison.high < margin):
            verdict = "equivalent"
        elif p < ALPHA:
            verdict = "better" if comparison.difference > 0 else "worse"
        elif not sequential:
            required_seed_count = estimate_seed_count(comparison, margin, ALPHA / test_count)
        fields = vars(replace(comparison, p=p))
        results.append(RowComparison(**fields, verdict=verdict, seeds=seeds, required_seed_count=required_seed_count))
    return results
