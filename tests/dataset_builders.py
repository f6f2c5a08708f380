"""Writes a small dataset with the same objects in each annotation format."""

import json
from itertools import count

import numpy as np

from nadirlab.data.imagery.image_ops import write_image

WIDTH, HEIGHT = 200, 100
CLASSES = ["car", "van"]
# (label, xyxy, difficult)
OBJECTS = [(0, (10, 20, 50, 40), 0), (1, (100, 30, 150, 90), 0), (0, (160, 10, 180, 20), 1)]


def write_random_image(path, size=(WIDTH, HEIGHT)):
    """Writes random pixels, seeded by the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list("/".join(path.parts[-3:]).encode()))
    write_image(path, rng.integers(0, 255, (size[1], size[0], 3), np.uint8))


def write_text_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")


def format_yolo(objects=OBJECTS, width=WIDTH, height=HEIGHT):
    return "".join(
        f"{label} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} {(x2 - x1) / width} {(y2 - y1) / height}\n"
        for label, (x1, y1, x2, y2), _ in objects
    )


def format_dota(objects=OBJECTS, classes=CLASSES):
    """Each polygon joins the midpoints of its box's sides."""
    lines = ["imagesource:synthetic\n", "gsd:null\n"]
    for label, (x1, y1, x2, y2), difficult in objects:
        center_x = (x1 + x2) / 2
        center_y = (y1 + y2) / 2
        polygon = f"{x1} {center_y} {center_x} {y1} {x2} {center_y} {center_x} {y2}"
        lines.append(f"{polygon} {classes[label]} {difficult}\n")
    return "".join(lines)


def format_visdrone():
    lines = [f"{x1},{y1},{x2 - x1},{y2 - y1},1,{label + 4},0,0\n" for label, (x1, y1, x2, y2), _ in OBJECTS]
    return "".join(lines) + "0,0,9,9,0,0,0,0\n"


def format_voc(size=(WIDTH, HEIGHT), objects=OBJECTS):
    elements = [
        f"<object>\n<name>{CLASSES[label]}</name>\n<difficult>{difficult}</difficult>\n<bndbox><xmin>{x1 + 1}</xmin>"
        f"<ymin>{y1 + 1}</ymin><xmax>{x2 + 1}</xmax><ymax>{y2 + 1}</ymax></bndbox>\n</object>\n"
        for label, (x1, y1, x2, y2), difficult in objects
    ]
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<?xml version="1.0"?>\n<annotation>\n{size_element}\n{"".join(elements)}</annotation>\n'


def format_coco(names, first=1, step=1, crowd=0):
    """Image, category and annotation ids start at `first` and increase by `step`."""
    images, annotations = [], []
    for image_id, name in zip(count(first, step), names):
        images.append({"id": image_id, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for label, (x1, y1, x2, y2), _ in OBJECTS:
            annotation = {"image_id": image_id, "category_id": first + step * label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            annotations.append(annotation | {"id": first + step * len(annotations), "iscrowd": crowd})
    categories = [{"id": first + step * label, "name": name} for label, name in enumerate(CLASSES)]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations}, indent=1)


# Layout name → image path, annotation path, and the function that formats the annotations.
LAYOUTS = {
    "yolo": ("images/{split}/{name}.jpg", "labels/{split}/{name}.txt", format_yolo),
    "dota": ("{split}/images/{name}.png", "{split}/labelTxt/{name}.txt", format_dota),
    "dota as unpacked": ("{split}/images/part1/{name}.png", "{split}/labelTxt-v1.5/DOTA-v1.5/{name}.txt", format_dota),
    "dota in each archive's directory": (
        "{split}/images/part1/images/{name}.png",
        "{split}/labelTxt/a/{name}.txt",
        format_dota,
    ),
    "dota in a wrapper": ("DOTA/v1/{split}/images/{name}.png", "DOTA/v1/{split}/labelTxt/{name}.txt", format_dota),
    "visdrone": (
        "VisDrone-DET-{split}/images/{name}.jpg",
        "VisDrone-DET-{split}/annotations/{name}.txt",
        format_visdrone,
    ),
    "voc": ("JPEGImages/{name}.jpg", "Annotations/{name}.xml", format_voc),
    "voc from Roboflow": ("{split}/{name}.jpg", "{split}/{name}.xml", format_voc),
    "coco": ("{split}2017/{name}.jpg", "annotations/instances_{split}2017.json", format_coco),
    "coco from Roboflow": ("{split}/{name}.jpg", "{split}/_annotations.coco.json", format_coco),
    "coco from CVAT": ("images/{split}/{name}.jpg", "annotations/instances_{split}.json", format_coco),
}


def write_dataset(root, layout, **options):
    """Two images in each of train, val and test."""
    image_template, annotation_template, format_annotations = LAYOUTS[layout]
    for split in ("train", "val", "test"):
        names = [f"{split} é{index}" for index in range(2)]
        for name in names:
            write_random_image(root / image_template.format(split=split, name=name))
            arguments = [[f"{stem}.jpg" for stem in names]] if format_annotations is format_coco else []
            content = format_annotations(*arguments, **options)
            write_text_file(root / annotation_template.format(split=split, name=name), content)
        if layout == "voc":
            write_text_file(root / f"ImageSets/Main/{split}.txt", "\n".join(names))
    if layout == "yolo":
        write_text_file(root / "classes.txt", "\n".join(CLASSES))
    return root
