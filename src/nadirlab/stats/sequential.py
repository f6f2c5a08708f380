"""A group-sequential design, which keeps the error rate when a comparison is tested again after each round of seeds.

Every interim analysis uses the same nominal level (Pocock 1977). The schedule is fixed in advance, so stopping a study
or raising its budget cannot add a test that the boundary does not allow for.
"""

import math
from functools import cache

import numpy as np
from scipy import special

ANALYSIS_SEED_COUNTS = (3, 4, 6, 8, 10, 15, 20, 30, 40, 50, 70, 100)
NOMINAL_LEVELS = np.logspace(-9, 0, 46)
QUADRATURE_POINTS = 120


def adjust_for_interim_analyses(nominal_p: float) -> float:
    """The probability, under the null hypothesis, that any analysis has a two-sided p-value of `nominal_p` or less."""
    if nominal_p < NOMINAL_LEVELS[0]:
        return nominal_p * len(ANALYSIS_SEED_COUNTS)  # Bonferroni's bound
    return math.exp(np.interp(math.log(nominal_p), np.log(NOMINAL_LEVELS), _tabulate_log_crossing_probabilities()))


def get_nominal_level(alpha: float) -> float:
    """The inverse of `adjust_for_interim_analyses`."""
    return math.exp(np.interp(math.log(alpha), _tabulate_log_crossing_probabilities(), np.log(NOMINAL_LEVELS)))


@cache
def _tabulate_log_crossing_probabilities() -> np.ndarray:
    return np.log([_compute_crossing_probability(level) for level in NOMINAL_LEVELS])


def _compute_crossing_probability(nominal_level: float) -> float:
    """Integrates the density of a Gaussian random walk between the boundaries (Armitage, McPherson and Rowe 1969)."""
    nodes, weights = special.roots_legendre(QUADRATURE_POINTS)
    positions, masses, probability = np.zeros(1), np.ones(1), 0.0
    for seed_count, increment in zip(ANALYSIS_SEED_COUNTS, np.diff(ANALYSIS_SEED_COUNTS, prepend=0)):
        boundary = -special.ndtri(nominal_level / 2) * math.sqrt(seed_count)
        deviation = math.sqrt(increment)
        probability += 2 * masses @ special.ndtr((positions - boundary) / deviation)
        steps = (nodes[:, None] * boundary - positions) / deviation
        densities = np.exp(-(steps**2) / 2) @ masses / (deviation * math.sqrt(2 * math.pi))
        positions, masses = nodes * boundary, densities * weights * boundary
    return probability
