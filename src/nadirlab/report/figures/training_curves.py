"""Training loss and validation accuracy by epoch."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from nadirlab.errors import DataError
from nadirlab.report.figures.style import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    CaptionedFigure,
    LegendHandle,
    RowStyle,
    add_row_legend,
    get_row_styles,
)
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section
from nadirlab.runs.layout import CURVES_FILE

MAX_MARKERS = 12  # per curve
MAX_PANEL_COLUMNS = 3
TOTAL_LOSS_KEY = "total loss"
TERM_WORDS = {"class": "classification", "dfl": "distribution focal", "aux": "auxiliary", "rpn": "RPN"}
CAPTION_SUFFIX = (
    ": mean (line) and min–max range (band) over seeds. "
    "Loss values are not comparable between different heads or box losses."
)

type Curve = Mapping[int, Sequence[float]]  # epoch → one value per seed


def draw_training_curves(section: Section) -> CaptionedFigure | None:
    styles = get_row_styles(section)
    curves_by_row = {row: curves for row in styles if (curves := _load_curves(section, row))}
    if not curves_by_row:
        return None
    axis_labels = {TOTAL_LOSS_KEY: "Training loss"}
    score_key = f"val/{section.metric}"
    # A run that is validated only at its end has no accuracy curve.
    if any(len(curves.get(score_key, ())) > 1 for curves in curves_by_row.values()):
        axis_labels[score_key] = f"{section.split_label.capitalize()} {section.metric_label} (%)"
    subject = "Training loss and accuracy" if score_key in axis_labels else "Training loss"
    return CaptionedFigure("training", subject + CAPTION_SUFFIX, _draw_panels(section, curves_by_row, axis_labels))


def draw_loss_terms(section: Section) -> CaptionedFigure | None:
    curves_by_row = {row: _load_curves(section, row) for row in section.plotted_rows}
    axis_labels = {}
    for curves in curves_by_row.values():
        for key in curves:
            if key.startswith("loss/"):
                term = " ".join(TERM_WORDS.get(word, word) for word in re.split("[_/]", key.removeprefix("loss/")))
                axis_labels[key] = f"{term[:1].upper()}{term[1:]} loss"
    if not axis_labels:
        return None
    figure = _draw_panels(section, curves_by_row, axis_labels)
    return CaptionedFigure("losses", f"Terms of the training loss{CAPTION_SUFFIX}", figure)


def _draw_panels(
    section: Section, curves_by_row: Mapping[RunGroup, Mapping[str, Curve]], axis_labels: Mapping[str, str]
) -> Figure:
    """One panel for each key of `axis_labels`."""
    styles = get_row_styles(section)
    row_count = math.ceil(len(axis_labels) / MAX_PANEL_COLUMNS)
    column_count = math.ceil(len(axis_labels) / row_count)
    panel_height = 1.9 if column_count == MAX_PANEL_COLUMNS else 2.2
    figure = Figure((PAGE_WIDTH if column_count > 1 else COLUMN_WIDTH, 0.5 + panel_height * row_count))
    handles: dict[RunGroup, LegendHandle] = {}
    for panel_number, (key, label) in enumerate(axis_labels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        for row, curves in curves_by_row.items():
            if key in curves:
                handles[row] = _draw_curve(axes, curves[key], styles[row])
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    add_row_legend(figure, section, {row: handles[row] for row in styles if row in handles})
    return figure


def _draw_curve(axes: Axes, curve: Curve, style: RowStyle) -> Line2D:
    epochs = sorted(curve)
    seed_values = [curve[epoch] for epoch in epochs]
    means = list(map(fmean, seed_values))
    marker_interval = len(epochs) // MAX_MARKERS + 1
    (line,) = axes.plot(
        epochs, means, color=style.color, ls=style.line_style, marker=style.marker, ms=2.5, markevery=marker_interval
    )
    minima = list(map(min, seed_values))
    maxima = list(map(max, seed_values))
    axes.fill_between(epochs, minima, maxima, color=style.color, alpha=0.15, lw=0)
    return line


def _load_curves(section: Section, row: RunGroup) -> dict[str, Curve]:
    """By column of curves.csv: each loss term, their sum, and the metrics in percent where they were evaluated."""
    curves: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for path in filter(Path.exists, (section.get_run_directory(run) / CURVES_FILE for run in row.finished_runs)):
        try:
            for line in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
                values = {key: float(value) for key, value in line.items() if value}
                values[TOTAL_LOSS_KEY] = sum(value for key, value in values.items() if key.startswith("loss/"))
                for key, value in values.items():
                    curves[key][int(values["epoch"])].append(100 * value if key.startswith("val/") else value)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is not a valid table of training curves ({error})") from error
    return dict(curves)
