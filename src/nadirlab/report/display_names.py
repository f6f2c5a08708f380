"""The names under which options, settings and datasets appear in a paper. CSV files and flags use the config's keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from nadirlab.config.baseline import format_config_value
from nadirlab.config.schema import DEFAULT_OPTIONS, PLACEMENT_KEYS

OPTION_NAMES = {
    "model": {
        **{f"yolov5{size}": f"YOLOv5{size}" for size in "nsml"},
        **{f"yolov8{size}": f"YOLOv8{size}" for size in "nsml"},
        **{f"yolo{version}{size}": f"YOLO{version}{size}" for version in (11, 26) for size in "nsml"},
        **{f"dfine_{size}": f"D-FINE-{size.upper()}" for size in "ns"},
        **{f"yolov9{size}": f"YOLOv9-{size.upper()}" for size in "tsc"},
        "yolov7": "YOLOv7",
        "yolov3_tiny": "YOLOv3-tiny",
        "ssd": "SSD",
        "fasterrcnn": "Faster R-CNN",
        "retinanet": "RetinaNet",
    },
    "backbone": {"stock": "Default", "c3": "C3", "sac": "SAC", "timm": "timm backbone"},
    "neck": {"none": "Default", "se": "SE", "adaptive": "Adaptive fusion", "se_adaptive": "SE + adaptive fusion"},
    "head": {
        "p3": "Default",
        "p2": "P2 head",
        "p3_dyhead": "DyHead",
        "p2_dyhead": "P2 DyHead",
        "no_p5": "No P5",
        "p2_no_p5": "P2 head without P5",
        "shared": "Shared head",
        "p2_shared": "P2 shared head",
    },
    "loss": {
        "ciou": "CIoU",
        "diou": "DIoU",
        "eiou": "EIoU",
        "giou": "GIoU",
        "inner_iou": "Inner-IoU",
        "iou": "IoU loss",
        "mpdiou": "MPDIoU",
        "nwd": "NWD",
        "shape_iou": "Shape-IoU",
        "siou": "SIoU",
        "wiou": "WIoU",
        "probiou": "ProbIoU",
        "gwd": "GWD",
        "kld": "KLD",
        "kfiou": "KFIoU",
        "riou": "Rotated IoU",
    },
    "attention": {
        "none": "None",
        "cbam": "CBAM",
        "coord": "CA",
        "eca": "ECA",
        "ema": "EMA",
        "se": "Backbone SE",
        "simam": "SimAM",
    },
    "block": {
        "stock": "Default",
        "c2f": "C2f",
        "c3": "C3",
        "c3k2": "C3k2",
        "gelan": "GELAN",
        "ghost": "Ghost",
        "gsconv": "GSConv",
        "lsk": "LSK",
        "pconv": "PConv",
        "rfaconv": "RFAConv",
    },
    "downsample": {"stock": "Default", "adown": "ADown", "conv": "Strided convolution", "spd": "SPD-Conv"},
    "upsample": {"stock": "Default", "bilinear": "Bilinear upsampling", "carafe": "CARAFE", "dysample": "DySample"},
    "fusion": {"stock": "Default", "adaptive": "Weighted concatenation", "asff": "ASFF", "bifpn": "BiFPN"},
    "spp": {"stock": "Default", "aspp": "ASPP", "none": "No SPP", "sppcspc": "SPPCSPC", "sppf": "SPPF"},
    "activation": {
        "stock": "Default",
        "gelu": "GELU",
        "hardswish": "Hardswish",
        "leaky_relu": "Leaky ReLU",
        "mish": "Mish",
        "relu": "ReLU",
    },
    "assigner": {"stock": "Default", "task_aligned": "TAL", "atss": "ATSS", "simota": "SimOTA", "nwd": "NWD-RKA"},
    "recipe": {"default": "Default", "yolov5": "YOLOv5", "yolov8": "YOLOv8", "yolov9": "YOLOv9"},
    "recipe.optimizer": {"muon": "Muon", "sgd": "SGD", "adamw": "AdamW"},
    "callbacks": {"none": "no callbacks", "early_stopping": "early stopping"},
    "precision": {"32-true": "FP32", "bf16-mixed": "BF16 mixed", "16-mixed": "FP16 mixed"},
    "data": {"dota": "DOTA", "simd": "SIMD", "hit-uav": "HIT-UAV", "visdrone": "VisDrone", "dior": "DIOR"},
}
HEADINGS = {
    "row": "Method",
    "first run": "Start time",
    "model": "Model",
    "backbone": "Backbone",
    "neck": "Neck",
    "head": "Head",
    "loss": "Box loss",
    "attention": "Attention",
    "block": "Block",
    "downsample": "Downsampling",
    "upsample": "Upsampling",
    "fusion": "Fusion",
    "spp": "Pyramid pooling",
    "activation": "Activation",
    "assigner": "Assigner",
    "recipe": "Recipe",
    "epochs": "Epochs",
    "imgsz": "Input size",
    "batch": "Batch size",
    "devices": "Devices",
    "weights": "Initial weights",
    "precision": "Training precision",
    "scorer": "Evaluator",
    "callbacks": "Callbacks",
    "callbacks.early_stopping.patience": "Patience",
    "val_interval": "Validation interval",
    "data.bands": "Bands",
    "data.tile": "Tile size",
    "data.overlap": "Tile overlap",
    "data.scales": "Tile scales",
    "recipe.optimizer": "Optimizer",
    "recipe.lr": "Learning rate",
    "recipe.momentum": "Momentum",
    "recipe.weight_decay": "Weight decay",
    "recipe.crop": "Crop size",
    "recipe.mosaic": "Mosaic probability",
    "recipe.mixup": "MixUp probability",
    "recipe.rotation": "Rotation probability",
    "recipe.no_flip_share": "Final fraction without flips",
    "backbone.name": "Backbone model",
    "head.levels": "Detection levels",
    "model.nms": "NMS",
    "fusion.skip": "Skip connections",
    "neck.attention": "Neck attention",
    "neck.skip_levels": "Skip connections",
    "neck.wide": "Wide neck",
    "head.keep_tiny": "Tiny-box assignment",
    "head.objectness_from": "Objectness weights",
    "head.width_from": "Head width",
    "head.grouped": "Grouped box branch",
    "head.shared": "Shared head",
    "head.box_gain": "Box gain",
    "head.class_gain": "Class gain",
    "head.dfl_gain": "DFL gain",
    "head.objectness_gain": "Objectness gain",
    "head.angle_gain": "Angle gain",
}
HEADINGS |= {f"{group}.{key}": f"{HEADINGS[group]} {key}" for group in PLACEMENT_KEYS for key in ("parts", "levels")}
# How a setting reads in a sentence or a row's label, unless that is its heading and then its value.
PHRASE_TEMPLATES = {
    "model": "{}",
    "recipe": "{} recipe",
    "imgsz": "{} px input",
    "callbacks": "{}",
    "recipe.optimizer": "{}",
    "backbone.name": "{}",
    "head.objectness_from": "objectness weights by {}",
    "head.width_from": "head width from the {} level",
}
CLASS_PATH_PATTERN = re.compile(r"(?:[A-Za-z_]\w*\.)+([A-Z]\w*)")


@dataclass(frozen=True)
class DisplayNames:
    custom_names: Mapping[str, str]  # KEY or KEY=VALUE → name; these take precedence

    def get_heading(self, key: str) -> str:
        return self.custom_names.get(key) or HEADINGS.get(key, key)

    def format_value(self, key: str, value: object) -> str:
        """An option or a value that has no name is shown as on the command line."""
        text = format_config_value(value)
        if name := self.custom_names.get(f"{key}={text}") or OPTION_NAMES.get(key, {}).get(text.lower()):
            return name
        if key.endswith("levels") and isinstance(value, list) and value:
            return ", ".join(map(str, value)).upper()
        if key.endswith(".parts") and isinstance(value, list) and value:
            return ", ".join(map(str, value)).replace("_", "-")
        if isinstance(value, float) and float(f"{value:.4g}") != value:
            return f"{value:.4g}"  # a tuned value has up to 17 digits
        class_path = CLASS_PATH_PATTERN.fullmatch(text)
        return class_path[1] if class_path and key != "weights" else text

    def describe_setting(self, key: str, value: object) -> str:
        """A phrase such as `30 epochs`, `learning rate 0.01` or `no wide neck`."""
        if name := self.custom_names.get(f"{key}={format_config_value(value)}"):
            return name
        text = self.format_value(key, value)
        if key in DEFAULT_OPTIONS:
            return f"default {key}" if text in ("Default", "None") else text
        if key.partition(".")[0] in PLACEMENT_KEYS and key.endswith((".parts", ".levels")) and value:
            return f"{self.get_heading(key.partition('.')[0]).lower()} in {text} only"
        if key == "epochs":
            return "1 epoch" if text == "1" else f"{text} epochs"
        if key in PHRASE_TEMPLATES and key not in self.custom_names and value is not None:
            return PHRASE_TEMPLATES[key].format("default" if text == "Default" else text)
        if key not in HEADINGS and key not in self.custom_names:
            return f"{key}={text}"
        # An acronym keeps its case.
        heading = self.custom_names.get(key) or re.sub("^[A-Z](?![A-Z])", lambda match: match[0].lower(), HEADINGS[key])
        if key == "recipe.crop" and value is None:
            return "automatic crop sizes"
        if text.lower() in ("true", "false"):
            return heading if text.lower() == "true" else f"no {heading}"
        return f"{heading} {text}"
