"""The annotation formats: their fields, units and repairs."""

import json
import math

import dataset_builders
import numpy as np
import pytest
from dataset_builders import LAYOUTS, OBJECTS, write_dataset, write_random_image, write_text_file
from PIL import ExifTags, Image

from nadirlab.data.annotations.annotation_repair import CLIPPED, IN_DEGREES, INVALID, NOT_NORMALIZED
from nadirlab.data.annotations.formats.common import NEGATIVE_SIZE
from nadirlab.data.annotations.formats.visdrone import COVERED
from nadirlab.data.annotations.formats.voc import UNNAMED
from nadirlab.data.annotations.reader import ReaderConfig, read_dataset, read_splits
from nadirlab.data.annotations.split_objects import EMPTY
from nadirlab.data.dataset import concatenate_field
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.errors import DataError
from nadirlab.structures import ANY_CLASS, DIFFICULT, REGION

BOX = [20, 30, 60, 50]
YOLO_LINE = "0 0.2 0.4 0.2 0.2"
DOTA_LINE = "20 30 60 30 60 50 20 50 ship"
# A 50 × 10 box at (100, 50), rotated so that the sine is 0.6 and the cosine is 0.8.
ANGLE = math.asin(0.6)
CORNERS = [83, 31, 123, 61, 117, 69, 77, 39]
ROTATED_BOUNDS = [77, 31, 123, 69]


def format_elements(**fields):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items())


def format_bndbox(xmin=21, ymin=31, xmax=61, ymax=51):
    return format_elements(bndbox=format_elements(xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax))


def format_robndbox(angle):
    return format_elements(robndbox=format_elements(cx=100, cy=50, w=50, h=10, angle=angle))


def format_xml(*shapes, name="ship"):
    return format_elements(annotation="".join(f"<object><name>{name}</name>{shape}</object>" for shape in shapes))


def format_coco(*annotations):
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.png"}],
            "categories": [{"id": 1, "name": "ship"}],
            "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
        }
    )


def format_cvat(shapes, images=('name="a.png"',)):
    labels = format_elements(labels="<label><name>ship</name></label><label><name>boat</name></label>")
    elements = "".join(f'\n<image {attributes} width="200" height="100">{shapes}</image>' for attributes in images)
    return f"<annotations><version>1.1</version><meta><task>{labels}</task></meta>{elements}</annotations>"


def read_single_image(root, content, encoding="utf-8", task="detect"):
    """The dataset and the sample of one 200 × 100 image, whose annotation file contains `content`."""
    write_random_image(root / "images/a.png")
    path = root / "labels" / {"<": "a.xml", "{": "a.json"}.get(content[0], "a.txt")
    if content.startswith("<annotations>"):
        path = root / "annotations.xml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(content, encoding)
    dataset = read_splits(root, task=task)
    ((sample,),) = dataset.splits.values()
    return dataset, sample


def count_repairs(dataset):
    return {description: len(locations) for description, locations in dataset.repairs.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_yield_the_same_objects(tmp_path, layout):
    dataset = read_splits(write_dataset(tmp_path, layout))
    counts = {name: (split.images, split.boxes) for name, split in dataset.summarize_splits().items()}
    assert counts == dict.fromkeys(("train", "val", "test"), (2, 6))
    assert (dataset.format, dataset.repairs) == (layout.split()[0], {})
    sample = dataset.val[0]
    np.testing.assert_allclose(sample.boxes[:3], [box for _, box, _ in OBJECTS], atol=1e-4)
    assert [dataset.classes[label] for label in sample.labels[:3]] == ["car", "van", "car"]
    flags = {"dota": [0, 0, DIFFICULT], "voc": [0, 0, DIFFICULT], "visdrone": [0, 0, 0, REGION]}
    is_version_15 = "v1.5" in LAYOUTS[layout][1]
    assert sample.ignore.tolist() == ([0, 0, 0] if is_version_15 else flags.get(dataset.format, [0, 0, 0]))
    assert len(dataset.notes) == is_version_15


@pytest.mark.parametrize("layout", ["yolo", "dota", "visdrone", "voc", "coco"])
def test_bom_tabs_line_endings_and_suffix_case_do_not_change_fingerprint(tmp_path, layout):
    expected = read_splits(write_dataset(tmp_path, layout)).fingerprint
    for path in [path for path in tmp_path.rglob("*.*") if path.is_file()]:
        if path.suffix in (".txt", ".xml", ".json"):
            content = path.read_text(encoding="utf-8")
            content = content.replace(" ", "\t") if "label" in str(path.relative_to(tmp_path)) else content
            content = content.replace(",", "\t") if layout == "visdrone" else content
            path.write_bytes(("\ufeff" + content + "\n\n").replace("\n", "\r\n").encode())
        if path.name != "classes.txt" and "ImageSets" not in path.parts:
            path.rename(path.with_suffix(path.suffix.upper()))
    assert read_splits(tmp_path).fingerprint == expected


def test_test_split_is_read_only_on_request(tmp_path):
    write_dataset(tmp_path, "dota")
    assert read_dataset(tmp_path, split="test").val[0].path.stem == "test é0"
    write_text_file(tmp_path / "test/labelTxt/test é0.txt", "gsd:1\nnonsense")
    assert read_dataset(tmp_path).val[0].path.stem == "val é0"


DIOR_TAGS = [f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]
NUMBERED_TAGS = [f"{axis}{number}" for number in range(1, 5) for axis in "xy"]
FAIR1M_POINTS = "".join(f"<point>{x}.0, {y}.0</point>" for x, y in np.reshape([*CORNERS, *CORNERS[:2]], (5, 2)))
HRSC_OBJECT = format_elements(Class_ID=100000005, mbox_cx=100, mbox_cy=50, mbox_w=50, mbox_h=10, mbox_ang=ANGLE)
CVAT_ROTATION = format_elements(attribute=format_elements(name="rotation", value=math.degrees(ANGLE)))
ROTATED_ANNOTATIONS = {
    "cvat_coco": format_coco({"bbox": [75, 45, 50, 10], "attributes": {"rotation": math.degrees(ANGLE)}}),
    "cvat_voc": format_xml(format_bndbox(76, 46, 126, 56) + format_elements(attributes=CVAT_ROTATION)),
    "cvat_xml": format_cvat(
        f'<box label="ship" xtl="75" ytl="45" xbr="125" ybr="55" rotation="{math.degrees(ANGLE)}"/>'
    ),
    "hit_uav": format_coco({"bbox": [100, 50, 50, 10, ANGLE]}),
    "detectron2": format_coco({"bbox": [100, 50, 50, 10, -math.degrees(ANGLE)], "bbox_mode": 4}),
    "detectron2_xyxy": format_coco({"bbox": ROTATED_BOUNDS, "bbox_mode": 0}),
    "coco_corners": format_coco({"bbox": CORNERS}),
    "coco_segmentation": format_coco({"bbox": [], "segmentation": [CORNERS]}),
    "rolabelimg": format_xml(format_robndbox(ANGLE)),
    "dior_r": format_xml(format_elements(robndbox=format_elements(**dict(zip(DIOR_TAGS, CORNERS))), angle=37)),
    "ssdd": format_xml(format_elements(rotated_bndbox=format_elements(**dict(zip(NUMBERED_TAGS, CORNERS))))),
    "fair1m": "<annotation><objects><object><coordinate>pixel</coordinate><possibleresult><name>ship</name>"
    f"</possibleresult><points>{FAIR1M_POINTS}</points></object></objects></annotation>",
    "hrsc2016": f"<HRSC_Image><HRSC_Objects><HRSC_Object>{HRSC_OBJECT}</HRSC_Object></HRSC_Objects></HRSC_Image>",
}


@pytest.mark.parametrize("name", ROTATED_ANNOTATIONS)
def test_rotated_box_becomes_its_bounds(tmp_path, name):
    dataset, sample = read_single_image(tmp_path, ROTATED_ANNOTATIONS[name])
    np.testing.assert_allclose(sample.boxes, [ROTATED_BOUNDS], atol=1e-4)
    assert (dataset.classes[sample.labels[0]], sample.ignore[0], dataset.repairs) == ("ship", 0, {})


@pytest.mark.parametrize(
    "content",
    [
        format_coco({"bbox": [100, 50, 50, 10, -90]}, {"bbox": [100, 50, 50, 10, 3]}),
        format_xml(format_robndbox(-90), format_robndbox(3)),
    ],
    ids=["coco", "xml"],
)
def test_angle_unit_is_inferred_for_the_whole_split(tmp_path, content):
    dataset, sample = read_single_image(tmp_path, content)
    np.testing.assert_allclose(sample.boxes, [[95, 25, 105, 75], [74.77, 43.7, 125.23, 56.3]], atol=0.01)
    assert count_repairs(dataset) == {IN_DEGREES: 2}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ignore": True}, REGION),
        ({"uncertain": 1}, REGION),
        ({"attributes": {"ignore": "true"}}, REGION),
        ({"iscrowd": "1"}, REGION),
        ({"difficult": True}, DIFFICULT),
        ({"ignore": "false", "iscrowd": None, "difficult": 0}, 0),
    ],
)
def test_coco_flags_are_read(tmp_path, fields, expected):
    content = format_coco({"bbox": [1, 1, 9, 9]}, {"bbox": [20, 30, 40, 20]} | fields)
    assert read_single_image(tmp_path, content)[1].ignore.tolist() == [0, expected]


def test_coco_areas_stay_aligned_with_boxes(tmp_path):
    content = format_coco(
        {"bbox": [900, 1, 9, 9], "area": 5}, {"bbox": [1, 1, 40, 40], "area": 700.5}, {"bbox": [2, 2, 9, 9], "area": 0}
    )
    np.testing.assert_array_equal(read_single_image(tmp_path, content)[1].areas, [700.5, np.nan])


@pytest.mark.parametrize(
    ("content", "repair", "expected_box"),
    [
        (format_coco({"bbox": [20, 30, 40, 20]}, {"bbox": [9, 9, -4, -2]}), NEGATIVE_SIZE, [5, 7, 9, 9]),
        (format_xml(format_bndbox(), format_bndbox(10, 8, 6, 10)), NEGATIVE_SIZE, [5, 7, 9, 9]),
        ("20,30,40,20,1,4,0,0\n9,7,-4,2,1,4,0,0", NEGATIVE_SIZE, [5, 7, 9, 9]),
        (f"{YOLO_LINE}\n0 0.035 0.08 -0.02 0.02", NEGATIVE_SIZE, [5, 7, 9, 9]),
        (f"{YOLO_LINE}\n0 0.9 0.1 2.4 0.1 2.4 0.2 0.9 0.2", CLIPPED, [180, 10, 200, 20]),
        (f"{YOLO_LINE}\n0 2.1 0.1 2.3 0.1 2.3 0.2 2.1 0.2", EMPTY, None),
        (f"{YOLO_LINE}\n0 120 80 30 20", NOT_NORMALIZED, None),
        (f"{YOLO_LINE}\n0 nan 0.5 0.1 0.1", INVALID, None),
        (f"{DOTA_LINE}\n1 1 9 1 9 inf 1 9 ship 0", INVALID, None),
        (format_coco({"bbox": [20, 30, 40, 20]}, {"bbox": [1, None, 4, 2]}), INVALID, None),
        (format_coco({"bbox": [20, 30, 40, 20]}, {}), INVALID, None),
        (format_xml(format_bndbox(), ""), INVALID, None),
        (format_xml(format_bndbox(), format_bndbox(xmin="")), INVALID, None),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_one_invalid_box_is_repaired_or_dropped_and_counted(tmp_path, content, repair, expected_box):
    dataset, sample = read_single_image(tmp_path, content)
    np.testing.assert_allclose(sample.boxes, [BOX, expected_box] if expected_box else [BOX], atol=1e-4)
    assert count_repairs(dataset) == {repair: 1}
    assert dataset.repairs[repair][0].endswith("2")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0 120 80 30 20", "a.txt:1: coordinates must be fractions"),
        (f"{YOLO_LINE}\n0 120 80 30 20\n0 12 8 30 20", "a.txt:2: coordinates must be fractions"),
        (format_coco({"bbox": [0.1, 0.3, 0.2, 0.2]}), "annotation 1: .* takes pixels"),
        (format_xml(format_bndbox(0.1, 0.3, 0.3, 0.5)), "object 1: .* takes pixels"),
        (format_coco({}, {}), "annotation 1: the coordinates are missing"),
        (format_coco({"bbox": [1, 1, 9, 9], "bbox_mode": 2}), "annotation 1 .* bbox_mode is 2"),
        (format_coco({"bbox": [1, 1, 9, 9], "category_id": 7}), "annotation 1 .* category_id, 7, is not listed"),
        (format_coco().replace('"ship"', "null"), "category 1 .* name is empty"),
        (format_coco()[:-1], "a.json is not valid JSON"),
        (ROTATED_ANNOTATIONS["fair1m"].replace("pixel", "geodegree"), "object 1: .* 'geodegree'"),
        (format_xml(format_bndbox(), format_bndbox(xmin="x")), "a.xml, object 2: expected"),
        ("<annotation><object>", "a.xml is not valid XML.* line 1"),
        ("gsd:1\n1 2 3 4 car 0", "a.txt:2: expected `x1 y1"),
        ("1,1,5,5,1,12,0,0", "a.txt:1: .* 0 to 11"),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_syntax_or_unit_error_names_location(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_single_image(tmp_path, content)


@pytest.mark.parametrize(
    ("keypoints", "data_yaml"),
    [("0.9 0.9 0.8 0.8", "kpt_shape: [2, 2]"), ("0.9 0.9 2 0 0 0", ""), ("0.9 0.9 1", "")],
)
def test_yolo_keypoints_are_skipped(tmp_path, keypoints, data_yaml):
    write_text_file(tmp_path / "data.yaml", f"train: images\nnames: [ship]\n{data_yaml}")
    _, sample = read_single_image(tmp_path, f"{YOLO_LINE} {keypoints}")
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)


def test_cvat_shapes_with_an_area_are_objects(tmp_path):
    shapes = (
        '<box label="boat" xtl="20" ytl="30" xbr="60" ybr="50"><attribute name="difficult">true</attribute></box>'
        '<polygon label="ship" points="20,30;60,30;40,50"/><tag label="ship"/><points label="ship" points="5,5"/>'
        '<ellipse label="ship" cx="100" cy="50" rx="20" ry="10" rotation="90"/>'
        '<mask label="ship" rle="0, 200" left="150" top="10" width="20" height="10"/>'
    )
    dataset, sample = read_single_image(tmp_path, format_cvat(shapes))
    assert (dataset.format, dataset.classes, dataset.repairs) == ("cvat", ["ship", "boat"], {})
    assert (sample.labels.tolist(), sample.ignore.tolist()) == ([1, 0, 0, 0], [DIFFICULT, 0, 0, 0])
    np.testing.assert_allclose(sample.boxes, [BOX, BOX, [90, 30, 110, 70], [150, 10, 170, 20]], atol=1e-4)
    with pytest.raises(DataError, match=r"annotations.xml:2: <box> has no attribute 'ybr'"):
        read_single_image(tmp_path, format_cvat(shapes.replace('ybr="50"', "")))


def test_yolo_polygon_on_image_edge_is_not_read_as_keypoints(tmp_path):
    _, sample = read_single_image(tmp_path, "0 0.5 0.5 0.6 0.4 0.8 0.4 1 0.8 0.7 1")
    np.testing.assert_allclose(sample.boxes, [[100, 40, 200, 100]], atol=1e-4)


def test_yolo_dontcare_class_marks_regions_and_keeps_indices(tmp_path):
    write_text_file(tmp_path / "classes.txt", "DontCare\nship")
    _, sample = read_single_image(tmp_path, f"{YOLO_LINE}\n1 0.5 0.5 0.1 0.1")
    assert (sample.labels.tolist(), sample.ignore.tolist()) == ([ANY_CLASS, 1], [REGION, 0])


@pytest.mark.parametrize(("header", "expected_gsd"), [("gsd:0.146", 0.146), ("GSD: 1e-1", 0.1), ("gsd:null", None)])
def test_dota_gsd_and_flags_are_read(tmp_path, header, expected_gsd):
    flags = ["", "0.0", "1.0", "2"]
    lines = [f"{index} 1 9 1 9 9 {index} 9 plane {flag}" for index, flag in enumerate(flags)]
    dataset, sample = read_single_image(tmp_path, "\n".join([header, *lines]))
    assert (sample.gsd, sample.ignore.tolist(), len(dataset.classes)) == (expected_gsd, [0, 0, 1, 1], 15)


@pytest.mark.parametrize(
    ("directory", "class_name", "expected_flags"),
    [
        ("DOTA-v1.5", "plane", [0, DIFFICULT]),
        ("DOTAv2", "plane", [0, DIFFICULT]),
        ("scenes", "container-crane", [0, DIFFICULT]),
        ("DOTA-v1.5/DOTA-v1.0", "plane", [DIFFICULT, DIFFICULT]),
        ("project-v1.5", "plane", [DIFFICULT, DIFFICULT]),
    ],
)
def test_later_dota_versions_ignore_only_truncated_objects(tmp_path, directory, class_name, expected_flags):
    dataset, sample = read_single_image(tmp_path / directory, f"{DOTA_LINE} 1\n1 1 9 1 9 9 1 9 {class_name} 2")
    assert (sample.ignore.tolist(), dataset.classes[sample.labels[1]]) == (expected_flags, class_name)


def test_visdrone_object_is_ignored_if_union_of_regions_covers_half(tmp_path):
    regions = ["0,0,50,13,0,0,0,0", "0,0,49,13,0,0,0,0", "0,18,20,9,0,0,0,0", "90,0,50,50,0,11,0,0"]
    objects = ["10,10,10,10,1,4,0,0", "30,10,10,10,1,4,0,0", "100,10,10,10,1,4,0,0"]  # 50%, 30%, and in "others"
    dataset, sample = read_single_image(tmp_path, "\n".join(objects + regions))
    assert (sample.ignore[:3].tolist(), count_repairs(dataset)) == ([REGION, 0, 0], {COVERED: 1})


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("gb2312", "船"), ("GBK", "艦"), ("Shift_JIS", "ふね"), ("UTF-16", "船"), ("windows-1251", "судно")],
)
def test_xml_declared_encoding_is_honored(tmp_path, encoding, name):
    content = f'<?xml version="1.0" encoding="{encoding}"?>{format_xml(format_bndbox(), name=name)}'
    dataset, sample = read_single_image(tmp_path, content, encoding)
    assert (dataset.classes, sample.boxes.tolist()) == ([name], [BOX])


@pytest.mark.parametrize("content", [format_coco({"bbox": [1, 1, 9, 9]}), format_xml(format_bndbox()), DOTA_LINE])
def test_decomposed_class_name_is_composed(tmp_path, content):
    assert read_single_image(tmp_path, content.replace("ship", "cafe\u0301"))[0].classes == ["caf\u00e9"]


def test_visdrone_file_saved_by_a_spreadsheet_is_read(tmp_path):
    _, sample = read_single_image(tmp_path, '"20","30","40","20","1","4","0","0"\n,,,,,,,')
    assert sample.boxes.tolist() == [BOX]


def test_xml_namespace_comments_and_tag_case_are_ignored(tmp_path):
    content = format_xml(format_bndbox(xmin="<!-- left -->21")).replace("bndbox", "BndBox")
    _, sample = read_single_image(tmp_path, content.replace("<annotation>", '<annotation xmlns="urn:voc">'))
    assert sample.boxes.tolist() == [BOX]


def test_voc_one_pixel_boxes_are_kept(tmp_path):
    content = format_xml(format_bndbox(5, 7, 5, 7), format_bndbox(0, 0, 1, 1), format_bndbox(200, 3, 200, 9))
    dataset, sample = read_single_image(tmp_path, content)
    assert (sample.boxes.tolist(), dataset.repairs) == ([[4, 6, 5, 7], [0, 0, 1, 1], [199, 2, 200, 8]], {})


def test_voc_object_without_name_is_an_ignored_region(tmp_path):
    dataset, sample = read_single_image(tmp_path, format_xml(format_bndbox(), name=""))
    assert (sample.ignore.tolist(), count_repairs(dataset)) == ([REGION], {UNNAMED: 1})


def test_class_missing_from_class_list_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"train é0.txt:4: class 'van' is not one of the 1 named classes"):
        read_dataset(write_dataset(tmp_path, "dota"), ReaderConfig(["car"]))


def test_all_crowd_dataset_error_names_crowd_option(tmp_path):
    write_dataset(tmp_path, "coco", crowd=1)
    with pytest.raises(DataError, match=r"every object has iscrowd=1.*data\.crowd=object"):
        read_dataset(tmp_path)
    assert read_dataset(tmp_path, ReaderConfig(crowd="object")).summarize_splits()["val"].boxes == 6


def test_roboflow_supercategory_is_not_a_class(tmp_path):
    content = json.loads(format_coco({"bbox": [1, 1, 9, 9]}))
    content["categories"][0]["supercategory"] = "things"
    content["categories"].append({"id": 0, "name": "things", "supercategory": "none"})
    assert read_single_image(tmp_path, json.dumps(content))[0].classes == ["ship"]


def test_format_option_selects_among_several_formats(tmp_path):
    write_dataset(write_dataset(tmp_path, "yolo"), "coco from CVAT")
    assert read_dataset(tmp_path).notes == ["read as coco from `annotations`; data.format (--format) can be yolo"]
    assert read_dataset(tmp_path, ReaderConfig(format="yolo")).format == "yolo"
    with pytest.raises(DataError, match=r"no labels of data.format=voc; it has coco, yolo"):
        read_dataset(tmp_path, ReaderConfig(format="voc"))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_annotated_upright", [True, False])
def test_pixel_coordinates_follow_exif_rotation(tmp_path, orientation, is_annotated_upright):
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[10:30, 20:80] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif, quality=100)
    expected = {5: [10, 20, 30, 80], 6: [70, 20, 90, 80], 7: [70, 120, 90, 180], 8: [10, 120, 30, 180]}[orientation]
    size, box = ((100, 200), expected) if is_annotated_upright else ((200, 100), (20, 10, 80, 30))
    write_text_file(tmp_path / "a.xml", dataset_builders.format_voc(size, [(0, box, 0)]))
    tiles = TileDataset(read_splits(tmp_path).splits["all"], 200)
    ys, xs = np.nonzero(tiles.read_pixels(0)[..., 0] > 128)
    assert tiles.boxes.tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]] == [expected]


def test_images_resized_without_annotations_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"is 200 × 100 px, but its annotations state \(400, 200\)"):
        read_single_image(tmp_path, dataset_builders.format_voc((400, 200)))


@pytest.mark.parametrize(("name", "other_format"), [("hit-uav", "normal_json"), ("formats/voc-and-yolo", "voc")])
def test_two_formats_of_a_real_dataset_agree(real_data, name, other_format):
    yolo_dataset = read_dataset(real_data / name, ReaderConfig(format="yolo"))
    dataset = read_dataset(real_data / name, ReaderConfig(format=other_format))
    for expected, sample in zip([*yolo_dataset.train, *yolo_dataset.val], [*dataset.train, *dataset.val], strict=True):
        is_object = sample.ignore == 0
        np.testing.assert_allclose(sample.boxes[is_object], expected.boxes, atol=0.01)
        assert (sample.path, sample.labels[is_object].tolist()) == (expected.path, expected.labels.tolist())
    assert (concatenate_field(dataset.train, "ignore") == REGION).sum() == (8 if name == "hit-uav" else 0)


def test_real_annotations_without_images_are_read_only_on_request(real_data):
    with pytest.raises(DataError, match=r"(?s)3 of the 3 images .* are absent.*every object has iscrowd=1"):
        read_dataset(real_data / "formats/sentinel2-16bit")
    (sample,) = read_splits(real_data / "formats/visdrone", need_images=False).splits["all"]
    assert (len(sample.boxes), (sample.ignore == REGION).sum()) == (128, 1)
