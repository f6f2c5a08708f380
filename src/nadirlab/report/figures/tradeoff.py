"""Accuracy against computational cost."""

from collections.abc import Mapping
from statistics import fmean, median, stdev

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nadirlab.report.figures.style import PAGE_WIDTH, CaptionedFigure, LegendHandle, add_row_legend, get_row_styles
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section

# The x axis spans at least this fraction of its midpoint, so that timing noise does not look like a difference.
MIN_RELATIVE_SPAN = 0.2


def draw_tradeoff(section: Section) -> CaptionedFigure | None:
    rows = section.evaluated_rows
    if len(rows) < 2:
        return None
    costs_by_label = {
        "Parameters (M)": {row: row.finished_runs[0].cost.params / 1e6 for row in rows},
        "GFLOPs": {row: row.finished_runs[0].cost.gflops for row in rows},
    }
    if section.latency_protocol:
        median_latencies = {}
        for row in rows:
            if latencies := section.get_latencies(row):
                median_latencies[row] = median(latency.latency_ms for latency in latencies)
        costs_by_label["Latency (ms)"] = median_latencies

    figure = Figure((PAGE_WIDTH, 2.6))
    panels = figure.subplots(1, len(costs_by_label), sharey=True, squeeze=False)[0]
    handles: dict[RunGroup, LegendHandle] = {}
    for axes, (label, costs) in zip(panels, costs_by_label.items()):
        handles |= _draw_panel(axes, section, costs)
        axes.set_xlabel(label)
    panels[0].set_ylabel(f"{section.metric_label} (%)")
    add_row_legend(figure, section, handles)
    caption = "Accuracy versus model size and computational cost (mean ± SD over seeds)."
    if section.latency_protocol:
        caption += f" Latency is measured on {section.latency_protocol.device}."
    return CaptionedFigure("tradeoff", caption, figure)


def _draw_panel(axes: Axes, section: Section, costs: Mapping[RunGroup, float]) -> dict[RunGroup, LegendHandle]:
    styles = get_row_styles(section)
    other_rows = [row for row in costs if row not in styles]
    other_scores = [row.compute_mean_score(section.metric) for row in other_rows]
    axes.plot([costs[row] for row in other_rows], other_scores, ".", color="0.75")

    handles: dict[RunGroup, LegendHandle] = {}
    for row, style in styles.items():
        if row in costs:
            scores = list(row.get_scores(section.metric).values())
            standard_deviation = stdev(scores) if len(scores) > 1 else None
            handles[row] = axes.errorbar(
                costs[row], fmean(scores), standard_deviation, fmt=style.marker, color=style.color, capsize=2, lw=0.8
            )
    axes.margins(0.12)
    left, right = axes.get_xlim()
    midpoint = (left + right) / 2
    half_span = max(right - left, MIN_RELATIVE_SPAN * midpoint) / 2
    axes.set_xlim(midpoint - half_span, midpoint + half_span)
    return handles
