"""Main effects and interactions in a full factorial grid."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np
from statsmodels.regression.linear_model import OLS

from nadirlab.stats.t_tests import Comparison, apply_holm_correction, compute_t_interval

type GridScores = Mapping[tuple[Hashable, ...], Mapping[int, float]]  # factor levels → seed → score


@dataclass(frozen=True)
class Effect:
    levels: Mapping[str, Hashable]  # one factor for a main effect, two for an interaction
    estimate: Comparison  # its p is Holm-adjusted


def estimate_effects(factors: Sequence[str], cells: GridScores) -> list[Effect]:
    """Returns the main effects and two-way interactions of a full factorial grid, averaged over the other factors.

    The levels of the first cell are the reference. An interaction is a difference of differences.
    """
    terms, contrasts = _build_contrasts(factors, list(cells))
    design, scores = _build_design_matrix(cells)
    fit = OLS(scores, design).fit()
    cell_count = len(cells)
    differences = (contrasts @ fit.params[:cell_count]).tolist()
    if fit.df_resid < 1:
        return [Effect(term, Comparison(difference)) for term, difference in zip(terms, differences)]

    covariance = fit.cov_params()[:cell_count, :cell_count]
    standard_errors = np.sqrt(((contrasts @ covariance) * contrasts).sum(1).clip(0)).tolist()
    estimates = [
        compute_t_interval(difference, standard_error, fit.df_resid)
        for difference, standard_error in zip(differences, standard_errors)
    ]
    p_values = apply_holm_correction([estimate.p for estimate in estimates])
    seed_count = min(map(len, cells.values()))
    return [
        Effect(term, replace(estimate, p=p, seed_count=seed_count))
        for term, estimate, p in zip(terms, estimates, p_values)
    ]


def _build_contrasts(
    factors: Sequence[str], cell_levels: Sequence[tuple[Hashable, ...]]
) -> tuple[list[dict[str, Hashable]], np.ndarray]:
    """Returns each term as factor → level, and the (terms, cells) weights that estimate them from the cell means."""
    signs = {}
    for factor, levels in zip(factors, zip(*cell_levels)):
        reference, *other_levels = dict.fromkeys(levels)
        for level in other_levels:
            signs[factor, level] = np.array([(value == level) - (value == reference) for value in levels])

    main_effects = [[key] for key in signs]
    interactions = [[first, second] for first, second in combinations(signs, 2) if first[0] != second[0]]
    terms = main_effects + interactions
    contrasts = []
    for term in terms:
        weights = np.prod([signs[key] for key in term], 0)
        contrasts.append(weights * (2.0 ** len(term) / np.abs(weights).sum()))
    return [dict(term) for term in terms], np.array(contrasts)


def _build_design_matrix(cells: GridScores) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (runs, cells + seed blocks) indicators and the (runs,) scores. Seeds are blocks only if shared."""
    cell_indices, seeds, scores = [], [], []
    for cell_index, seed_scores in enumerate(cells.values()):
        cell_indices += [cell_index] * len(seed_scores)
        seeds += list(seed_scores)
        scores += list(seed_scores.values())

    has_shared_seeds = len({frozenset(seed_scores) for seed_scores in cells.values()}) == 1
    block_seeds = sorted(set(seeds))[1:] if has_shared_seeds else []
    design = np.c_[np.equal.outer(cell_indices, np.arange(len(cells))), np.equal.outer(seeds, block_seeds)]
    return design.astype(np.float64), np.array(scores)


def is_full_grid(cell_levels: Sequence[tuple[Hashable, ...]]) -> bool:
    """Whether the cells are every combination of two or more factors, each once."""
    factor_levels = [set(levels) for levels in zip(*cell_levels)]
    return (
        len(factor_levels) > 1
        and len(cell_levels) == math.prod(map(len, factor_levels))
        and set(cell_levels) == set(product(*factor_levels))
    )
