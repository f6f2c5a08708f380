"""Detectors and their components. Configs and checkpoints store the import paths exported here."""

from nadirlab.models.backbones import c3_backbone, sac_backbone
from nadirlab.models.detector import Detector
from nadirlab.models.dfine import DFine
from nadirlab.models.families.family import Family
from nadirlab.models.families.yolo11 import Yolo11, Yolo26
from nadirlab.models.families.yolov3 import YoloV3Tiny
from nadirlab.models.families.yolov5 import YoloV5
from nadirlab.models.families.yolov7 import YoloV7
from nadirlab.models.families.yolov8 import YoloV8
from nadirlab.models.families.yolov9 import YoloV9, YoloV9Compact
from nadirlab.models.heads import AnchorHead, DflHead
from nadirlab.models.timm_backbone import TimmBackbone
from nadirlab.models.torchvision_detectors import SSD, FasterRCNN, RetinaNet

__all__ = [
    "SSD",
    "AnchorHead",
    "DFine",
    "Detector",
    "DflHead",
    "Family",
    "FasterRCNN",
    "RetinaNet",
    "TimmBackbone",
    "Yolo11",
    "Yolo26",
    "YoloV3Tiny",
    "YoloV5",
    "YoloV7",
    "YoloV8",
    "YoloV9",
    "YoloV9Compact",
    "c3_backbone",
    "sac_backbone",
]
