"""The distributions of the dataset's classes, box sizes and, for oriented boxes, angles."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from nadirlab.file_io import load_arrays
from nadirlab.report.artifacts import get_distribution_artifact
from nadirlab.report.figures.style import BLUE, ORANGE, PAGE_WIDTH, CaptionedFigure, add_legend, wrap_label
from nadirlab.report.section import Section

MAX_CLASSES = 24
SPLIT_COLORS = (BLUE, ORANGE)
COCO_SIZE_LIMITS = (32, 96)  # pixels


def draw_distributions(section: Section) -> CaptionedFigure | None:
    path = get_distribution_artifact(section).path
    if not path.exists():
        return None
    arrays = load_arrays(path)
    class_names = section.rows[0].first_run.data.classes
    class_indices = np.argsort(-arrays["class_counts"].sum(0), kind="stable")[:MAX_CLASSES]
    figure = Figure((PAGE_WIDTH, max(2.5, 0.8 + 0.22 * len(class_indices))))
    has_angles = "angle_counts" in arrays
    class_axes, size_axes, *angle_axes = figure.subplots(1, 3 if has_angles else 2)

    positions = np.arange(len(class_indices))
    handles = []
    for offset, counts, color in zip((-0.2, 0.2), arrays["class_counts"][:, class_indices], SPLIT_COLORS):
        handles.append(class_axes.barh(positions + offset, counts, 0.4, color=color))
        class_axes.bar_label(handles[-1], [f"{count:,}" for count in counts], padding=2, size=6)
    class_axes.set_yticks(positions, [wrap_label(class_names[index], 22) for index in class_indices])
    class_axes.set(xlabel="Instances", ylim=(len(positions) - 0.5, -0.5))
    class_axes.margins(x=0.14)
    class_axes.tick_params("y", length=0)
    _draw_size_histograms(size_axes, arrays["size_counts"], arrays["size_edges"])
    if has_angles:
        _draw_angle_histograms(angle_axes[0], arrays["angle_counts"])
    add_legend(figure, handles, ["Training set", f"{section.split_label.capitalize()} set"], 2)

    classes = "each class" if len(class_names) <= MAX_CLASSES else f"the {MAX_CLASSES} most frequent classes"
    caption = (
        f"Statistics of the {section.dataset_label} dataset. Left: instances of {classes}. "
        f"{'Middle' if has_angles else 'Right'}: box size, the square root of the box area in the original image. "
        "Dashed lines are the COCO limits of small and large objects."
    )
    if has_angles:
        caption += " Right: the angle of the long side, clockwise from the image's horizontal axis."
    return CaptionedFigure("dataset", caption, figure)


def _draw_histograms(axes: Axes, counts: np.ndarray, edges: np.ndarray) -> None:
    """`counts` is (splits, bins), and `edges` is (bins + 1,)."""
    for split_counts, color in zip(counts, SPLIT_COLORS):
        percentages = 100 * split_counts / max(split_counts.sum(), 1)
        axes.stairs(percentages, edges, color=color, fill=True, alpha=0.2)
        axes.stairs(percentages, edges, color=color, lw=1)


def _draw_angle_histograms(axes: Axes, counts: np.ndarray) -> None:
    """`counts` is (splits, bins). The first bin is centered on -90°."""
    step = 180 / counts.shape[1]
    _draw_histograms(axes, counts, np.arange(counts.shape[1] + 1) * step - 90 - step / 2)
    axes.set(xlabel="Angle (°)", ylabel="Instances (%)", xticks=range(-90, 91, 45))


def _draw_size_histograms(axes: Axes, counts: np.ndarray, edges: np.ndarray) -> None:
    """`edges` is in pixels."""
    _draw_histograms(axes, counts, edges)
    for limit in COCO_SIZE_LIMITS:
        axes.axvline(limit, color="0.4", ls="--", lw=0.6)
    axes.set(xscale="log", xlabel="Box size (px)", ylabel="Instances (%)")
    ticks = 2.0 ** np.arange(np.log2(edges[0]), np.log2(edges[-1]) + 1)
    ticks = ticks[:: 1 + len(ticks) // 10]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
