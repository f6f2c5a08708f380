"""Presents the statistical tests: the tables of verdicts and of effects, and a summary sentence."""

import math
from collections.abc import Sequence

from nadirlab.report.columns import METHOD_COLUMN, SEED_COUNT_COLUMN
from nadirlab.report.footnotes import SINGLE_SEED_HINT
from nadirlab.report.section import Section
from nadirlab.report.table import DASH, Cell, Column, Note, Table, format_number
from nadirlab.report.verdicts import ComparisonResult, describe_effect, format_effect_name
from nadirlab.stats import Comparison, RowComparison
from nadirlab.stats.effects import Effect
from nadirlab.stats.t_tests import MAX_SEEDS

MIN_BOOTSTRAP_SCENES = 20
MAX_SUMMARY_NAMES = 3
REFERENCE_COLUMN = Column("against", "Reference", is_label=True)
SEED_INTERVAL_COLUMN = Column("seeds", "95% CI (seeds)")
SCENE_INTERVAL_COLUMN = Column("scenes", "95% CI (scenes)")
P_VALUE_COLUMN = Column("p (Holm)", "p (Holm)")
VERDICT_SUMMARIES = {
    "better": "Significantly better",
    "worse": "Significantly worse",
    "equivalent": "Equivalent",
    "unresolved": "Unresolved with these seeds",
    "noise unknown": "Not tested (single seed)",
}


def build_verdict_table(section: Section, results: Sequence[ComparisonResult]) -> Table | None:
    if not results:
        return None
    difference_column = _get_difference_column(section)
    columns = [
        METHOD_COLUMN,
        REFERENCE_COLUMN,
        Column("verdict", "Verdict", is_label=True),
        difference_column,
        SEED_INTERVAL_COLUMN,
        P_VALUE_COLUMN,
        SEED_COUNT_COLUMN,
        SCENE_INTERVAL_COLUMN,
    ]
    rows = []
    run_names = []
    for result in results:
        comparison = result.comparison
        interval = result.bootstrap_interval
        scene_bounds = (interval.low, interval.high) if interval else (math.nan, math.nan)
        cells = [
            Cell(section.method_labels[result.variant], fields={METHOD_COLUMN.key: result.name}),
            Cell(section.method_labels[result.reference], fields={REFERENCE_COLUMN.key: result.reference_name}),
            _format_verdict(comparison),
            format_number(comparison.difference, 1, signed=True),
            format_interval(SEED_INTERVAL_COLUMN, comparison.low, comparison.high),
            format_p_value(comparison.p),
            _format_seed_count(comparison),
            format_interval(SCENE_INTERVAL_COLUMN, *scene_bounds),
        ]
        rows.append({column.key: cell for column, cell in zip(columns, cells)})
        run_names.append([run.name for run in result.runs])
    return Table(
        section.format_caption("Significance tests"), columns, rows, _build_verdict_notes(section, results), run_names
    )


def _build_verdict_notes(section: Section, results: Sequence[ComparisonResult]) -> list[Note]:
    margin = section.options.margin
    test_count = sum(not math.isnan(result.comparison.p) for result in results)
    texts = [f"Δ is the difference from the reference in {section.metric_label}, in percentage points."]
    if test_count:
        family = "1 comparison" if test_count == 1 else f"{test_count} comparisons"
        if any(result.family_size < len(results) for result in results):
            family = "the comparisons under equal training settings, and for those of each swept setting"
        texts += [
            "CIs over seeds are t intervals, not adjusted for multiple comparisons. Where seeds are paired, the "
            "variance is pooled over the methods, and increased for a noisier one; otherwise Welch's test is used. "
            f"Verdicts and p-values are Holm-adjusted for {family}, at the 5% level.",
            f"Equivalent means within ±{margin:g} points, by two one-sided tests.",
        ]
    if any(result.is_sequential for result in results):
        texts.append(
            "Where seeds were added in rounds, CIs and p-values allow for the interim analyses (Pocock boundary). "
            "A difference that resolved early tends to be overestimated."
        )
    compared_rows = {row for result in results for row in (result.reference, result.variant)}
    if names := [section.method_labels[row] for row in section.evaluated_rows[1:] if row not in compared_rows]:
        texts.append(f"Not compared, for lack of a control with the same training settings: {'; '.join(names)}.")
    if any(len(result.runs) < len(result.reference.finished_runs + result.variant.finished_runs) for result in results):
        texts.append("Unmatched seeds are excluded from paired comparisons, so Δ can differ from the ablation table.")
    if any(result.is_below_margin for result in results):
        texts.append("Equivalence is not claimed where both methods score below the margin.")
    if intervals := [result.bootstrap_interval for result in results if result.bootstrap_interval]:
        text = (
            f"CIs over scenes are from a paired bootstrap of the {section.split_label} set (1,000 resamples). They "
            "reflect the sampling of scenes for these checkpoints, not the variance between training runs."
        )
        if intervals[0].scene_count < MIN_BOOTSTRAP_SCENES:
            text += f" With only {intervals[0].scene_count} scenes, they are too narrow."
        texts.append(text)
    notes = list(map(Note, texts))
    if any(result.comparison.required_seed_count for result in results):
        text = (
            "Seeds needed is a rough estimate of the sample size per method for 80% power at the observed difference, "
            f"or at {margin:g} points if that is larger."
        )
        notes.append(Note(text, is_diagnostic=True))
    if test_count < len(results):
        notes += [Note("Comparisons with a single seed are not tested."), SINGLE_SEED_HINT]
    return notes


def build_effect_table(section: Section, effects: Sequence[Effect]) -> Table | None:
    if not effects:
        return None
    columns = [
        Column("effect", "Effect", is_label=True),
        _get_difference_column(section),
        SEED_INTERVAL_COLUMN,
        P_VALUE_COLUMN,
    ]
    rows = []
    for effect in effects:
        cells = [
            Cell(describe_effect(section, effect), fields={"effect": format_effect_name(effect)}),
            format_number(effect.estimate.difference, 1, signed=True),
            format_interval(SEED_INTERVAL_COLUMN, effect.estimate.low, effect.estimate.high),
            format_p_value(effect.estimate.p),
        ]
        rows.append({column.key: cell for column, cell in zip(columns, cells)})
    definition = (
        "A main effect is the mean difference in percentage points, averaged over the other factors. "
        "An interaction (×) is the change in one factor's effect when the other factor is also applied."
    )
    if math.isnan(effects[0].estimate.p):
        method = "Results are from a single seed, so their variance is unknown."
    else:
        method = "Variance is pooled over all methods by ordinary least squares, with shared seeds as blocks."
        if any(run.config.sequential for row in section.rows for run in row.runs):
            method += " These tests are exploratory: they do not allow for the interim analyses that added seeds."
    return Table(
        section.format_caption("Main effects and interactions"), columns, rows, [Note(definition), Note(method)]
    )


def summarize_verdicts(section: Section, results: Sequence[ComparisonResult]) -> str:
    """Lists the rows by the verdict of their first comparison, which is the one against their control."""
    baseline_name = section.method_labels[section.rows[0]]
    first_results: dict[str, ComparisonResult] = {}
    for result in results:
        first_results.setdefault(section.method_labels[result.variant], result)
    names_by_verdict: dict[str, list[str]] = {label: [] for label in VERDICT_SUMMARIES}
    for name, result in first_results.items():
        suffix = "" if result.reference is section.rows[0] else f" vs. {section.method_labels[result.reference]}"
        names_by_verdict[result.comparison.verdict].append(name + suffix)

    sentences = [f"{section.metric_label} compared with {baseline_name}."]
    for label, names in names_by_verdict.items():
        if names:
            listing = "; ".join(names) if len(names) <= MAX_SUMMARY_NAMES else f"{len(names)} methods"
            sentences.append(f"{VERDICT_SUMMARIES[label]}: {listing}.")
    return " ".join(sentences)


def _get_difference_column(section: Section) -> Column:
    heading = f"Δ {section.metric_label}"
    return Column(heading, heading)


def _format_verdict(comparison: RowComparison) -> Cell:
    text: str = comparison.verdict
    if seed_count := comparison.required_seed_count:
        qualifier = "at least" if seed_count == MAX_SEEDS else "about"
        text += f" ({qualifier} {seed_count:,} seeds needed)"
    fields = {"verdict": comparison.verdict, "seeds needed": seed_count}
    return Cell(text, fields=fields, bold=comparison.verdict in ("better", "worse"), latex_text=comparison.verdict)


def format_interval(column: Column, low: float, high: float) -> Cell:
    field_names = (f"{column.key} low", f"{column.key} high")
    if math.isnan(low):
        return Cell(DASH, fields=dict.fromkeys(field_names))
    return Cell(f"{low:+z.1f} to {high:+z.1f}", low, dict(zip(field_names, (low, high))))


def format_p_value(p: float) -> Cell:
    if math.isnan(p):
        return Cell(DASH)
    return Cell("< 0.001" if p < 0.001 else f"{p:.3f}", p)


def _format_seed_count(comparison: Comparison) -> Cell:
    seed_count = comparison.seed_count
    text = f"{seed_count} paired" if comparison.paired and seed_count > 1 else str(seed_count)
    return Cell(text, seed_count, {"n": seed_count, "paired": comparison.paired})
