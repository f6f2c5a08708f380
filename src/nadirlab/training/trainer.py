"""Runs Lightning's trainer on one device, or as one of a run's DDP processes."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import lightning
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import DDPStrategy

from nadirlab.training.hardware import Hardware, keep_freed_memory
from nadirlab.training.module import DetectionModule


class _ExternalProcesses(LightningEnvironment):
    """The run's processes exist already. Lightning would repeat the command line, and with it the whole sweep."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.rank

    def node_rank(self) -> int:
        return 0


class _SharedCudaAccelerator(CUDAAccelerator):
    """Lightning would free every cuBLAS workspace here, including those that other runs' graphs are using."""

    def setup(self, trainer: lightning.Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


def fit_module(
    module: DetectionModule,
    callbacks: Sequence[lightning.Callback] = (),
    loggers: Sequence[Logger] = (),
    completed_epochs: int = 0,
) -> None:
    keep_freed_memory()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")  # advice on workers and loggers that does not apply
    trainer = lightning.Trainer(
        **_get_placement(module.hardware),
        # Both flags are global and would otherwise carry over from the previous job.
        benchmark=False,
        deterministic=False,
        plugins=[_ExternalProcesses(module.hardware.rank)],  # also inside a cluster's allocation
        max_epochs=module.config.epochs,
        check_val_every_n_epoch=module.config.epochs + 1,  # the module sets it for each epoch
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        callbacks=list(callbacks),
        logger=list(loggers) or False,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    progress: Any = trainer.fit_loop.epoch_progress.current
    progress.ready = progress.started = progress.processed = progress.completed = completed_epochs
    try:
        trainer.fit(module, datamodule=module.data)
    finally:
        module.close()


def _get_placement(hardware: Hardware) -> dict[str, Any]:
    device, ranks = hardware.device, hardware.rank_count
    strategy = DDPStrategy() if ranks > 1 else "auto"
    if device.type != "cuda":
        return {"accelerator": "cpu", "devices": ranks, "strategy": strategy}
    devices = [(device.index - hardware.rank + rank) % torch.cuda.device_count() for rank in range(ranks)]
    return {"accelerator": _SharedCudaAccelerator(), "devices": devices, "strategy": strategy}
