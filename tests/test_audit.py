"""`nadirlab.audit`, the command, and the contact sheet."""

import numpy as np
import pytest
from dataset_builders import write_dataset, write_random_image, write_text_file
from support import make_instances, run_cli

import nadirlab
from nadirlab.data.visualization import draw_image_grid
from nadirlab.errors import ConfigError, OutputExistsError
from nadirlab.serialization import to_builtins


def test_command_prints_the_result_of_the_function(tmp_path, monkeypatch, capsys):
    write_dataset(tmp_path / "drones", "visdrone")
    monkeypatch.chdir(tmp_path)
    result = nadirlab.audit("drones", imgsz=64)
    val = result.splits["val"]
    # At 64 px, the short sides of the boxes are 6.4, 16 and 3.2 px.
    assert (val.boxes, val.ignored_regions, val.under_p3, val.under_p2) == (6, 2, 4, 2)
    assert (val.classes["car"], val.classes["van"], val.boxes_per_image.max) == (4, 2, 3)
    assert (tmp_path / "results/audit/drones.jpg").stat().st_size > 10_000
    assert run_cli(capsys, "audit", "drones", "--imgsz", 64, "--json") == to_builtins(result)
    output = run_cli(capsys, "audit", "drones")
    assert "3 / 3 / 3" in output and "No problems found." in output


def test_oriented_audit_counts_angles_and_measures_own_sides(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # 50 × 10 px at 37°, 40 × 5 px at -37°, and 20 × 10 px at 90°.
    polygons = "83 31 123 61 117 69 77 39", "10 50 42 26 45 30 13 54", "150 10 160 10 160 30 150 30"
    for split in ("train", "val"):
        write_random_image(tmp_path / f"ships/{split}/images/a.png")
        write_text_file(tmp_path / f"ships/{split}/labelTxt/a.txt", "".join(f"{row} ship 0\n" for row in polygons))
    result = nadirlab.audit("ships", task="obb", imgsz=200)
    val = result.splits["val"]
    assert val.angles == {"-90": 1, "-60": 0, "-30": 1, "0": 0, "30": 1, "60": 0}
    assert (val.aspect_ratio.min, val.aspect_ratio.max, val.box_side.max, val.under_p3) == (2, 8, 22.4, 1)
    assert run_cli(capsys, "audit", "ships", "--task", "obb", "--imgsz", 200, "--json") == to_builtins(result)
    assert "2.0 / 5.0 / 8.0" in run_cli(capsys, "audit", "ships", "--task", "obb")
    with pytest.raises(ConfigError, match="task='segment' must be detect or obb"):
        nadirlab.audit("ships", task="segment")


def test_class_absent_from_train_is_a_problem(tmp_path):
    write_dataset(tmp_path, "yolo")
    for path in tmp_path.glob("labels/train/*"):
        path.write_text("0 0.5 0.5 0.1 0.1")
    (problem,) = nadirlab.audit(tmp_path, sheet=tmp_path / "sheet.png").problems
    assert (problem.problem, problem.where) == ("classes that occur in val but not in train", ["van"])


def test_sheet_replaces_a_foreign_file_only_with_overwrite_and_never_an_input(tmp_path):
    root = write_dataset(tmp_path / "data", "yolo")
    sheet = tmp_path / "photo.png"
    sheet.write_text("the user's")
    with pytest.raises(OutputExistsError, match="--overwrite"):
        nadirlab.audit(root, sheet=sheet)
    assert sheet.read_text() == "the user's"
    nadirlab.audit(root, sheet=sheet, overwrite=True)
    assert sheet.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(OutputExistsError, match="also an input"):
        nadirlab.audit(root, sheet=next(root.rglob("*.jpg")), overwrite=True)


@pytest.mark.parametrize("options", [{"tile": 10}, {"sheet": "a.txt"}, {"crowd": "objects"}, {"imgsz": 0}])
def test_invalid_option_is_refused(tmp_path, options):
    with pytest.raises(ConfigError, match=f"--{next(iter(options))}"):
        nadirlab.audit(tmp_path, **options)


@pytest.mark.parametrize(
    "names", [("飞机", "船舶"), ("선박", "차량"), ("авто", "танк"), ("πλοίο", "όχημα"), ("سفينة", "طائرة")]
)
def test_non_latin_class_names_are_drawn_with_distinct_glyphs(names):
    """Placeholder glyphs would make two names of equal length identical."""
    annotated_image = np.zeros((64, 64, 3), np.uint8), make_instances([[10, 20, 40, 40]])
    first, second = (draw_image_grid([annotated_image], [name], "") for name in names)
    assert (first != second).any()


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("hit-uav/normal_json/train.json", {"train": (549, 5194), "val": (155, 1476)}),
        ("dota", {"train": (6, 828), "val": (3, 664)}),
        ("formats/voc-and-yolo", {"train": (7, 15), "val": (2, 5)}),
    ],
)
def test_real_dataset_has_published_counts(real_data, tmp_path, name, expected_counts):
    splits = nadirlab.audit(real_data / name, sheet=tmp_path / "sheet.jpg").splits
    assert {key: (split.images, split.boxes) for key, split in splits.items()} == expected_counts
    assert sum(split.difficult for split in splits.values()) == (147 if name == "dota" else 0)
