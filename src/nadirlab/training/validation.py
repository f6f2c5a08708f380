"""When a run is validated, and which epoch's weights it reports."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nadirlab.config.schema import Config
from nadirlab.evaluation.detection_metric import Evaluation
from nadirlab.models.detector import Detector

DEFAULT_VALIDATION_COUNT = 10
MIN_DEFAULT_INTERVAL = 4  # validation takes a large fraction of an epoch's time


def is_validation_epoch(config: Config, epoch: int) -> bool:
    """`epoch` counts from 1."""
    selects_by_score = config.recipe.select == "best" or config.recipe.patience
    default_interval = 1 if selects_by_score else max(config.epochs // DEFAULT_VALIDATION_COUNT, MIN_DEFAULT_INTERVAL)
    return epoch % (config.val_interval or default_interval) == 0 or epoch == config.epochs


@dataclass(frozen=True)
class SelectedWeights:
    epoch: int  # from 1
    state_dict: dict[str, Tensor]
    evaluation: Evaluation | None  # None after resuming, until the weights are evaluated again


class WeightSelector:
    """Implements `recipe.select` and `recipe.patience`."""

    def __init__(self, config: Config) -> None:
        self.keeps_best, self.patience = config.recipe.select == "best", config.recipe.patience
        self.best_fitness, self.best_epoch = -1.0, 0
        self.selected: SelectedWeights | None = None

    def add_evaluation(self, epoch: int, detector: Detector, evaluation: Evaluation) -> None:
        fitness = 0.1 * evaluation.metrics.map50 + 0.9 * evaluation.metrics.map
        if fitness >= self.best_fitness:
            self.best_fitness, self.best_epoch = fitness, epoch
        if not self.keeps_best or self.best_epoch == epoch:
            state_dict = {name: tensor.to("cpu", copy=True) for name, tensor in detector.state_dict().items()}
            self.selected = SelectedWeights(epoch, state_dict, evaluation)

    def should_stop(self, epoch: int) -> bool:
        return 0 < self.patience <= epoch - self.best_epoch

    def state_dict(self) -> dict[str, Any]:
        weights = self.selected.state_dict if self.keeps_best and self.selected else None
        return {"best_fitness": self.best_fitness, "best_epoch": self.best_epoch, "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_fitness, self.best_epoch = state["best_fitness"], state["best_epoch"]
        if state["weights"]:
            self.selected = SelectedWeights(self.best_epoch, state["weights"], None)
