import math
from itertools import product

import numpy as np
import pytest
import scipy.stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestIndPower, TTestPower
from statsmodels.stats.weightstats import ttost_paired

import nadirlab
from nadirlab.stats import compare, compare_rows
from nadirlab.stats.effects import estimate_effects
from nadirlab.stats.sequential import ANALYSIS_SEED_COUNTS, adjust_for_interim_analyses, get_nominal_level
from nadirlab.stats.t_tests import apply_holm_correction

MARGIN = 0.5


def compare_variants(baseline, *variants, margin=MARGIN, sequential=False):
    return list(compare_rows(dict(enumerate((baseline, *variants))), 0, margin, sequential).values())


@pytest.mark.parametrize(
    ("baseline_count", "variant_count", "paired", "expect_paired"),
    [(3, 3, None, True), (5, 5, False, False), (3, 6, None, False)],
)
def test_interval_and_p_value_match_scipy(baseline_count, variant_count, paired, expect_paired):
    baseline = np.random.default_rng(0).normal(50, 1, baseline_count)
    variant = np.random.default_rng(1).normal(51, 2, variant_count)
    if expect_paired:
        expected = scipy.stats.ttest_rel(variant, baseline)
    else:
        expected = scipy.stats.ttest_ind(variant, baseline, equal_var=False)
    actual = nadirlab.stats.compare(list(baseline), tuple(variant), paired)
    assert (actual.low, actual.high, actual.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert actual.difference == pytest.approx(variant.mean() - baseline.mean())


def test_compare_handles_single_seed_and_zero_variance():
    single_seed = compare([50], [59])
    identical = compare([1, 2, 3], [1, 2, 3])

    assert single_seed.difference == 9 and math.isnan(single_seed.p)
    assert (identical.p, identical.low, identical.high) == (1, 0, 0)
    assert [result.verdict for result in compare_variants([1, 2, 3], [9], [1, 2, 3], [2, 3, 4])] == [
        "noise unknown",
        "equivalent",
        "better",
    ]


@pytest.mark.parametrize("scores", [[], [1, math.nan], [[1, 2]], 3])
def test_compare_rejects_invalid_scores(scores):
    with pytest.raises(ValueError, match="variant_scores"):
        compare([1, 2], scores)


def test_holm_correction_matches_statsmodels():
    p_values = np.random.default_rng(0).uniform(0, 0.2, 12)
    assert apply_holm_correction(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


def test_two_rows_match_the_paired_t_test_and_tost():
    verdicts = set()
    for baseline, variant in np.random.default_rng(0).normal(0, 0.3, (100, 2, 4)):
        (result,) = compare_variants(baseline, variant)
        assert result.p == pytest.approx(scipy.stats.ttest_rel(variant, baseline).pvalue)
        assert (result.verdict == "equivalent") == (ttost_paired(variant, baseline, -MARGIN, MARGIN)[0] < 0.05)
        verdicts.add(result.verdict)
    assert verdicts >= {"equivalent", "unresolved"}


def test_pooled_interval_matches_two_way_anova_unless_a_row_is_noisier():
    scores = np.random.default_rng(0).normal(50, 1, (4, 5))
    scores[2] += [3, -3, 3, -3, 0]
    design = np.c_[np.repeat(np.eye(4), 5, 0)[:, 1:], np.tile(np.eye(5), (4, 1))]
    intervals = OLS(scores.ravel(), design).fit().conf_int()
    quiet, noisy, _ = compare_variants(*scores)
    assert (quiet.low, quiet.high) == pytest.approx(tuple(intervals[0]))
    assert noisy.high - noisy.low > 1.1 * (quiet.high - quiet.low)


def test_significant_difference_within_the_margin_is_equivalent():
    (result,) = compare_variants([50, 51, 52], [50.2, 51.21, 52.19])
    assert result.p < 0.01 and result.verdict == "equivalent"


@pytest.mark.parametrize(("paired", "power_analysis"), [(True, TTestPower), (False, TTestIndPower)])
def test_required_seed_count_matches_statsmodels(paired, power_analysis):
    baseline = np.array([50.0, 51, 49])
    variant = np.array([51.6, 50.6, 49.6])
    standard_deviation = (variant - baseline).std(ddof=1) if paired else 1
    expected = power_analysis().solve_power(0.6 / standard_deviation, alpha=0.05, power=0.8)
    (result,) = compare_variants(baseline, dict(enumerate(variant, 0 if paired else 3)))
    assert result.required_seed_count == math.ceil(expected)


def test_interim_adjustment_matches_simulated_random_walks():
    counts = np.array(ANALYSIS_SEED_COUNTS)
    steps = np.random.default_rng(0).normal(size=(200_000, len(counts))) * np.sqrt(np.diff(counts, prepend=0))
    min_p_values = 2 * scipy.stats.norm.sf(np.abs(steps.cumsum(1) / np.sqrt(counts)).max(1))
    assert np.mean(min_p_values < get_nominal_level(0.05)) == pytest.approx(0.05, abs=0.002)
    assert np.mean(min_p_values < 0.05) == pytest.approx(adjust_for_interim_analyses(0.05), abs=0.004)


@pytest.mark.parametrize(("seed_count", "sequential"), [(3, False), (20, True)])
@pytest.mark.parametrize("noisy_row", [0, 1])
def test_false_winners_are_rare_with_one_noisy_row(seed_count, sequential, noisy_row):
    rng = np.random.default_rng(1)
    studies = rng.normal(size=(400, 6, seed_count))
    studies[:, noisy_row] *= 2
    studies += rng.normal(size=(400, 1, seed_count))
    results = [compare_variants(*scores, margin=0, sequential=sequential) for scores in studies]
    # benchmarks/verdicts.py measures the rate precisely. Without the interim adjustment it is over 10%.
    assert np.mean([any(result.verdict != "unresolved" for result in study) for study in results]) <= 0.07


def test_three_seeds_find_a_gain_of_three_standard_deviations():
    studies = np.random.default_rng(0).normal(size=(800, 6, 3)) + np.array([0, 3, 0, 0, 0, 0])[:, None]
    assert np.mean([compare_variants(*scores)[0].verdict == "better" for scores in studies]) >= 0.55


def test_sequential_verdict_is_final_and_ignores_seeds_between_analyses():
    scores = np.random.default_rng(0).normal(size=(3, 9)) + np.array([0, 12, 0])[:, None]
    (early, _), (late, unresolved) = (compare_variants(*scores[:, :count], sequential=True) for count in (4, 9))
    assert early == late and early.verdict == "better"
    assert (unresolved.verdict, unresolved.seed_count) == ("unresolved", 8)


def simulate_grid_estimates(rng):
    """Term → estimate, for a 2 × 2 × 3 grid with three seeds."""
    seed_noise = rng.normal(0, 1, 3)
    cells = {}
    for a, b, c in product([0, 1], [0, 1], "xyz"):
        mean = 50 + 2 * a + 1.5 * a * b - (c == "z")
        cells[a, b, c] = dict(enumerate(mean + seed_noise + rng.normal(0, 0.4, 3)))
    estimates = {}
    for effect in estimate_effects("abc", cells):
        term = "".join(f"{factor}{level}" for factor, level in effect.levels.items())
        estimates[term] = effect.estimate
    return estimates


def test_simulated_effects_and_interactions_are_recovered():
    rng = np.random.default_rng(0)
    studies = [simulate_grid_estimates(rng) for _ in range(300)]
    true_effects = dict.fromkeys(studies[0], 0) | {"a1": 2.75, "b1": 0.75, "cz": -1, "a1b1": 1.5}
    assert len(true_effects) == 4 + 5
    is_covered = []
    for term, expected in true_effects.items():
        estimates = [study[term] for study in studies]
        assert np.mean([estimate.difference for estimate in estimates]) == pytest.approx(expected, abs=0.06)
        rejection_rate = np.mean([estimate.p < 0.05 for estimate in estimates])
        assert rejection_rate > 0.9 if expected else rejection_rate < 0.03
        is_covered += [estimate.low <= expected <= estimate.high for estimate in estimates]
    assert 0.93 <= np.mean(is_covered) <= 0.97


def test_single_seed_grid_has_effects_without_intervals():
    effects = estimate_effects("ab", {(0, 0): {0: 1}, (0, 1): {0: 2}, (1, 0): {0: 4}, (1, 1): {0: 9}})
    assert [effect.estimate.difference for effect in effects] == pytest.approx([5, 3, 4])
    assert all(math.isnan(effect.estimate.low) for effect in effects)
