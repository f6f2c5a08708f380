"""Prediction on whole scenes, mostly with a fake detector that locates bright rectangles exactly."""

import csv
import json
import shutil
import sqlite3
import struct
import threading
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import rasterio.warp
import torch
from PIL import Image
from rasterio import Affine
from support import ROOT, RectangleDetector, build_test_detector, run_cli, train_run

from nadirlab.data.annotations.reader import read_dataset
from nadirlab.data.datasets.tile_dataset import TileDataset, build_validation_tiles
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.data.imagery.image_ops import write_image
from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.data.imagery.resolution import TrainingScale, measure_training_scale
from nadirlab.errors import ConfigError, DataError, OutputExistsError
from nadirlab.inference.inference_config import InferenceConfig, is_local
from nadirlab.inference.predictor import Predictor
from nadirlab.inference.sources import build_file_sample
from nadirlab.inference.writers.maps import split_at_antimeridian
from nadirlab.workflows.loader import load

UTM, EAST, NORTH = "EPSG:32631", 500_000, 0  # on the equator, at 3° E
ROTATED = Affine.translation(EAST, NORTH) @ Affine.rotation(30) @ Affine.scale(0.5, -0.5)
BOXES = [(10, 12, 40, 32), (100, 100, 140, 150), (215, 20, 240, 50), (20, 200, 290, 220)]
CONFIG = InferenceConfig(["=mark"], 128, ImagePreprocessor(), None, TrainingScale([128] * 3), 0.25, False, 0.5, 0.6)


def build_predictor(**changes):
    return Predictor(RectangleDetector(), replace(CONFIG, **changes))


def draw_rectangles(boxes=BOXES, size=(300, 260)):
    values = np.full((size[1], size[0], 3), 20, np.uint8)
    for left, top, right, bottom in boxes:
        values[top:bottom, left:right] = 255
    return values


def write_geotiff(path, values, crs=UTM, transform=ROTATED, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, bands = values.shape
    with rasterio.open(path, "w", "GTiff", width, height, bands, crs, transform, values.dtype, **profile) as file:
        file.write(np.moveaxis(values, 2, 0))
    return path


def assert_boxes(detections, boxes=BOXES, atol=0):
    np.testing.assert_allclose(sorted(detections.boxes.tolist()), sorted(boxes), atol=atol)


def read_geopackage_rings(path, layer="detections"):
    """Parses the standard's layout: an 8-byte header and an envelope, then WKB."""
    with sqlite3.connect(path) as database:
        (code,) = database.execute("SELECT srs_id FROM gpkg_contents WHERE table_name = ?", [layer]).fetchone()
        blobs = [blob for (blob,) in database.execute(f"SELECT geom FROM {layer}")]
    assert all(struct.unpack("<BIII", blob[-93:-80]) == (1, 3, 1, 5) for blob in blobs)
    return code, np.array([np.frombuffer(blob[-80:], "<f8").reshape(5, 2) for blob in blobs])


def compute_pixel_bounds(rings, transform):
    columns, rows = ~transform @ (rings[..., 0], rings[..., 1])
    return sorted(np.c_[columns.min(1), rows.min(1), columns.max(1), rows.max(1)].tolist())


def compute_signed_area(ring):
    x, y = ring.T
    return (x[:-1] * y[1:] - x[1:] * y[:-1]).sum() / 2


def read_geojson_rings(path):
    return np.array([feature["geometry"]["coordinates"][0] for feature in json.loads(path.read_text())["features"]])


@pytest.mark.parametrize("changes", [{}, {"local": True}, {"tiling": Tiling(128, 32, [1, 0.5])}])
def test_each_object_is_detected_once_even_if_no_window_contains_it(changes):
    assert_boxes(build_predictor(**changes).predict(draw_rectangles()), atol=2 * ("tiling" in changes))


def test_windows_cover_the_scene_and_overlap_as_in_training():
    rng = np.random.default_rng(0)
    for _ in range(100):
        config = replace(CONFIG, local=rng.random() < 0.5)
        size, span = rng.integers(1, 3000, 2), rng.integers(64, 1280, 2)
        zoom = config.imgsz / span
        windows, sizes = config.build_window_layout().generate_windows(size.tolist(), span.tolist())
        assert [*windows[:, :2].min(0), *windows[:, 2:].max(0)] == [0, 0, *size]
        assert sizes.max() <= (1280 if config.local else 128)
        assert np.abs(sizes - (windows[:, 2:] - windows[:, :2]) * zoom).max() <= 1
        for axis in (0, 1):
            starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
            assert ((ends[:-1] - starts[1:] + 2) * zoom[axis] >= 31).all()


def test_only_detectors_without_global_pooling_are_local():
    assert is_local(build_test_detector("model=yolov9t", "head=p2", "neck=adaptive", "loss=wiou").copy_for_inference())
    for choice in ("neck=se", "attention=simam", "backbone=sac", "head=p3_dyhead"):
        assert not is_local(build_test_detector(choice).copy_for_inference())


def test_rotated_scene_gives_correct_map_coordinates(tmp_path):
    detections = build_predictor().predict(write_geotiff(tmp_path / "scene.tif", draw_rectangles()))
    for name in ("a.gpkg", "a.geojson", "a.csv") * 2:  # an unmodified output is replaced
        detections.save(tmp_path / name)
    code, rings = read_geopackage_rings(tmp_path / "a.gpkg")
    assert code == 32631
    np.testing.assert_allclose(compute_pixel_bounds(rings, ROTATED), sorted(BOXES), atol=1e-3)

    # Independent reference: here a degree is 111,319.5 m across and 110,574.3 m up, and UTM shrinks by 0.9996.
    meters = np.array([111_319.5, 110_574.3]) * 0.9996
    degrees = read_geojson_rings(tmp_path / "a.geojson")
    np.testing.assert_allclose((degrees - [3, 0]) * meters + [EAST, NORTH], rings, atol=0.01, rtol=0)
    (x0, y0), (x1, y1) = (np.moveaxis(degrees[:, corner] - degrees[:, 0], 1, 0) for corner in (1, 2))
    assert (x0 * y1 > x1 * y0).all()  # counterclockwise
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    centers = [(float(row["longitude"]), float(row["latitude"])) for row in rows]
    np.testing.assert_allclose(centers, degrees[:, :4].mean(1), atol=1e-7, rtol=0)
    assert {(row["image"], row["class"]) for row in rows} == {("scene", "'=mark")}


@pytest.mark.parametrize("name", ["sentinel2-16bit/honolulu_rgb.tiff", "naip-4band/santa_monica_2020_0.tif"])
def test_real_scenes_give_correct_map_coordinates(real_data, tmp_path, name):
    path, box = shutil.copyfile(real_data / "formats" / name, tmp_path / "scene.tif"), (90, 70, 150, 140)
    with rasterio.open(path, "r+") as file:
        values = file.read() // 2
        values[:, box[1] : box[3], box[0] : box[2]] = max_value = np.iinfo(values.dtype).max
        file.write(values)
        crs, transform = file.crs, file.transform
    preprocessor = ImagePreprocessor(len(values), [1, 2, 3], None if max_value == 255 else [[0, max_value]] * 3)
    detections = build_predictor(imagery=preprocessor).predict(path)
    detections.save(tmp_path / "a.gpkg")
    detections.save(tmp_path / "a.geojson")
    code, rings = read_geopackage_rings(tmp_path / "a.gpkg")
    reprojected = np.stack(
        rasterio.warp.transform("EPSG:4326", crs, *read_geojson_rings(tmp_path / "a.geojson")[0].T), 1
    )
    assert code == crs.to_epsg()
    np.testing.assert_allclose(
        compute_pixel_bounds(np.array([rings[0], reprojected]), transform), [box, box], atol=0.01
    )
    location = [-157.95, 21.35] if max_value > 255 else [-118.49, 34.04]
    np.testing.assert_allclose(read_geojson_rings(tmp_path / "a.geojson")[0, 0], location, atol=0.02)


def test_scene_is_resampled_to_the_training_resolution(tmp_path):
    training_samples = [build_file_sample(write_geotiff(tmp_path / "train.tif", draw_rectangles(size=(128, 128))))]
    predictor = build_predictor(scale=measure_training_scale(training_samples, None), local=True)
    # At 60° N, a meter of Web Mercator is half a meter of ground: these pixels are 0.25 m by 1 m.
    scene = write_geotiff(tmp_path / "scene.tif", draw_rectangles(), "EPSG:3857", Affine(0.5, 0, 0, 0, -2, 8_399_738))
    assert_boxes(predictor.predict(scene), atol=2)
    assert any(size == pytest.approx((20, 100), abs=1) for size in predictor.detector.seen)  # the 40 × 50 px one
    predictor = build_predictor()
    predictor.predict(draw_rectangles(), resolution=0.3, trained_at=0.6)
    assert (20, 25) in predictor.detector.seen
    with pytest.raises(DataError, match="too coarse"):
        predictor.predict(draw_rectangles(), resolution=10, trained_at=0.3)
    with pytest.raises(ConfigError, match="--trained-at"):
        predictor.predict(draw_rectangles(), resolution=10)
    assert "not resampled" in predictor.predict(scene).notes[0]


def test_span_is_the_long_side_within_the_training_range_and_the_median_far_outside():
    scale = TrainingScale([600, 1000, 2000])
    assert [scale.compute_span(side, None)[0] for side in (300, 700, 2000, 9000)] == [1000, 700, 2000, 1000]


def test_span_is_continuous_in_the_scene_size_and_the_resolution():
    scale = TrainingScale([600, 1000, 2000], [[300, 300], [400, 400], [900, 900]])
    factors = 1.01 ** np.arange(-300, 300)
    by_size = [scale.compute_span(1000 * factor, None) for factor in factors]
    by_resolution = [scale.compute_span(1000, np.full(2, 0.4 * factor)) for factor in factors]
    for spans in (by_size, by_resolution):
        assert np.abs(np.diff(np.log(spans), axis=0)).max() < 0.021


@pytest.mark.parametrize("side", [100, 128, 130, 256, 258, 700])
def test_validation_evaluation_and_prediction_use_the_same_scale(tmp_path, side):
    write_image(tmp_path / "train.png", draw_rectangles([], (128, 128)))
    write_image(tmp_path / "val.png", draw_rectangles(BOXES[:1], (side, side)))
    train = TileDataset([build_file_sample(tmp_path / "train.png")], 64)
    samples = [build_file_sample(tmp_path / "val.png")]
    validation = build_validation_tiles(train, samples, 32)
    assert (validation.scales == 0.5).all()

    predictor = build_predictor(imgsz=64, scale=validation.scale)
    np.testing.assert_array_equal(predictor.build_tiles(samples).windows, validation.windows)
    assert_boxes(predictor.predict_samples(samples, "coco")[0], BOXES[:1])
    assert_boxes(predictor.predict(tmp_path / "val.png"), BOXES[:1])
    assert max(predictor.detector.seen) == (15, 10)


def test_dota_gsd_sets_the_scale_of_evaluation_and_prediction(tmp_path):
    for split, side, gsd in (("train", 128, 0.6), ("val", 200, 0.3)):
        for name in ("images", "labelTxt"):
            (tmp_path / split / name).mkdir(parents=True)
        write_image(tmp_path / split / f"images/{side}.png", draw_rectangles(BOXES[:1], (side, side)))
        label = f"imagesource:test\r\ngsd:{gsd}\r\n10 12 40 12 40 32 10 32 ship 0\r\n"
        (tmp_path / split / f"labelTxt/{side}.txt").write_bytes(label.encode())
    dataset = read_dataset(tmp_path)
    predictor = build_predictor(scale=measure_training_scale(dataset.train, None))
    predictor.predict_samples(dataset.val, "dota")
    predictor.predict(tmp_path / "val/images")
    assert predictor.detector.seen == [(15, 10), (15, 10)]


def test_nodata_windows_are_skipped(tmp_path):
    values = draw_rectangles(BOXES[:1], (1000, 1000))
    values[100:], values[:, 100:] = 250, 250  # bright enough to be detected, if it were data
    predictor = build_predictor()
    assert_boxes(predictor.predict(write_geotiff(tmp_path / "scene.tif", values, nodata=250)), BOXES[:1])
    assert predictor.detector.calls == 4
    assert_boxes(predictor.predict(values, nodata=250), BOXES[:1])
    assert_boxes(predictor.predict(np.ma.masked_equal(values, 250)), BOXES[:1])


def test_all_source_types_give_the_same_boxes(tmp_path):
    values, exif = draw_rectangles(), Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(values)).save(tmp_path / "rotated.png", exif=exif)
    sources = [
        values.transpose(2, 0, 1),
        values[..., 0],
        values[None, ..., 0],
        torch.from_numpy(values),
        Image.fromarray(values).convert("RGBA"),
    ]
    for source in (*sources, str(tmp_path / "rotated.png"), Image.open(tmp_path / "rotated.png")):
        assert_boxes(build_predictor().predict(source))
    five_bands = np.dstack([np.zeros_like(values[..., :2]), values])
    assert_boxes(build_predictor().predict(five_bands, bands=[3, 4, 5]))
    with pytest.raises(DataError, match="has 5 bands, and the training images had 3"):
        build_predictor().predict(five_bands)
    with pytest.raises(DataError, match="float64 values; the training set is 8-bit"):
        build_predictor().predict(values / 255)


def test_directory_skips_a_bad_file_and_keeps_each_crs(tmp_path):
    write_geotiff(tmp_path / "in/a.tif", draw_rectangles())
    write_geotiff(tmp_path / "in/more/a.tif", draw_rectangles(BOXES[:1]), "EPSG:32632")
    write_geotiff(tmp_path / "in/nothing.tif", draw_rectangles([]))
    (tmp_path / "in/b.png").write_text("not an image")
    with pytest.warns(UserWarning, match=r"b\.png is not an image"):
        detections = build_predictor().predict(tmp_path / "in")
    assert detections.images == ["a"] * 4 + ["more/a"]
    for name in ("a.gpkg", "a.geojson", "a.csv", "a.jpg", "a.jpg"):
        detections.save(tmp_path / name)
    assert read_geopackage_rings(tmp_path / "a.gpkg", "detections_2")[0] == 32632
    assert cv2.imread(str(tmp_path / "a-previews/more/a.jpg")).shape[1] == 640
    with pytest.raises(DataError, match="contains no images"):
        build_predictor().predict(tmp_path / "a-previews")
    with sqlite3.connect(tmp_path / "a.gpkg") as database:
        database.execute("ALTER TABLE detections ADD COLUMN checked TEXT")
    with pytest.raises(OutputExistsError):
        detections.save(tmp_path / "a.gpkg")


def test_values_in_other_units_are_refused():
    predictor, counts = (
        build_predictor(imagery=ImagePreprocessor(stretch=[[100, 2550]] * 3)),
        draw_rectangles().astype(np.uint16) * 10,
    )
    assert_boxes(predictor.predict(counts))
    for values in (counts / 10_000, counts + 10_000):
        with pytest.raises(DataError, match="outside the training range"):
            predictor.predict(values)


def test_longitudes_past_180_are_wrapped(tmp_path):
    scene = write_geotiff(tmp_path / "scene.tif", draw_rectangles(), "EPSG:4326", Affine(1e-5, 0, 200, 0, -1e-5, 10))
    build_predictor().predict(scene).save(tmp_path / "a.geojson")
    np.testing.assert_allclose(read_geojson_rings(tmp_path / "a.geojson")[..., 0], -160, atol=0.01)


@pytest.mark.parametrize("name", ["a.png", "a.csv", "a.geojson", "a.gpkg", "a.json"])
def test_only_unmodified_outputs_are_replaced_without_overwrite(tmp_path, name):
    detections = build_predictor().predict(write_geotiff(tmp_path / "scene.tif", draw_rectangles([])))
    path = tmp_path / name
    detections.save(path)
    detections.save(path)
    edited_content = path.read_bytes() + b" "
    path.write_bytes(edited_content)
    with pytest.raises(OutputExistsError, match="--overwrite"):
        detections.save(path)
    assert path.read_bytes() == edited_content
    detections.save(path, overwrite=True)
    assert path.read_bytes() != edited_content


def test_input_image_is_never_replaced(tmp_path):
    write_image(tmp_path / "scene.png", draw_rectangles())
    with pytest.raises(OutputExistsError, match="also an input"):
        build_predictor().predict(tmp_path / "scene.png").save(tmp_path / "scene.png", overwrite=True)


def test_dataframe_and_plot_match_the_saved_files(tmp_path):
    write_geotiff(tmp_path / "in/a.tif", draw_rectangles())
    write_image(tmp_path / "in/b.png", draw_rectangles(BOXES[:1]))
    detections = build_predictor(classes=["ship"]).predict(tmp_path / "in")
    detections.save(tmp_path / "out.csv")
    detections.save(tmp_path / "out.png")
    expected = pd.read_csv(tmp_path / "out.csv")
    assert expected["longitude"].isna().tolist() == [False] * 4 + [True]
    pd.testing.assert_frame_equal(detections.to_dataframe(), expected, check_dtype=False, atol=1e-7)
    np.testing.assert_array_equal(detections.plot("b"), Image.open(tmp_path / "out-previews/b.png"))
    with pytest.raises(ConfigError, match="image=2"):
        detections.plot(2)
    assert build_predictor().predict(draw_rectangles([])).to_dataframe().shape == (0, 9)


def test_legend_distinguishes_non_latin_class_names():
    previews = [build_predictor(classes=[name]).predict(draw_rectangles()).plot() for name in ("船", "车", "α", "β")]
    assert len({preview.tobytes() for preview in previews}) == 4


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(1e-5, 0, 180 - 25e-5, 0, -1e-5, -17)),
        ("EPSG:4326", Affine(1e-5, 0, -180 - 25e-5, 0, -1e-5, -17)),
        ("EPSG:32660", Affine(1, 0, 833_978.56 - 25, 0, -1, 100)),
    ],
)
def test_geojson_is_split_at_the_antimeridian(tmp_path, crs, transform):
    scene = write_geotiff(tmp_path / "scene.tif", draw_rectangles(BOXES[:1]), crs, transform)
    build_predictor().predict(scene).save(tmp_path / "a.geojson")
    (feature,) = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert feature["geometry"]["type"] == "MultiPolygon"
    (west,), (east,) = np.array(feature["geometry"]["coordinates"])
    assert (west[:, 0].max(), east[:, 0].min()) == (180, -180)
    assert 0 < compute_signed_area(west - west[0]) == pytest.approx(compute_signed_area(east - east[0]), rel=0.01)
    assert np.ptp(west[:, 0]) < 1e-3


def test_ring_around_a_pole_is_closed_along_the_antimeridian():
    parts = split_at_antimeridian([[45, 89], [135, 89], [225, 89], [315, 89], [405, 89]])
    assert np.abs(np.concatenate(parts)[:, 0]).max() == 180
    assert sum(compute_signed_area(np.array(part)) for part in parts) == pytest.approx(360)


@pytest.mark.parametrize(
    ("crs", "pixel_size", "radius"),
    [
        ("IAU_2015:49910", 0.5, 3_396_190),
        ("IAU_2015:49912", 0.5, 3_396_190),
        ("IAU_2015:30100", np.degrees(0.5 / 1_737_400), 1_737_400),
    ],
)
def test_scenes_of_other_bodies_have_a_resolution_and_coordinates(tmp_path, crs, pixel_size, radius):
    scene = write_geotiff(tmp_path / "a.tif", draw_rectangles(BOXES[:1]), crs, Affine.scale(pixel_size, -pixel_size))
    scale = measure_training_scale([build_file_sample(scene)], None)
    np.testing.assert_allclose(scale.metres[1], [150, 150], rtol=0.015)
    detections = build_predictor().predict(scene)
    assert detections.to_dataframe()["longitude"][0] == pytest.approx(np.degrees(12.5 / radius))
    detections.save(tmp_path / "a.geojson")
    assert str(radius) in pyogrio.read_info(tmp_path / "a.geojson")["crs"]


def test_alpha_band_is_a_mask_or_data_as_in_training(tmp_path):
    alpha = np.full((260, 300), 77, np.uint8)
    alpha[90:] = 0
    scene = write_geotiff(tmp_path / "a.tif", np.dstack([draw_rectangles(BOXES[:2]), alpha]), alpha="YES")
    assert_boxes(build_predictor().predict(scene), BOXES[:1])
    assert_boxes(build_predictor().predict(scene, bands=[1, 2, 4]), BOXES[:2])
    detections = build_predictor(imagery=ImagePreprocessor(4, [1, 2, 3, 4])).predict(scene)
    assert_boxes(detections, BOXES[:2])
    assert "band 4 is tagged as alpha, but is read as data" in detections.notes


def test_predictions_reproduce_the_validation_metrics(tiny, learned, tmp_path, capsys):
    record, run_directory = learned
    images = read_dataset(tiny).val[0].path.parent
    outputs = [tmp_path / "results.json", tmp_path / "task2"]
    flags = "--confidence", 0.001, "--precision", "float32"
    run_cli(capsys, "predict", run_directory, images, *flags, "-o", outputs[0], "-o", outputs[1])
    for output in outputs:
        scores = run_cli(capsys, "evaluate", tiny, "--predictions", output, "--json")
        assert scores["map50"] == pytest.approx(record.metrics.map50, abs=1e-3)
    detections, threshold = load(run_directory).predict(images, precision="float32"), record.metrics.confidence
    scores = np.array([entry["score"] for entry in json.loads(outputs[0].read_text())])
    # One detection lies on the threshold, and rounding differs with the size of a batch.
    assert 0 < sum(scores > threshold + 1e-5) <= len(detections) <= sum(scores > threshold - 1e-5)


def test_bfloat16_keeps_the_scores_and_boxes_of_float32(tiny, learned):
    predictor, image = load(learned[1]), read_dataset(tiny).val[0].path
    actual, expected = (predictor.predict(image, confidence=0.001, precision=name) for name in ("bfloat16", "float32"))
    assert not np.array_equal(actual.scores[:10], expected.scores[:10])
    np.testing.assert_allclose(actual.scores[:10], expected.scores[:10], rtol=0.1)
    assert np.median(np.abs(expected.boxes[:10, None] - actual.boxes).max(2).min(1)) < 1


def test_unknown_or_unsupported_precision_is_refused():
    with pytest.raises(ConfigError, match="one of auto, float32"):
        build_predictor().predict(draw_rectangles(), precision="half")
    with pytest.raises(ConfigError, match="requires a YOLO run"):
        build_predictor().predict(draw_rectangles(), precision="float16")


@pytest.fixture
def gpu_pipeline(monkeypatch):
    """Batches of windows and reader threads, as on a GPU."""
    monkeypatch.setattr("nadirlab.inference.predictor.choose_batch_size", lambda device, size: 5)
    monkeypatch.setattr("nadirlab.inference.predictor.choose_reader_thread_count", lambda device: 3)


@pytest.mark.parametrize("layout", [{}, {"tiled": True, "blockxsize": 64, "blockysize": 64}])
@pytest.mark.parametrize("changes", [{}, {"tiling": Tiling(128, 32, [1, 0.5, 0.3])}])
def test_batches_and_reader_threads_change_no_detection(tmp_path, request, layout, changes):
    path = write_geotiff(
        tmp_path / "scene.tif", np.pad(draw_rectangles(), [(0, 300), (0, 0), (0, 0)]), nodata=0, **layout
    )
    sequential, parallel = build_predictor(**changes), build_predictor(**changes)
    expected = sequential.predict(path)
    request.getfixturevalue("gpu_pipeline")
    np.testing.assert_array_equal(parallel.predict(path).boxes, expected.boxes)
    assert len(expected) >= len(BOXES)
    assert parallel.detector.calls < sequential.detector.calls / 2


def test_read_error_is_reported_and_stops_the_reader_threads(tmp_path, gpu_pipeline):
    path = write_geotiff(tmp_path / "scene.tif", draw_rectangles(size=(900, 900)), nodata=0, tiled=True)
    path.write_bytes(path.read_bytes()[:1_000_000])
    threads = set(threading.enumerate())
    with pytest.raises(DataError, match="is damaged"):
        build_predictor().predict(path)
    assert set(threading.enumerate()) <= threads


def test_run_records_its_scale_and_evaluation_reproduces_its_validation(tmp_path, capsys):
    for name, size in (("train/a", (128, 100)), ("val/b", (200, 150))):
        write_geotiff(tmp_path / f"data/{name}.tif", draw_rectangles(BOXES[:1], size))
        (tmp_path / f"data/{name}.txt").write_text("0 0.2 0.2 0.2 0.2")
    overrides = "data=custom", f"data.root={tmp_path / 'data'}", "imgsz=64", "epochs=1"
    record, run_directory = train_run(tmp_path, *overrides)
    assert record.data.scale.spans == [128] * 3
    metrics = run_cli(capsys, "evaluate", tmp_path / "data", "--run", run_directory, "--json")
    assert metrics["map"] == record.metrics.map
    scene = write_geotiff(tmp_path / "fine.tif", draw_rectangles(), transform=ROTATED @ Affine.scale(0.5))
    assert load(run_directory).predict(scene).notes == [
        "0.25 m per pixel, resampled to 0.5 m to match the training images"
    ]


def test_command_reports_invalid_inputs(tmp_path, capsys):
    (run_directory,) = shutil.copytree(ROOT / "tests/released/format1", tmp_path / "study").glob("runs/*")
    write_geotiff(tmp_path / "in/good.tif", draw_rectangles())
    write_image(tmp_path / "in/plain.png", draw_rectangles())

    def run_failing_predict(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(capsys, "predict", *arguments)
        return str(exit_info.value)

    output = tmp_path / "out/a.geojson"
    assert "plain.png has no georeference" in run_failing_predict(run_directory, tmp_path / "in", "-o", output)
    assert "in good at confidence" in capsys.readouterr().out
    assert json.loads(output.read_text())["type"] == "FeatureCollection"

    png_path = tmp_path / "in/plain.png"
    four_band_path = write_geotiff(tmp_path / "four.tif", np.full((64, 64, 4), 9, np.uint8), photometric="MINISBLACK")
    assert "also an input" in run_failing_predict(
        run_directory, png_path, "-o", run_directory / "run.json", "--overwrite"
    )
    assert "no georeference" in run_failing_predict(run_directory, png_path, "-o", tmp_path / "b.geojson")
    assert not (tmp_path / "b.geojson").exists()
    assert "has 4 bands, and the training images had 3" in run_failing_predict(run_directory, four_band_path)
    assert "is a study" in run_failing_predict(tmp_path / "study", png_path)
    assert "expected one of the extensions" in run_failing_predict(run_directory, png_path, "-o", "a.shp")
    checkpoint = run_directory / "model.ckpt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    assert "model.ckpt is missing or damaged" in run_failing_predict(run_directory, png_path)
    checkpoint.unlink()
    assert "model.ckpt is missing or damaged" in run_failing_predict(run_directory, png_path)
