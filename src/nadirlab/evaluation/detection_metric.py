"""Average precision as a torchmetrics `Metric`, whose state is gathered across DDP processes.

torchmetrics' own `MeanAveragePrecision` has neither difficult objects, nor the other protocols, nor tile merging.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from nadirlab.config.schema import Config
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.evaluation.metrics import compute_metrics
from nadirlab.evaluation.predictions import build_nms_config, get_ground_truth, merge_tile_predictions
from nadirlab.runs.measurements import Metrics
from nadirlab.structures import Instances

SUMMARY_METRICS = ("precision", "recall", "map50", "map")
ORIENTED_SCORER = "nadirlab"  # in the record of a run with task=obb


@dataclass(frozen=True)
class Evaluation:
    tile_predictions: list[Instances]
    predictions: list[Instances]  # for each of the metric's `samples`
    metrics: Metrics


class DetectionMetric(Metric):
    """`compute` returns the summary metrics, and sets `evaluation` to the complete result."""

    higher_is_better = True
    tile_indices: list[Tensor]
    detection_counts: list[Tensor]  # for each tile
    boxes: list[Tensor]
    labels: list[Tensor]
    scores: list[Tensor]
    evaluation: Evaluation

    def __init__(self, config: Config, tiles: TileDataset, classes: Sequence[str]) -> None:
        super().__init__()
        self.tiles, self.classes = tiles, classes
        self.protocol, self.scorer = config.protocol, config.scorer
        self.nms_config = build_nms_config(tiles, config.protocol, config.recipe.nms_iou)
        self.evaluates_tiles = tiles.tiling is not None and config.data.score == "tiles"
        self.samples = tiles.to_samples() if self.evaluates_tiles else tiles.samples
        for name in ("tile_indices", "detection_counts", "boxes", "labels", "scores"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, predictions: Mapping[int, Instances]) -> None:
        """`predictions` maps tile indices to their detections. It may be empty."""
        detections = list(predictions.values())
        self.tile_indices.append(torch.tensor(list(predictions), dtype=torch.long, device=self.device))
        self.detection_counts.append(torch.tensor(list(map(len, detections)), dtype=torch.long, device=self.device))
        # Every process must gather tensors of one dtype and rank, even if it has no tiles.
        box_width = self.tiles.boxes.shape[1]
        empty = Instances(torch.zeros(0, box_width), torch.zeros(0, dtype=torch.long), torch.zeros(0))
        for name in ("boxes", "labels", "scores"):
            column = torch.cat([getattr(instances, name) for instances in (empty, *detections)])
            getattr(self, name).append(column.to(self.device))

    def compute(self) -> dict[str, Tensor]:
        tile_predictions = self._collect_tile_predictions()
        predictions = tile_predictions if self.evaluates_tiles else merge_tile_predictions(self.tiles, tile_predictions)
        metrics = compute_metrics(get_ground_truth(self.samples), predictions, self.classes, self.protocol, self.scorer)
        scorer = ORIENTED_SCORER if self.tiles.boxes.shape[1] == 5 else self.scorer
        metrics = replace(metrics, scorer=scorer, max_detections=self.nms_config.max_detections)
        self.evaluation = Evaluation(tile_predictions, predictions, metrics)
        return {name: torch.tensor(getattr(metrics, name), dtype=torch.float64) for name in SUMMARY_METRICS}

    def _collect_tile_predictions(self) -> list[Instances]:
        indices = dim_zero_cat(self.tile_indices).tolist()
        if sorted(indices) != list(range(len(self.tiles))):
            raise RuntimeError(f"expected predictions for each of {len(self.tiles)} tiles once, but got {len(indices)}")
        counts = dim_zero_cat(self.detection_counts).tolist()
        columns = [dim_zero_cat(state).cpu().split(counts) for state in (self.boxes, self.labels, self.scores)]
        by_index = {index: Instances(*tensors) for index, tensors in zip(indices, zip(*columns))}
        return [by_index[index] for index in range(len(indices))]
