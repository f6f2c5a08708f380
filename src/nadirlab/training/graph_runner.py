"""Trains on blocks of batches by replaying CUDA graphs: one for each shape's gradients, and one for the update."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from nadirlab.data.datasets.batch_block import BatchBlock, BatchGroup
from nadirlab.data.datasets.batch_dataset import MAX_BLOCK_PIXELS, MAX_BLOCK_STEPS
from nadirlab.errors import convert_gpu_errors
from nadirlab.models.graph_capture import CaptureError, GraphCapturer
from nadirlab.models.static_check import find_external_components, find_static_violation
from nadirlab.structures import CandidateCounter
from nadirlab.training.concurrency import call_on_shared_thread, use_default_stream
from nadirlab.training.cuda_graph import capture_checked, preserve_state
from nadirlab.training.flat_parameters import unflatten_tensors
from nadirlab.training.optimizers import Hyperparameters
from nadirlab.training.static_batches import Capacity, StaticBatches, StaticQueue
from nadirlab.training.step import TrainingStep

Replay = Callable[[], None]


@dataclass(frozen=True)
class ShapeGraph:
    batches: StaticBatches
    replay: Replay


class GraphRunner:
    def __init__(
        self, step: TrainingStep, count_candidates: CandidateCounter, has_ignored: bool, compiles: bool
    ) -> None:
        self.step, self.count_candidates = step, count_candidates
        self.has_ignored, self.compiles = has_ignored, compiles
        self.capturer = GraphCapturer()
        self.shape_graphs: dict[tuple[int, ...], ShapeGraph] = {}
        self.hyperparameters = StaticQueue(MAX_BLOCK_STEPS, (len(Hyperparameters._fields),), torch.float32, step.device)
        self.replay_update: Replay | None = None

    def measure_block(self, block: BatchBlock) -> list[Capacity]:
        """On the host alone, so that it overlaps with the previous block's replays."""
        return [Capacity.measure_group(group, self.count_candidates) for group in block.groups]

    @convert_gpu_errors("capturing the training step")
    def load_block(
        self,
        block: BatchBlock,
        pixels: Sequence[Tensor],
        capacities: Sequence[Capacity],
        updates: Sequence[Hyperparameters[float] | None],
    ) -> list[Replay]:
        """Fill the buffers, and capture what is missing. Returns the calls that train on the block, in order.

        A `CaptureError` leaves the training state as it was.
        """
        replays = [self._load_group(*arguments) for arguments in zip(block.groups, pixels, capacities)]
        if rows := [values for values in updates if values]:
            self.replay_update = self.replay_update or call_on_shared_thread(self._capture_update, replays[0])
            self.hyperparameters.load_rows(torch.tensor(rows))
        calls: list[Replay | None] = []
        for (group_index, _), values in zip(block.order, updates):
            calls += [replays[group_index], self.replay_update] if values else [replays[group_index]]
        return calls  # type: ignore[return-value]

    def _load_group(self, group: BatchGroup, pixels: Tensor, required: Capacity) -> Replay:
        shape = tuple(pixels.shape[1:])
        graph = self.shape_graphs.get(shape)
        if graph and graph.batches.capacity.can_hold(required) and len(group) <= len(graph.batches.pixels.rows):
            graph.batches.load_group(group, pixels)
            return graph.replay
        # No box is ever truncated: a batch over capacity gets larger buffers and a new graph.
        capacity = (graph.batches.capacity if graph else Capacity()).grow_to_fit(required, self.has_ignored)
        length = max(min(MAX_BLOCK_PIXELS // pixels[0, ..., 0].numel(), MAX_BLOCK_STEPS), len(group))
        batches = StaticBatches(length, shape, capacity, self.step.device, group.boxes.boxes.shape[1])
        batches.load_group(group, pixels)
        replay = call_on_shared_thread(self._capture_gradients, batches, group.global_batch_size)
        self.shape_graphs[shape] = ShapeGraph(batches, replay)
        return replay

    def _get_state(self, *new_batches: StaticBatches) -> dict[str, Tensor]:
        all_batches = [*new_batches, *(graph.batches for graph in self.shape_graphs.values())]
        queues = [
            self.hyperparameters,
            *(queue for batches in all_batches for queue in (batches.pixels, batches.targets)),
        ]
        flat = self.step.flat
        gradients = zip(flat.names, unflatten_tensors(flat.gradients, flat.parameters))
        state = self.step.get_state() | {f"gradients of {name}": gradient for name, gradient in gradients}
        return state | {f"position.{index}": queue.position for index, queue in enumerate(queues)}

    def _capture_gradients(self, batches: StaticBatches, global_batch_size: int) -> Replay:
        def accumulate_gradients() -> None:
            self.step.accumulate_gradients(*batches.pop_batch(), global_batch_size)

        def run_first_batch() -> None:
            batches.rewind()
            accumulate_gradients()

        state, detector = self._get_state(batches), self.step.detector
        if not self.shape_graphs and find_external_components(detector):  # the tests cover the built-in ones
            with preserve_state(state), use_default_stream(self.step.device):
                if violation := find_static_violation(detector, run_first_batch):
                    raise CaptureError(violation)
        with detector.compile_network() if self.compiles else nullcontext():
            return capture_checked(self.capturer, accumulate_gradients, state)

    def _capture_update(self, replay_gradients: Replay) -> Replay:
        def apply_update() -> None:
            self.step.apply_update(self.hyperparameters.pop_row())

        # Zero gradients, or the warm-up's learning rate of zero, would make the comparison trivial.
        self.hyperparameters.load_rows(torch.tensor([Hyperparameters(0.01, 0.01, 0.9, 1, 0.5)]))
        with preserve_state(state := self._get_state()):
            replay_gradients()
            return capture_checked(self.capturer, apply_update, state)
