"""Simulate studies of six rows, and print the verdicts' error rates, power and cost in runs.

    python benchmarks/verdicts.py [--studies 4000]

Scores are in units of the standard deviation between seeds.
"""

import argparse

import numpy as np

from nadirlab.stats import compare_rows

ROW_NAMES = "abcdef"  # the first is the baseline
MIXED_GAINS = np.array([0, 0, 0, 1, 3, 3])


def compare_study(scores, margin, sequential=False):
    return list(compare_rows(dict(zip(ROW_NAMES, scores)), "a", margin, sequential).values())


def measure_error_rate(studies, sequential):
    """With a margin of 0, so that no false winner is hidden by an `equivalent`."""
    verdicts = [{result.verdict for result in compare_study(scores, 0, sequential)} for scores in studies]
    return np.mean([bool(labels & {"better", "worse"}) for labels in verdicts])


def measure_power(studies, margin, sequential):
    """For each variant, the fraction of correct verdicts; and the mean number of runs."""
    results = [compare_study(scores, margin, sequential) for scores in studies]
    expected = np.where(MIXED_GAINS[1:] > 0, "better", "equivalent")
    verdicts = np.array([[result.verdict for result in study] for study in results])
    seed_counts = np.array([[result.seed_count for result in study] for study in results])
    return (verdicts == expected).mean(0), (seed_counts.sum(1) + seed_counts.max(1)).mean()


def find_equal_fixed_design(studies, margin, power):
    """The fewest seeds with which a fixed design gives as many correct verdicts."""
    low, high = 3, studies.shape[2]
    while low < high:
        middle = (low + high) // 2
        is_enough = measure_power(studies[..., :middle], margin, False)[0].mean() >= power
        low, high = (low, middle) if is_enough else (middle + 1, high)
    return low


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=4000)
    study_count, rng = parser.parse_args().studies, np.random.default_rng(0)
    noise = rng.normal(size=(study_count, 6, 150))
    cases = {
        "normal": noise,
        "a variant twice as noisy": noise * np.array([1, 2, 1, 1, 1, 1])[:, None],
        "the baseline twice as noisy": noise * np.array([2, 1, 1, 1, 1, 1])[:, None],
        "heavy tails (t, 3 df)": rng.standard_t(3, noise.shape),
    }
    print("Studies with a false winner, at 3, 5 and 10 seeds and under seed=auto max_seeds=100:")
    for name, studies in cases.items():
        rates = [measure_error_rate(studies[..., :count], False) for count in (3, 5, 10)]
        rates.append(measure_error_rate(studies[..., :100], True))
        print(f"  {name}: {', '.join(f'{rate:.1%}' for rate in rates)}", flush=True)
    one_gain = noise[..., :3] + np.array([0, 3, 0, 0, 0, 0])[:, None]
    power = np.mean([compare_study(scores, 0.5)[0].verdict == "better" for scores in one_gain])
    print(f"Three seeds find a gain of 3 SD: {power:.1%}")
    print(f"seed=auto against a fixed design with as many correct verdicts, for gains of {MIXED_GAINS[1:]} SD:")
    mixed = noise[: study_count // 8] + MIXED_GAINS[:, None]
    for margin in (0.7, 1):
        for max_seeds in (20, 50, 100):
            powers, run_count = measure_power(mixed[..., :max_seeds], margin, True)
            fixed_count = 6 * find_equal_fixed_design(mixed, margin, powers.mean())
            summary = f"{run_count:.0f} runs against {fixed_count} ({run_count / fixed_count:.0%})"
            print(f"  margin {margin} SD, max_seeds={max_seeds}: power {powers.round(2)}; {summary}", flush=True)
