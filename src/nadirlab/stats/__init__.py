"""Confidence intervals and hypothesis tests on per-seed scores. This package does not import torch."""

from nadirlab.stats.t_tests import Comparison, compare
from nadirlab.stats.verdicts import RowComparison, compare_pairs, compare_rows

__all__ = ["Comparison", "RowComparison", "compare", "compare_pairs", "compare_rows"]
