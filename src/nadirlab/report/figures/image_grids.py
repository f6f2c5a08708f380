"""Qualitative figures: dataset samples, heatmaps, and the detections of two rows side by side."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.typing import ColorType

from nadirlab.file_io import load_arrays
from nadirlab.report.artifacts import (
    HEATMAP_COUNT,
    decode_jpeg,
    get_detections_artifact,
    get_heatmap_artifact,
    get_samples_artifact,
)
from nadirlab.report.figures.style import (
    COLUMN_WIDTH,
    GREEN,
    ORANGE,
    PAGE_WIDTH,
    PINK,
    RED,
    SKY_BLUE,
    YELLOW,
    CaptionedFigure,
    add_legend,
    wrap_label,
)
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section

CLASS_COLORS = [YELLOW, SKY_BLUE, RED, GREEN, PINK, ORANGE, *mpl.color_sequences["tab20"]]
OUTCOME_COLORS = {"TP": SKY_BLUE, "FP": "#ff3b30", "FN": YELLOW}  # in the order of their labels in the artifact
GROUND_TRUTH_TITLE = "Ground truth"
MAX_LEGEND_CLASSES = 30
SAMPLE_COLUMNS = 3


def draw_samples(section: Section) -> CaptionedFigure | None:
    path = get_samples_artifact(section).path
    if not path.exists():
        return None
    arrays = load_arrays(path)
    images = _decode_images(arrays)
    image_boxes = [arrays[f"boxes{index}"] for index in range(len(images))]
    labels = np.unique(np.concatenate(image_boxes)[:, -1]).astype(int)[:MAX_LEGEND_CLASSES].tolist()

    row_count = math.ceil(len(images) / SAMPLE_COLUMNS)
    column_count = min(len(images), SAMPLE_COLUMNS)
    legend_columns = min(len(labels), 2 * column_count)
    legend_height = 0.15 + 0.17 * math.ceil(len(labels) / legend_columns)
    figure, panels = _create_grid(images, row_count, column_count, legend_height)
    for axes, image, boxes in zip(panels.flat, images, image_boxes):
        _draw_image(axes, image)
        _draw_boxes(axes, boxes, CLASS_COLORS)
    class_names = section.rows[0].first_run.data.classes
    handles = [_create_box_handle(CLASS_COLORS[label % len(CLASS_COLORS)]) for label in labels]
    add_legend(figure, handles, [class_names[label] for label in labels], legend_columns)
    caption = f"Examples from the {section.split_label} set with ground-truth boxes, selected to cover the classes."
    return CaptionedFigure("samples", caption, figure)


def draw_heatmaps(section: Section) -> CaptionedFigure | None:
    samples_path = get_samples_artifact(section).path
    if not samples_path.exists():
        return None
    samples = load_arrays(samples_path)
    images = _decode_images(samples)[:HEATMAP_COUNT]
    heatmaps = _load_heatmaps(section, samples["views"][: len(images)])
    if not heatmaps:
        return None

    # A quantile, so that a few extreme pixels do not set the scale.
    peak = max(np.quantile(heatmap, 0.999) for row_heatmaps in heatmaps.values() for heatmap in row_heatmaps)
    color_scale = ScalarMappable(PowerNorm(0.5, 0, 1, clip=True), "inferno")
    column_count = len(heatmaps) + 1
    figure, panels = _create_grid(images, len(images), column_count, extra_height=0.3, extra_width=0.6)
    for index, (image_panels, image) in enumerate(zip(panels, images)):
        _draw_image(image_panels[0], image)
        _draw_boxes(image_panels[0], samples[f"boxes{index}"], [YELLOW])
        for axes, row_heatmaps in zip(image_panels[1:], heatmaps.values()):
            _draw_image(axes, image.mean(2), cmap="gray", vmin=0, vmax=255)
            activation = row_heatmaps[index] / max(peak, 1e-12)
            overlay = color_scale.to_rgba(activation, alpha=0.4 + 0.55 * np.sqrt(activation.clip(0, 1)))
            axes.imshow(overlay, extent=axes.images[0].get_extent(), interpolation="bilinear")
    for axes, title in zip(panels[0], [GROUND_TRUTH_TITLE, *(section.method_labels[row] for row in heatmaps)]):
        axes.set_title(wrap_label(title, 100 // column_count), size=7)
    figure.colorbar(
        color_scale, ax=panels, shrink=0.6, aspect=40, pad=0.01, ticks=[0, 0.1, 0.5, 1], label="Normalized activation"
    )
    source = f"layer {section.options.layer}" if section.options.layer else "the input features of the detection head"
    caption = (
        f"LayerCAM heatmaps of {source}, for a single seed and on a shared color scale. "
        "An equal contribution appears brighter on a higher-resolution level, where it covers fewer pixels."
    )
    return CaptionedFigure("heat", caption, figure)


def _load_heatmaps(section: Section, sample_windows: np.ndarray) -> dict[RunGroup, list[np.ndarray]]:
    """One heatmap per sample image. A row is omitted if its tiling gave it other windows than `sample_windows`."""
    heatmaps = {}
    for row in section.plotted_rows:
        path = get_heatmap_artifact(section, row).path
        if not path.exists():
            continue
        arrays = load_arrays(path)
        if np.array_equal(arrays["views"], sample_windows):
            heatmaps[row] = [arrays[f"heat{index}"] for index in range(len(sample_windows))]
    return heatmaps


def draw_detection_comparison(section: Section) -> CaptionedFigure | None:
    path = get_detections_artifact(section).path
    if len(section.evaluated_rows) < 2 or not path.exists():
        return None
    arrays = load_arrays(path)
    images = _decode_images(arrays)
    figure, panels = _create_grid(images, len(images), 3, extra_height=0.5)
    for index, ((ground_truth_axes, *detection_panels), image) in enumerate(zip(panels, images)):
        ground_truth = arrays[f"truth{index}"]
        _draw_image(ground_truth_axes, image)
        _draw_boxes(ground_truth_axes, ground_truth, ["white"])
        _draw_corner_label(ground_truth_axes, f"Instances: {len(ground_truth)}")
        for axes, prefix in zip(detection_panels, ("base", "ours")):
            boxes = arrays[f"{prefix}{index}"]
            _draw_image(axes, image)
            _draw_boxes(axes, boxes, list(OUTCOME_COLORS.values()))
            counts = np.bincount(boxes[:, -1].astype(int), minlength=len(OUTCOME_COLORS))
            _draw_corner_label(axes, ", ".join(f"{name} {count}" for name, count in zip(OUTCOME_COLORS, counts)))

    baseline_name = section.describe_in_sentence(section.evaluated_rows[0])
    proposed_name = section.describe_in_sentence(section.proposed_row)
    for axes, title in zip(panels[0], (GROUND_TRUTH_TITLE, baseline_name, proposed_name)):
        axes.set_title(wrap_label(title, 36))
    add_legend(figure, list(map(_create_box_handle, OUTCOME_COLORS.values())), list(OUTCOME_COLORS), 3)
    caption = (
        f"Qualitative comparison of {baseline_name} and {proposed_name}, for a single seed, at IoU 0.5 and each "
        f"model's F1-optimal confidence threshold. The last row is the least favorable image for {proposed_name}; "
        "the other rows are the most favorable."
    )
    return CaptionedFigure("versus", caption, figure)


def _decode_images(arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [decode_jpeg(encoded) for key, encoded in arrays.items() if key.startswith("image")]


def _create_grid(
    images: Sequence[np.ndarray], row_count: int, column_count: int, extra_height: float, extra_width: float = 0
) -> tuple[Figure, np.ndarray]:
    """Returns a figure and its (row_count, column_count) axes. The extra sizes are in inches."""
    panel_width = (PAGE_WIDTH - extra_width) / max(column_count, 3)
    aspect_ratio = float(np.clip(max(image.shape[0] / image.shape[1] for image in images), 0.3, 1.3))
    width = max(panel_width * column_count + extra_width, COLUMN_WIDTH)
    height = row_count * panel_width * aspect_ratio + extra_height
    figure = Figure((width, height), layout=ConstrainedLayoutEngine(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0))
    panels = figure.subplots(row_count, column_count, squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    return figure, panels


def _draw_image(axes: Axes, image: np.ndarray, **imshow_options: Any) -> None:
    axes.imshow(image, extent=(0, image.shape[1], image.shape[0], 0), interpolation="none", **imshow_options)


def _draw_boxes(axes: Axes, boxes: np.ndarray, colors: Sequence[ColorType]) -> None:
    """A row of `boxes` is xyxy or four corners, in image pixels, and then a label that indexes `colors`."""
    edge_colors = [colors[int(label) % len(colors)] for label in boxes[:, -1]]
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] if boxes.shape[1] == 5 else boxes[:, :8].reshape(-1, 4, 2)
    axes.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors=edge_colors, lw=0.6), autolim=False)


def _draw_corner_label(axes: Axes, text: str) -> None:
    background = {"facecolor": "black", "alpha": 0.65, "pad": 1.5, "lw": 0}
    axes.text(0.015, 0.018, text, transform=axes.transAxes, color="white", size=6.5, va="bottom", bbox=background)


def _create_box_handle(color: ColorType) -> Patch:
    return Patch(facecolor="0.25", edgecolor=color, lw=1.5)
