"""Box losses, assigners and criteria. Configs and checkpoints store the import paths exported here."""

from nadirlab.losses.assigners import Atss, NwdRanking, SimOta, TaskAligned
from nadirlab.losses.assignment import Assignment, Candidates
from nadirlab.losses.box import WiseIoU, ciou, diou, eiou, giou, inner_iou, iou, mpdiou, nwd, shape_iou, siou
from nadirlab.losses.oriented import gwd, kfiou, kld, probiou
from nadirlab.losses.rotated_iou import riou

__all__ = [
    "Assignment",
    "Atss",
    "Candidates",
    "NwdRanking",
    "SimOta",
    "TaskAligned",
    "WiseIoU",
    "ciou",
    "diou",
    "eiou",
    "giou",
    "gwd",
    "inner_iou",
    "iou",
    "kfiou",
    "kld",
    "mpdiou",
    "nwd",
    "probiou",
    "riou",
    "shape_iou",
    "siou",
]
