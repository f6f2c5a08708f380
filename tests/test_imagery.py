"""TIFF variants, bit depth, bands, no-data, size limits and the pixel cache."""

import os
import pickle
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import dataset_builders
import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps
from support import RectangleDetector, compose_spec, make_instances, train_run

from nadirlab.code_versions.reachability import hash_reachable_code
from nadirlab.data.annotations.reader import read_dataset, read_splits
from nadirlab.data.datasets import tile_dataset
from nadirlab.data.datasets.pixel_cache import open_pixel_cache
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.datasets.tiling import Tiling
from nadirlab.data.imagery import image_metadata
from nadirlab.data.imagery.preprocessing import ImagePreprocessor, fit_preprocessor
from nadirlab.errors import ConfigError, DataError
from nadirlab.evaluation.tile_batches import predict_tiles
from nadirlab.inference.sources import build_file_sample
from nadirlab.structures import NmsConfig
from nadirlab.training.checkpoint import load_checkpoint
from nadirlab.training.data_module import get_training_batches


def write_labeled_raster(path, values, **profile):
    """`values` is (H, W, bands). A label file is written beside the image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, bands = values.shape
    with rasterio.open(path, "w", "GTiff", width, height, bands, dtype=values.dtype, **profile) as file:
        file.write(np.moveaxis(values, 2, 0))
    dataset_builders.write_text_file(path.with_suffix(".txt"), "0 0.5 0.5 0.25 0.25")


def make_ramp(bands, dtype=np.uint16):
    """0 to 2047 from left to right, and 1000 more in each band."""
    return (np.linspace(0, 2047, 256)[None, :, None] + np.zeros((128, 1, 1)) + 1000 * np.arange(bands)).astype(dtype)


def make_noise(*shape):
    return np.random.default_rng(0).integers(1, 255, shape, np.uint8)


def read_window(path, window, preprocessor=None):
    sample, preprocessor = build_file_sample(path), preprocessor or ImagePreprocessor()
    preprocessor.check_samples([sample])
    windows = np.array([window])
    (pixels,) = preprocessor.read_windows(sample, windows, windows[:, 2:] - windows[:, :2])
    return pixels


def read_samples(root):
    return read_splits(root).splits["all"]


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32])
def test_all_tiles_share_one_stretch(tmp_path, dtype):
    write_labeled_raster(tmp_path / "a.tif", make_ramp(8, dtype))
    samples = read_samples(tmp_path)
    preprocessor = fit_preprocessor(samples, [8, 1])
    np.testing.assert_allclose(preprocessor.stretch, [[7000, 9047], [0, 2047]], atol=4)
    tiles = TileDataset(samples, 128, preprocessor, Tiling(128, 0)).cache_pixels(0)
    image = np.hstack([tiles.read_pixels(0), tiles.read_pixels(1)])
    np.testing.assert_allclose(image[0].T, [np.linspace(1, 255, 256)] * 2, atol=1)


def test_16_bit_png_keeps_its_low_bits(tmp_path):
    cv2.imencode(".png", make_ramp(3)[..., ::-1] // 16)[1].tofile(tmp_path / "a.png")
    dataset_builders.write_text_file(tmp_path / "a.txt", "0 0.5 0.5 0.25 0.25")
    np.testing.assert_allclose(
        fit_preprocessor(read_samples(tmp_path)).stretch, [[0, 127], [62, 190], [125, 252]], atol=1
    )


class FixedBoxDetector(RectangleDetector):
    def predict(self, images, nms_config):
        return [make_instances([[10, 10, 30, 30], [200, 10, 220, 30]], scores=[0.9, 0.8])] * len(images)


@pytest.mark.parametrize("nodata_source", ["tag", "nan", "config", "alpha"])
def test_nodata_is_excluded_from_the_stretch_and_the_detections(tmp_path, nodata_source):
    values = make_ramp(3, np.float32 if nodata_source == "nan" else np.uint16)
    values[:, :128] = np.nan if nodata_source == "nan" else 60000
    profile = {"nodata": 60000} if nodata_source == "tag" else {}
    if nodata_source == "alpha":
        values = np.dstack([values, np.where(values[..., 0] == 60000, 0, 65535).astype(np.uint16)])
        profile = {"photometric": "RGB", "alpha": "YES"}
    write_labeled_raster(tmp_path / "a.tif", values, **profile)
    preprocessor = fit_preprocessor(read_samples(tmp_path), nodata=60000 if nodata_source == "config" else None)
    np.testing.assert_allclose(preprocessor.stretch, [[1027, 2047], [2027, 3047], [3027, 4047]], atol=4)
    (detections,) = predict_tiles(
        FixedBoxDetector(), TileDataset(read_samples(tmp_path), 256, preprocessor), 1, "coco", NmsConfig()
    )
    assert detections.boxes.tolist() == [[200, 10, 220, 30]]


def test_alpha_band_is_interpreted_once_for_the_training_set(tmp_path):
    values = make_noise(64, 64, 4)
    fourth_bands = {"a": values[..., 3], "b": values[..., 0], "opaque": np.full((64, 64), 255, np.uint8)}
    for name, fourth_band in fourth_bands.items():
        write_labeled_raster(tmp_path / f"{name}.tif", np.dstack([values[..., :3], fourth_band]), alpha="YES")
    samples = read_samples(tmp_path)
    assert [sample.metadata.bands for sample in samples] == [3, 3, 3]
    np.testing.assert_array_equal(TileDataset(samples, 64, fit_preprocessor(samples)).read_pixels(0), values)
    assert fit_preprocessor(samples[2:]).bands == [1, 2, 3]
    assert fit_preprocessor(samples[2:], [4, 1]).file_bands == 4


@pytest.mark.parametrize(("side", "nodata"), [(64, None), (64, 0), (16_000, None)])
def test_gray_tiff_has_three_bands_at_any_size(tmp_path, side, nodata):
    values = make_noise(64, 64)
    profile = {"dtype": "uint8", "nodata": nodata, "tiled": True, "sparse_ok": True}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", side, side, 1, **profile) as file:
        file.write(values, 1, window=((0, 64), (0, 64)))
    np.testing.assert_array_equal(read_window(tmp_path / "a.tif", (0, 0, 64, 64)), np.dstack([values] * 3))
    one_band = read_window(tmp_path / "a.tif", (0, 0, 64, 64), ImagePreprocessor(1, [1]))
    np.testing.assert_array_equal(one_band[..., 0], values)


@pytest.mark.parametrize("codec", ["zstd", "lerc", "lzma", "webp"])
def test_gdal_codecs_are_decoded(tmp_path, codec):
    values = make_noise(64, 64, 3)
    write_labeled_raster(tmp_path / "a.tif", values, compress=codec, webp_lossless=True)
    np.testing.assert_array_equal(read_window(tmp_path / "a.tif", (0, 0, 64, 64)), values)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1"])
def test_tiff_gives_the_same_pixels_as_png(tmp_path, mode):
    image = Image.fromarray(make_noise(200, 300, 3)).convert(mode)
    for name in ("a.png", "a.tif"):
        image.save(tmp_path / name)
    tiles = TileDataset([build_file_sample(tmp_path / name) for name in ("a.png", "a.tif")], 32)
    np.testing.assert_array_equal(tiles.read_pixels(1), tiles.read_pixels(0))


def test_min_is_white_tiff_is_inverted(tmp_path):
    values = make_noise(8, 8, 1)
    write_labeled_raster(tmp_path / "a.tif", values, photometric="MINISWHITE")
    np.testing.assert_array_equal(read_window(tmp_path / "a.tif", (0, 0, 8, 8)), 255 - values.repeat(3, 2))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_tiff_orientation_is_applied(tmp_path, orientation):
    image = Image.fromarray(make_noise(40, 60, 3))
    image.getexif()[274] = orientation
    image.save(tmp_path / "a.tif", tiffinfo={274: orientation}, big_tiff=orientation > 5)
    expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(read_window(tmp_path / "a.tif", (3, 5, 20, 30)), expected[5:30, 3:20])


def test_palette_gives_colors_and_keeps_its_nodata(tmp_path):
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 3, 1, 1, dtype="uint8", nodata=2) as file:
        file.write_colormap(1, {0: (20, 180, 40), 1: (9, 8, 7), 2: (255, 255, 255)})
        file.write(np.array([[0, 1, 2]], np.uint8), 1)
    assert read_window(tmp_path / "a.tif", (0, 0, 3, 1)).tolist() == [[[20, 180, 40], [9, 8, 7], [0, 0, 0]]]


@pytest.mark.parametrize("is_internal", [True, False])
def test_mask_of_an_rgb_tiff_marks_nodata(tmp_path, is_internal):
    write_labeled_raster(tmp_path / "a.tif", make_noise(64, 64, 3))
    mask = make_noise(64, 64) > 100
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal), rasterio.open(tmp_path / "a.tif", "r+") as file:
        file.write_mask(mask)
    np.testing.assert_array_equal(read_window(tmp_path / "a.tif", (0, 0, 64, 64)).any(2), mask)


def test_pages_of_equal_size_are_bands(tmp_path):
    pages = make_noise(5, 32, 48)
    cv2.imwritemulti(str(tmp_path / "a.tif"), [*pages, pages[0, ::2, ::2]])
    assert build_file_sample(tmp_path / "a.tif").metadata.bands == 5
    pixels = read_window(tmp_path / "a.tif", (0, 0, 48, 32), ImagePreprocessor(5, [5, 1]))
    np.testing.assert_array_equal(pixels, np.dstack([pages[4], pages[0]]))


def test_large_png_is_accepted_with_the_pillow_limit_enabled(tmp_path):
    (tmp_path / "a.png").write_bytes(make_png_header(20_000))
    assert build_file_sample(tmp_path / "a.png").metadata.width == 20_000
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / "a.png")


def test_band_count_mismatch_names_the_files(tmp_path):
    write_labeled_raster(tmp_path / "a.tif", make_ramp(4))
    with pytest.raises(DataError, match=r"data.bands=\[5\], but .*a.tif has 4 bands"):
        fit_preprocessor(read_samples(tmp_path), [5])
    write_labeled_raster(tmp_path / "b.tif", make_ramp(5))
    with pytest.raises(DataError, match=r"b.tif has 5 bands; .*a.tif has 4"):
        fit_preprocessor(read_samples(tmp_path))


@pytest.mark.parametrize(
    ("bands", "recipe"), [(1, "default"), (2, "default"), (13, "default"), (1, "yolov9"), (4, "yolov9"), (13, "yolov9")]
)
def test_augmentation_keeps_all_bands_aligned(tmp_path, bands, recipe):
    values = np.zeros((128, 256, bands), np.uint16)
    values[48:80, 96:160] = 2000
    for name in "ab":
        write_labeled_raster(tmp_path / f"{name}.tif", values + (name == "b"))
    overrides = [f"recipe={recipe}", "epochs=20"]
    if recipe == "default":
        overrides += ["+recipe.albumentations.CLAHE.p=1", "+recipe.albumentations.VerticalFlip.p=0.5"]
    config = compose_spec(*overrides).config
    tiles = TileDataset(read_samples(tmp_path), 160, fit_preprocessor(read_samples(tmp_path)))
    for epoch in (0, 1, 2, 19):
        pixels, targets = get_training_batches(config, tiles).load_batch(epoch, 0)
        assert pixels.shape[3] == bands and (pixels.int() - pixels[..., :1]).abs().max() <= 2
        for image, box in zip(targets.images, targets.boxes):
            x, y = ((box[:2] + box[2:]) / 2).long()
            assert pixels[image, y, x].min() > 50


def make_png_header(side):
    fields = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + fields + struct.pack(">I", zlib.crc32(fields)) + b"\0\0\0\0IDAT\x35\xaf\x06\x1e"
    )


def test_excessive_size_is_refused_from_the_header(tmp_path):
    dataset_builders.write_text_file(tmp_path / "a.txt", "0 0.5 0.5 0.25 0.25")
    (tmp_path / "a.png").write_bytes(make_png_header(900_000))
    with pytest.raises(DataError, match=r"a.png declares a size of 900,000 × 900,000 px"):
        read_samples(tmp_path)
    (tmp_path / "a.png").unlink()
    sparse = {"dtype": "uint16", "tiled": True, "blockxsize": 8192, "blockysize": 8192, "sparse_ok": True}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 500_000, 500_000, 1, **sparse).close()
    with pytest.raises(DataError, match=r"a.tif declares a size of 500,000 × 500,000 px"):
        read_samples(tmp_path)


def test_20000_px_scene_is_read_by_window(tmp_path):
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 20000, 20000, 3, dtype="uint8", tiled=True, sparse_ok=True
    ) as file:
        file.write(np.full((3, 100, 200), 255, np.uint8), window=((19800, 19900), (19600, 19800)))
    dataset_builders.write_text_file(
        tmp_path / "a.txt", dataset_builders.format_dota([(0, (19600, 19800, 19800, 19900), 0)])
    )
    tiles = TileDataset(read_samples(tmp_path), 1024, tiling=Tiling(1024, 200))
    assert len(tiles) == 25**2
    left, top, right, bottom = tiles.boxes[tiles.get_object_range(len(tiles) - 1)][0].astype(int)
    pixels = tiles.read_pixels(len(tiles) - 1)
    assert pixels[top:bottom, left:right].min() == 255 and (pixels > 0).sum() == 3 * 100 * 200


def test_vrt_named_as_tiff_is_refused(tmp_path):
    write_labeled_raster(tmp_path / "other" / "real.tif", make_ramp(1))
    source = f"<SimpleSource><SourceFilename>{tmp_path}/other/real.tif</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="UInt16" band="1">{source}</VRTRasterBand>'
    dataset_builders.write_text_file(
        tmp_path / "set/a.tif", f'<VRTDataset rasterXSize="256" rasterYSize="128">{band}</VRTDataset>'
    )
    dataset_builders.write_text_file(tmp_path / "set/a.txt", "0 0.5 0.5 0.25 0.25")
    with pytest.raises(DataError, match=r"a.tif is not an image"):
        read_samples(tmp_path / "set")


def test_cache_decodes_each_image_once_per_code_version(tmp_path, monkeypatch):
    monkeypatch.setenv("NADIRLAB_CACHE", str(tmp_path / "cache"))
    root = dataset_builders.write_dataset(tmp_path / "set", "dota")
    decoded_samples = []
    read_windows = ImagePreprocessor.read_windows

    def record_read(preprocessor, sample, *arguments):
        decoded_samples.append(sample)
        return read_windows(preprocessor, sample, *arguments)

    def cache_tiles(_=None):
        return TileDataset(read_dataset(root).train, 64, tiling=Tiling(64, 16)).cache_pixels(0)

    monkeypatch.setattr(ImagePreprocessor, "read_windows", record_read)
    monkeypatch.setattr(tile_dataset, "compute_code_digest", lambda root: "original")
    with ThreadPoolExecutor(4) as pool:
        first, *_ = pool.map(cache_tiles, range(4))
    pixels = np.stack([first.read_pixels(index) for index in range(len(first))])
    assert len(decoded_samples) == 2

    # A truncated entry, the temporary file of a killed job, and a label edit that keeps the file size.
    entry = next(path for path in (tmp_path / "cache/pixels").rglob("*") if len(path.name) == 32)
    entry.write_bytes(b"short")
    temporary_path = entry.with_name(".0123abcd-entry")
    temporary_path.touch()
    label = root / "train/labelTxt/train é0.txt"
    label.write_text(label.read_text().replace("car 0", "van 0"))
    second = cache_tiles()
    assert len(decoded_samples) == 3 and not temporary_path.exists()
    assert (second.labels != first.labels).any()
    np.testing.assert_array_equal([second.read_pixels(index) for index in range(len(second))], pixels)

    monkeypatch.setattr(tile_dataset, "compute_code_digest", lambda root: "edited")
    cache_tiles()
    assert len(decoded_samples) == 5


def test_cache_key_follows_the_nodata_value_of_a_sidecar(tmp_path):
    write_labeled_raster(tmp_path / "a.tif", np.array([[[5], [6]]], np.uint8))
    for nodata, expected in ((5, [0, 6]), (6, [5, 0])):
        band = f'<PAMRasterBand band="1"><NoDataValue>{nodata}</NoDataValue></PAMRasterBand>'
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
        tiles = TileDataset(read_samples(tmp_path), 2).cache_pixels(1)
        assert tiles.read_pixels(0)[0, :, 0].tolist() == expected


def test_cache_key_covers_the_decoding_and_resizing_code():
    names = hash_reachable_code([tile_dataset.PREPROCESSING_CODE]).keys()
    assert {"nadirlab.data.imagery.rasters.Raster", "nadirlab.data.imagery.image_ops.resize_image"} <= names


def test_cache_evicts_the_least_recently_used_entries_that_are_not_leased(tmp_path, monkeypatch):
    monkeypatch.setenv("NADIRLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("NADIRLAB_CACHE_GB", str(300 / 2**30))

    def cache_entries(keys):
        cache = open_pixel_cache("settings", dict.fromkeys(keys, 100))
        cache.fill_entries(lambda key: [np.zeros(100, np.uint8)])
        return cache

    def list_entries():
        return "".join(sorted(path.name for path in tmp_path.glob("pixels/settings/?")))

    leased_copy = pickle.loads(pickle.dumps(cache_entries("a")))
    cache_entries("bc")
    for timestamp, key in enumerate("abc"):
        os.utime(tmp_path / "pixels/settings" / key, (timestamp, timestamp))
    cache_entries("b")
    cache_entries("d")
    assert list_entries() == "abd"
    cache_entries("efgh")
    assert list_entries() == "aefgh"
    del leased_copy
    cache_entries("efg")
    assert list_entries() == "efg"

    monkeypatch.setenv("NADIRLAB_CACHE_GB", "lots")
    with pytest.raises(ConfigError, match="NADIRLAB_CACHE_GB=lots"):
        cache_entries("a")


def test_cached_metadata_is_invalidated_by_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(image_metadata, "MIN_CACHED_AGE_NS", -1)
    for name in ("a.bmp", "b.bmp"):
        dataset_builders.write_random_image(tmp_path / name)
    first, second = image_metadata.read_dataset_metadata([tmp_path / "a.bmp", tmp_path / "b.bmp"], tmp_path)
    shutil.copystat(tmp_path / "a.bmp", tmp_path / "b.bmp")
    shutil.copy2(tmp_path / "b.bmp", tmp_path / "a.bmp")
    assert image_metadata.read_dataset_metadata([tmp_path / "a.bmp"], tmp_path) == [second] != [first]


def test_real_geotiffs_train_and_keep_their_stretch(real_data, tmp_path):
    (naip_path,) = real_data.glob("formats/naip-4band/*.tif")
    assert fit_preprocessor([build_file_sample(naip_path)]) == ImagePreprocessor(4, [1, 2, 3, 4])

    for split, path in zip(("train", "val"), sorted(real_data.glob("formats/sentinel2-16bit/*.tiff"))):
        dataset_builders.write_text_file(tmp_path / "set" / split / f"{path.stem}.txt", "0 0.5 0.5 0.1 0.1")
        shutil.copy(path, tmp_path / "set" / split)
    record, run_directory = train_run(tmp_path, "data=custom", f"data.root={tmp_path / 'set'}", "imgsz=96", "epochs=1")
    preprocessor = load_checkpoint(run_directory / "model.ckpt").preprocessor
    samples = read_dataset(tmp_path / "set").train
    assert (record.status, preprocessor.stretch) == ("finished", fit_preprocessor(samples).stretch)
    assert TileDataset(samples, 96, preprocessor).read_pixels(0).std() > 15
