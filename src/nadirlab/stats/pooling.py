"""Paired t-tests whose variance is estimated from all rows of a study, with seeds as blocks."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from nadirlab.stats.t_tests import Comparison, compute_t_interval

type SeedScores = Mapping[int, float]

# Chosen by simulation. It keeps the error rate at 5% when the reference is twice as noisy.
SHARED_SHIFT_WEIGHT = 3


class PooledNoise:
    """The two-way layout of rows × `seeds`, over the rows that have all of those seeds."""

    def __init__(self, scores: Mapping[Hashable, SeedScores], seeds: Sequence[int]) -> None:
        required_seeds = set(seeds)
        names = [name for name, row_scores in scores.items() if required_seeds <= row_scores.keys()]
        table = np.array([[scores[name][seed] for seed in seeds] for name in names])
        self.row_count, self.seed_count = table.shape
        self.degrees_of_freedom = (self.row_count - 1) * (self.seed_count - 1)
        row_means = table.mean(1)
        residuals = table - row_means[:, None] - table.mean(0) + table.mean()
        squares = (residuals**2).sum(1)
        # Variances of the per-seed difference of two rows: over all pairs, and over the pairs that include each row.
        self.pooled_variance = 2 * squares.sum() / self.degrees_of_freedom
        self.row_variances = dict(zip(names, (self.row_count * squares + squares.sum()) / self.degrees_of_freedom))
        self.row_means, self.total_of_means = dict(zip(names, row_means)), row_means.sum()

    def compare_pair(self, reference: Hashable, variant: Hashable, alpha: float) -> Comparison:
        """The variance is the pooled one, or more if either row is noisier than the others."""
        difference = float(self.row_means[variant] - self.row_means[reference])
        # An error in the reference's mean shifts all rows alike, so its excess variance counts as far as they are.
        reference_excess = self.row_variances[reference] - self.pooled_variance
        reference_excess *= SHARED_SHIFT_WEIGHT * self._compute_shared_fraction(reference, difference)
        variance = max(self.pooled_variance + max(reference_excess, 0), self.row_variances[variant])
        standard_error = math.sqrt(variance / self.seed_count)
        return compute_t_interval(difference, standard_error, self.degrees_of_freedom, self.seed_count, True, alpha)

    def _compute_shared_fraction(self, reference: Hashable, difference: float) -> float:
        """The other rows' mean difference from the reference, as a fraction of `difference`, clipped to 0–1."""
        if self.row_count < 3 or difference == 0:
            return 1
        other_differences = self.total_of_means - self.row_count * self.row_means[reference] - difference
        return min(max(other_differences / (self.row_count - 2) / difference, 0), 1)
