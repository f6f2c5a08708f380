"""The table that says whether each effect lasts under a longer training schedule."""

import math
from collections.abc import Sequence

from nadirlab.report.columns import METHOD_COLUMN, SEED_COUNT_COLUMN
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.schedule_trends import ScheduleTrend, get_epochs
from nadirlab.report.section import Section
from nadirlab.report.table import Cell, Column, Note, Table, format_number
from nadirlab.report.verdict_tables import (
    P_VALUE_COLUMN,
    REFERENCE_COLUMN,
    SEED_INTERVAL_COLUMN,
    format_interval,
    format_p_value,
)

TREND_DEFINITIONS = {
    "holds": "the effect is significant, and the change is within ±{margin:g} points",
    "persists": "the effect is significant at both schedules, but these seeds cannot tell whether its size changes",
    "grows": "the effect at the short schedule is significant, and its size increases significantly",
    "shrinks": "the effect at the short schedule is significant, and its size decreases significantly",
    "reverses": "the change is significant, and the two effects are significant with opposite signs",
    "emerges": "the change is significant, and the effect is significant only at the long schedule",
    "no effect": "the effect is within ±{margin:g} points at both schedules",
    "unresolved": "these seeds cannot tell whether the effect lasts",
    "noise unknown": "too few seeds were trained with both schedules for a test",
}


def get_trend_label(section: Section, row: RunGroup) -> str:
    """The row's label without its epochs."""
    return section.labeler.describe_row(row, omitted_key="epochs")


def build_schedule_table(section: Section, trends: Sequence[ScheduleTrend]) -> Table | None:
    if not trends:
        return None
    columns = [
        METHOD_COLUMN,
        REFERENCE_COLUMN,
        Column("trend", "Trend", is_label=True),
        Column("epochs", "Epochs"),
        Column("Δ short", "Δ (short)"),
        Column("Δ long", "Δ (long)"),
        Column("change", "Change"),
        SEED_INTERVAL_COLUMN,
        P_VALUE_COLUMN,
        SEED_COUNT_COLUMN,
    ]
    rows = []
    run_names = []
    for trend in trends:
        first, last, change = trend.comparisons[0], trend.comparisons[-1], trend.change
        epochs = {"short epochs": get_epochs(first), "long epochs": get_epochs(last)}
        difference = change.difference if change else last.comparison.difference - first.comparison.difference
        cells = [
            Cell(get_trend_label(section, first.variant), fields={METHOD_COLUMN.key: first.name}),
            Cell(get_trend_label(section, first.reference), fields={REFERENCE_COLUMN.key: first.reference_name}),
            Cell(trend.label),
            Cell(f"{get_epochs(first)} vs. {get_epochs(last)}", get_epochs(last), epochs),
            format_number(first.comparison.difference, 1, signed=True),
            format_number(last.comparison.difference, 1, signed=True),
            format_number(difference, 1, signed=True),
            format_interval(SEED_INTERVAL_COLUMN, *((change.low, change.high) if change else (math.nan, math.nan))),
            format_p_value(change.p if change else math.nan),
            format_number(change.seed_count if change else 0, 0),
        ]
        rows.append({column.key: cell for column, cell in zip(columns, cells)})
        run_names.append([run.name for run in (*first.runs, *last.runs)])

    texts = [
        f"Δ is the difference from the reference in {section.metric_label}, in percentage points, at the shortest and "
        "the longest schedule. Change is the difference between the two, over the n seeds that both schedules have. "
        "The CI and the Holm-adjusted p-value are for the change, from a t-test with the variance pooled over methods."
    ]
    labels = {trend.label for trend in trends}
    for label, definition in TREND_DEFINITIONS.items():
        if label in labels:
            texts.append(f"{label.capitalize()}: {definition.format(margin=section.options.margin)}.")
    caption = section.format_caption("Effect of each method at a short and a long training schedule")
    return Table(caption, columns, rows, list(map(Note, texts)), run_names)
