"""Saves a run's state between epochs, from which it continues as if it had never stopped."""

import pickle
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint

from nadirlab.errors import DataError
from nadirlab.training.checkpoint import save_tensors
from nadirlab.training.concurrency import release_host
from nadirlab.training.module import DetectionModule

MIN_GPU_INTERVAL_SECONDS = 10  # a GPU can finish an epoch in less time than it takes to write the file


class ResumeCheckpoint(Checkpoint):
    """Lightning's own checkpoints lack the accumulated gradients. Being a `Checkpoint`, it runs after all callbacks."""

    def __init__(self, path: Path, callbacks: Sequence[lightning.Callback]) -> None:
        self.path, self.callbacks = path, callbacks
        self.last_save_time = time.monotonic()

    def restore_state(self, module: DetectionModule) -> int:
        """Returns the number of completed epochs."""
        if not self.path.exists():
            return 0
        try:
            state = torch.load(self.path, "cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise DataError(f"{self.path} is damaged; delete it to train the run from its first epoch") from error
        load_training_state(state, module, self.callbacks)
        return state["completed_epochs"]

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        # After the last epoch, the remaining work needs the predictions, which this file does not hold.
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        is_recent = module.device.type == "cuda" and time.monotonic() - self.last_save_time < MIN_GPU_INTERVAL_SECONDS
        if is_last or is_recent or not trainer.is_global_zero:
            return
        state = collect_training_state(module, self.callbacks, trainer.current_epoch + 1)
        with release_host():
            save_tensors(self.path, state)
        self.last_save_time = time.monotonic()


def collect_training_state(
    module: DetectionModule, callbacks: Sequence[lightning.Callback], completed_epochs: int
) -> dict[str, Any]:
    return {
        "completed_epochs": completed_epochs,
        "step": {name: tensor.cpu() for name, tensor in module.step.get_state().items()},
        "update_count": module.schedule.update_count,
        "pending_count": module.schedule.pending_count,
        "selector": module.selector.state_dict(),
        "callbacks": [callback.state_dict() for callback in callbacks],
    }


def load_training_state(
    state: dict[str, Any], module: DetectionModule, callbacks: Sequence[lightning.Callback]
) -> None:
    for name, tensor in module.step.get_state().items():
        tensor.copy_(state["step"][name])
    module.schedule.update_count = state["update_count"]
    module.schedule.pending_count = state["pending_count"]
    module.selector.load_state_dict(state["selector"])
    for callback, callback_state in zip(callbacks, state["callbacks"]):
        callback.load_state_dict(callback_state)
