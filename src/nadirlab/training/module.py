"""The Lightning module: assembles the detector from the config's groups and trains it by the recipe.

One Lightning batch is a block of training steps, so that a GPU gets many graph replays for each pass through Python.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor

from nadirlab.boxes.geometry import get_sizes
from nadirlab.config.schema import Config
from nadirlab.data.datasets.batch_block import BatchBlock
from nadirlab.data.transforms.device_renderer import has_triton
from nadirlab.errors import TrainingError
from nadirlab.evaluation.detection_metric import DetectionMetric
from nadirlab.evaluation.tile_batches import TileBatch, predict_tile_batch
from nadirlab.losses.autoanchor import refit_anchors
from nadirlab.models import AnchorHead
from nadirlab.models.detector import Detector, EagerOnlyError
from nadirlab.models.factory import build_detector
from nadirlab.models.graph_capture import CaptureError
from nadirlab.models.weights.weight_import import load_weights
from nadirlab.training.concurrency import call_eagerly, release_host
from nadirlab.training.data_module import DetectionDataModule
from nadirlab.training.ema import update_bn_stats
from nadirlab.training.graph_runner import GraphRunner
from nadirlab.training.optimizers import Hyperparameters
from nadirlab.training.schedule import Schedule
from nadirlab.training.step import TrainingStep
from nadirlab.training.validation import WeightSelector, is_validation_epoch

MIN_COMPILE_PIXELS = 2**37  # in a whole run: 21,000 steps of 16 × 640²


class DetectionModule(lightning.LightningModule):
    """`detector` has the weights that are being trained. Their moving average is what is validated and saved."""

    def __init__(self, config: Config, data: DetectionDataModule, log_prefix: str = "") -> None:
        super().__init__()
        self.automatic_optimization = False  # `TrainingStep` optimizes, in a form that a graph can capture
        self.config, self.data, self.log_prefix = config, data, log_prefix
        self.hardware = hardware = data.hardware
        self.detector = build_detector(config, len(data.classes), data.train_tiles.band_count)
        self.weight_import = load_weights(self.detector, config.weights) if config.weights else None
        head = getattr(self.detector, "head", None)
        if config.recipe.refit_anchors and isinstance(head, AnchorHead):
            head.anchors = refit_anchors(head.anchors, get_sizes(torch.from_numpy(data.batches.crops.boxes)))
        self.detector.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        step_counts = [data.batches.count_steps(epoch) for epoch in range(config.epochs)]
        self.schedule = Schedule(config.recipe, config.batch, step_counts)
        optimizer = self.schedule.build_optimizer(self.detector, hardware.dtype)
        self.step = TrainingStep(self.detector, optimizer, config.recipe.clip, hardware.dtype)
        self.graph_runner = self._build_graph_runner(config.compile)
        self.uses_graphs = self.graph_runner is not None
        self.metric = DetectionMetric(config, data.val_tiles, data.classes)
        self.selector = WeightSelector(config)
        self.validation_scores: dict[str, float] = {}  # of the current epoch, if it has been validated
        self._inference_detectors: list[Detector] = []  # in a list, so that it is not registered as a submodule

    @property
    def scheduled_modules(self) -> list[Any]:
        """The modules whose loss changes over the run: `set_progress` gets 0 in the first epoch and 1 in the last."""
        return [module for module in self.detector.modules() if hasattr(module, "set_progress")]

    def _build_graph_runner(self, compiles: bool | None) -> GraphRunner | None:
        hardware = self.hardware
        if hardware.device.type != "cuda" or hardware.rank_count > 1 or hardware.saves_memory:
            return None
        if compiles is None:
            compiles = self.schedule.epoch_starts[-1] * self.data.batches.count_batch_pixels(0) >= MIN_COMPILE_PIXELS
        try:
            count_candidates = self.detector.build_candidate_counter()
        except EagerOnlyError as error:
            self._report_eager_fallback(error)
            return None
        has_ignored = bool(self.data.train_tiles.ignore.any())
        return GraphRunner(self.step, count_candidates, has_ignored, compiles and has_triton(hardware.device))

    def _report_eager_fallback(self, error: Exception) -> None:
        print(f"  {self.log_prefix}training without CUDA graphs, which is slower: {error}", flush=True)

    def configure_optimizers(self) -> None:
        return None

    def on_train_epoch_start(self) -> None:
        # Dropout then draws the same numbers whether or not the run was resumed at this epoch.
        seed_sequence = np.random.SeedSequence([self.config.seed, self.current_epoch, self.global_rank])
        lightning.seed_everything(int(seed_sequence.generate_state(1)[0]), verbose=False)
        for module in self.scheduled_modules:
            module.set_progress(self.current_epoch / max(self.config.epochs - 1, 1))
        self.step.reset_losses()
        self.validation_scores = {}
        # A fixed interval would skip the last epoch.
        is_due = is_validation_epoch(self.config, self.current_epoch + 1)
        self.trainer.check_val_every_n_epoch = 1 if is_due else self.config.epochs + 1

    def training_step(self, block: BatchBlock, block_index: int) -> None:
        runner = self.graph_runner if self.uses_graphs else None
        updates = [
            self.schedule.advance_step(self.current_epoch, block.first_step + step) for step in range(len(block.order))
        ]
        capacities = runner.measure_block(block) if runner else []
        self.wait_for_losses()  # the device ran the previous block while the host prepared this one
        pixels = [group.render_pixels(self.hardware.device, self.data.renderer) for group in block.groups]
        if runner:
            try:
                replays = runner.load_block(block, pixels, capacities, updates)
            except CaptureError as error:
                self.uses_graphs = False
                self._report_eager_fallback(error)
            else:
                with release_host():
                    for replay in replays:
                        replay()
                return
        call_eagerly(self.hardware.device, self._run_eagerly, block, pixels, updates)

    def _run_eagerly(
        self, block: BatchBlock, pixels: Sequence[Tensor], updates: Sequence[Hyperparameters[float] | None]
    ) -> None:
        device, gradients = self.hardware.device, self.step.flat.gradients
        for (group_index, batch_index), values in zip(block.order, updates):
            group = block.groups[group_index]
            targets = group.get_targets(batch_index).to(device)
            self.step.accumulate_gradients(pixels[group_index][batch_index], targets, group.global_batch_size)
            self._check_losses()
            if self.hardware.rank_count > 1:  # also before an update is due, so that rank 0's checkpoint has them all
                gradients.copy_(self.trainer.strategy.reduce(gradients))
            if values:
                self.step.apply_update(torch.tensor(values, device=device))

    def wait_for_losses(self) -> dict[str, float]:
        """Wait for the queued steps. Returns each loss term's sum over the epoch so far."""
        stream = torch.cuda.current_stream() if self.hardware.device.type == "cuda" else None
        with release_host():
            if stream:
                stream.synchronize()
        return self._check_losses()

    def _check_losses(self) -> dict[str, float]:
        sums, batch_count = self.step.read_losses()
        if non_finite := {name: value for name, value in sums.items() if not math.isfinite(value)}:
            raise TrainingError(
                f"the loss ({', '.join(non_finite)}) is {sum(non_finite.values())} at step "
                f"{self.schedule.epoch_starts[self.current_epoch] + batch_count}, in epoch {self.current_epoch + 1}; "
                "lower recipe.lr, or check the module that this row adds"
            )
        return sums

    def on_validation_model_eval(self) -> None:
        """The training detector keeps its mode, since a copy is validated."""

    def on_validation_epoch_start(self) -> None:
        self.wait_for_losses()
        self._start_evaluation(self._load_averaged_detector(self.current_epoch))

    def validation_step(self, batch: TileBatch, batch_index: int) -> None:
        arguments = self._inference_detectors[0], self.data.val_tiles, batch, self.metric.nms_config
        self.metric.update(call_eagerly(self.hardware.device, predict_tile_batch, *arguments))

    def on_validation_epoch_end(self) -> None:
        epoch = self.current_epoch + 1
        scores = {f"val/{name}": value for name, value in self._finish_evaluation().items()}
        self.log_dict(scores, logger=False)  # `HistoryCallback` sends the loggers one row for the epoch
        self.validation_scores = {name: value.item() for name, value in scores.items()}
        self.selector.add_evaluation(epoch, self.step.ema.detector, self.metric.evaluation)
        if self.selector.should_stop(epoch):
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        """Evaluate the weights to report, if training did not."""
        epoch = self.current_epoch  # the number of completed epochs
        if not self.validation_scores:  # a callback stopped the run between validations
            self.evaluate_detector(self._load_averaged_detector(epoch - 1))
            self.selector.add_evaluation(epoch, self.step.ema.detector, self.metric.evaluation)
        selected = self.selector.selected
        if selected and selected.evaluation is None:  # the best epoch came before the run was resumed
            self.step.ema.detector.load_state_dict(selected.state_dict)
            self.evaluate_detector(self.step.ema.detector)
            self.selector.selected = replace(selected, evaluation=self.metric.evaluation)

    def _load_averaged_detector(self, epoch: int) -> Detector:
        detector = self.step.ema.load_detector()
        batches = self.data.iterate_training_batches(epoch, self.config.recipe.norm_batches)
        call_eagerly(self.hardware.device, update_bn_stats, detector, batches)
        if self.hardware.rank_count > 1:  # each process has its own batch norm statistics
            for buffer in detector.buffers():
                torch.distributed.broadcast(buffer, 0)
        return detector

    def evaluate_detector(self, detector: Detector) -> None:
        self._start_evaluation(detector)
        for index, batch in enumerate(self.data.val_dataloader()):
            self.validation_step(batch, index)
        self._finish_evaluation()

    def _start_evaluation(self, detector: Detector) -> None:
        self._inference_detectors = [call_eagerly(self.hardware.device, detector.copy_for_inference)]

    def _finish_evaluation(self) -> dict[str, Tensor]:
        self._inference_detectors = []
        scores = self.metric.compute()
        self.metric.reset()
        return scores

    def close(self) -> None:
        """Destroy the graphs now: a later run may be given this run's stream."""
        if self.graph_runner:
            torch.cuda.current_stream().synchronize()
            self.graph_runner.capturer.close()
            self.graph_runner = None
