"""A dataset's statistics, problems and contact sheet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nadirlab.boxes.geometry import get_sizes
from nadirlab.data.annotations.scene_splits import find_leaks
from nadirlab.data.dataset import Dataset, Sample, concatenate_field
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.data.imagery.preprocessing import fit_preprocessor
from nadirlab.data.visualization import draw_image_grid
from nadirlab.structures import ANY_CLASS, DIFFICULT, REGION, Instances, get_stride

SHEET_IMAGE_COUNT = 16
MAX_SHEET_IMGSZ = 640
ANGLE_STEP = 30  # degrees


@dataclass(frozen=True)
class Quantiles:
    min: float
    p05: float
    median: float
    p95: float
    max: float


@dataclass(frozen=True)
class SplitStatistics:
    """Sides are in image pixels. Boxes include difficult objects, but not ignored regions."""

    images: int
    boxes: int
    difficult: int
    ignored_regions: int
    empty_images: int
    image_side: Quantiles | None  # the long side
    boxes_per_image: Quantiles | None
    box_side: Quantiles | None  # the square root of the area
    under_p3: int  # boxes narrower than that level's stride at `imgsz`
    under_p2: int
    classes: dict[str, int]  # class name → box count
    aspect_ratio: Quantiles | None = None  # length / width; only for oriented boxes
    angles: dict[str, int] | None = None  # the long side's angle, to the nearest ANGLE_STEP degrees → box count


@dataclass(frozen=True)
class Problem:
    problem: str
    count: int
    where: Sequence[str]  # each location, or each affected class or split


def compute_split_statistics(
    samples: Sequence[Sample], classes: Sequence[str], imgsz: int, tiling: Tiling | None
) -> SplitStatistics:
    ignore = concatenate_field(samples, "ignore")
    is_object = ignore != REGION
    boxes = concatenate_field(samples, "boxes")[is_object]
    image_indices = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])[is_object]
    box_counts = np.bincount(image_indices, minlength=len(samples))
    class_counts = np.bincount(concatenate_field(samples, "labels")[is_object], minlength=len(classes))

    box_sizes = get_sizes(torch.from_numpy(boxes)).numpy()
    is_oriented = boxes.shape[1] == 5
    image_sides = np.array([sample.metadata.long_side for sample in samples])
    resized_short_sides = box_sizes.min(1) * imgsz / (tiling.tile if tiling else image_sides[image_indices])
    return SplitStatistics(
        images=len(samples),
        boxes=len(boxes),
        difficult=int((ignore == DIFFICULT).sum()),
        ignored_regions=int((ignore == REGION).sum()),
        empty_images=int((box_counts == 0).sum()),
        image_side=_compute_quantiles(image_sides),
        boxes_per_image=_compute_quantiles(box_counts),
        box_side=_compute_quantiles(np.sqrt(box_sizes.prod(1))),
        under_p3=int((resized_short_sides < get_stride("p3")).sum()),
        under_p2=int((resized_short_sides < get_stride("p2")).sum()),
        classes=dict(zip(classes, class_counts.tolist())),
        aspect_ratio=_compute_quantiles(box_sizes[:, 0] / box_sizes[:, 1]) if is_oriented else None,
        angles={str(angle): count for angle, count in count_angles(boxes, ANGLE_STEP).items()} if is_oriented else None,
    )


def count_angles(boxes: np.ndarray, step: int) -> dict[int, int]:
    """Each multiple of `step` degrees in [-90, 90) → the number of `boxes` (N, 5) with that nearest angle."""
    angles = range(-90, 90, step)
    bins = np.round((np.degrees(boxes[:, 4]) + 90) / step).astype(int) % len(angles)
    return dict(zip(angles, np.bincount(bins, minlength=len(angles)).tolist()))


def find_problems(dataset: Dataset, statistics: dict[str, SplitStatistics]) -> list[Problem]:
    """The reader's repairs, leaks between splits, and classes or splits without boxes."""
    locations = dataset.repairs | find_leaks(dataset.splits)
    if "train" in statistics and "val" in statistics:
        for present, absent in (("val", "train"), ("train", "val")):
            locations[f"classes that occur in {present} but not in {absent}"] = [
                name
                for name in dataset.classes
                if statistics[present].classes[name] and not statistics[absent].classes[name]
            ]
    locations["splits with no boxes"] = [name for name, split in statistics.items() if not split.boxes]
    return [Problem(description, len(where), where) for description, where in locations.items() if where]


def draw_contact_sheet(dataset: Dataset, imgsz: int, tiling: Tiling | None, title: str) -> np.ndarray:
    """Evenly spaced annotated images, each as its tile with the most objects. Raises DataError for unusable images."""
    samples = [sample for split in dataset.splits.values() for sample in split]
    preprocessor = fit_preprocessor(samples, range(1, min(samples[0].metadata.bands, 3) + 1))
    samples = [sample for sample in samples if len(sample.boxes)] or samples
    samples = samples[:: math.ceil(len(samples) / SHEET_IMAGE_COUNT)]
    tiles = TileDataset(samples, min(imgsz, MAX_SHEET_IMGSZ), preprocessor, tiling)
    object_counts = np.diff(tiles.object_starts)
    annotated_images = []
    for tile_range in map(tiles.get_tile_range, range(len(samples))):
        index = tile_range.start + object_counts[tile_range].argmax()
        rows = tiles.get_object_range(index)
        boxes = torch.from_numpy(tiles.resized_boxes[rows])
        labels = torch.from_numpy(np.where(tiles.ignore[rows], ANY_CLASS, tiles.labels[rows]))
        annotated_images.append((tiles.read_pixels(index), Instances(boxes, labels)))
    return draw_image_grid(annotated_images, dataset.classes, title)


def _compute_quantiles(values: np.ndarray) -> Quantiles | None:
    if not len(values):
        return None
    return Quantiles(*(round(value, 1) for value in np.quantile(values, [0, 0.05, 0.5, 0.95, 1]).tolist()))
