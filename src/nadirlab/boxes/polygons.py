"""Areas, clipping and exact overlap of polygons (N, K, 2), xy. They may be concave, and of either winding."""

import torch
from torch import Tensor

from nadirlab.boxes.geometry import bound_points, compute_corners, get_sizes, is_oriented, normalize_boxes

# Pairs of edges in one chunk. On a CPU, the temporary tensors then fit in the cache.
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 2**15, 2**23
MIN_VISIBLE_SIDE = 0.01  # pixels; a thinner part is the rounding error of a box that only touches the window
TINY = 1e-30  # replaces a zero denominator
RELATIVE_ERROR = 1e-12  # a smaller remainder of terms that cancel is zero, as between disjoint polygons


def compute_polygon_areas(polygons: Tensor) -> Tensor:
    """(N,), never negative."""
    return _compute_fan_areas(polygons).sum(-1).abs()


def compute_centroids(polygons: Tensor) -> Tensor:
    """(N, 2): the centers of area. The result is the first vertex of a polygon without area."""
    offsets = polygons - polygons[:, :1]
    areas = _compute_fan_areas(polygons)[..., None]
    centroids = (areas * (offsets[:, 1:-1] + offsets[:, 2:])).sum(1) / (3 * areas.sum(1))
    return polygons[:, 0] + centroids.nan_to_num(0, 0, 0)


def _compute_fan_areas(polygons: Tensor) -> Tensor:
    """(N, K − 2): the signed areas of the triangles that share the first vertex; positive if clockwise on screen."""
    x, y = (polygons[..., 1:, :] - polygons[..., :1, :]).unbind(-1)
    return (x[..., :-1] * y[..., 1:] - y[..., :-1] * x[..., 1:]) / 2


def clip_polygons(polygons: Tensor, windows: Tensor) -> Tensor:
    """The parts (N, M, 2) of `polygons` inside `windows`, (N, 4) or (4,), xyxy (Sutherland–Hodgman).

    A result with fewer than M vertices repeats its first. That of a polygon outside its window has no area.
    """
    if not len(polygons):
        return polygons
    windows = windows.to(polygons).expand(len(polygons), 4)
    for side in range(4):
        polygons = _clip_to_half_plane(polygons, windows[:, side, None], axis=side % 2, sign=1 if side < 2 else -1)
    return polygons


def _clip_to_half_plane(polygons: Tensor, limits: Tensor, axis: int, sign: int) -> Tensor:
    """Keeps the points where `sign` · (coordinate `axis` − `limits` (N, 1)) ≥ 0."""
    distances = sign * (polygons[..., axis] - limits)
    is_inside = distances >= 0
    if is_inside.all():
        return polygons
    fractions = (distances / (distances - distances.roll(-1, 1))).nan_to_num(0, 0, 0)
    crossings = torch.lerp(polygons, polygons.roll(-1, 1), fractions[..., None])
    crossings[..., axis] = limits
    points = torch.stack([polygons, crossings], 2).flatten(1, 2)
    is_vertex = torch.stack([is_inside, is_inside != is_inside.roll(-1, 1)], 2).flatten(1)
    vertex_count = max(int(is_vertex.sum(1).max()), 3)
    order = (~is_vertex).byte().argsort(dim=1, stable=True)[:, :vertex_count]
    order = torch.where(is_vertex.gather(1, order), order, order[:, :1])
    return points.gather(1, order[..., None].expand(-1, -1, 2))


def clip_boxes(boxes: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes (N, 4 or 5) cut at `windows`, (N, 4) or (4,), xyxy, and the fraction (N,) of each box's area that remains.

    The visible part of an oriented box is bounded in the box's own axes, and normalized. Its corners may be outside the
    window, because clamping them would turn the box. A box inside its window is unchanged.
    """
    windows = windows.to(boxes).expand(len(boxes), 4)
    low, high = windows[:, None, :2], windows[:, None, 2:]
    if not is_oriented(boxes):
        clipped = boxes.unflatten(1, (2, 2)).clamp(low, high).flatten(1)
        return clipped, get_sizes(clipped).prod(1) / get_sizes(boxes).prod(1).clamp(min=TINY)
    corners = compute_corners(boxes.double())
    cut = ((corners < low) | (corners > high)).flatten(1).any(1).nonzero()[:, 0]
    visible_parts = clip_polygons(corners[cut], windows[cut])
    areas = get_sizes(boxes[cut]).double().prod(1).clamp(min=TINY)
    clipped, fractions = boxes.clone(), boxes.new_ones(len(boxes))
    clipped[cut] = normalize_boxes(bound_points(visible_parts, boxes[cut, 4].double()).to(boxes.dtype))
    visible_areas = torch.where(clipped[cut, 3] < MIN_VISIBLE_SIDE, 0, compute_polygon_areas(visible_parts))
    fractions[cut] = (visible_areas / areas).clamp(max=1).to(boxes.dtype)
    return clipped, fractions


def compute_polygon_iou(a: Tensor, b: Tensor, of_first: Tensor | None = None) -> Tensor:
    """The IoU (N,) of each pair, in float64; or, where `of_first` (N,), the intersection over the area of `a`."""
    a, b = a.double(), b.double()
    area_a, area_b = compute_polygon_areas(a), compute_polygon_areas(b)
    intersection = compute_intersection_areas(a, b).minimum(area_a).minimum(area_b)
    union = area_a + area_b - intersection
    return intersection / (union if of_first is None else torch.where(of_first, area_a, union)).clamp(min=TINY)


def compute_intersection_areas(a: Tensor, b: Tensor) -> Tensor:
    """The area (N,) that each of `a` (N, K, 2) shares with its pair in `b` (N, L, 2), in float64."""
    chunk_size = max((GPU_CHUNK_SIZE if a.is_cuda else CPU_CHUNK_SIZE) // (a.shape[1] * b.shape[1]), 1)
    chunks = zip(a.double().split(chunk_size), b.double().split(chunk_size))
    return torch.cat([_integrate_edge_pairs(*chunk) for chunk in chunks])


def _integrate_edge_pairs(a: Tensor, b: Tensor) -> Tensor:
    """A polygon is the signed sum of the regions under its edges, and two such regions share ∫ min(y_a, y_b) dx.

    min(y_a, y_b) = (y_a + y_b − |y_a − y_b|) / 2, and the first two terms cancel over closed polygons. The remaining
    integral is continuous in every vertex, so collinear edges and shared vertices need no tolerance or special case.
    """
    origins = a[:, :1]
    left_a, right_a, y_a, slope_a, sign_a = (column[:, None] for column in _describe_edges(a - origins))
    left_b, right_b, y_b, slope_b, sign_b = _describe_edges(b - origins)
    left = torch.maximum(left_a, left_b)  # (K, L, N)
    widths = torch.minimum(right_a, right_b).sub_(left).clamp_(min=0)
    left_gaps = (left - left_a).mul_(slope_a).add_(y_a) - (left - left_b).mul_(slope_b).add_(y_b)
    right_gaps = (slope_a - slope_b).mul_(widths).add_(left_gaps)
    # Twice the mean of |gap|: a trapezoid, or two triangles where the edges cross.
    crossing_terms = (left_gaps * right_gaps).clamp_(max=0)
    gap_sums = left_gaps.abs_().add_(right_gaps.abs_()).clamp_(min=TINY)
    integrals = gap_sums.addcdiv_(crossing_terms, gap_sums.clone(), value=2).mul_(widths)
    rounding_errors = integrals.sum((0, 1)) * RELATIVE_ERROR
    totals = integrals.mul_(sign_a).mul_(sign_b).sum((0, 1)).abs_()
    return torch.where(totals > rounding_errors, totals / 4, 0)


def _describe_edges(polygons: Tensor) -> tuple[Tensor, ...]:
    """Each edge's least and greatest x, its y at the least, its slope and its direction along x: all (K, N)."""
    x, y = polygons.permute(2, 1, 0).contiguous()
    next_x, next_y = x.roll(-1, 0), y.roll(-1, 0)
    runs = next_x - x
    slopes = (next_y - y) / torch.where(runs.abs() > TINY, runs, 1)
    return torch.minimum(x, next_x), torch.maximum(x, next_x), torch.where(runs > 0, y, next_y), slopes, runs.sign()
