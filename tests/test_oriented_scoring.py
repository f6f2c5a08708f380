"""The metrics of oriented boxes, the merging of their tiles, and `nadirlab evaluate --task obb`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from dataset_builders import HEIGHT, WIDTH, write_random_image, write_text_file
from support import compose_spec, run_cli

import nadirlab
from nadirlab.boxes.geometry import compute_bounds, compute_corners, normalize_boxes, rotate_vectors
from nadirlab.boxes.tile_merge import merge_tiles
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.dataset import ImageMetadata, Sample
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.errors import ConfigError, DataError
from nadirlab.evaluation.analysis import compute_confusion_matrix
from nadirlab.evaluation.box_table import build_columns, build_ground_truth_columns
from nadirlab.evaluation.coco import build_coco_evaluator, compute_tide_errors
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.oriented_errors import compute_oriented_errors
from nadirlab.evaluation.predictions import get_ground_truth, merge_tile_predictions
from nadirlab.structures import REGION, Instances

CLASSES = ["a", "b", "c"]
# Two parallel ships, whose bounds have an IoU of 0.6.
SHIPS = [(20, 20, 80, 80, 74, 86, 14, 26), (28, 12, 88, 72, 82, 78, 22, 18)]
CROSSING_SHIP = (74, 20, 80, 26, 20, 86, 14, 80)  # has the bounds of the first
DETECTIONS = [(CROSSING_SHIP, 0.9), (SHIPS[1], 0.8)]


def generate_scenes(ignored_fraction, score_decimals=2):
    """Ground truth and detections of 8 images: rectangles at angle 0, of all sizes and with every type of error."""
    generator = torch.Generator().manual_seed(0)

    def sample(*shape):
        return torch.rand(*shape, generator=generator, dtype=torch.float64)

    ground_truth, predictions = [], []
    for _ in range(8):
        boxes = torch.column_stack([sample(20, 2) * 400, sample(20, 2) * 130 + 5, torch.zeros(20)])
        labels, indices = (sample(20) * 3).long(), (sample(30) * 20).long()
        flags = (sample(20) < ignored_fraction) * (1 + (sample(20) < 0.5))
        ground_truth.append(Instances(boxes, labels, ignore=flags))
        detected = boxes[indices]
        detected[:, :4] += (sample(30, 4) - 0.5) * 0.4 * detected[:, 2:4].repeat(1, 2)
        detected[:5, :2] += 50
        detected_labels = torch.where(sample(30) < 0.3, (sample(30) * 3).long(), labels[indices])
        predictions.append(Instances(detected, detected_labels, sample(30).round(decimals=score_decimals)))
    return ground_truth, predictions


def rotate_scenes(per_image, angle):
    def rotate_boxes(boxes):
        return torch.column_stack(
            [rotate_vectors(boxes[:, :2], torch.tensor(angle)), boxes[:, 2:4], boxes[:, 4] + angle]
        )

    return [replace(instances, boxes=rotate_boxes(instances.boxes)) for instances in per_image]


def bound_scenes(per_image):
    return [replace(instances, boxes=compute_bounds(instances.boxes)) for instances in per_image]


@pytest.mark.parametrize("protocol", ["coco", "yolo"])
def test_rotated_scenes_have_the_metrics_of_upright_ones(protocol):
    scenes = generate_scenes(ignored_fraction=0.2)
    expected = compute_metrics(*map(bound_scenes, scenes), CLASSES, protocol, "pycocotools")
    actual = compute_metrics(*(rotate_scenes(scene, 0.6) for scene in scenes), CLASSES, protocol)
    assert 0.1 < expected.map < 0.9 and expected.map_small and expected.map_large
    assert vars(actual) | {"per_class": None} == pytest.approx(vars(expected) | {"per_class": None}, abs=1e-9)


def test_rotated_scenes_have_the_errors_of_upright_ones():
    def build_tables(ground_truth, predictions):
        return build_ground_truth_columns(ground_truth), build_columns(predictions), len(CLASSES)

    scenes = generate_scenes(ignored_fraction=0, score_decimals=9)  # hotcoco ranks tied Cls errors differently
    upright = build_tables(*map(bound_scenes, scenes))
    rotated = build_tables(*(rotate_scenes(scene, 0.6) for scene in scenes))
    expected = compute_tide_errors(*upright)
    assert all(expected.values())
    assert compute_oriented_errors(*rotated) == pytest.approx(expected, abs=1e-9)
    assert compute_confusion_matrix(*rotated).tolist() == compute_confusion_matrix(*upright).tolist()


def test_coco_ap_equals_pycocotools_with_shapely_iou():
    """The labels are not rectangles, and the detections are turned."""
    ground_truth, predictions = generate_scenes(ignored_fraction=0.2)
    torch.manual_seed(0)
    for index, (truth, detections) in enumerate(zip(ground_truth, predictions)):
        noise = (torch.rand(20, 4, 2) - 0.5) * 0.3 * truth.boxes[:, None, 2:4]
        ground_truth[index] = replace(truth, polygons=compute_corners(truth.boxes) + noise)
        detections.boxes[:, 4] = torch.randn(30) * 0.1
    true_columns, columns = build_ground_truth_columns(bound_scenes(ground_truth)), build_columns(predictions)
    true_shapes = shapely.polygons(true_columns["polygons"])
    shapes = shapely.polygons(compute_corners(torch.from_numpy(columns["boxes"])).numpy())[:, None]
    shared = shapely.area(shapely.intersection(shapes, true_shapes))
    unions = shapely.area(shapes) + np.where(true_columns["ignore"] == REGION, 0, shapely.area(true_shapes) - shared)
    evaluator = build_coco_evaluator(true_columns, build_columns(bound_scenes(predictions)), 3, "pycocotools")

    def compute_ious(*key):
        rows = [entry["id"] - 1 for entry in sorted(evaluator._dts[key], key=lambda entry: -entry["score"])]
        return (shared / unions)[rows][:, [entry["id"] - 1 for entry in evaluator._gts[key]]]

    evaluator.computeIoU = compute_ious
    evaluator.evaluate()
    evaluator.accumulate()
    expected = evaluator.eval["precision"][..., 0, 0].mean()
    assert compute_metrics(ground_truth, predictions, CLASSES).map == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("protocol", ["coco", "yolo", "dota"])
def test_turned_detection_is_false(protocol):
    """Its IoU is 0.40, though its ProbIoU is 0.52."""
    truth = Instances(torch.tensor([[0.0, 0, 100, 20, 0]]), torch.tensor([0]))
    detection = Instances(torch.tensor([[0, 0, 100, 20, math.radians(20)]]), torch.tensor([0]), torch.ones(1))
    assert compute_metrics([truth], [detection], ["a"], protocol).map50 == 0
    assert compute_metrics([truth], [detection[torch.tensor([False])]], ["a"], protocol).map50 == 0
    with pytest.raises(ValueError, match="both be oriented"):
        compute_metrics([truth], bound_scenes([detection]), ["a"], protocol)


def test_dota_protocol_equals_the_devkit(real_data):
    root = real_data / "formats/dota-task1"
    metrics = nadirlab.evaluate(root, predictions=root / "results", task="obb", protocol="dota").metrics
    names, *columns = zip(*(line.split("\t") for line in (root / "expected.tsv").read_text().splitlines()[1:]))
    ap50, ap75, ap = np.array(columns[:3], float)
    assert [metrics.per_class[name].map50 for name in names] == pytest.approx(ap50, abs=1e-6)
    assert [metrics.per_class[name].map for name in names] == pytest.approx(ap, abs=1e-6)
    assert metrics.map75 == pytest.approx(ap75.mean(), abs=1e-6)


def merge_tile_ground_truth(samples, tiling, includes_ignored=True):
    """Uses each tile's boxes as its detections."""
    tiles = TileDataset(samples, 640, tiling=tiling)
    instances = [tile if includes_ignored else tile[tile.ignore == 0] for tile in get_ground_truth(tiles.to_samples())]
    return merge_tile_predictions(
        tiles, [Instances(tile.boxes, tile.labels, torch.ones(len(tile))) for tile in instances]
    )


def make_harbor(angle, length, side=2000):
    """A scene full of ships that touch side by side, in rows."""
    along, across = torch.meshgrid(
        torch.arange(-side, side, length + 20.0), torch.arange(-side, side, 24.0), indexing="ij"
    )
    centers = rotate_vectors(torch.stack([along, across], 2).flatten(0, 1), torch.tensor(angle)) + side / 2
    boxes = normalize_boxes(torch.cat([centers, torch.tensor([length, 24, angle]).expand(len(centers), 3)], 1))
    bounds = compute_bounds(boxes)
    boxes = boxes[((bounds > 0) & (bounds < side)).all(1)]
    columns = boxes.numpy(), np.zeros(len(boxes), np.int64), np.zeros(len(boxes), np.int8)
    return Sample(Path("harbor.png"), ImageMetadata("", side, side), *columns, polygons=compute_corners(boxes).numpy())


@pytest.mark.parametrize("tiling", [Tiling(1024, 200), Tiling(512, 64), Tiling(1024, 200, [0.5, 1, 1.5])])
@pytest.mark.parametrize(("angle", "length"), [(0.0, 150), (math.pi / 4, 150), (2.0, 700)])
def test_merge_recovers_each_moored_ship_once(tiling, angle, length):
    sample = make_harbor(angle, length)
    (merged,) = merge_tile_ground_truth([sample], tiling)
    assert len(merged) == len(sample.boxes) > 50
    assert compute_metrics(get_ground_truth([sample]), [merged], ["ship"]).map == pytest.approx(1)


@pytest.mark.parametrize("includes_ignored", [True, False])
def test_merge_recovers_the_objects_of_real_scenes(real_data, includes_ignored):
    dataset = read_dataset(real_data / "dota", task="obb")
    samples = [replace(sample, ignore=0 * sample.ignore) for sample in (*dataset.train, *dataset.val)]
    merged = merge_tile_ground_truth(samples, Tiling(1024, 200), includes_ignored)
    assert sum(map(len, merged)) == 828 + 664
    assert compute_metrics(get_ground_truth(samples), merged, dataset.classes, "dota").map50 == pytest.approx(1)


def test_merge_joins_views_that_differ_in_angle():
    """The two tiles' boxes of the first ship have an IoU of 0.4. The second ship is moored beside it."""
    boxes = torch.tensor([[920, 500, 100, 20, 0], [920, 520, 100, 20, 0], [920, 500, 100, 20, 0.35]])
    detections = Instances(boxes, torch.zeros(3, dtype=torch.long), torch.tensor([0.9, 0.8, 0.7]))
    merged = merge_tiles([detections[:2], detections[2:]], np.array([[0, 0, 1024, 1024], [824, 0, 1848, 1024]]))
    assert torch.equal(merged.boxes, boxes[:2])


def test_merge_of_tiles_without_detections():
    empty = Instances(torch.zeros(0, 5), torch.zeros(0, dtype=torch.long), torch.zeros(0))
    assert merge_tiles([empty] * 2, np.array([[0, 0, 64, 64], [32, 0, 96, 64]])).boxes.shape == (0, 5)


def format_numbers(values):
    return " ".join(map(str, values))


@pytest.fixture(scope="module")
def ships(tmp_path_factory):
    root = tmp_path_factory.mktemp("ships")
    write_random_image(root / "val/images/P1.png")
    write_text_file(root / "val/labelTxt/P1.txt", "".join(f"{format_numbers(ship)} boat 0\n" for ship in SHIPS))
    return root


def test_formats_give_equal_metrics_when_read_and_written(ships, tmp_path, capsys):
    task1 = "".join(f"P1 {score} {format_numbers(corners)}\n" for corners, score in DETECTIONS)
    write_text_file(tmp_path / "task1/Task1_boat.txt", task1)
    fractions = [(np.divide(corners, [WIDTH, HEIGHT] * 4), score) for corners, score in DETECTIONS]
    write_text_file(tmp_path / "yolo/P1.txt", "".join(f"0 {format_numbers(xy)} {score}\n" for xy, score in fractions))
    entries = [{"image_id": "P1", "category_id": 1, "poly": corners, "score": score} for corners, score in DETECTIONS]
    write_text_file(tmp_path / "poly.json", json.dumps(entries))
    for source, output in (("yolo", "out"), ("task1", "out.json"), ("poly.json", "out"), ("out.json", "again")):
        arguments = "evaluate", ships, "--task", "obb", "--predictions", tmp_path / source, "-o", tmp_path / output
        # The crossing ship is false, so the precision is 1/2 up to a recall of 1/2.
        assert run_cli(capsys, *arguments, "--json")["map"] == pytest.approx(51 / 101 / 2), source
        upright = nadirlab.evaluate(ships, predictions=tmp_path / source)
        assert upright.metrics.map == pytest.approx(1)
        assert any("axis-aligned bounds" in warning for warning in upright.warnings) == (source != "out.json")
    assert [path.name for path in (tmp_path / "again").iterdir()] == ["Task1_boat.txt"]
    first_line = (tmp_path / "again/Task1_boat.txt").read_text().splitlines()[0]
    assert first_line == "P1 0.9 74.000 20.000 80.000 26.000 20.000 86.000 14.000 80.000"


def test_yolo_corners_can_be_far_outside_the_image(ships, tmp_path):
    write_text_file(tmp_path / "P1.txt", "0 -1 0.5 0.5 -1 2.5 1 1 2.5 0.002")
    (detections,) = nadirlab.evaluate(ships, predictions=tmp_path, task="obb").predictions
    assert detections.polygons[0, 2].tolist() == [2.5 * WIDTH, HEIGHT]


def format_coco_result(**fields):
    return json.dumps([{"image_id": "P1", "category_id": 1, "score": 1} | fields])


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("p/Task2_boat.txt", "P1 .9 14 20 80 86", "Task2_boat.txt:1: the box is axis-aligned"),
        ("p/P1.txt", "0 .5 .5 .1 .1 .9", "P1.txt:1: the box is axis-aligned"),
        ("p.json", format_coco_result(bbox=[14, 20, 66, 66]), "detection 1: the box is axis-aligned"),
        ("p.json", format_coco_result(bbox=[47, 53, 85, 8, 45]), "detection 1: expected .* segmentation"),
        ("p.json", format_coco_result(bbox=[14, 20, 66, 66], angle=45), "angle=45 is not supported"),
        ("p/P1.txt", "0 20 20 80 80 74 86 14 26 .9", "P1.txt:1: coordinates must be fractions"),
        ("p/P1.txt", "0 .1 .1 .5 .1 .5 nan .1 .5 .9", "P1.txt:1: coordinates must be fractions"),
        ("p/P1.txt", "0 .1 .1 .5 .1 .5 .5 .9", "exactly four corners"),
        ("p/P1.txt", "0 .1 .1 .5 .1 .5 .5 .1 .5", "does not end with a confidence"),
        ("p/Task1_boat.txt", "\nP1 .9 20 20 80 80 14 26 74 86", "Task1_boat.txt:2: two sides of the polygon cross"),
        ("p/Task1_boat.txt", "P1 20 20 80 80 74 86 14 26 .9", "the last column seems to be the score"),
        ("p/Task1_boat.txt", "P1 .9 .1 .1 .5 .1 .5 .5 .1 .5", "takes pixels, not fractions"),
    ],
)
def test_invalid_oriented_predictions_are_refused(ships, tmp_path, file_name, content, message):
    write_text_file(tmp_path / file_name, content)
    with pytest.raises(DataError, match=message):
        nadirlab.evaluate(ships, predictions=tmp_path / file_name.split("/")[0], task="obb")


@pytest.mark.parametrize(
    ("content", "warning"), [("P1 .9 14 20 80 20 80 86 14 86", "is rotated"), ("", "no detections")]
)
def test_predictions_without_rotation_give_a_warning(ships, tmp_path, content, warning):
    write_text_file(tmp_path / "Task1_boat.txt", content)
    result = nadirlab.evaluate(ships, predictions=tmp_path, task="obb")
    assert result.metrics.map == 0 and warning in result.warnings[-1]


def test_pycocotools_is_refused(ships):
    with pytest.raises(ConfigError, match="no IoU for oriented boxes"):
        compose_spec("task=obb", "scorer=pycocotools")
    with pytest.raises(ConfigError, match="no IoU for oriented boxes"):
        nadirlab.evaluate(ships, predictions=ships / "val/labelTxt", task="obb", scorer="pycocotools")
