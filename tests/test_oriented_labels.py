"""Labels under task=obb: geometry, repairs, refusals, and the layouts in which the benchmarks are distributed."""

import math
import shutil
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import shapely
from dataset_builders import LAYOUTS, write_dataset, write_random_image, write_text_file
from PIL import ExifTags, Image, ImageOps
from test_formats import (
    ANGLE,
    CORNERS,
    DOTA_LINE,
    ROTATED_ANNOTATIONS,
    YOLO_LINE,
    count_repairs,
    format_bndbox,
    format_coco,
    format_cvat,
    format_elements,
    format_robndbox,
    format_xml,
    read_single_image,
)

from nadirlab.data.annotations.annotation_repair import IN_DEGREES, INVALID
from nadirlab.data.annotations.oriented_boxes import EXIF_ROTATED, FITTED, REORDERED, UNORIENTED
from nadirlab.data.annotations.reader import ReaderConfig, read_dataset, read_splits
from nadirlab.data.annotations.split_objects import EMPTY, REPEATED, RESIZED
from nadirlab.data.dataset import concatenate_field
from nadirlab.errors import DataError

BOX = [100, 50, 50, 10, ANGLE]
POINTS = np.reshape(CORNERS, (4, 2))


def format_dota(*polygons):
    return "".join(f"{' '.join(map(str, np.ravel(polygon)))} ship 0\n" for polygon in polygons)


def format_yolo(points, size=(200, 100)):
    return f"0 {' '.join(map(str, np.ravel(np.divide(points, size))))}\n"


def read_oriented_image(root, content):
    return read_single_image(root, content, task="obb")


@pytest.mark.parametrize("name", [name for name in ROTATED_ANNOTATIONS if name != "detectron2_xyxy"])
def test_every_format_gives_the_same_box(tmp_path, name):
    dataset, sample = read_oriented_image(tmp_path, ROTATED_ANNOTATIONS[name])
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)
    np.testing.assert_allclose(sorted(sample.polygons[0].tolist()), sorted(POINTS.tolist()), atol=1e-4)
    assert not dataset.repairs


@pytest.mark.parametrize(
    "content",
    [
        format_xml(format_bndbox() + format_robndbox(ANGLE)),
        format_coco({"bbox": [77, 31, 46, 38], "segmentation": [CORNERS]}),
        format_coco({"bbox": [77, 31, 46, 38], "segmentation": [CORNERS + CORNERS[:2]], "attributes": {"rotation": 0}}),
    ],
)
def test_oriented_shape_takes_precedence_over_the_bounds_beside_it(tmp_path, content):
    dataset, sample = read_oriented_image(tmp_path, content)
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)
    assert not dataset.repairs


def test_any_corner_order_gives_the_same_box(tmp_path):
    """Of the 24 orders, 8 follow the outline."""
    orders = np.array(list(permutations([(0, 0), (40, 30), (34, 38), (-6, 8)])))
    offsets = np.c_[np.arange(24), np.zeros(24)]
    dataset, sample = read_oriented_image(tmp_path, format_dota(*orders + offsets[:, None]))
    expected = [[17 + x, 19, 50, 10, math.radians(36.870)] for x in range(24)]
    np.testing.assert_allclose(sample.boxes, expected, atol=1e-4)
    np.testing.assert_allclose(shapely.area(shapely.polygons(sample.polygons)), 500)
    assert count_repairs(dataset) == {REORDERED: 16}


def test_yolo_polygon_is_fitted_in_pixels(tmp_path):
    write_random_image(tmp_path / "a.png", (640, 256))
    write_text_file(tmp_path / "a.txt", format_yolo([(10, 10), (50, 40), (44, 48), (4, 18)], (640, 256)))
    ((sample,),) = read_splits(tmp_path, task="obb").splits.values()
    np.testing.assert_allclose(sample.boxes, [[27, 29, 50, 10, math.radians(36.870)]], atol=1e-4)


def test_quadrilaterals_are_kept_as_labeled(tmp_path):
    concave, past_the_edge = [(10, 10), (60, 20), (30, 25), (20, 50)], np.add(POINTS, (90, 0))
    dataset, sample = read_oriented_image(tmp_path, format_dota(concave, past_the_edge))
    np.testing.assert_array_equal(sample.polygons, [concave, past_the_edge])
    np.testing.assert_allclose(sample.boxes[1], [190, *BOX[1:]], atol=1e-4)
    assert not dataset.repairs


def test_other_polygons_become_minimum_area_rectangles(tmp_path):
    rng = np.random.default_rng(0)
    outlines = [rng.uniform(10, 90, (count, 2)) for count in (3, 5, 6, 40, 500)]
    dataset, sample = read_oriented_image(tmp_path, "".join(map(format_yolo, outlines)))
    expected = [shapely.oriented_envelope(shapely.MultiPoint(points)).area for points in outlines]
    np.testing.assert_allclose(sample.boxes[:, 2] * sample.boxes[:, 3], expected, rtol=1e-4)
    for polygon, points in zip(sample.polygons, outlines):
        assert shapely.Polygon(polygon).buffer(1e-3).contains(shapely.MultiPoint(points))
    assert count_repairs(dataset) == {FITTED: 5}


@pytest.mark.parametrize(
    ("polygon", "repair"),
    [
        ([(10, 10), (20, 20), (40, 40), (30, 30)], EMPTY),
        ([(10, 10)] * 4, EMPTY),
        ([(-30, 20), (20, -30), (15, -35), (-35, 15)], EMPTY),  # only its bounds overlap the image
        (np.roll(POINTS[::-1], 2, 0), REPEATED),
        ([(math.nan, 0), *POINTS[1:]], INVALID),
    ],
)
def test_invalid_quadrilateral_is_dropped_and_counted(tmp_path, polygon, repair):
    dataset, sample = read_oriented_image(tmp_path, format_dota(POINTS, polygon))
    np.testing.assert_array_equal(sample.polygons, [POINTS])
    assert dataset.repairs == {repair: [f"{tmp_path / 'labels/a.txt'}:2"]}


def test_crossing_boxes_with_equal_bounds_are_not_duplicates(tmp_path):
    _, sample = read_oriented_image(tmp_path, format_xml(format_robndbox(ANGLE), format_robndbox(-ANGLE)))
    np.testing.assert_allclose(sample.boxes[:, 4], [ANGLE, -ANGLE], atol=1e-5)


def test_angles_in_degrees_are_converted(tmp_path):
    dataset, sample = read_oriented_image(tmp_path, format_xml(format_robndbox(math.degrees(ANGLE))))
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)
    assert count_repairs(dataset) == {IN_DEGREES: 1}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_polygons_follow_exif_rotation(tmp_path, orientation):
    pixels = np.zeros((100, 200, 3), np.uint8)
    points = POINTS - (40, 15)
    pixels[points[:, 1], points[:, 0]] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    corners = {f"{axis}{index + 1}": points[index, "xy".index(axis)] + 0.5 for index in range(4) for axis in "xy"}
    size = format_elements(size=format_elements(width=200, height=100))
    content = format_xml(format_elements(polygon=format_elements(**corners)))
    write_text_file(tmp_path / "a.xml", content.replace("<object>", f"{size}<object>"))

    dataset = read_splits(tmp_path, task="obb")
    ((sample,),) = dataset.splits.values()
    expected = np.argwhere(np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))[..., 0])[:, ::-1] + 0.5
    assert sorted(sample.polygons[0].tolist()) == sorted(expected.tolist())
    assert count_repairs(dataset) == {EXIF_ROTATED: 1}


def test_wrong_stated_size_is_counted(tmp_path):
    for index, width in enumerate((200, 200, 400)):
        write_random_image(tmp_path / f"{index}.png")
        size = format_elements(size=format_elements(width=width, height=100))
        content = format_xml(format_robndbox(ANGLE)).replace("<object>", f"{size}<object>")
        write_text_file(tmp_path / f"{index}.xml", content)
    assert count_repairs(read_splits(tmp_path, task="obb")) == {RESIZED: 1}


def test_fingerprint_covers_the_quadrilaterals(tmp_path):
    """Both have the same minimum-area rectangle."""
    quadrilaterals = [(0, 0), (80, 0), (70, 20), (5, 20)], [(0, 0), (80, 0), (75, 20), (5, 20)]
    datasets = []
    for name, points in zip("ab", quadrilaterals):
        datasets.append(read_oriented_image(tmp_path / name / "data", format_dota(points)))
    (first, first_sample), (second, second_sample) = datasets
    assert first_sample.boxes.tobytes() == second_sample.boxes.tobytes()
    assert first_sample.metadata.digest == second_sample.metadata.digest
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "dota" not in name])
def test_dataset_without_orientation_is_refused(tmp_path, layout):
    with pytest.raises(DataError, match=r"1: task=obb needs oriented labels, but all \d+ objects .* use task=detect"):
        read_dataset(write_dataset(tmp_path, layout), task="obb")


def test_bounds_written_as_corners_are_refused(tmp_path):
    for split in ("train", "val"):
        write_random_image(tmp_path / split / "images/a.png")
        write_text_file(tmp_path / split / "labelTxt/a.txt", DOTA_LINE)
    with pytest.raises(DataError, match="all 2 boxes are parallel to the image's axes"):
        read_dataset(tmp_path, task="obb")

    write_text_file(tmp_path / "train/labelTxt/a.txt", format_dota(POINTS))
    assert len(read_dataset(tmp_path, task="obb").val) == 1
    bounds = [[(x, 5), (x + 9, 5), (x + 9, 30), (x, 30)] for x in range(10)]
    write_text_file(tmp_path / "val/labelTxt/a.txt", format_dota(*bounds))
    with pytest.raises(DataError, match=r"val.labelTxt.a.txt:1: .* all 10 boxes are parallel"):
        read_dataset(tmp_path, task="obb")


def test_only_outliers_may_lack_an_orientation(tmp_path):
    content = f"{format_yolo(POINTS)}{YOLO_LINE}\n"
    dataset, sample = read_oriented_image(tmp_path / "one", content)
    np.testing.assert_allclose(sample.boxes[1], [40, 40, 40, 20, 0], atol=1e-4)
    assert count_repairs(dataset) == {UNORIENTED: 1}
    with pytest.raises(DataError, match=r"a.txt:2: .* 2 of the split's 3 objects are axis-aligned"):
        read_oriented_image(tmp_path / "two", f"{content}0 0.7 0.7 0.1 0.1")


@pytest.mark.parametrize(
    "content",
    [
        format_xml(format_robndbox(ANGLE), *(f"<type>bndbox</type>{format_bndbox(xmin=x)}" for x in (11, 21))),
        format_coco(*({"bbox": [75, 45, 50, 10 + n], "attributes": {"rotation": 30 * (n == 0)}} for n in range(3))),
        format_coco({"bbox": BOX}, *({"bbox": [x, 5, 30, 10], "iscrowd": 1} for x in (0, 50))),
    ],
)
def test_unrotated_boxes_of_a_rotating_tool_and_regions_have_angle_zero(tmp_path, content):
    dataset, sample = read_oriented_image(tmp_path, content)
    np.testing.assert_allclose(sample.boxes[1:, 4], [0, 0], atol=1e-6)
    assert not dataset.repairs


def write_dior(root):
    for stem, split in enumerate(("train", "train", "val", "test"), 1):
        write_random_image(root / f"JPEGImages-{'test' if split == 'test' else 'trainval'}/{stem:05}.jpg")
        write_text_file(root / f"Annotations/Horizontal Bounding Boxes/{stem:05}.xml", format_xml(format_bndbox()))
        write_text_file(root / f"Annotations/Oriented Bounding Boxes/{stem:05}.xml", ROTATED_ANNOTATIONS["dior_r"])
    for split, stems in (("train", "00001\n00002\n"), ("val", "00003\n"), ("test", "00004\n")):
        write_text_file(root / f"ImageSets/Main/{split}.txt", stems)


def write_hrsc(root, has_split_directories=True):
    """The fifth image is in no list. Train and Test are copies, and masks have the names of the images."""
    for index, directory in enumerate(("Train", "Train", "Train", "Test", None), 1):
        image, annotation = f"AllImages/10000000{index}.bmp", f"Annotations/10000000{index}.xml"
        write_random_image(root / "FullDataSet" / image)
        write_text_file(root / "FullDataSet" / annotation, ROTATED_ANNOTATIONS["hrsc2016"])
        for mask_directory in ("LandMask", "Segmentations"):
            write_random_image(root / f"FullDataSet/{mask_directory}/10000000{index}.png")
        for name in (image, annotation) if directory and has_split_directories else ():
            (root / directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / "FullDataSet" / name, root / directory / name)
            write_text_file(root / directory / "sysdata.xml", "<HRSC_SysData/>")
    for split, indices in (("train", "12"), ("val", "3"), ("trainval", "123"), ("test", "4")):
        write_text_file(root / f"ImageSets/{split}.txt", "".join(f"10000000{index}\r\n" for index in indices))


def write_fair1m(root, label_directory="labelXml"):
    """Each part numbers its images from 0. The test set has no labels."""
    for directory in ("train/part1", "train/part2", "validation"):
        write_random_image(root / directory / "images/0.tif")
        write_text_file(root / directory / label_directory / "0.xml", ROTATED_ANNOTATIONS["fair1m"])
    write_random_image(root / "test/images/0.tif")


def write_dota(root):
    """The Task 2 labels are the bounds of the Task 1 labels."""
    for split, stem in (("train", "P0000"), ("train", "P0001"), ("val", "P0003")):
        write_random_image(root / f"{split}/images/part1/images/{stem}.png")
        write_text_file(root / f"{split}/labelTxt-v1.0/labelTxt/{stem}.txt", format_dota(POINTS))
        write_text_file(root / f"{split}/labelTxt-v1.0/{split.title()}_Task2_gt/{stem}.txt", DOTA_LINE)


def write_cvat_project(root):
    images = [("Train", "0.png"), ("Train", "1.png"), ("Validation", "0.png")]
    for subset, name in images:
        write_random_image(root / "images" / subset / name)
    shape = f'<polygon label="ship" points="{";".join(f"{x},{y}" for x, y in POINTS)}"/>'
    content = format_cvat(shape, [f'name="{name}" subset="{subset}"' for subset, name in images])
    write_text_file(root / "annotations.xml", content.replace("task>", "project>"))


DISTRIBUTIONS = {
    "cvat project": write_cvat_project,
    "dior_r": write_dior,
    "hrsc2016": write_hrsc,
    "hrsc2016 without copies": partial(write_hrsc, has_split_directories=False),
    "fair1m": write_fair1m,
    "fair1m with archive directories": partial(write_fair1m, label_directory="labelXmls/labelXml"),
    "dota": write_dota,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_benchmark_is_read_as_distributed(tmp_path, name):
    DISTRIBUTIONS[name](tmp_path)
    dataset = read_dataset(tmp_path, task="obb")
    assert (len(dataset.train), len(dataset.val)) == (2, 1)
    np.testing.assert_allclose(concatenate_field([*dataset.train, *dataset.val], "boxes"), [BOX] * 3, atol=1e-4)
    if name.startswith(("dior", "hrsc")):
        dataset = read_dataset(tmp_path, split="test", task="obb")
        assert (len(dataset.train), [sample.path.stem[-1] for sample in dataset.val]) == (3, ["4"])


def test_selected_source_without_orientation_is_refused(tmp_path):
    write_dior(tmp_path)
    with pytest.raises(DataError, match=r"Horizontal Bounding Boxes.00001.xml, object 1: task=obb needs"):
        read_dataset(tmp_path, ReaderConfig(format="Horizontal Bounding Boxes"), task="obb")


@pytest.mark.parametrize(
    ("name", "expected_format", "expected_counts"), [("ssdd", "dota", [2017, 532]), ("hit-uav", "coco", [5194, 1476])]
)
def test_real_oriented_labels_are_selected_and_fitted(real_data, name, expected_format, expected_counts):
    dataset = read_splits(real_data / name, task="obb")
    assert dataset.format == expected_format
    assert [split.boxes for split in dataset.summarize_splits().values()] == expected_counts
    boxes, polygons = (concatenate_field(dataset.val, field) for field in ("boxes", "polygons"))
    expected_areas = shapely.area(shapely.oriented_envelope(shapely.polygons(polygons)))
    np.testing.assert_allclose(boxes[:, 2] * boxes[:, 3], expected_areas, rtol=1e-4)
