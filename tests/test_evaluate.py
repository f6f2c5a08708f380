"""`nadirlab evaluate` and `nadirlab.evaluate`."""

import json
import shutil

import dataset_builders
import pytest
from dataset_builders import OBJECTS, write_dataset, write_text_file
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import parse_markdown_table, run_cli, train_run

import nadirlab
from nadirlab.errors import ConfigError, DataError, OutputExistsError
from nadirlab.report.writer import write_tables

# Label, box and score on each of two images: the first car, a false positive, and the van. The second car is missed.
DETECTIONS = [(0, OBJECTS[0][1], 0.9), (0, (60, 60, 80, 80), 0.8), (1, OBJECTS[1][1], 0.7)]
EXPECTED_MAP = (51 / 101 + 1) / 2
IMAGE_NAMES = ["val é0", "val é1"]
SMALL_MODEL = ["model.widths=[8,8,8,8,8]", "model.depths=[1,1,1,1]", "imgsz=96", "epochs=1", "batch=4"]


def build_coco_results(image_ids, category_ids):
    return [
        {"image_id": image_id, "category_id": category_ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for image_id in image_ids
        for label, (x1, y1, x2, y2), score in DETECTIONS
    ]


def write_json(path, content):
    write_text_file(path, json.dumps(content))
    return path


def format_coco_result(**fields):
    return json.dumps([{"image_id": "val é0", "category_id": 0, "bbox": [1, 1, 5, 5], "score": 1} | fields])


@pytest.fixture(scope="module")
def yolo_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("yolo"), "yolo")


def test_dota_protocol_equals_the_devkit(real_data):
    root = real_data / "formats/dota-task2"
    per_class = nadirlab.evaluate(root, predictions=root / "results", protocol="dota").metrics.per_class
    expected = dict(line.split("\t") for line in (root / "expected.tsv").read_text().splitlines()[1:])
    actual = {name: metrics.map50 for name, metrics in per_class.items() if metrics.boxes}
    assert actual == pytest.approx({name: float(ap) for name, ap in expected.items()}, abs=1e-6)


@pytest.mark.parametrize(("first", "step"), [(1, 1), (0, 1), (5, 10)])
def test_coco_ids_can_have_any_offset_and_gaps(tmp_path, capsys, first, step):
    annotations = (
        write_dataset(tmp_path / "data", "coco", first=first, step=step) / "annotations/instances_val2017.json"
    )
    shutil.rmtree(tmp_path / "data/val2017")  # pixel coordinates need no images
    ids = [first, first + step]
    results = write_json(tmp_path / "results.json", build_coco_results(ids, ids))
    metrics = run_cli(capsys, "evaluate", annotations, "--predictions", results, "--json")
    assert metrics["map"] == pytest.approx(EXPECTED_MAP)


@pytest.mark.parametrize("directory", ["", "/data/val2017/", "C:\\data\\"])
def test_file_name_takes_precedence_over_image_id(tmp_path, directory):
    entries = build_coco_results([1], [1, 2])
    results = write_json(
        tmp_path / "results.json", [entry | {"file_name": f"{directory}val é1.jpg"} for entry in entries]
    )
    result = nadirlab.evaluate(write_dataset(tmp_path / "data", "coco"), predictions=results)
    counts = {path.stem: len(detections) for path, detections in zip(result.image_paths, result.predictions)}
    assert counts == {"val é0": 0, "val é1": 3}


def test_coco_area_selects_the_size_range(tmp_path):
    path = write_dataset(tmp_path / "data", "coco") / "annotations/instances_val2017.json"
    content = json.loads(path.read_text())
    for annotation in content["annotations"]:
        if annotation["category_id"] == 2:
            annotation["area"] = 100**2
    results = write_json(tmp_path / "results.json", build_coco_results([1, 2], [1, 2]))
    metrics = nadirlab.evaluate(write_json(path, content), predictions=results).metrics
    assert (metrics.map_small, metrics.map_medium, metrics.map_large) == pytest.approx((51 / 101, None, 1))


def test_prediction_formats_give_equal_metrics(yolo_dataset, tmp_path, capsys):
    yolo_lines = [
        dataset_builders.format_yolo([detection]).replace("\n", f" {detection[2]}\r\n") for detection in DETECTIONS
    ]
    for name in IMAGE_NAMES:
        write_text_file(tmp_path / f"yolo/{name}.txt", "".join(yolo_lines))
    for class_index, class_name in enumerate(dataset_builders.CLASSES):
        polygon_lines, box_lines = [], []
        for label, (x1, y1, x2, y2), score in DETECTIONS:
            if label == class_index:
                diamond = f"{x1} {y1 + 3} {x2 - 3} {y1} {x2} {y2 - 3} {x1 + 3} {y2}"
                polygon_lines += [f"{name} {score} {diamond}\n" for name in IMAGE_NAMES]
                box_lines += [f"{name} {score} {x1} {y1} {x2} {y2}\n" for name in IMAGE_NAMES]
        write_text_file(tmp_path / f"task1/Task1_{class_name}.txt", "".join(polygon_lines))
        write_text_file(tmp_path / f"task2/Task2_{class_name}.txt", "".join(box_lines))
    write_json(tmp_path / "from0.json", build_coco_results(IMAGE_NAMES, [0, 1]))
    write_json(tmp_path / "from1.json", build_coco_results(IMAGE_NAMES, ["1", "2"]))
    for source in ("yolo", "task1", "task2", "from0.json", "from1.json"):
        rows = parse_markdown_table(run_cli(capsys, "evaluate", yolo_dataset, "--predictions", tmp_path / source))
        assert [(row["boxes"], row["mAP50"]) for row in rows] == [("6", "75.2"), ("4", "50.5"), ("2", "100.0")]
        metrics = nadirlab.evaluate(yolo_dataset, predictions=tmp_path / source).metrics
        assert metrics.map == pytest.approx(EXPECTED_MAP), source

    shutil.copy(tmp_path / "task1/Task1_car.txt", tmp_path / "task2")
    with pytest.raises(DataError, match="mixes the formats"):
        nadirlab.evaluate(yolo_dataset, predictions=tmp_path / "task2")


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("p/val é0.txt", "0 .5 .5 .1 .1", "é0.txt:1: the line does not end with a confidence"),
        ("p/val é0.txt", "0 .5 .5 .1 .1 7", "confidence from 0 to 1"),
        ("p/train é0.txt", "0 .5 .5 .1 .1 .9", "not one of the evaluated images"),
        ("p/Task2_car.txt", "\nval é0 .9 1 2 3", "Task2_car.txt:2: expected"),
        ("p/Task1_car.txt", "val é0 .9 1 2 3 4", "Task1_car.txt:1: expected `image score x1 y1"),
        ("p/Task2_bus.txt", "val é0 .9 1 2 3 4", "class 'bus'"),
        ("p/Task2_car.txt", "val é0 .9 .1 .1 .5 .5", "takes pixels, not fractions"),
        ("p.json", format_coco_result(category_id=1), "from 0 or from 1"),
        ("p.json", format_coco_result(bbox=[1, 1, 5]), "detection 1: expected"),
        ("p.json", format_coco_result(file_name="other.jpg"), "'other.jpg' is not one of the evaluated images"),
        ("p.json", format_coco_result(angle=30), "angle=30 is not supported"),
        ("p.json", format_coco_result(bbox_mode=0), "bbox_mode=0 is not supported"),
        ("p.json", "{}", "not a COCO results file"),
    ],
)
def test_invalid_predictions_raise_with_their_location(yolo_dataset, tmp_path, file_name, content, message):
    write_text_file(tmp_path / file_name, content)
    with pytest.raises(DataError, match=message):
        nadirlab.evaluate(yolo_dataset, predictions=tmp_path / file_name.split("/")[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"run": "a", "protocol": "voc"}, "protocol='voc'"),
        ({"run": "a", "first_id": 0}, "not to --run"),
        ({"predictions": "a", "device": "cpu"}, "not to --predictions"),
        ({"predictions": "a", "name": "b"}, "add --study"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ConfigError, match=message):
        nadirlab.evaluate("data", **options)


def test_written_coco_results_are_valid_for_pycocotools(tmp_path):
    root = write_dataset(tmp_path / "data", "coco", first=5, step=10)
    results = write_json(tmp_path / "input.json", build_coco_results([5, 15], [5, 15]))
    nadirlab.evaluate(root, predictions=results, output=tmp_path / "output.json")
    reference = COCO(root / "annotations/instances_val2017.json")
    for annotation in reference.dataset["annotations"]:
        annotation["area"] = 1
    evaluator = COCOeval(reference, reference.loadRes(str(tmp_path / "output.json")), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert evaluator.stats[0] == pytest.approx(EXPECTED_MAP)


def test_output_never_replaces_an_input(tmp_path):
    root = write_dataset(tmp_path / "data", "coco")
    results = write_json(tmp_path / "results.json", build_coco_results([1, 2], [1, 2]))
    nadirlab.evaluate(root, predictions=results, output=tmp_path / "task2")
    annotations = root / "annotations/instances_val2017.json"
    for source, output in ((results, results), (results, annotations), (tmp_path / "task2", tmp_path / "task2")):
        with pytest.raises(OutputExistsError, match="also an input"):
            nadirlab.evaluate(root, predictions=source, output=output, overwrite=True)
    with pytest.raises(OutputExistsError, match="contains other files"):
        nadirlab.evaluate(root, predictions=results, output=root / "val2017")


def test_output_replaces_only_unmodified_outputs_and_deletes_nothing(yolo_dataset, tmp_path, capsys):
    results = write_json(tmp_path / "results.json", build_coco_results(IMAGE_NAMES, [0, 1]))
    directory = tmp_path / "task2"
    arguments = ["evaluate", yolo_dataset, "--predictions", results, "-o", directory]
    for name in ("Task2_harbor.txt", "Task2_van.txt"):
        write_text_file(directory / name, "user data")
    with pytest.raises(SystemExit, match=r"Task2_van\.txt exists"):
        run_cli(capsys, *arguments)
    assert not (directory / "Task2_car.txt").exists()
    run_cli(capsys, *arguments, "--overwrite")
    run_cli(capsys, *arguments)
    assert (directory / "Task2_harbor.txt").read_text() == "user data"
    assert len((directory / "Task2_van.txt").read_text().splitlines()) == 2


@pytest.mark.parametrize("output_name", ["results.json", "task2"])
def test_run_and_its_written_detections_reproduce_the_record(tiny, learned, tmp_path, output_name):
    record, run_directory = learned
    metrics = nadirlab.evaluate(tiny, run_directory, output=tmp_path / output_name).metrics
    assert metrics.map == pytest.approx(record.metrics.map, abs=1e-6)
    metrics = nadirlab.evaluate(tiny, predictions=tmp_path / output_name).metrics
    assert metrics.map50 == pytest.approx(record.metrics.map50, abs=1e-3)


def test_classes_missing_from_a_coco_dataset_get_unused_ids(learned, tmp_path):
    root = write_dataset(tmp_path / "data", "coco", first=1, step=2)
    result = nadirlab.evaluate(root, learned[1], output=tmp_path / "results.json")
    assert len(result.classes) == 7  # the run's six classes and the dataset's van
    assert any("no detections of van" in warning for warning in result.warnings)
    entries = json.loads((tmp_path / "results.json").read_text())
    ids = {entry["category_name"]: entry["category_id"] for entry in entries}
    assert ids.pop("car") == 1 and len(set(ids.values())) == len(ids) and min(ids.values()) > 3


def test_classes_are_matched_by_name_and_no_train_directory_is_needed(tiny, learned, tmp_path):
    record, run_directory = learned
    root = shutil.copytree(tiny, tmp_path / "data", ignore=shutil.ignore_patterns("train"))
    names = [name.upper().replace(" ", "_") for name in reversed(record.data.classes)]
    write_text_file(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {names}")
    for path in (root / "labels/val").iterdir():
        write_text_file(path, "\n".join(f"{5 - int(line[0])}{line[1:]}" for line in path.read_text().splitlines()))
    assert nadirlab.evaluate(root, run_directory).metrics.map == pytest.approx(record.metrics.map, abs=1e-6)


def test_renamed_training_image_is_excluded_from_metrics_but_not_from_output(tiny, learned, tmp_path):
    record, run_directory = learned
    root = shutil.copytree(tiny, tmp_path / "data")
    for kind in ("images", "labels"):
        path = min((root / kind / "train").iterdir())
        path.rename(root / kind / "val" / f"moved{path.suffix}")
    result = nadirlab.evaluate(root, run_directory, output=tmp_path / "results.json")
    assert [path.stem for path in result.excluded_image_paths] == ["moved"]
    assert result.metrics.map == pytest.approx(record.metrics.map, abs=1e-4)
    assert '"moved"' in (tmp_path / "results.json").read_text()
    assert len(nadirlab.evaluate(root, run_directory, include_training_images=True).image_paths) == 4


def test_default_split_is_the_one_that_the_run_was_evaluated_on(tiny, yolo_dataset, tmp_path):
    _, run_directory = train_run(tmp_path, "data=custom", f"data.root={yolo_dataset}", "data.split=test", *SMALL_MODEL)
    assert nadirlab.evaluate(yolo_dataset, run_directory).split == "test"
    assert nadirlab.evaluate(tiny, run_directory).split == "val"  # it has no test split
    with pytest.raises(DataError, match="trained on 2 of the 2 val images"):
        nadirlab.evaluate(yolo_dataset, run_directory, split="val")


def test_moved_unsplit_dataset_is_read_and_held_out_as_in_training(tiny, tmp_path):
    root = shutil.copytree(tiny / "images/train", tmp_path / "data")
    shutil.copytree(tiny / "labels/train", root, dirs_exist_ok=True)
    overrides = ["data=custom", f"data.root={root}", "data.classes=[a,b,c,d,e,f]", *SMALL_MODEL]
    record, run_directory = train_run(tmp_path / "results", *overrides)
    moved = root.rename(tmp_path / "moved")
    result = nadirlab.evaluate(moved, run_directory)
    assert (len(result.image_paths), len(result.excluded_image_paths)) == (1, 5)
    assert result.metrics.per_class == record.metrics.per_class

    for path in moved.glob("*.txt"):  # another tool's detections cover the study's training images too
        write_text_file(tmp_path / "peer" / path.name, "0 0.5 0.5 0.2 0.2 0.9")
    study_result = nadirlab.evaluate(moved, predictions=tmp_path / "peer", study=run_directory.parents[1])
    assert (study_result.image_paths, len(study_result.predictions)) == (result.image_paths, 1)
    assert study_result.excluded_image_paths == result.excluded_image_paths


def test_external_predictions_are_added_to_a_study(tiny, learned, tmp_path, capsys):
    study = shutil.copytree(learned[1].parents[1], tmp_path / "study")
    for path in (tiny / "labels/val").iterdir():
        write_text_file(
            tmp_path / "oracle" / path.name, "".join(f"{line} 1\n" for line in path.read_text().splitlines())
        )
    arguments = ["evaluate", tiny, "--predictions", tmp_path / "oracle", "--study", study]
    for _ in range(2):
        run_cli(capsys, *arguments, "--name", "peer")
    rows = parse_markdown_table((study / "ablation.md").read_text())
    assert [(row["Model"], row["mAP50"]) for row in rows[1:]] == [(r"peer \*", "100.0")]
    with pytest.raises(SystemExit, match="would not be comparable"):
        run_cli(capsys, *arguments, "--protocol", "dota")


def test_real_scenes_are_evaluated_per_tile_or_whole(real_data, tmp_path):
    root = real_data / "dota"
    box_counts = {}
    for unit in ("tiles", "scenes"):
        overrides = ["data=custom", f"data.root={root}", f"data.score={unit}", *SMALL_MODEL]
        record, run_directory = train_run(tmp_path, *overrides)
        box_counts[unit] = sum(metrics.boxes for metrics in record.metrics.per_class.values())
    assert box_counts["tiles"] > box_counts["scenes"] == 664 - 17  # 17 are difficult
    assert nadirlab.evaluate(root, run_directory).metrics.per_class == record.metrics.per_class
    write_tables(run_directory.parents[1])
    table = (run_directory.parents[1] / "ablation.md").read_text()
    assert "individual tiles" in table and "whole scenes" in table
