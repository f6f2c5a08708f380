"""Synthetic overhead scenes, generated from a seed and stored as a YOLO dataset. No real imagery is involved."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from nadirlab.data.imagery.image_ops import write_image
from nadirlab.file_io import get_cache_directory, write_text

IMAGE_SIDE = 256
SPLIT_SIZES = {"train": 160, "val": 48}
OVERSAMPLING = 2  # antialiasing: the scene is drawn larger and then downscaled

Color = tuple[int, int, int]
Outline = list[tuple[float, float]]  # x along the heading and y across it, in object lengths


def _build_rectangle(back: float, front: float, half_width: float) -> Outline:
    return [(back, -half_width), (front, -half_width), (front, half_width), (back, half_width)]


def _mirror_outline(side: Outline) -> Outline:
    return side + [(x, -y) for x, y in reversed(side)]


def _build_ship_outline(half_width: float) -> Outline:
    return _mirror_outline([(0.5, 0), (0.2, half_width), (-0.5, half_width * 0.85)])


@dataclass(frozen=True)
class ObjectTemplate:
    length_range: tuple[float, float]  # pixels
    body_colors: list[Color]
    body: Outline
    details: list[tuple[Outline, Color]]


WINDOW_COLOR: Color = (30, 40, 55)
WHITE: Color = (238, 238, 234)
AIRLINER = _mirror_outline([
    (0.5, 0), (0.4, 0.06), (0.12, 0.06), (-0.18, 0.48), (-0.25, 0.48), (-0.1, 0.06), (-0.35, 0.05), (-0.5, 0.19),
    (-0.48, 0),
])  # fmt: skip
LIGHT_PLANE = _mirror_outline(
    [(0.5, 0.06), (0.28, 0.08), (0.28, 0.55), (0.05, 0.55), (0.05, 0.08), (-0.36, 0.05), (-0.36, 0.2), (-0.5, 0.2)]
)
TEMPLATES = {
    "car": ObjectTemplate(
        (9, 13),
        [(205, 45, 40), WHITE, (50, 100, 215)],
        _build_rectangle(-0.5, 0.5, 0.26),
        [(_build_rectangle(0.1, 0.25, 0.2), WINDOW_COLOR)],
    ),
    "truck": ObjectTemplate(
        (18, 26),
        [WHITE, (215, 200, 150)],
        _build_rectangle(-0.5, 0.5, 0.17),
        [(_build_rectangle(0.28, 0.5, 0.17), (230, 130, 30))],
    ),
    "boat": ObjectTemplate(
        (10, 15),
        [WHITE, (240, 220, 170)],
        _build_ship_outline(0.24),
        [(_build_rectangle(-0.25, 0.05, 0.12), (150, 110, 70))],
    ),
    "ship": ObjectTemplate(
        (30, 48),
        [(150, 60, 45), (125, 130, 135)],
        _build_ship_outline(0.13),
        [(_build_rectangle(-0.45, -0.28, 0.1), WHITE), (_build_rectangle(-0.2, 0.15, 0.07), (60, 130, 90))],
    ),
    "light plane": ObjectTemplate(
        (14, 19), [(240, 205, 50), WHITE], LIGHT_PLANE, [(_build_rectangle(0.28, 0.38, 0.05), WINDOW_COLOR)]
    ),
    "airliner": ObjectTemplate(
        (28, 42), [WHITE, (215, 222, 235)], AIRLINER, [(_build_rectangle(-0.48, -0.3, 0.02), (40, 70, 160))]
    ),
}


class SceneGenerator:
    """Fields and roofs, with water along one edge, an apron along the opposite one, and roads between them."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.objects: list[tuple[int, np.ndarray, np.ndarray]] = []  # label, xyxy bounds, corners (4, 2)
        patches = rng.normal((92, 112, 70), (14, 10, 8), (6, 6, 3)).astype(np.uint8)
        self.canvas = cv2.resize(patches, (IMAGE_SIDE * OVERSAMPLING,) * 2, interpolation=cv2.INTER_CUBIC)
        shore_y = rng.uniform(55, 85)
        apron_y = IMAGE_SIDE - rng.uniform(55, 85)
        for _ in range(14):
            center = rng.uniform((0, shore_y), (IMAGE_SIDE, apron_y))
            roof = self._transform_outline(
                _build_rectangle(-0.5, 0.5, rng.uniform(0.25, 0.5)), center, rng.uniform(12, 30), rng.normal(0, 0.1)
            )
            self._fill_polygon(roof + 1.5, (50, 60, 45))
            self._fill_polygon(roof, [(150, 90, 70), (165, 160, 155), (95, 100, 115)][rng.integers(3)])
        for road_fraction in (0.28, 0.72):
            self._draw_road(shore_y + road_fraction * (apron_y - shore_y), rng.normal(0, 0.05))
        self._draw_area(
            [(0, 0), (IMAGE_SIDE, 0), (IMAGE_SIDE, shore_y + rng.normal(0, 5)), (0, shore_y)], (32, 72, 100)
        )
        self._draw_area(
            [(0, apron_y), (IMAGE_SIDE, apron_y), (IMAGE_SIDE, IMAGE_SIDE), (0, IMAGE_SIDE)], (128, 126, 122)
        )
        for name, attempt_count, top, bottom in (
            ("ship", 2, 14, shore_y - 18), ("boat", 5, 6, shore_y - 12),
            ("airliner", 2, apron_y + 18, IMAGE_SIDE - 18), ("light plane", 5, apron_y + 10, IMAGE_SIDE - 10),
        ):  # fmt: skip
            for _ in range(attempt_count):
                self._add_object(name, rng.uniform((8, top), (IMAGE_SIDE - 8, bottom)), rng.uniform(0, 2 * math.pi))

    def _transform_outline(self, outline: Outline, center: np.ndarray, length: float, heading: float) -> np.ndarray:
        cos, sin = math.cos(heading), math.sin(heading)
        return np.array(outline) @ np.array([[cos, sin], [-sin, cos]]) * length + center

    def _fill_polygon(self, polygon: np.ndarray, color: Color | np.ndarray) -> None:
        fixed_point = np.round((polygon * OVERSAMPLING - 0.5) * 16).astype(np.int32)
        cv2.fillPoly(self.canvas, [fixed_point], [float(value) for value in color], cv2.LINE_8, shift=4)

    def _draw_area(self, corners: Outline, color: Color) -> None:
        self._fill_polygon(np.array(corners), self.rng.normal(color, 5))

    def _draw_road(self, y: float, heading: float) -> None:
        road_center = np.array([IMAGE_SIDE / 2, y])
        self._fill_polygon(
            self._transform_outline(_build_rectangle(-IMAGE_SIDE, IMAGE_SIDE, 10), road_center, 1, heading),
            (72, 72, 76),
        )
        for x in range(-IMAGE_SIDE // 2, IMAGE_SIDE // 2, 14):
            self._fill_polygon(
                self._transform_outline(_build_rectangle(x, x + 6, 0.2), road_center, 1, heading), (170, 170, 160)
            )
        for name in ("truck", "truck", "car", "car", "car", "car"):
            lane = int(self.rng.choice([-1, 1]))
            center = self._transform_outline(
                [(self.rng.uniform(-0.46, 0.46) * IMAGE_SIDE, 5 * lane)], road_center, 1, heading
            )[0]
            self._add_object(name, center, heading + math.pi if lane < 0 else heading)

    def _add_object(self, name: str, center: np.ndarray, heading: float) -> None:
        """Draws an object, unless it would cross the image's edge or overlap another object."""
        template = TEMPLATES[name]
        length = self.rng.uniform(*template.length_range)
        body = self._transform_outline(template.body, center, length, heading)
        box = np.concatenate([body.min(0), body.max(0)])
        is_overlapping = any(
            (box[:2] < other[2:] + 1).all() and (other[:2] < box[2:] + 1).all() for _, other, _ in self.objects
        )
        if is_overlapping or box.min() < 0 or box.max() > IMAGE_SIDE:
            return
        self._fill_polygon(body + 0.8, (28, 36, 44))
        self._fill_polygon(body, template.body_colors[self.rng.integers(len(template.body_colors))])
        for outline, color in template.details:
            self._fill_polygon(self._transform_outline(outline, center, length, heading), color)
        (back, _), (front, half_width) = np.min(template.body, 0), np.max(template.body, 0)
        corners = self._transform_outline(_build_rectangle(back, front, half_width), center, length, heading)
        self.objects.append((list(TEMPLATES).index(name), box, corners))

    def render_sample(self, task: str) -> tuple[np.ndarray, str]:
        """The image, rotated by a random multiple of 90 degrees, and the text of its label file."""
        image = cv2.resize(self.canvas, (IMAGE_SIDE, IMAGE_SIDE), interpolation=cv2.INTER_AREA)
        image = (image * self.rng.uniform(0.85, 1.1) + self.rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)
        quarter_turns = int(self.rng.integers(4))
        rows = []
        for label, box, corners in self.objects:
            x, y = (corners if task == "obb" else (box[:2] + box[2:]) / 2).T / IMAGE_SIDE
            width, height = (box[2:] - box[:2]) / IMAGE_SIDE
            for _ in range(quarter_turns):
                x, y, width, height = y, 1 - x, height, width
            values = np.c_[x, y].ravel() if task == "obb" else (x, y, width, height)
            rows.append(f"{label} {' '.join(f'{value:.5f}' for value in values)}\n")
        return np.ascontiguousarray(np.rot90(image, quarter_turns)), "".join(rows)


def write_demo(root: Path, splits: dict[str, int] = SPLIT_SIZES, seed: int = 0, task: str = "detect") -> None:
    """Both tasks get the same images. For "obb", the labels are in YOLO-OBB form."""
    for split_index, (split, image_count) in enumerate(splits.items()):
        for directory in ("images", "labels"):
            (root / directory / split).mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            image, labels = SceneGenerator(np.random.default_rng([seed, split_index, index])).render_sample(task)
            write_image(root / "images" / split / f"synthetic_{index:04}.png", image)
            write_text(root / "labels" / split / f"synthetic_{index:04}.txt", labels)
    # Written last, so that it marks the dataset as complete.
    write_text(root / "data.yaml", f"train: images/train\nval: images/val\nnames: [{', '.join(TEMPLATES)}]\n")


def get_demo_root(task: str = "detect") -> Path:
    """The demo dataset's directory in the cache. Generates the dataset if it is missing."""
    root = (
        get_cache_directory("synthetic") / hashlib.sha256(Path(__file__).read_bytes() + task.encode()).hexdigest()[:12]
    )
    with FileLock(root.with_suffix(".lock")):
        if not (root / "data.yaml").exists():
            write_demo(root, task=task)
    return root
