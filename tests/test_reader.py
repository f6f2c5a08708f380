import shutil

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from nadirlab.data.annotations.annotation_repair import CLIPPED
from nadirlab.data.annotations.label_files import UNLABELED
from nadirlab.data.annotations.reader import ReaderConfig, read_dataset
from nadirlab.data.annotations.split_objects import EMPTY, REPEATED
from nadirlab.data.annotations.unused_files import ORPHANED
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.synthetic import write_demo
from nadirlab.errors import DataError

LABEL = "labels/train/synthetic_0000.txt"
IMAGE = "images/train/synthetic_0000.png"


@pytest.fixture
def root(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my sét")


def test_box_outside_image_is_clipped_and_reported(root):
    (root / LABEL).write_text("0 0.5 0.5 0.25 0.125\n1 0.25 0.25 0.5 0.5\n2 0.98 0.5 0.1 0.25\n")
    dataset = read_dataset(root)
    expected = [[96, 112, 160, 144], [0, 0, 128, 128], [0.93 * 256, 96, 256, 160]]
    np.testing.assert_allclose(dataset.train[0].boxes, expected, atol=1e-4)
    assert dataset.train[0].labels.tolist() == [0, 1, 2]
    assert dataset.repairs == {CLIPPED: [f"{root / LABEL}:3"]}


def test_dropped_rows_and_files_are_reported(root):
    (root / LABEL).write_text("0 .5 .5 .1 .1\n0 .5 .5 .1 .1\n1 1.4 .5 .1 .1\n1 .5 .5 0 .1\n3 .1 .2 .3 .1 .2 .5\n")
    (root / "labels/train/synthetic_0001.txt").rename(root / "labels/train/stray.txt")
    (root / "labels/train/Readme.txt").write_text("Labels by the authors")
    shutil.copy(root / IMAGE, root / "images/val/synthetic_0000.png")
    dataset = read_dataset(root)
    assert {reason: len(locations) for reason, locations in dataset.repairs.items()} == {
        REPEATED: 1,
        EMPTY: 2,
        ORPHANED: 1,
        UNLABELED: 1,
        "images excluded from val because they are also in train": 1,
    }
    np.testing.assert_allclose(dataset.train[0].boxes[1] / 256, [0.1, 0.1, 0.3, 0.5], atol=1e-6)
    assert "also in train: 1" in dataset.list_warnings()[-1]


@pytest.mark.parametrize(
    "reformat_text",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "  \n\n"),
        str.rstrip,
    ],
)
def test_line_endings_bom_and_letter_case_do_not_change_fingerprint(root, tiny, reformat_text):
    for path in [root / "data.yaml", *root.rglob("*.txt")]:
        text = reformat_text(path.read_text())
        path.write_bytes((text.replace(" ", "\t") if path.suffix == ".txt" else text).encode())
    (root / LABEL).rename(root / "labels/train/SYNTHETIC_0000.TXT")
    (root / IMAGE).rename(root / "images/train/synthetic_0000.PNG")
    (root / "images/train/._synthetic_0001.png").write_bytes(b"resource fork")
    dataset = read_dataset(root)
    assert dataset.fingerprint == read_dataset(tiny).fingerprint
    assert dataset.repairs == {}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("6 0.5 0.5 0.1 0.1", "class 6 is not one of the 6"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5"),
        ("car 0.5 0.5 0.1 0.1", "expected numbers"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 0.5 0.5 0.1", "not 4 values"),
        ("0 0.5 0.5 0.1 0.1 0.97", "not 6 values"),
    ],
)
def test_invalid_row_error_names_file_and_line(root, line, reason):
    (root / LABEL).write_text(f"0 0.5 0.5 0.1 0.1\n\n{line}\n")
    with pytest.raises(DataError, match=f"synthetic_0000.txt:3: .*{reason}"):
        read_dataset(root)


@pytest.mark.parametrize(
    ("corrupt_dataset", "reason"),
    [
        (lambda root: shutil.rmtree(root / "labels"), "no label file pairs with an image"),
        (lambda root: shutil.rmtree(root / "images/val"), "key `val`: images/val does not exist"),
        (lambda root: (root / IMAGE).write_bytes(b""), "synthetic_0000.png is not an"),
        (lambda root: (root / IMAGE).write_bytes((root / IMAGE).read_bytes()[:900]), "synthetic_0000.png is damaged"),
        (lambda root: cv2.imencode(".png", np.ones((9, 9, 3), np.uint16))[1].tofile(root / IMAGE), "uint16 values"),
        (lambda root: (root / LABEL).write_text("0 .5 .5 .1 .1", "utf-16"), "not UTF-8"),
        (lambda root: shutil.rmtree(root / "labels/val"), "the evaluation images .* have no label files"),
        (lambda root: (root / "data.yaml").write_text("train: images/train\nnames: [a]"), "not one of the 1 named"),
        (lambda root: (root / "data.yaml").write_text("train: images/train\nnc: 2\nnames: [a]"), "`nc` is 2"),
        (lambda root: (root / "data.yaml").write_text("train: [a"), "not valid YAML"),
    ],
)
def test_invalid_dataset_error_names_cause(root, corrupt_dataset, reason):
    corrupt_dataset(root)
    with pytest.raises(DataError, match=reason):
        TileDataset(read_dataset(root).train, 64).cache_pixels(1)


def test_yaml_class_names_are_parsed_as_strings(root):
    (root / "data.yaml").write_text(
        "train: images/train\nval: images/val\nnames: {0: no, 1: 010, 2: a, 3: b, 5: d, 4: c}"
    )
    assert read_dataset(root).classes == ["no", "010", "a", "b", "c", "d"]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_yolo_labels_refer_to_exif_rotated_image(root, suffix):
    upright = np.zeros((128, 64, 3), np.uint8)
    upright[16:48, 8:24] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (root / IMAGE).unlink()
    Image.fromarray(np.rot90(upright)).save((root / IMAGE).with_suffix(suffix), exif=exif)
    (root / LABEL).write_text("0 0.25 0.25 0.25 0.25")
    tiles = TileDataset(read_dataset(root).train, 128)
    assert (tiles.boxes[tiles.get_object_range(0)] * tiles.scales[0]).tolist() == [[8, 16, 24, 48]]
    assert tiles.read_pixels(0)[16:48, 8:24].mean() > 240


def test_same_size_edit_invalidates_fingerprint_and_pixel_cache(root):
    before = read_dataset(root)
    cached = TileDataset(before.train, 64).cache_pixels(1).read_pixels(0)
    np.testing.assert_array_equal(cached, TileDataset(before.train, 64).read_pixels(0))
    text = (root / LABEL).read_text()
    (root / LABEL).write_text(str((int(text[0]) + 1) % 6) + text[1:])
    assert read_dataset(root).fingerprint != before.fingerprint
    shutil.copy(root / "images/val/synthetic_0000.png", root / IMAGE)
    assert (TileDataset(read_dataset(root).train, 64).cache_pixels(1).read_pixels(0) != cached).any()


def test_simd_list_files_define_splits(tiny, tmp_path):
    (tmp_path / "full-dataset").mkdir()
    for directory in ("images", "labels"):
        shutil.copytree(tiny / directory / "train", tmp_path / "images", dirs_exist_ok=True)
    for name, indices in {"training": [0, 1, 2], "validation": [3], "testing": [4, 5]}.items():
        lines = [f"./images/synthetic_{index:04}.png\r\n" for index in indices]
        (tmp_path / "full-dataset" / f"{name}.txt").write_text("".join(lines))
    for split, expected_counts in {"val": (3, 1), "test": (4, 2)}.items():
        dataset = read_dataset(tmp_path, ReaderConfig(list("abcdef")), split)
        assert (len(dataset.train), len(dataset.val)) == expected_counts


def test_demo_dataset_is_deterministic_and_has_small_objects(tiny, tmp_path):
    write_demo(tmp_path, {"train": 6, "val": 3})
    dataset = read_dataset(tmp_path)
    assert dataset.fingerprint == read_dataset(tiny).fingerprint
    boxes = np.concatenate([sample.boxes for sample in dataset.train])
    assert ((boxes[:, 2:] - boxes[:, :2]).max(1) < 16).mean() > 0.4
    assert dataset.list_warnings() == []


@pytest.mark.parametrize(
    ("name", "class_count", "expected_counts"),
    [("simd", 15, [(412, 2306), (88, 482)]), ("hit-uav", 4, [(549, 5194), (155, 1476)])],
)
def test_real_dataset_has_published_counts(real_data, name, class_count, expected_counts):
    dataset = read_dataset(real_data / name)
    assert [(split.images, split.boxes) for split in dataset.summarize_splits().values()] == expected_counts
    assert len(dataset.classes) == class_count


def test_real_roboflow_export_and_polygon_labels_are_read(real_data):
    assert read_dataset(real_data / "formats/roboflow-yolo").val[0].path.parent.parent.name == "valid"
    assert len(read_dataset(real_data / "formats/yolo-obb").train) == 4
