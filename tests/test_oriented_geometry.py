"""Oriented boxes and polygons, against shapely, OpenCV and values computed by hand. Angles in cases are in degrees."""

import math
from itertools import permutations

import cv2
import numpy as np
import pytest
import shapely
import torch
from torch.testing import assert_close

from nadirlab.boxes import geometry, nms, polygons, sweep
from nadirlab.boxes.geometry import compute_corners
from nadirlab.boxes.spatial_index import find_centers_inside
from nadirlab.structures import NmsConfig


def make_boxes(*rows):
    return torch.tensor([(*row[:4], math.radians(row[4])) for row in rows], dtype=torch.float64)


def sample_boxes(count, seed, extent=60):
    values = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values * torch.tensor([extent, extent, 80, 30, 4 * math.pi]) + torch.tensor([0, 0, 1, 1, -2 * math.pi])


def sample_quadrilaterals(count, seed):
    """Simple ones, of both windings. About half are concave."""
    points = np.random.default_rng(seed).uniform(0, 60, (3 * count, 4, 2))
    return torch.from_numpy(points[shapely.is_valid(shapely.polygons(points))][:count])


def compute_iou(a, b):
    return polygons.compute_polygon_iou(compute_corners(a), compute_corners(b))


def compute_shapely_iou(a, b):
    a, b = shapely.polygons(a.numpy()), shapely.polygons(b.numpy())
    intersection = shapely.area(shapely.intersection(a, b))
    return torch.from_numpy(intersection / (shapely.area(a) + shapely.area(b) - intersection))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((0, 0, 100, 20, 89), (0, 0, 20, 100, 179), 1),
        ((1010.5, 860, 12.2, 48.8, -55), (1022, 870.5, 10.8, 43.3, -56.3), 0.3688),
        ((1010.5, 860, 12.2, 48.8, 55), (1022, 870.5, 10.8, 43.3, 56.3), 0),
        ((0, 0, 40, 40, 0), (0, 0, 40, 40, 45), 0.7071),
        ((0, 0, 100, 20, 0), (0, 0, 100, 20, 20), 0.4048),
        ((0, 0, 100, 20, 89), (0, 0, 100, 20, -89), 0.9142),
        ((4, 3, 90, 24, 20), (0, 0, 100, 20, 0), 0.4382),
        ((0, 0, 100, 10, 45), (0, 0, 100, 10, -45), 0.0526),
        ((0, 0, 0, 0, 0), (0, 0, 0, 0, 0), 0),
        ((0, 0, 10, 0, 30), (0, 0, 20, 20, 0), 0),
    ],
)
def test_iou_of_known_pairs(a, b, expected):
    assert compute_iou(make_boxes(a, b), make_boxes(b, a)).tolist() == pytest.approx([expected] * 2, abs=5e-5)


@pytest.mark.parametrize("offset", [0, 20_000])
def test_iou_matches_shapely_on_general_pairs(offset):
    rectangles = [compute_corners(sample_boxes(3000, seed)) + offset for seed in (0, 1)]
    quadrilaterals = [sample_quadrilaterals(3000, seed) + offset for seed in (0, 1)]
    for a, b in (rectangles, quadrilaterals, (rectangles[0], quadrilaterals[1])):
        expected = compute_shapely_iou(a, b)
        assert (expected > 0).float().mean() > 0.4
        assert_close(polygons.compute_polygon_iou(a, b), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("offset", [0, 20_000])
def test_iou_is_exact_on_collinear_edges(offset):
    """Two boxes on a coarse grid often share edges and corners. Turning both together leaves their IoU unchanged."""
    generator = torch.Generator().manual_seed(0)
    count = 20_000
    low = torch.randint(4, (2, count, 2), generator=generator).double() * 7
    sizes = torch.randint(1, 5, (2, count, 2), generator=generator).double() * 7
    intersection = ((low + sizes).amin(0) - low.amax(0)).clamp(min=0).prod(1)
    expected = intersection / (sizes.prod(2).sum(0) - intersection)
    angles = torch.rand(count, generator=generator, dtype=torch.float64) * 2 * math.pi
    angles[::2] = torch.randint(8, (count // 2,), generator=generator).double() * math.pi / 4
    centers = geometry.rotate_vectors(low + sizes / 2, angles) + offset
    a = torch.column_stack([centers[0], sizes[0], angles])
    b = torch.column_stack([centers[1], sizes[1].flip(1), angles + math.pi / 2])
    assert_close(compute_iou(a, b), expected, atol=1e-9, rtol=0)


def test_clipped_polygons_match_shapely():
    quadrilaterals = sample_quadrilaterals(2000, 0).round()
    quadrilaterals = quadrilaterals[shapely.is_valid(shapely.polygons(quadrilaterals.numpy()))]
    windows = geometry.compute_bounds(sample_boxes(len(quadrilaterals), 1)).round()
    clipped = polygons.clip_polygons(quadrilaterals, windows)
    expected = shapely.intersection(shapely.polygons(quadrilaterals.numpy()), shapely.box(*windows.numpy().T))
    assert_close(polygons.compute_polygon_areas(clipped).numpy(), shapely.area(expected), atol=1e-9, rtol=0)
    has_area = shapely.area(expected) > 0
    assert 0.5 < has_area.mean() < 1
    centroids = shapely.get_coordinates(shapely.centroid(expected[has_area]))
    assert_close(polygons.compute_centroids(clipped[has_area]).numpy(), centroids)


def test_cut_box_keeps_its_axes():
    boxes = make_boxes((10, 50, 80, 20, 20), (300, 50, 80, 20, 20), (-300, 50, 80, 20, 20)).float()
    clipped, fractions = polygons.clip_boxes(boxes, torch.tensor([0, 0, 640, 640]))
    assert_close(clipped[:1], make_boxes((22.084, 54.398, 54.281, 20, 20)).float(), atol=1e-3, rtol=0)
    assert torch.equal(clipped[1], boxes[1])
    assert fractions.tolist() == pytest.approx([0.633, 1, 0], abs=1e-3)
    clipped, fractions = polygons.clip_boxes(torch.tensor([[-10.0, 0, 30, 10]]), torch.tensor([0, 0, 640, 640]))
    assert (clipped.tolist(), fractions.tolist()) == ([[0, 0, 30, 10]], [0.75])


def test_search_finds_every_pair_with_half_covered():
    inner = sample_quadrilaterals(400, 0).numpy()
    shapes = shapely.polygons(inner)
    is_convex = np.isclose(shapely.area(shapes), shapely.area(shapely.convex_hull(shapes)))
    inner, shapes = inner[is_convex], shapes[is_convex]
    outer = compute_corners(sample_boxes(100, 1) * torch.tensor([1, 1, 1, 1, 0])).numpy()
    coverage = (
        shapely.area(shapely.intersection(shapes[:, None], shapely.polygons(outer))) / shapely.area(shapes)[:, None]
    )
    expected = set(zip(*np.nonzero(coverage >= 0.5)))
    assert len(expected) > 100
    assert expected <= set(zip(*find_centers_inside(inner, outer)))


def test_rectangle_is_independent_of_corner_order():
    corners = torch.tensor(list(permutations([(0, 0), (40, 30), (34, 38), (-6, 8)])), dtype=torch.float32)
    expected = make_boxes((17, 19, 50, 10, 36.870)).float().expand(24, 5)
    assert_close(geometry.fit_rectangles(corners), expected, atol=1e-4, rtol=0)


def test_fitted_rectangle_has_the_area_of_opencv():
    points = sample_quadrilaterals(200, 0)
    rectangles = geometry.fit_rectangles(points)
    expected = [math.prod(cv2.minAreaRect(corners)[1]) for corners in points.float().numpy()]
    assert rectangles[:, 2:4].prod(1).tolist() == pytest.approx(expected, rel=1e-4)
    shared_areas = polygons.compute_intersection_areas(points, compute_corners(rectangles))
    assert_close(shared_areas, polygons.compute_polygon_areas(points))


@pytest.mark.parametrize("min_angle", [-math.pi / 2, -math.pi / 4])
def test_normalized_box_is_the_same_shape(min_angle):
    boxes = torch.cat([sample_boxes(500, 0), make_boxes((0, 0, 9, 3, 90), (0, 0, 3, 9, 0), (0, 0, 9, 3, -90 - 1e-14))])
    normalized = geometry.normalize_boxes(boxes, min_angle)
    assert (normalized[:, 2] >= normalized[:, 3]).all()
    assert ((normalized[:, 4] >= min_angle) & (normalized[:, 4] < min_angle + math.pi)).all()
    assert compute_iou(boxes, normalized).min() > 1 - 1e-9


def test_bounds_and_transforms_follow_the_corners():
    boxes = sample_boxes(200, 0)
    corners = compute_corners(boxes)
    assert_close(geometry.compute_bounds(boxes), torch.cat(corners.aminmax(dim=1), 1))
    offsets = torch.tensor([5.0, -7.0])
    scaled = geometry.transform_boxes(boxes, torch.tensor([2.0, 2.0]), offsets)
    assert_close(compute_corners(scaled), corners * 2 + offsets)
    stretched = geometry.transform_boxes(make_boxes((10, 10, 8, 6, 0)), torch.tensor([1.0, 2.0]), offsets)
    assert compute_iou(stretched, make_boxes((15, 13, 12, 8, 90))).item() == pytest.approx(1)


def test_empty_inputs_keep_their_shapes():
    boxes = torch.zeros(0, 5)
    assert geometry.fit_rectangles(compute_corners(boxes)).shape == (0, 5)
    assert geometry.transform_boxes(boxes, torch.tensor([1.0, 2.0]), torch.zeros(2)).shape == (0, 5)
    assert polygons.clip_boxes(boxes, torch.tensor([0, 0, 9, 9]))[0].shape == (0, 5)
    assert compute_iou(boxes, boxes).shape == (0,)
    assert nms.apply_batched_nms(torch.ones(1, 3, 5), torch.zeros(1, 3, 2), NmsConfig())[0].boxes.shape == (0, 5)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(0, 0, 100, 10, 45), (0, 0, 100, 10, -45)], [0, 1]),
        ([(0, y, 100, 20, 0) for y in (0, 8, 16)], [0, 2]),  # a suppressed box suppresses nothing
        ([(0, 0, -9, -9, 0), (0, 0, 9, 0, 0), (0, 0, 9, 9, 0)], [2]),
        ([(0, 0, 100, 100, 30), (0, 0, 10, 10, 30)], [0, 1]),
        ([(math.nan, 0, 9, 9, 0), (0, 0, math.inf, 9, 0), (0, 0, 9, 9, 0), (0, 0, 9, 9, 90)], [0, 1, 2]),
    ],
)
def test_nms_of_known_boxes(rows, expected):
    scores = torch.linspace(0.9, 0.5, len(rows))
    (detections,) = nms.apply_batched_nms(make_boxes(*rows)[None], scores[None, :, None], NmsConfig(iou=0.3))
    assert detections.scores.tolist() == scores[expected].tolist()


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.4, 0.7, 1.0])
def test_nms_matches_greedy_loop(threshold, monkeypatch):
    monkeypatch.setattr(sweep, "ORIENTED_PAIRS_PER_CHUNK", 1009)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, 240, 5, generator=generator) * torch.tensor([3, 3, 3, 2, 0.1])
    boxes = (sample_boxes(20, 0, extent=150).repeat(12, 1) + noise).abs().float()
    scores = torch.rand(2, 240, 2, generator=generator)
    batch = nms.apply_batched_nms(boxes, scores, NmsConfig(0.2, threshold))
    for detections, image_boxes, image_scores in zip(batch, boxes, scores, strict=True):
        corners = compute_corners(image_boxes.double())
        ious = polygons.compute_polygon_iou(corners.repeat_interleave(240, 0), corners.repeat(240, 1, 1))
        overlaps = (ious.view(240, 240) > max(threshold, 1e-12)).numpy()
        expected = []
        for class_scores in image_scores.T:
            kept = []
            for index in class_scores.argsort(descending=True).tolist():
                if class_scores[index] > 0.2 and not overlaps[index, kept].any():
                    kept.append(index)
            expected += class_scores[kept].tolist()
        assert detections.scores.tolist() == sorted(expected, reverse=True)
