"""A recipe's optimizer, and its hyperparameters and gradient accumulation at every step."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import nn

from nadirlab.config.schema import RecipeConfig
from nadirlab.training.optimizers import SGD, AdamW, FlatOptimizer, Hyperparameters, Muon


class Schedule:
    """`step_counts` gives the number of batches in each epoch."""

    def __init__(self, recipe: RecipeConfig, batch_size: int, step_counts: Sequence[int]) -> None:
        self.recipe, self.batch_size, self.step_counts = recipe, batch_size, step_counts
        self.epoch_starts = [0, *accumulate(step_counts)]
        self.warmup_steps = max(round(recipe.warmup_epochs * step_counts[0]), recipe.warmup_steps)
        self.accumulation = max(round(recipe.nominal_batch / batch_size), 1)
        self.update_count = 0
        self.pending_count = 0  # batches whose gradients await an optimizer step

    def build_optimizer(self, model: nn.Module, compute_dtype: torch.dtype) -> FlatOptimizer:
        recipe = self.recipe
        if recipe.optimizer == "muon":
            return Muon(model, recipe.weight_decay, torch.float32 if compute_dtype == torch.float16 else compute_dtype)
        # Gradients are summed over the images of a step, so the decay grows with their number too.
        factor = self.batch_size * self.accumulation / recipe.nominal_batch if recipe.nominal_batch else 1
        return (AdamW if recipe.optimizer == "adamw" else SGD)(model, recipe.weight_decay * factor)

    def advance_step(self, epoch: int, step: int) -> Hyperparameters[float] | None:
        """Count one batch. Returns the hyperparameters if an optimizer step follows it."""
        self.pending_count += 1
        is_last = self.epoch_starts[epoch] + step + 1 == self.epoch_starts[-1]
        if self.pending_count < self.get_accumulation(epoch, step) and not is_last:
            return None
        self.pending_count, self.update_count = 0, self.update_count + 1
        return self.compute_hyperparameters(epoch, step, self.update_count)

    def get_accumulation(self, epoch: int, step: int) -> int:
        return round(self._apply_warmup(1, self.accumulation, epoch, step))

    def compute_hyperparameters(self, epoch: int, step: int, update_number: int = 1) -> Hyperparameters[float]:
        recipe, global_step = self.recipe, self.epoch_starts[epoch] + step
        # The papers' learning rate falls once an epoch; a short run needs it to fall at every step.
        progress = global_step / self.epoch_starts[-1] if recipe.optimizer == "muon" else epoch / len(self.step_counts)
        lr = recipe.lr * (1 - max(progress - recipe.hold, 0) / (1 - recipe.hold) * (1 - recipe.final_lr))
        first_momentum = recipe.momentum if recipe.warmup_momentum is None else recipe.warmup_momentum
        return Hyperparameters(
            lr=self._apply_warmup(0, lr, epoch, step),
            bias_lr=self._apply_warmup(recipe.lr * recipe.warmup_bias_lr, lr, epoch, step),
            momentum=self._apply_warmup(first_momentum, recipe.momentum, epoch, step),
            update_number=update_number,
            # The decay rises from 0, so that a short run is not evaluated on its initial weights.
            ema_weight=1 - recipe.average_decay * (1 - math.exp(-update_number / recipe.average_ramp)),
        )

    def _apply_warmup(self, start: float, end: float, epoch: int, step: int) -> float:
        fraction = min((self.epoch_starts[epoch] + step) / self.warmup_steps, 1) if self.warmup_steps else 1
        return start + (end - start) * fraction
