"""Precision–recall curves, the confusion matrix, and the TIDE error breakdown."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nadirlab.file_io import load_arrays
from nadirlab.report.artifacts import get_analysis_artifact
from nadirlab.report.figures.style import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    CaptionedFigure,
    LegendHandle,
    RowStyle,
    add_legend,
    add_row_legend,
    get_row_styles,
    wrap_label,
)
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section

MAX_CLASSES = 24
BACKGROUND_INDEX = -1  # in a confusion matrix
# In the order of the `errors` array. Its `error_names` differ between releases.
TIDE_ERROR_TYPES = ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss")


def draw_mean_pr_curves(section: Section) -> CaptionedFigure | None:
    precisions = _load_plotted_rows(section, "precision")
    if not precisions:
        return None
    styles = get_row_styles(section)
    figure = Figure((COLUMN_WIDTH, 2.9 + 0.15 * len(precisions)))
    axes = figure.subplots()
    handles = []
    labels = []
    for row, precision in precisions.items():
        has_ground_truth = ~np.isnan(precision[0, :, 0])
        handles.append(_draw_pr_curve(axes, precision[:, has_ground_truth].mean((0, 1)), styles[row]))
        labels.append(f"{section.method_labels[row]} ({row.compute_mean_score('map50'):.1f})")
    axes.set(xlabel="Recall", ylabel="Precision")
    add_legend(figure, handles, labels, 1)
    caption = "Precision–recall curves at IoU 0.5, averaged over classes and seeds. The legend gives mAP50 (%)."
    return CaptionedFigure("pr_rows", caption, figure)


def draw_class_pr_curves(section: Section) -> CaptionedFigure | None:
    precisions = _load_plotted_rows(section, "precision")
    if not precisions:
        return None
    styles = get_row_styles(section)
    class_names = _select_frequent_classes(section)
    column_count = _choose_column_count(len(class_names))
    row_count = math.ceil(len(class_names) / column_count)
    panel_width = PAGE_WIDTH / max(column_count, 3)
    figure = Figure((max(panel_width * column_count, COLUMN_WIDTH), row_count * panel_width * 0.88 + 0.7))
    handles: dict[RunGroup, LegendHandle] = {}
    for panel_index, (class_index, class_name) in enumerate(class_names.items()):
        axes = figure.add_subplot(row_count, column_count, panel_index + 1)
        axes.set(title=wrap_label(class_name, 22), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        for row, precision in precisions.items():
            handles[row] = _draw_pr_curve(axes, precision[:, class_index].mean(0), styles[row], line_width=1)
        if panel_index + column_count >= len(class_names):
            axes.set_xlabel("Recall")
        if panel_index % column_count == 0:
            axes.set_ylabel("Precision")
        else:
            axes.tick_params(labelleft=False)
    add_row_legend(figure, section, handles)
    return CaptionedFigure("pr_classes", "Per-class precision–recall curves at IoU 0.5, averaged over seeds.", figure)


def draw_confusion_matrix(section: Section) -> CaptionedFigure | None:
    matrices = _load_analysis_array(section, section.proposed_row, "confusion")
    if matrices is None:
        return None
    class_names = _select_frequent_classes(section) | {BACKGROUND_INDEX: "background"}
    counts = matrices.mean(0)
    percentages = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1e-9)
    percentages = percentages[np.ix_(list(class_names), list(class_names))]

    width = max(COLUMN_WIDTH, 1.6 + 0.26 * len(class_names))
    figure = Figure((width, width * 0.95))
    axes = figure.subplots()
    axes.pcolormesh(percentages, cmap="Blues", vmin=0, vmax=100, edgecolors="white", lw=0.5)
    for (true_index, predicted_index), percentage in np.ndenumerate(percentages):
        if percentage >= 0.5:
            color = "white" if percentage > 55 else "black"
            text = f"{percentage:.0f}"
            axes.text(predicted_index + 0.5, true_index + 0.5, text, ha="center", va="center", size=7, color=color)
    labels = [wrap_label(name, 20) for name in class_names.values()]
    ticks = np.arange(len(labels)) + 0.5
    axes.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, labels)
    axes.set(xlabel="Predicted class", ylabel="True class", ylim=(len(labels), 0), aspect="equal")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    caption = (
        f"Row-normalized confusion matrix (%) of {section.describe_in_sentence(section.proposed_row)}, at IoU 0.5 "
        "and the confidence threshold that maximizes F1. "
        "The background column holds the FN, and the background row the FP."
    )
    return CaptionedFigure("confusion", caption, figure)


def draw_error_breakdown(section: Section) -> CaptionedFigure | None:
    errors_by_row = _load_plotted_rows(section, "errors")
    if not errors_by_row:
        return None
    styles = get_row_styles(section)
    figure = Figure((PAGE_WIDTH * 0.8, 2.7))
    axes = figure.subplots()
    bar_width = 0.8 / len(errors_by_row)
    handles: dict[RunGroup, LegendHandle] = {}
    for index, (row, errors) in enumerate(errors_by_row.items()):
        gains = 100 * errors
        positions = np.arange(len(TIDE_ERROR_TYPES)) - 0.4 + (index + 0.5) * bar_width
        standard_deviations = gains.std(0, ddof=1) if len(gains) > 1 else None
        handles[row] = axes.bar(
            positions, gains.mean(0), bar_width, yerr=standard_deviations, color=styles[row].color, error_kw={"lw": 0.6}
        )
    axes.set_xticks(range(len(TIDE_ERROR_TYPES)), TIDE_ERROR_TYPES)
    axes.set(xlabel="Error type", ylabel="Δ mAP50 if corrected (points)")
    axes.set_ylim(bottom=0)
    add_row_legend(figure, section, handles)
    caption = (
        "TIDE error analysis (mean ± SD over seeds). Cls: classification; Loc: localization; Both: classification "
        "and localization; Dupe: duplicate detection; Bkg: background; Miss: missed ground truth."
    )
    return CaptionedFigure("errors", caption, figure)


def _load_analysis_array(section: Section, row: RunGroup, key: str) -> np.ndarray | None:
    """Returns the arrays of the row's runs stacked as (seeds, …), or None if a run has no analysis."""
    paths = [get_analysis_artifact(section, run).path for run in row.finished_runs]
    if not all(path.exists() for path in paths):
        return None
    return np.array([load_arrays(path, [key])[key] for path in paths])


def _load_plotted_rows(section: Section, key: str) -> dict[RunGroup, np.ndarray]:
    arrays = {row: _load_analysis_array(section, row, key) for row in section.plotted_rows}
    return {row: array for row, array in arrays.items() if array is not None}


def _select_frequent_classes(section: Section) -> dict[int, str]:
    """Class index → name, for the MAX_CLASSES classes with the most instances."""
    per_class = section.proposed_row.finished_runs[0].metrics.per_class
    names = list(per_class)
    instance_counts = {index: metrics.boxes for index, metrics in enumerate(per_class.values()) if metrics.boxes}
    most_frequent = sorted(instance_counts, key=lambda index: -instance_counts[index])[:MAX_CLASSES]
    return {index: names[index] for index in sorted(most_frequent)}


def _choose_column_count(panel_count: int) -> int:
    if panel_count in (4, 7, 8):
        return 4
    return min(panel_count, 3) if panel_count <= 9 else 5


def _draw_pr_curve(axes: Axes, precision: np.ndarray, style: RowStyle, line_width: float = 1.2) -> Line2D:
    """`precision` is sampled at evenly spaced recalls from 0 to 1."""
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    recall = np.linspace(0, 1, len(precision))
    (line,) = axes.plot(recall, precision, color=style.color, ls=style.line_style, lw=line_width)
    return line
