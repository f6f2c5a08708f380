"""The Lightning data module: blocks of training batches, and each process's share of the validation tiles."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from types import TracebackType
from typing import Any
from weakref import WeakValueDictionary

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nadirlab.config.schema import AugmentationConfig, Config
from nadirlab.data.datasets.batch_dataset import BlockRequest, TrainingBatches
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.transforms.device_renderer import load_device_renderer
from nadirlab.evaluation.tile_batches import TileBatch, group_tile_batches
from nadirlab.models.detector import to_network_input
from nadirlab.structures import Targets
from nadirlab.training.hardware import Hardware

_shared_batches: WeakValueDictionary[tuple[TileDataset, str], TrainingBatches] = WeakValueDictionary()


def get_training_batches(config: Config, tiles: TileDataset) -> TrainingBatches:
    """Concurrent runs with one seed and recipe get the same object, and so share its planned blocks."""
    values = {field.name: getattr(config.recipe, field.name) for field in fields(AugmentationConfig)}
    arguments = AugmentationConfig(**values), config.epochs, config.batch, config.seed
    key = tiles, repr(arguments)
    batches = _shared_batches.get(key)
    if batches is None:
        batches = _shared_batches[key] = TrainingBatches(tiles, *arguments)
    return batches


class DetectionDataModule(lightning.LightningDataModule):
    def __init__(
        self, config: Config, classes: Sequence[str], train: TileDataset, val: TileDataset, hardware: Hardware
    ) -> None:
        super().__init__()
        self.config, self.classes, self.hardware = config, classes, hardware
        self.train_tiles, self.val_tiles = train, val
        self.batches = get_training_batches(config, train)
        self.renderer = None if hardware.saves_memory else load_device_renderer(train, hardware.device)
        self._requests: list[BlockRequest] = []
        self._train_loader: DataLoader | None = None

    def train_dataloader(self) -> DataLoader:
        """Called before each epoch, since epochs differ in length. The loader and its workers persist."""
        assert self.trainer is not None
        epoch, hardware = self.trainer.current_epoch, self.hardware
        request = BlockRequest(epoch, 0, hardware.rank, hardware.rank_count, self.renderer is not None)
        self._requests[:] = [replace(request, index=index) for index in range(self.batches.count_blocks(epoch))]
        if self._train_loader is None:
            # Planning alone is too fast to need workers.
            worker_count = hardware.workers if self.renderer is None or self.batches.transforms else 0
            self._train_loader = DataLoader(
                self.batches,
                batch_size=None,
                sampler=self._requests,
                num_workers=worker_count,
                prefetch_factor=1 if worker_count else None,
                worker_init_fn=_ignore_lost_connections,
                persistent_workers=worker_count > 0,
                pin_memory=hardware.device.type == "cuda" and self.renderer is None,
                generator=torch.Generator(),  # so that the loader does not draw from the model's generator
            )
        return self._train_loader

    def val_dataloader(self) -> DataLoader:
        """Each tile goes to exactly one process. Empty batches give all processes the same number of steps."""
        config, hardware = self.config, self.hardware
        batches = group_tile_batches(self.val_tiles, config.batch // config.devices, config.protocol, hardware.device)
        batches += [TileBatch()] * (-len(batches) % hardware.rank_count)
        shard: Any = batches[hardware.rank :: hardware.rank_count]
        return DataLoader(shard, batch_size=None, generator=torch.Generator())

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The steps render or copy their pixels themselves."""
        return batch

    def iterate_training_batches(self, epoch: int, count: int) -> Iterator[tuple[Tensor, Targets]]:
        """The first `count` batches of `epoch`, as network inputs on the device."""
        device = self.hardware.device
        for step in range(min(count, self.batches.count_steps(epoch))):
            group = self.batches.build_batch(epoch, step, self.renderer is not None)
            yield to_network_input(group.render_pixels(device, self.renderer)[0]), group.get_targets(0).to(device)


def _ignore_lost_connections(worker_index: int) -> None:
    """If the trainer is killed while a loader worker sends it a tensor, multiprocessing reports that in the worker."""

    def print_exception(error_type: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, ConnectionError | EOFError):
            sys.__excepthook__(error_type, error, trace)

    sys.excepthook = print_exception
