"""Split resolution: which file is in which split, which files are unused, and when a layout is ambiguous."""

import random
import shutil
from pathlib import Path

import dataset_builders
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from nadirlab.data.annotations import unused_files
from nadirlab.data.annotations.data_yaml import AmbiguousSplitError
from nadirlab.data.annotations.reader import (
    ReaderConfig,
    list_annotation_files,
    read_dataset,
    read_evaluation_split,
    read_splits,
)
from nadirlab.data.annotations.scene_splits import SAME_SCENE
from nadirlab.errors import DataError
from nadirlab.inference.preview import save_preview

YOLO = "images/{split}/{stem}.png labels/{split}/{stem}.txt"
ROBOFLOW = "{split}/images/{stem}.png {split}/labels/{stem}.txt"
FLAT = "{stem}.png {stem}.txt"
VOC = "JPEGImages/{stem}.png Annotations/{stem}.xml"
ROBOFLOW_YAML = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
BLANK_IMAGE = Image.fromarray(np.zeros((dataset_builders.HEIGHT, dataset_builders.WIDTH), np.uint8))


def write_unique_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    info = PngImagePlugin.PngInfo()
    info.add_text("path", str(path))
    BLANK_IMAGE.save(path, "PNG", pnginfo=info)
    return path


def write_files(root, files):
    for name, content in files.items():
        dataset_builders.write_text_file(root / name, content)


def write_images(root, template, **image_counts):
    """`template` is an image path and optionally a label path. Returns each split's stems."""
    stems = {}
    for split, image_count in image_counts.items():
        stems[split] = [f"{split}_image{index}" for index in range(image_count)]
        for stem in stems[split]:
            image, *label_files = template.format(split=split, stem=stem).split()
            write_unique_image(root / image)
            for name in label_files:
                dataset_builders.write_text_file(
                    root / name,
                    dataset_builders.format_voc() if name.endswith(".xml") else dataset_builders.format_yolo(),
                )
    return stems


def wrap_template(directory, template):
    return " ".join(f"{directory}/{path}" for path in template.split())


def write_coco_file(path, stems, prefix=""):
    dataset_builders.write_text_file(path, dataset_builders.format_coco([f"{prefix}{stem}.png" for stem in stems]))


def count_images(dataset):
    return {name: len(samples) for name, samples in dataset.splits.items()}


def count_labeled_images(root):
    dataset = read_splits(root)
    return {name: sum(len(sample.boxes) > 0 for sample in samples) for name, samples in dataset.splits.items()}


@pytest.mark.parametrize(
    ("template", "image_counts", "expected"),
    [
        (ROBOFLOW, {"trainval": 3, "test": 1}, {"train": 3, "test": 1}),
        (ROBOFLOW, {"train": 2, "val": 1, "train_val": 3}, {"train": 2, "val": 1}),
        (YOLO, {"train_day": 1, "train_night": 2, "val_day": 1, "val_night": 1}, {"train": 3, "val": 2}),
        (YOLO, {"test_site": 2}, {"all": 2}),
        (YOLO, {"valley": 1, "latest": 2}, {"all": 3}),
        (wrap_template("cars-training-data", YOLO), {"train": 2, "val": 1}, {"train": 2, "val": 1}),
        (wrap_template("test_flights/v1", ROBOFLOW), {"Train": 2, "Validation": 1}, {"train": 2, "val": 1}),
        ("{split}_images/{stem}.png {split}_labels/{stem}.txt", {"train": 2, "val": 1}, {"train": 2, "val": 1}),
        ("JPEGImages-{split}/{stem}.png Annotations/{stem}.xml", {"trainval": 2, "test": 1}, {"train": 2, "test": 1}),
        (
            "{split}/AllImages/{stem}.png {split}/Annotations/{stem}.xml",
            {"Train": 2, "Test": 1},
            {"train": 2, "test": 1},
        ),
        (
            "images/{split}/{stem}.png labels/{split}_original/{stem}.txt",
            {"train": 2, "val": 1},
            {"train": 2, "val": 1},
        ),
    ],
)
def test_directory_names_define_splits(tmp_path, template, image_counts, expected):
    write_images(tmp_path, template, **image_counts)
    assert count_labeled_images(tmp_path) == expected


@pytest.mark.parametrize(
    ("template", "image_counts", "named_path"),
    [
        (YOLO, {"harbor": 1, "train_station": 1}, "images/harbor"),
        (ROBOFLOW, {"train": 1, "eval": 1}, "eval"),
        (YOLO, {"train_station": 1, "test_range": 1}, "images/test_range"),
        (YOLO, {"test": 1, "harbor": 1}, "images/harbor"),
        (YOLO, {"train": 1, "train_old": 1, "val": 1}, "images/train_old"),
        ("images/{split}/0.png labels/{split}/0.txt", {"train_rgb": 1, "train_ir": 1, "val_ir": 1}, "images/train_rgb"),
        ("images/port/{split}/{stem}.png labels/port/{split}/{stem}.txt", {"train": 1, "val": 1}, "images/port/val"),
    ],
)
def test_ambiguous_layout_error_shows_working_data_yaml(tmp_path, template, image_counts, named_path):
    write_images(tmp_path, template, **image_counts)
    with pytest.raises(AmbiguousSplitError, match=named_path) as error:
        read_splits(tmp_path)
    write_files(tmp_path, {"data.yaml": str(error.value).partition("\n\n")[2]})
    assert sum(count_labeled_images(tmp_path).values()) == len(image_counts)


@pytest.mark.parametrize("template", ["ImageSets/{}.txt", "splits/{}.txt", "{}_list.txt", "ImageSets/Main/{}.txt"])
def test_list_files_define_splits(tmp_path, template):
    stems = write_images(tmp_path, VOC, a=2, b=1, c=1, unlisted=1)
    lists = {"train": stems["a"], "val": stems["b"], "trainval": stems["a"] + stems["b"], "test": stems["c"]}
    write_files(tmp_path, {template.format(name): "\n".join(lines) for name, lines in lists.items()})
    dataset = read_splits(tmp_path)
    assert count_images(dataset) == {"train": 2, "val": 1, "test": 1}
    assert dataset.repairs[unused_files.UNASSIGNED_IMAGE] == [str(tmp_path / "JPEGImages/unlisted_image0.png")]


def test_label_file_named_like_a_list_is_a_label_file(tmp_path):
    write_images(tmp_path, "{split}.png {split}.txt", train=1, test=1)
    assert count_labeled_images(tmp_path) == {"all": 2}


def test_common_obsolete_prefix_is_removed_and_reported(tmp_path):
    write_images(tmp_path, FLAT, a=1, b=1)
    write_files(tmp_path, {"train.txt": "cars/a_image0.png", "val.txt": "C:\\cars\\b_image0.png"})
    dataset = read_dataset(tmp_path)
    assert count_images(dataset) == {"train": 1, "val": 1}
    assert "without their prefix cars/" in dataset.notes[0]


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: images/train\nval: night/images/val"},
        {"data.yaml": "train: /day/images/train\nval: /night/images/val"},
        {"data.yaml": "path: images\ntrain: train\nval: images/val"},
        {"train.txt": "images/train/train_image0.png", "val.txt": "night/images/val/val_image0.png"},
        {"train.txt": "images/train/train_image0.png\nnight/images/train/train_image1.png"},
    ],
)
def test_missing_path_is_not_replaced_by_similar_path(tmp_path, files):
    write_images(tmp_path, YOLO, train=2, val=1)
    write_files(tmp_path, files)
    with pytest.raises(DataError, match="does not exist"):
        read_dataset(tmp_path)


def test_missing_coco_image_is_not_replaced_by_image_of_same_name(tmp_path):
    write_images(tmp_path, "images/day/{stem}.png", a=1)
    write_images(tmp_path, "images/{stem}.png", b=1)
    write_coco_file(tmp_path / "annotations/all.json", ["day/a_image0", "night/b_image0"])
    with pytest.raises(DataError, match=r"absent, such as b_image0\.png"):
        read_splits(tmp_path)


def test_split_missing_from_roboflow_export_is_held_out(tmp_path):
    write_images(tmp_path, ROBOFLOW, train=5)
    write_files(tmp_path, {"data.yaml": ROBOFLOW_YAML})
    assert count_images(read_dataset(tmp_path, split="test")) == {"train": 4, "val": 1}


def test_data_yaml_rewritten_by_roboflow_client_is_read(tmp_path):
    write_images(tmp_path, ROBOFLOW, train=2, valid=1, test=1)
    write_files(tmp_path, {"data.yaml": "train: cars/train/images\nval: cars/valid/images\ntest: ../test/images"})
    assert count_labeled_images(tmp_path) == {"train": 2, "val": 1, "test": 1}


def test_data_yaml_takes_precedence_over_coco_file_names(tmp_path):
    for split, stems in write_images(tmp_path, "images/{split}/{stem}.png", train=1, val=1, test=2).items():
        write_coco_file(tmp_path / f"annotations/{split}.json", stems)
    write_files(tmp_path, {"data.yaml": "train: [images/train, images/val]\nval: images/test"})
    assert count_images(read_dataset(tmp_path)) == {"train": 2, "val": 2}


def test_class_file_name_case_and_unicode_form_are_ignored(tmp_path):
    write_images(tmp_path, YOLO, train=1)
    write_files(tmp_path, {"Classes.TXT": "ve\u0301hicule\nsmall\xa0van"})
    assert read_splits(tmp_path).classes == ["véhicule", "small van"]


def test_missing_split_is_an_error_only_if_requested(tmp_path):
    write_images(tmp_path, YOLO, val=1)
    write_files(tmp_path, {"data.yaml": "train: images/train\nval: images/val\ntest: images/test"})
    dataset, split = read_evaluation_split(tmp_path, ReaderConfig(), None, need_images=True, default_split="test")
    assert count_images(dataset) == {split: 1} == {"val": 1}
    assert list_annotation_files(tmp_path, ReaderConfig(), split) == [tmp_path / "labels/val/val_image0.txt"]
    with pytest.raises(DataError, match="key `train`: images/train does not exist"):
        read_dataset(tmp_path)
    write_images(tmp_path, YOLO, train=1)
    assert "test split is skipped" in read_splits(tmp_path).notes[0]
    with pytest.raises(DataError, match="key `test`: images/test does not exist"):
        read_dataset(tmp_path, split="test")


def test_coco_union_and_subset_files_are_unused(tmp_path):
    stems = write_images(tmp_path, "JPEGImages/{stem}.png", a=3, b=2)
    files = {
        "train": stems["a"],
        "test": stems["b"],
        "train_test": stems["a"] + stems["b"],
        "test_inshore": stems["b"][:1],
    }
    for name, members in files.items():
        write_coco_file(tmp_path / f"annotations/{name}2017.json", members)
    dataset = read_splits(tmp_path)
    assert count_images(dataset) == {"train": 3, "test": 2}
    assert len(dataset.repairs[unused_files.OTHER_ANNOTATION_FILE]) == 2


def test_coco_versions_are_not_mixed(tmp_path):
    for split, stems in write_images(tmp_path, "images/{split}/{stem}.png", train=2, val=2).items():
        write_coco_file(tmp_path / f"annotations/aitod_{split}.json", stems[:1])
        write_coco_file(tmp_path / f"annotations/aitodv2_{split}.json", stems)
    assert count_labeled_images(tmp_path / "annotations/aitod_train.json") == {"train": 1, "val": 1}
    with pytest.raises(AmbiguousSplitError, match="alternative versions") as error:
        read_splits(tmp_path)
    write_files(tmp_path, {"data.yaml": str(error.value).partition("\n\n")[2]})
    assert count_labeled_images(tmp_path) == {"train": 2, "val": 2}


def test_single_coco_file_follows_split_directories(tmp_path):
    stems = write_images(tmp_path, "images/{split}/{stem}.png", train=2, val=1)
    write_coco_file(tmp_path / "annotations.json", stems["train"] + stems["val"])
    assert count_labeled_images(tmp_path) == {"train": 2, "val": 1}


def test_coco_files_of_sites_are_combined(tmp_path):
    for site, stems in write_images(tmp_path, "{split}/{stem}.png", harbor=2, airport=1).items():
        write_coco_file(tmp_path / site / "labels.json", stems)
    assert count_labeled_images(tmp_path) == {"all": 3}


@pytest.mark.parametrize(
    ("data_yaml", "expected"),
    [
        ("train: images/train\nval: images/train", {"train": 4, "val": 1}),
        ("train: images/train\nval: images/copy", {"train": 4, "val": 1}),
        ("train: [images/train, images/val]\nval: images/val", {"train": 5, "val": 2}),
        ("train: images/train\nval: [images/copy, images/val]", {"train": 5, "val": 2}),
        ("train: images/train\nval: images/val\ntest: images/val", {"train": 5, "val": 2}),
    ],
)
def test_evaluation_images_differ_from_training_images(tmp_path, data_yaml, expected):
    write_images(tmp_path, YOLO, train=5, val=2)
    for directory in ("images", "labels"):
        shutil.copytree(tmp_path / directory / "train", tmp_path / directory / "copy")
    write_files(tmp_path, {"data.yaml": data_yaml})
    dataset = read_dataset(tmp_path, split="test")
    assert count_images(dataset) == expected
    assert {sample.metadata.digest for sample in dataset.train}.isdisjoint(
        sample.metadata.digest for sample in dataset.val
    )


def test_holdout_keeps_tiles_of_a_scene_together(tmp_path):
    for suffix in ("__1024__0___0", "__1024__824___0", "__1024__0___0_png.rf.ab12"):
        write_images(tmp_path, f"{{stem}}{suffix}.png {{stem}}{suffix}.txt", scene=5)
    dataset = read_dataset(tmp_path)
    assert (count_images(dataset), dataset.repairs) == ({"train": 12, "val": 3}, {})
    assert len({sample.path.name.partition("__")[0] for sample in dataset.val}) == 1


def test_tiles_of_one_scene_in_two_splits_are_reported(tmp_path):
    for split, offset in (("train", 0), ("val", 824)):
        for stem in (f"P7__1024__{offset}___0", "1"):
            write_images(tmp_path, YOLO.replace("{stem}", stem), **{split: 1})
    assert {problem: len(pairs) for problem, pairs in read_dataset(tmp_path).repairs.items()} == {SAME_SCENE: 1}


def test_outputs_inside_dataset_are_not_read(tmp_path):
    write_images(tmp_path, FLAT, a=5)
    expected = read_dataset(tmp_path)
    write_files(tmp_path, {"out/study/code.json": "{}", "out/study/runs/a/error.txt": "", "copied_run/run.json": "{}"})
    for name in ("out/study/figures/val.png", "copied_run/batch.png", "results/audit/sheet.png"):
        write_unique_image(tmp_path / name)
    (tmp_path / "previews").mkdir()
    for path in (tmp_path / "preview.png", tmp_path / "previews" / expected.train[0].path.name):
        save_preview(path, Image.new("RGB", (64, 64)))
    dataset = read_dataset(tmp_path)
    assert (dataset.fingerprint, dataset.list_warnings()) == (expected.fingerprint, expected.list_warnings())
    assert len(read_splits(tmp_path).repairs[unused_files.OUTPUT]) == 5


def test_preview_that_shares_the_label_file_of_its_source_is_not_read(tmp_path):
    root = dataset_builders.write_dataset(tmp_path, "yolo")
    expected = read_dataset(root)
    source = expected.val[0].path
    (source.parent / "previews").mkdir()
    save_preview(source.parent / "previews" / source.name, Image.open(source))
    assert read_dataset(root).fingerprint == expected.fingerprint


def test_wrapped_dataset_keeps_its_splits(tmp_path):
    inner_root = dataset_builders.write_dataset(tmp_path / "VOCdevkit/VOC2007", "voc")
    write_unique_image(inner_root / "SegmentationClass/mask.png")
    assert read_splits(tmp_path).fingerprint == read_splits(inner_root).fingerprint
    shutil.copytree(inner_root, tmp_path / "VOCdevkit/VOC2012")
    with pytest.raises(DataError, match=r"several datasets; select one of .*VOC2007, .*VOC2012"):
        read_splits(tmp_path)


def test_nested_dota_label_versions_are_selectable(tmp_path):
    for split in ("train", "val"):
        for part in "12":
            write_unique_image(tmp_path / f"{split}/images/part{part}/{split}{part}.png")
            for suffix, objects in (("", dataset_builders.OBJECTS), ("_hbb", dataset_builders.OBJECTS[:1])):
                dataset_builders.write_text_file(
                    tmp_path / f"{split}/labelTxt/v1_{split}{suffix}/{split}{part}.txt",
                    dataset_builders.format_dota(objects),
                )
    dataset = read_dataset(tmp_path)
    assert (dataset.repairs, dataset.summarize_splits()["val"].boxes) == ({}, 6)
    assert "v1_hbb" in dataset.notes[0]
    assert read_dataset(tmp_path, ReaderConfig(format="v1_train_hbb")).summarize_splits()["val"].boxes == 2


def test_labels_do_not_pair_with_images_of_another_directory(tmp_path):
    write_images(tmp_path, "images/{split}/1.png labels/{split}/1.txt", a=1)
    write_unique_image(tmp_path / "images/b/1.png")
    assert [len(sample.boxes) for sample in read_splits(tmp_path).splits["all"]] == [3, 0]


@pytest.mark.parametrize("split", ["train", "val"])
def test_empty_coco_file_is_an_error(tmp_path, split):
    dataset_builders.write_text_file(
        dataset_builders.write_dataset(tmp_path, "coco from Roboflow") / split / "_annotations.coco.json", ""
    )
    with pytest.raises(DataError, match=f"no COCO file lists the images in .*{split}"):
        read_dataset(tmp_path)


def test_stray_annotations_do_not_replace_complete_source(tmp_path):
    write_images(tmp_path, YOLO, train=2, val=1)
    dataset_builders.write_text_file(tmp_path / "images/train/train_image0.xml", dataset_builders.format_voc())
    write_coco_file(tmp_path / "annotations/val.json", ["val_image0"])
    dataset = read_splits(tmp_path)
    assert (dataset.format, len(dataset.repairs[unused_files.OTHER_SOURCE])) == ("yolo", 2)


def test_label_directory_with_split_word_is_selectable(tmp_path):
    write_images(tmp_path, "images/{stem}.png labels/{stem}.txt", a=1)
    dataset_builders.write_text_file(
        tmp_path / "labels_val/a_image0.txt", dataset_builders.format_yolo(dataset_builders.OBJECTS[:1])
    )
    assert read_splits(tmp_path, ReaderConfig(format="labels_val")).summarize_splits()["all"].boxes == 1


def generate_layout(root, rng):
    """Writes a random layout with distractor files. Returns the expected stems of each split."""
    names = {
        "train": rng.choice(["train", "Training", "train2017", "trainval", "UAV-DET-train"]),
        "val": rng.choice(["val", "valid", "Validation"]),
        "test": rng.choice(["test", "testing", "test-dev", None]),
    }
    names = {split: name for split, name in names.items() if name}
    kind = rng.choice(["directories", "data.yaml", "lists", "coco"])
    templates = {"lists": [VOC], "coco": ["images/{split}/{stem}.png", "{split}/{stem}.png", "images/{stem}.png"]}
    template = rng.choice(templates.get(kind, [YOLO, ROBOFLOW, "{split}/{stem}.png {split}/{stem}.xml"]))
    stems = write_images(root, template, **{name: rng.randint(1, 2) for name in names.values()})
    for split, name in names.items():
        if kind == "lists":
            dataset_builders.write_text_file(root / f"ImageSets/Main/{split}.txt", "\n".join(stems[name]))
        elif kind == "coco":
            write_coco_file(root / f"annotations/instances_{name}.json", stems[name])
    if kind == "data.yaml":
        prefix = rng.choice(["", "./", "/home/user/dataset/"])
        directory = template.partition("/{stem}")[0]
        lines = [f"{split}: {prefix}{directory.format(split=name)}" for split, name in names.items()]
        dataset_builders.write_text_file(root / "data.yaml", "\n".join(lines))

    distractors = [template, "masks/{stem}.png", "{stem}.png", "notes/{stem}.gif notes/{stem}.xml"]
    for index, distractor in enumerate(rng.sample(distractors, rng.randint(0, 3))):
        write_images(root, distractor, **{f"extra{index}": 1})
    return {split: stems[name] for split, name in names.items()}


@pytest.mark.parametrize("seed", range(40))
def test_every_file_is_in_one_split_or_reported_as_unused(tmp_path, seed):
    rng = random.Random(seed)
    expected_stems = generate_layout(tmp_path / rng.choice(["", "export", "my-test-data/v2"]), rng)
    dataset = read_splits(tmp_path)
    assert {
        name: [sample.path.stem for sample in samples] for name, samples in dataset.splits.items()
    } == expected_stems

    accounted_files = []
    for split, samples in dataset.splits.items():
        assert all(len(sample.boxes) == 3 for sample in samples)
        accounted_files += [sample.path for sample in samples]
        accounted_files += list_annotation_files(tmp_path, ReaderConfig(), split)
    for reason, paths in dataset.repairs.items():
        assert reason.startswith("unused")
        accounted_files += map(Path, paths)
    files = [path for path in tmp_path.rglob("*.*") if path.suffix != ".yaml" and "ImageSets" not in path.parts]
    assert sorted(accounted_files) == sorted(files)
