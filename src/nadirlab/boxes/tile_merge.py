"""Merges the detections of overlapping tiles into those of their scene.

NMS would keep both parts of a truncated object, and drop one of two that overlap. Here two detections are one object
only if they come from different tiles and agree within the intersection of those tiles.
"""

from collections.abc import Sequence

import numpy as np
import torch

from nadirlab.boxes.geometry import bound_points, normalize_boxes
from nadirlab.boxes.polygons import clip_polygons
from nadirlab.boxes.spatial_index import (
    compute_paired_iou,
    compute_shape_areas,
    compute_shape_bounds,
    convert_to_shapes,
    find_centers_inside,
)
from nadirlab.structures import Instances

MATCH_IOU = 0.5  # within the intersection of two tiles
ORIENTED_MATCH_IOU = 0.3  # thin boxes lose IoU quickly with an error in angle, and neighbors hardly overlap
# Distances from a tile's edge, as fractions of its side.
TRUNCATION_MARGIN = 0.005  # a box this near may be truncated
CONTEXT_MARGIN = 0.05  # a box this far has its full context
WINDOW_PAIRS_PER_CHUNK = 64  # bounds the temporary arrays of a large scene


def merge_tiles(detections: Sequence[Instances], windows: np.ndarray) -> Instances:
    """Each tile's detections, in scene pixels, and its window (xyxy) → the scene's, by descending score."""
    if len(detections) == 1:
        return detections[0]
    boxes, labels, scores = (
        torch.cat([getattr(tile, key) for tile in detections]).numpy() for key in ("boxes", "labels", "scores")
    )
    tiles = np.repeat(np.arange(len(detections)), [len(tile) for tile in detections])
    # The scene's outer edges truncate nothing.
    scene_bounds = np.concatenate([windows[:, :2].min(0), windows[:, 2:].max(0)])
    inner_edges = np.where(windows == scene_bounds, [-np.inf, -np.inf, np.inf, np.inf], windows)
    tile_sides = (windows[:, 2:] - windows[:, :2]).max(1)

    def compute_margins(query_boxes: np.ndarray, tile_indices: np.ndarray) -> np.ndarray:
        return ((query_boxes - inner_edges[tile_indices]) * [1, 1, -1, -1]).min(1) / tile_sides[tile_indices]

    shapes = convert_to_shapes(boxes)
    groups = _group_detections(*_find_matching_pairs(shapes, labels, scores, tiles, windows), tiles)
    margins = compute_margins(compute_shape_bounds(shapes), tiles)
    priorities = np.where(margins > TRUNCATION_MARGIN, scores * np.minimum(margins / CONTEXT_MARGIN, 1), -1)
    order = np.lexsort((-priorities, groups))
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    best = order[starts]
    is_truncated = margins[best] <= TRUNCATION_MARGIN
    merged_boxes = np.where(is_truncated[:, None], _enclose_groups(boxes[order], starts), boxes[best])
    merged_scores = np.maximum.reduceat(scores[order], starts)

    # An unmatched truncated box is dropped if another tile contains it: that tile had more context.
    unmatched = np.flatnonzero(is_truncated & (np.diff(starts, append=len(order)) == 1))
    unmatched_bounds = compute_shape_bounds(shapes[best[unmatched]])
    box_indices, tile_indices = find_centers_inside(unmatched_bounds, windows)
    is_contained = compute_margins(unmatched_bounds[box_indices], tile_indices) > TRUNCATION_MARGIN
    kept = np.setdiff1d(np.arange(len(best)), unmatched[box_indices[is_contained]])
    kept = kept[np.argsort(-merged_scores[kept], kind="stable")]
    return Instances(*map(torch.from_numpy, (merged_boxes[kept], labels[best[kept]], merged_scores[kept])))


def _enclose_groups(boxes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The box around each run of `boxes`, from one of `starts`. An oriented one has the axes of its largest part."""
    if boxes.shape[1] == 4:
        return np.c_[np.minimum.reduceat(boxes[:, :2], starts), np.maximum.reduceat(boxes[:, 2:], starts)]
    counts = np.diff(starts, append=len(boxes))
    order = np.lexsort((-boxes[:, 2] * boxes[:, 3], np.repeat(starts, counts)))
    # A smaller group repeats its last member.
    members = order[starts[:, None] + np.minimum(np.arange(counts.max(initial=1)), counts[:, None] - 1)]
    corners = torch.from_numpy(convert_to_shapes(boxes)[members]).flatten(1, 2)
    enclosing_boxes = bound_points(corners, torch.from_numpy(boxes[members[:, 0], 4]).double())
    return normalize_boxes(enclosing_boxes.float()).numpy()


def _find_matching_pairs(
    shapes: np.ndarray, labels: np.ndarray, scores: np.ndarray, tiles: np.ndarray, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Index pairs of detections that could be one object, best match first."""
    window_pairs, shared = _find_overlapping_windows(windows)
    offsets = np.searchsorted(tiles, np.arange(len(windows) + 1))
    class_count = labels.max(initial=0) + 1
    bounds = compute_shape_bounds(shapes)

    def select_detections(side: int, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For one window of each of `pairs`: its detections in the shared region, their pair indices and keys."""
        starts = offsets[window_pairs[pairs, side]]
        ends = offsets[window_pairs[pairs, side] + 1]
        counts = ends - starts
        detections = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
        pairs = np.repeat(pairs, counts)
        visible = _has_area(_clip_shapes(bounds[detections], shared[pairs]))
        return detections[visible], pairs[visible], pairs[visible] * class_count + labels[detections[visible]]

    chunks = np.array_split(np.arange(len(shared)), len(shared) // WINDOW_PAIRS_PER_CHUNK + 1)
    indices_a, pairs_a, keys_a = map(np.concatenate, zip(*(select_detections(0, chunk) for chunk in chunks)))
    indices_b, pairs_b, keys_b = map(np.concatenate, zip(*(select_detections(1, chunk) for chunk in chunks)))
    clipped_a = _clip_shapes(shapes[indices_a], shared[pairs_a])
    clipped_b = _clip_shapes(shapes[indices_b], shared[pairs_b])
    rows_a, rows_b = find_centers_inside(clipped_a, clipped_b, keys_a, keys_b)
    ious = compute_paired_iou(clipped_a[rows_a], clipped_b[rows_b])
    is_match = ious >= (MATCH_IOU if shapes.ndim == 2 else ORIENTED_MATCH_IOU)
    rows_a, rows_b, ious = (column[is_match] for column in (rows_a, rows_b, ious))
    first, second = indices_a[rows_a], indices_b[rows_b]
    match_scores = (ious * np.sqrt(scores[first] * scores[second])).round(4)
    # Two large objects can both fill a corner that four tiles share, so ties go to the larger clipped area.
    clipped_areas = compute_shape_areas(clipped_a[rows_a])
    order = np.lexsort((-compute_paired_iou(shapes[first], shapes[second]), -clipped_areas, -match_scores))
    return first[order], second[order]


def _find_overlapping_windows(windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted index pairs (P, 2) of the windows that overlap, and the intersection (P, 4) of each pair."""
    margin = (windows[:, 2:] - windows[:, :2]).max(0) / 2
    pairs = np.unique(np.column_stack(find_centers_inside(windows, windows + np.r_[-margin, margin])), axis=0)
    shared = _clip_shapes(windows[pairs[:, 0]], windows[pairs[:, 1]])
    overlapping = _has_area(shared) & (pairs[:, 0] < pairs[:, 1])
    return pairs[overlapping], shared[overlapping]


def _clip_shapes(shapes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    if shapes.ndim == 3:
        return clip_polygons(torch.from_numpy(shapes), torch.from_numpy(windows)).numpy()
    return shapes.clip(windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]])


def _has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def _group_detections(first: np.ndarray, second: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Each detection's group id. A pair is skipped if it would put two detections of one tile in a group."""
    groups = list(range(len(tiles)))
    tile_indices = tiles.tolist()
    members: dict[int, dict[int, int]] = {}  # group → tile → detection
    for index_a, index_b in zip(first.tolist(), second.tolist()):
        group_a, group_b = groups[index_a], groups[index_b]
        members_a = members.get(group_a) or {tile_indices[group_a]: group_a}
        members_b = members.get(group_b) or {tile_indices[group_b]: group_b}
        if members_a.keys().isdisjoint(members_b):
            members[group_a] = members_a | members_b
            for detection in members_b.values():
                groups[detection] = group_a
    return np.array(groups, np.int64)
