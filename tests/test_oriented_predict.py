"""Oriented prediction, with a fake detector that fits a rectangle to each bright object, and with a trained run."""

import json
import math
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio.warp
import shapely
import torch
from PIL import Image
from rasterio import Affine
from support import RectangleDetector, run_cli, train_run
from test_predict import CONFIG, EAST, NORTH, ROTATED, UTM, write_geotiff

from nadirlab.boxes.geometry import normalize_boxes
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.imagery.resolution import TrainingScale
from nadirlab.data.synthetic import write_demo
from nadirlab.file_io import load_arrays
from nadirlab.inference import runtimes
from nadirlab.inference.predictor import Predictor
from nadirlab.report.artifacts import ReportArtifact
from nadirlab.structures import Instances
from nadirlab.workflows.loader import load
from nadirlab.workflows.report_artifacts import build_artifacts

SCENE_SIZE = (300, 260)
# Center, length, width and clockwise degrees. The first two are moored side by side, across the edge of a window.
SHIPS = [(120, 60, 70, 10, 40), (110, 72, 70, 10, 40), (230, 190, 50, 16, -70)]
MARS = "+a=3396190 +rf=169.894447223612"
# Name → CRS, geotransform and ellipsoid. Each pixel is about a meter high.
GEOREFERENCES = {
    "UTM, 4° from its meridian at 70° N": (UTM, Affine(1, 0, 650_000, 0, -1, 7_770_000), "+datum=WGS84"),
    "rotated": (UTM, Affine.translation(EAST, NORTH) @ Affine.rotation(30) @ Affine.scale(1, -1), "+datum=WGS84"),
    "south up": (UTM, Affine(1, 0, 400_000, 0, 1, 5_000_000), "+datum=WGS84"),
    "Web Mercator at 60° N": ("EPSG:3857", Affine(2, 0, 1_000_000, 0, -2, 8_400_000), "+datum=WGS84"),
    "feet": ("EPSG:2263", Affine(3.28, 0, 1_000_000, 0, -3.28, 200_000), "+datum=WGS84"),
    "polar": ("EPSG:3031", Affine(1, 0, -900_000, 0, -1, -700_000), "+datum=WGS84"),
    "geographic at 60° S": ("EPSG:4326", Affine(9e-6, 0, 20, 0, -9e-6, -60), "+datum=WGS84"),
    "antimeridian": ("EPSG:4326", Affine(9e-6, 0, 180 - 150 * 9e-6, 0, -9e-6, 10), "+datum=WGS84"),
    "Mars": (f"+proj=longlat {MARS}", Affine(1.7e-5, 0, 137, 0, -1.7e-5, 5), MARS),
}


class OrientedDetector(RectangleDetector):
    """Takes each bright object's rectangle from its second moments, which is accurate to a fraction of a pixel."""

    def predict(self, images, nms_config):
        results = []
        for image in images:
            count, components = cv2.connectedComponents((image[0] > 0.55).byte().numpy())
            boxes = []
            for component in range(1, count):
                points = np.argwhere(components == component)[:, ::-1] + 0.5
                variances, axes = np.linalg.eigh(np.cov(points.T, bias=True) + np.eye(2) / 12)
                boxes.append([*points.mean(0), *np.sqrt(12 * variances[::-1]), math.atan2(axes[1, 1], axes[0, 1])])
            boxes = normalize_boxes(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 5))
            results.append(Instances(boxes, torch.zeros(len(boxes), dtype=torch.long), torch.ones(len(boxes))))
        return results


def build_predictor(**changes):
    return Predictor(OrientedDetector(), replace(CONFIG, classes=["ship"], task="obb", **changes))


def build_polygon(x, y, length, width, degrees):
    return shapely.affinity.rotate(shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2), degrees)


def draw_polygons(polygons):
    x, y = np.meshgrid(*(np.arange(side) + 0.5 for side in SCENE_SIZE))
    is_inside = shapely.contains_xy(shapely.union_all(polygons), x, y)
    return np.where(is_inside, 255, 20).astype(np.uint8)[..., None].repeat(3, 2)


def compute_best_ious(expected, actual):
    """For each expected polygon, after checking that the counts are equal."""
    assert len(actual) == len(expected)
    pairs = np.array(expected)[:, None], np.array(actual)[None]
    return (shapely.area(shapely.intersection(*pairs)) / shapely.area(shapely.union(*pairs))).max(1)


@pytest.mark.parametrize("name", GEOREFERENCES)
def test_length_width_and_heading_match_the_geodesics(tmp_path, name):
    """The ship is laid out in PROJ's azimuthal equidistant projection, which preserves distances and azimuths."""
    crs, transform, ellipsoid = GEOREFERENCES[name]
    x, y = transform @ (150, 130)
    (longitude,), (latitude,) = rasterio.warp.transform(crs, f"+proj=longlat {ellipsoid}", [x], [y])
    local_crs = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} {ellipsoid}"
    east, north = shapely.get_coordinates(build_polygon(0, 0, 90, 20, 90 - 125)).T
    xs, ys = map(np.array, rasterio.warp.transform(local_crs, crs, east, north))
    polygon = shapely.Polygon(np.transpose(~transform @ (xs % 360 if name == "antimeridian" else xs, ys)))
    path = write_geotiff(tmp_path / "a.tif", draw_polygons([polygon]), crs, transform)

    # Trained at 1 m, so pixels that are not square are resampled.
    detections = build_predictor(scale=TrainingScale([128] * 3, [[128, 128]] * 3), local=True).predict(path)
    (row,) = detections.to_dataframe().itertuples()
    np.testing.assert_allclose([row.length_m, row.width_m, row.heading_deg], [90, 20, 125], atol=0.3)
    assert compute_best_ious([polygon], shapely.polygons(detections.polygons)) > 0.97

    exact_corners = torch.from_numpy(shapely.get_coordinates(polygon)[None, :4])
    detections.by_scene[0] = replace(detections.by_scene[0], polygons=exact_corners)
    (row,) = detections.to_dataframe().itertuples()
    np.testing.assert_allclose([row.length_m, row.width_m, row.heading_deg], [90, 20, 125], atol=1e-4)


def test_every_output_has_the_rotated_polygons(tmp_path):
    expected = [build_polygon(*ship) for ship in SHIPS]
    write_geotiff(tmp_path / "scenes/a.tif", draw_polygons(expected))
    write_geotiff(tmp_path / "scenes/empty.tif", draw_polygons([]))
    detections = build_predictor().predict(tmp_path / "scenes")
    assert detections.boxes.shape == (3, 5)
    assert compute_best_ious(expected, shapely.polygons(detections.polygons)).min() > 0.8
    for name in ("a.csv", "a.geojson", "a.gpkg", "a.json", "dota"):
        detections.save(tmp_path / name)

    table = pd.read_csv(tmp_path / "a.csv")
    pd.testing.assert_frame_equal(table, detections.to_dataframe(), check_dtype=False, atol=0.006)
    corners = {
        "csv": table.loc[:, "x1":"y4"],
        "coco": [entry["segmentation"] for entry in json.loads((tmp_path / "a.json").read_text())],
        "dota": np.loadtxt(tmp_path / "dota/Task1_ship.txt", usecols=range(2, 10)),
    }
    for name, values in corners.items():
        np.testing.assert_allclose(np.reshape(values, (3, 4, 2)), detections.polygons, atol=0.01, err_msg=name)
    for name in ("a.gpkg", "a.geojson"):
        metadata, _, geometries, columns = pyogrio.raw.read(tmp_path / name)
        assert list(metadata["fields"]) == ["image", "class", "confidence", "length_m", "width_m", "heading_deg"]
        np.testing.assert_array_equal(np.transpose(columns[3:]), table.loc[:, "length_m":])
        polygons = shapely.from_wkb(geometries)
        assert shapely.is_ccw(shapely.get_exterior_ring(polygons)).all()
        points = np.array(rasterio.warp.transform(metadata["crs"], UTM, *shapely.get_coordinates(polygons).T))
        pixel_polygons = shapely.polygons(np.transpose(~ROTATED @ tuple(points)).reshape(3, 5, 2))
        assert compute_best_ious(shapely.polygons(detections.polygons), pixel_polygons).min() > 0.999


def test_image_without_georeference_is_measured_in_pixels_and_drawn_rotated():
    detections = build_predictor(local=True).predict(draw_polygons([build_polygon(*SHIPS[0])]))
    table = detections.to_dataframe()
    np.testing.assert_allclose(table.loc[:, "length_px":"image_heading_deg"], [[70, 10, 130]], atol=0.3)
    assert table.loc[:, "longitude":].isna().all(axis=None)

    preview = np.asarray(detections.plot())[:500].astype(int)
    points = np.argwhere(np.ptp(preview, axis=2) > 30)[:, ::-1] * SCENE_SIZE[0] / preview.shape[1]
    assert len(points) > 200
    assert shapely.distance(shapely.points(points), build_polygon(*SHIPS[0]).exterior).max() < 1


@pytest.mark.parametrize(("uses_nms", "expected_count"), [(True, 1), (False, 2)])
def test_export_suppresses_overlaps_only_if_its_metadata_says_so(tmp_path, monkeypatch, uses_nms, expected_count):
    outputs = np.float32([[[50, 50, 40, 10, 0.5], [51, 50, 40, 10, 0.5]]]), np.float32([[[0.9], [0.8]]])
    metadata = {"nadirlab": replace(CONFIG, task="obb", uses_nms=uses_nms).to_json(), "precision": "float32"}
    monkeypatch.setattr(runtimes, "_load_onnx_model", lambda path: (lambda pixels: outputs, metadata))
    assert load(tmp_path / "model.onnx").predict(np.zeros((128, 128, 3), np.uint8)).boxes.shape == (expected_count, 5)


def test_scene_without_detections_keeps_the_oriented_columns(tmp_path):
    detections = build_predictor().predict(write_geotiff(tmp_path / "a.tif", draw_polygons([])))
    detections.save(tmp_path / "a.gpkg")
    assert (detections.boxes.shape, detections.polygons.shape) == ((0, 5), (0, 4, 2))
    assert "heading_deg" in pyogrio.read_info(tmp_path / "a.gpkg")["fields"]


@pytest.fixture(scope="module")
def oriented_run(tmp_path_factory):
    """The dataset's root and the run directory."""
    root = tmp_path_factory.mktemp("oriented") / "data"
    write_demo(root, {"train": 4, "val": 2}, task="obb")
    small_model = ["model=yolov8n", "model.widths=[16,16,16,16,16]", "model.depths=[1,1,1,1]", "head.levels=[p3]"]
    options = ["task=obb", "data=custom", f"data.root={root}", "imgsz=128", "epochs=3", "batch=4"]
    return root, train_run(root.parent / "results", *small_model, *options)[1]


def test_figure_artifacts_have_the_labeled_corners_and_angles(oriented_run, tmp_path):
    root, run_directory = oriented_run
    kinds = ("samples", "versus", "distribution", "heat")
    artifacts = [
        ReportArtifact(kind, run_directory, tmp_path / f"{kind}.npz", baseline=run_directory) for kind in kinds
    ]
    assert build_artifacts(artifacts) == []
    samples, comparison, distribution, heatmaps = (load_arrays(artifact.path) for artifact in artifacts)
    validation = read_dataset(root, task="obb").val
    for rows, index in ((samples["boxes0"], samples["views"][0, 0]), (comparison["truth0"], 0)):
        actual = shapely.polygons(rows[:, :8].reshape(-1, 4, 2))
        assert compute_best_ious(shapely.polygons(validation[index].polygons), actual).min() > 0.99
    assert distribution["angle_counts"].sum(1).tolist() == distribution["class_counts"].sum(1).tolist()
    assert heatmaps["heat0"].max() > 0


def test_run_and_its_export_write_the_same_geopackage(oriented_run, tmp_path, monkeypatch, capsys):
    root, run_directory = oriented_run
    monkeypatch.chdir(tmp_path)
    image = np.asarray(Image.open(min(root.glob("images/val/*"))))
    write_geotiff(tmp_path / "scene.tif", np.tile(image, (1, 2, 1)))
    run_cli(capsys, "export", run_directory)

    # A threshold in the widest gap between scores, so that rounding cannot change the set of detections.
    scores = load(run_directory).predict("scene.tif", confidence=0, precision="float32").scores[5:30]
    confidence = scores[np.diff(scores).argmin() :][:2].mean()
    outputs = []
    for name, model in (("run.gpkg", run_directory), ("export.gpkg", run_directory / "model.onnx")):
        run_cli(capsys, "predict", model, "scene.tif", "-o", name, "--confidence", confidence, "--precision", "float32")
        _, _, geometries, columns = pyogrio.raw.read(name)
        outputs.append((shapely.from_wkb(geometries), *columns[3:]))
    (polygons, lengths, widths, headings), (exported_polygons, *_) = outputs
    assert len(polygons) > 5
    assert compute_best_ious(polygons, exported_polygons).min() > 0.999
    # UTM's scale is 0.9996 on its central meridian.
    np.testing.assert_allclose(lengths * widths * 0.9996**2, shapely.area(polygons), rtol=0.01)
    assert np.abs((headings + 30 + 45) % 90 - 45).max() > 5  # not the axes of the scene
