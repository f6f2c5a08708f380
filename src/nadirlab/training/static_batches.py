"""A block's batches of one shape in fixed device buffers, which a graph reads through a counter on the device."""

from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nadirlab.data.datasets.batch_block import BatchGroup
from nadirlab.data.transforms.canvas_plan import BoxTable
from nadirlab.structures import ANY_CLASS, CandidateCounter, Targets

CAPACITY_MARGIN = 2
MIN_CAPACITY = 64
# By column count. They have an area, since 0 × NaN is NaN.
PADDING_BOXES = {4: (0, 0, 8, 8), 5: (4, 4, 8, 8, 0)}


@dataclass(frozen=True)
class Capacity:
    """Upper bounds for one batch."""

    boxes: int = 0
    ignored_boxes: int = 0
    candidates: int = 0
    image_candidates: int = 0

    @classmethod
    def measure_group(cls, group: BatchGroup, count_candidates: CandidateCounter) -> Self:
        is_ignored = group.boxes.labels == ANY_CLASS
        objects = group.boxes[~is_ignored]
        counts = count_candidates(torch.from_numpy(objects.boxes), *group.plan.output_size).numpy()
        batches = group.boxes.canvases // group.batch_size
        totals = [
            np.bincount(batches[~is_ignored]),
            np.bincount(batches[is_ignored]),
            np.bincount(batches[~is_ignored], counts),
            np.bincount(objects.canvases, counts),
        ]
        return cls(*(int(total.max(initial=0)) for total in totals))

    def can_hold(self, required: "Capacity") -> bool:
        return all(bound >= count for bound, count in zip(astuple(self), astuple(required)))

    def grow_to_fit(self, required: "Capacity", has_ignored: bool) -> "Capacity":
        """With a margin, since each growth costs a new capture."""
        boxes, ignored, *candidates = (
            max(bound, CAPACITY_MARGIN * count, MIN_CAPACITY) for bound, count in zip(astuple(self), astuple(required))
        )
        return Capacity(boxes, ignored * has_ignored, *candidates)


class StaticQueue:
    """Up to `length` rows. The same kernels read the next row each time, so a graph can replay `pop_row`."""

    def __init__(self, length: int, row_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.rows = torch.zeros(length, *row_shape, dtype=dtype, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)

    def load_rows(self, rows: Tensor) -> None:
        self.rows[: len(rows)].copy_(rows)
        self.position.zero_()

    def pop_row(self) -> Tensor:
        row = self.rows.index_select(0, self.position)[0]
        self.position += 1
        return row


class StaticBatches:
    """A row of `targets` is a box of `box_columns` values, its label, its image and its validity."""

    def __init__(
        self, length: int, batch_shape: tuple[int, ...], capacity: Capacity, device: torch.device, box_columns: int = 4
    ) -> None:
        self.capacity = capacity
        self.pixels = StaticQueue(length, batch_shape, torch.uint8, device)
        row_shape = capacity.boxes + capacity.ignored_boxes, box_columns + 3
        self.targets = StaticQueue(length, row_shape, torch.float32, device)

    def load_group(self, group: BatchGroup, pixels: Tensor) -> None:
        """`capacity` must cover the group."""
        is_ignored = group.boxes.labels == ANY_CLASS
        objects = _pad_boxes(group.boxes[~is_ignored], group, self.capacity.boxes)
        ignored = _pad_boxes(group.boxes[is_ignored], group, self.capacity.ignored_boxes)
        self.targets.load_rows(torch.from_numpy(np.concatenate([objects, ignored], 1)))
        self.pixels.load_rows(pixels)

    def rewind(self) -> None:
        self.pixels.position.zero_()
        self.targets.position.zero_()

    def pop_batch(self) -> tuple[Tensor, Targets]:
        capacity, rows = self.capacity, self.targets.pop_row()
        columns = rows[:, :-3].contiguous(), rows[:, -3].long(), rows[:, -2].long(), rows[:, -1].bool()
        boxes, labels, images, valid = (column[capacity.boxes :] for column in columns)
        ignored = Targets(boxes, labels, images, valid=valid) if capacity.ignored_boxes else None
        boxes, labels, images, valid = (column[: capacity.boxes] for column in columns)
        targets = Targets(boxes, labels, images, ignored, valid, capacity.candidates, capacity.image_candidates)
        return self.pixels.pop_row(), targets


def _pad_boxes(table: BoxTable, group: BatchGroup, capacity: int) -> np.ndarray:
    """(batches, capacity, columns), as `StaticBatches.targets` holds them."""
    batches, images = np.divmod(table.canvases, group.batch_size)
    padding_row = np.array([*PADDING_BOXES[table.boxes.shape[1]], 0, 0, 0], np.float32)
    rows = np.tile(padding_row, (len(group), capacity, 1))
    positions = np.arange(len(table)) - np.searchsorted(batches, batches)
    rows[batches, positions] = np.c_[table.boxes, table.labels, images, np.ones(len(table))]
    return rows
