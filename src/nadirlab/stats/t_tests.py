"""t intervals, equivalence tests, Holm's correction and sample sizes."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

ALPHA = 0.05
POWER = 0.8
MAX_SEEDS = 1000
MIN_STANDARD_ERROR = 1e-12  # avoids a division by zero when all seeds give the same score


@dataclass(frozen=True)
class Comparison:
    """Variant minus baseline, in the units of the scores. With one seed, the interval and the test are NaN."""

    difference: float
    low: float = math.nan  # bounds of the 95% CI
    high: float = math.nan
    p: float = math.nan  # two-sided
    standard_error: float = math.nan
    degrees_of_freedom: float = math.nan
    seed_count: int = 1  # of the smaller sample
    paired: bool = False


def compare(baseline_scores: ArrayLike, variant_scores: ArrayLike, paired: bool | None = None) -> Comparison:
    """Returns the t interval and t-test of the difference in means. Each sample has one score per seed.

    Samples of equal length are paired by position, unless `paired=False`. Unpaired samples use Welch's test.
    """
    baseline = validate_scores(baseline_scores, "baseline_scores")
    variant = validate_scores(variant_scores, "variant_scores")
    if paired is None:
        paired = len(baseline) == len(variant)
    elif paired and len(baseline) != len(variant):
        raise ValueError(f"paired=True needs samples of equal length, but got {len(baseline)} and {len(variant)}")

    difference = float(variant.mean() - baseline.mean())
    seed_count = min(len(baseline), len(variant))
    if seed_count < 2:
        return Comparison(difference, paired=paired)

    samples = [variant - baseline] if paired else [baseline, variant]
    mean_variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    sample_degrees = np.array([len(sample) - 1 for sample in samples])
    if paired or not mean_variances.any():
        degrees_of_freedom = sample_degrees.sum()
    else:  # Welch–Satterthwaite equation
        degrees_of_freedom = mean_variances.sum() ** 2 / (mean_variances**2 / sample_degrees).sum()
    return compute_t_interval(
        difference, math.sqrt(mean_variances.sum()), float(degrees_of_freedom), seed_count, paired
    )


def validate_scores(scores: ArrayLike, parameter_name: str) -> np.ndarray:
    array = np.asarray(scores, np.float64)
    if array.ndim != 1 or not len(array) or not np.isfinite(array).all():
        raise ValueError(f"{parameter_name} must be a non-empty list of finite numbers, one per seed; got {scores!r}")
    return array


def compute_t_interval(
    difference: float,
    standard_error: float,
    degrees_of_freedom: float,
    seed_count: int = 1,
    paired: bool = False,
    alpha: float = ALPHA,
) -> Comparison:
    half_width = float(special.stdtrit(degrees_of_freedom, 1 - alpha / 2)) * standard_error
    return Comparison(
        difference=difference,
        low=difference - half_width,
        high=difference + half_width,
        p=2 * _compute_one_sided_p(abs(difference), standard_error, degrees_of_freedom),
        standard_error=standard_error,
        degrees_of_freedom=degrees_of_freedom,
        seed_count=seed_count,
        paired=paired,
    )


def _compute_one_sided_p(distance: float, standard_error: float, degrees_of_freedom: float) -> float:
    return float(special.stdtr(degrees_of_freedom, -distance / max(standard_error, MIN_STANDARD_ERROR)))


def compute_equivalence_p(comparison: Comparison, margin: float) -> float:
    """The p-value of two one-sided tests (TOST) that the difference is within ± `margin`."""
    if comparison.seed_count < 2:
        return math.nan
    distance = margin - abs(comparison.difference)
    return _compute_one_sided_p(distance, comparison.standard_error, comparison.degrees_of_freedom)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """NaNs do not count as tests. statsmodels' `multipletests` runs the garbage collector, at 50 ms or more a call."""
    adjusted = np.array(p_values, np.float64)
    test_count = (~np.isnan(adjusted)).sum()
    order = np.argsort(adjusted)[:test_count]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(test_count, 0, -1)).clip(max=1)
    return adjusted.tolist()


def estimate_seed_count(comparison: Comparison, margin: float, alpha: float) -> int:
    """The sample size with 80% power for the observed difference, or for `margin` if that is larger."""
    standard_deviation = max(comparison.standard_error, MIN_STANDARD_ERROR) * math.sqrt(comparison.seed_count)
    effect_size = max(abs(comparison.difference), margin) / standard_deviation

    degrees_per_seed = comparison.degrees_of_freedom / (comparison.seed_count - 1) if comparison.paired else 2

    def has_enough_power(seed_count: int) -> bool:
        degrees_of_freedom = (seed_count - 1) * degrees_per_seed
        critical_value = special.stdtrit(degrees_of_freedom, 1 - alpha / 2)
        power = special.nctdtr(degrees_of_freedom, -effect_size * math.sqrt(seed_count), -critical_value)
        return math.isnan(power) or power >= POWER  # SciPy can return NaN for a very large noncentrality

    candidates = range(comparison.seed_count + 1, MAX_SEEDS)
    return candidates.start + bisect_left(candidates, True, key=has_enough_power)
