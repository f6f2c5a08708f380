"""The training step on every device: forward, backward, clipping, optimizer and weight average.

With padded targets it has static shapes and never reads a value on the host, so a CUDA graph can replay it.
"""

from typing import Any

import torch
from torch import Tensor

from nadirlab.models.detector import Detector, to_network_input
from nadirlab.structures import Targets
from nadirlab.training.ema import ModelEma
from nadirlab.training.fp32_fallback import Float32Fallback
from nadirlab.training.optimizers import FlatOptimizer, Hyperparameters

MAX_LOSS_TERMS = 256
INITIAL_LOSS_SCALE, SCALE_GROWTH_INTERVAL = 2.0**12, 2000


class TrainingStep:
    def __init__(self, detector: Detector, optimizer: FlatOptimizer, max_norm: float, dtype: torch.dtype) -> None:
        self.detector, self.optimizer, self.flat = detector, optimizer, optimizer.flat
        self.max_norm, self.dtype = max_norm, dtype
        self.ema = ModelEma(detector, self.flat)
        self.float32_fallback = Float32Fallback()
        self.device = self.flat.weights.device
        self.loss_scale = self.flat.weights.new_full((), INITIAL_LOSS_SCALE if dtype == torch.float16 else 1)
        self.scale_growth_tracker = torch.zeros((), dtype=torch.int32, device=self.device)
        # Since `reset_losses`, up to and including the first batch with a non-finite loss.
        self.term_names: list[str] = []
        self.term_sums = self.flat.weights.new_zeros(MAX_LOSS_TERMS)
        self.batch_count = torch.zeros((), dtype=torch.long, device=self.device)

    def compute_loss_terms(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        # Cached casts of the weights would be stale in a graph's replays.
        autocast = torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)
        with autocast, self.float32_fallback.enable_for_size(images.shape[2:]):
            return self.detector.loss(images, targets)

    def accumulate_gradients(self, pixels: Tensor, targets: Targets, global_batch_size: int) -> None:
        """`pixels` is uint8 (B, H, W, bands). DDP takes a mean, so each process weights its loss as the whole batch."""
        terms = self.compute_loss_terms(to_network_input(pixels), targets)
        self.term_names += [name for name in terms if name not in self.term_names]
        values = torch.stack([terms.get(name, self.term_sums[-1]) for name in self.term_names])
        self.flat.accumulate_gradients(values.sum() * (self.loss_scale * global_batch_size))
        is_finite = self.term_sums.sum().isfinite()
        self.term_sums[: len(values)] += torch.where(is_finite, values.detach(), 0)
        self.batch_count += is_finite

    @torch.no_grad()
    def apply_update(self, hyperparameters: Tensor) -> None:
        """`hyperparameters` is a vector of the fields of `Hyperparameters`."""
        gradients, values = self.flat.gradients, Hyperparameters(*hyperparameters.unbind())
        norm = torch.linalg.vector_norm(gradients) / self.loss_scale
        gradients *= (self.max_norm / (norm + 1e-6)).clamp(max=1) / self.loss_scale
        if self.dtype == torch.float16:  # after an overflow, skip the update and halve the loss scale
            is_finite = norm.isfinite()
            gradients.masked_fill_(~is_finite, 0)
            values = values._replace(lr=values.lr * is_finite, bias_lr=values.bias_lr * is_finite)
            tracker, overflow = self.scale_growth_tracker, (~is_finite).float()
            torch._amp_update_scale_(self.loss_scale, tracker, overflow, 2, 0.5, SCALE_GROWTH_INTERVAL)
        self.optimizer.step(values)
        self.ema.update(values.ema_weight)
        gradients.zero_()

    def read_losses(self) -> tuple[dict[str, float], int]:
        """Each term's sum, and the number of batches in the sums. Synchronizes with the host."""
        return dict(zip(self.term_names, self.term_sums.tolist())), int(self.batch_count)

    def reset_losses(self) -> None:
        self.term_sums.zero_()
        self.batch_count.zero_()

    def get_state(self) -> dict[str, Tensor]:
        """Every tensor that a step modifies, not copied."""
        state: dict[str, Any] = {
            "weights": self.flat.weights,
            "gradients": self.flat.gradients,
            "ema.weights": self.ema.weights,
            "ema.buffers": self.ema.buffers,
            "loss_scale": self.loss_scale,
            "scale_growth_tracker": self.scale_growth_tracker,
            "term_sums": self.term_sums,
            "batch_count": self.batch_count,
        }
        state |= {f"optimizer.{name}": tensor for name, tensor in self.optimizer.state.items()}
        frozen = {name: tensor for name, tensor in self.detector.named_parameters() if not tensor.requires_grad}
        return state | frozen | dict(self.detector.named_buffers())
