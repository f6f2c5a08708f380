"""Starts a run from the state that a shorter run had at the end of its constant learning rate phase.

Up to that epoch, runs that differ only in `epochs` have the same batches and hyperparameters.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint

from nadirlab.config.schema import Config
from nadirlab.errors import DataError
from nadirlab.runs.layout import EXTEND_FILE
from nadirlab.runs.records import Environment, FinishedRun
from nadirlab.runs.storage import load_finished_run
from nadirlab.training.callbacks import HistoryCallback
from nadirlab.training.checkpoint import save_tensors
from nadirlab.training.concurrency import release_host
from nadirlab.training.fingerprint import compute_config_fingerprint
from nadirlab.training.hardware import Hardware
from nadirlab.training.job import Job
from nadirlab.training.module import DetectionModule
from nadirlab.training.resume import collect_training_state, load_training_state
from nadirlab.training.schedule import Schedule
from nadirlab.training.validation import is_validation_epoch


@dataclass(frozen=True)
class ExtensionSource:
    run_directory: Path
    completed_epochs: int
    obstacle: str | None  # why the result would differ from training from scratch


class ExtensionCheckpoint(Checkpoint):
    """Saves the state after the last epoch that every longer run has in common with this one."""

    def __init__(self, path: Path, module: DetectionModule, history: HistoryCallback) -> None:
        self.path, self.history = path, history
        self.epoch = count_shared_epochs(module) if module.config.extendable else 0

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        if trainer.current_epoch + 1 != self.epoch or trainer.should_stop or not trainer.is_global_zero:
            return
        state = collect_training_state(module, [self.history], self.epoch)
        if not module.schedule.pending_count:
            state["step"]["gradients"] = torch.zeros(())  # `copy_` broadcasts it
        with release_host():
            save_tensors(self.path, state)


def count_shared_epochs(module: DetectionModule) -> int:
    """The number of leading epochs that would be the same for any larger `epochs`."""
    config, recipe, step_counts = module.config, module.config.recipe, module.schedule.step_counts
    has_constant_phase = recipe.hold > 0 or recipe.final_lr == 1
    if config.callbacks or module.scheduled_modules or not has_constant_phase:  # a callback can read `max_epochs`
        return 0
    # The last epoch always ends with an optimizer step and a validation.
    max_count = config.epochs - 1
    if recipe.whole_share < 1:
        max_count = min(max_count, module.data.batches.first_whole_epoch)
    if recipe.no_flip_share < 1:
        max_count = min(max_count, module.data.batches.first_no_flip_epoch)
    # The warmup does not depend on `epochs`.
    schedule = Schedule(replace(recipe, warmup_epochs=0, warmup_steps=0), config.batch, step_counts)
    final_rates = (schedule.compute_hyperparameters(epoch, step_counts[epoch] - 1).lr for epoch in range(max_count))
    return sum(rate == recipe.lr for rate in final_rates)


def restore_shorter_run(job: Job, module: DetectionModule, history: HistoryCallback) -> int:
    """Load a shorter run's state, if that gives the same result. Returns the number of completed epochs."""
    hardware = module.hardware
    sources = [None if hardware.rank else find_extension_source(job, hardware)]
    if hardware.rank_count > 1:  # a shorter run could finish between the searches of two processes
        torch.distributed.broadcast_object_list(sources, 0, device=hardware.device)
    (source,) = sources
    if source is None:
        return 0
    if not hardware.rank:
        message = f"extending {source.run_directory}"
        print(f"  {module.log_prefix}{f'not {message}: {source.obstacle}' if source.obstacle else message}", flush=True)
    if source.obstacle:
        return 0
    load_training_state(torch.load(source.run_directory / EXTEND_FILE, "cpu", weights_only=True), module, [history])
    for index, row in enumerate(history.rows):
        if not is_validation_epoch(module.config, index + 1):
            history.rows[index] = {key: value for key, value in row.items() if not key.startswith("val/")}
    return source.completed_epochs


def find_extension_source(job: Job, hardware: Hardware) -> ExtensionSource | None:
    """The most advanced state without an obstacle, in any study; else one with an obstacle; else None."""
    sources = []
    for run_directory, run in _iterate_shorter_runs(job):
        try:
            state = torch.load(run_directory / EXTEND_FILE, "cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            sources.append(ExtensionSource(run_directory, 0, f"its {EXTEND_FILE} is damaged"))
            continue
        (history_state,) = state["callbacks"]
        obstacle = _describe_environment_change(run.environment, hardware)
        obstacle = obstacle or _describe_missing_validation(history_state["rows"], job.spec.config)
        sources.append(ExtensionSource(run_directory, state["completed_epochs"], obstacle))
    return max(sources, key=lambda source: (not source.obstacle, source.completed_epochs), default=None)


def _iterate_shorter_runs(job: Job) -> Iterator[tuple[Path, FinishedRun]]:
    """The finished runs that have a saved state and differ from `job` only by fewer epochs."""
    config = job.spec.config
    for path in sorted(job.study_directory.parent.glob(f"*/runs/*/{EXTEND_FILE}")):
        with suppress(DataError):  # an unfinished run, or an unreadable record
            run = load_finished_run(path.parent)
            if run.seed == config.seed and run.config.epochs < config.epochs:
                shorter_fingerprint = compute_config_fingerprint(replace(config, epochs=run.config.epochs))
                if run.fingerprints == replace(job.fingerprints, config=shorter_fingerprint):
                    yield path.parent, run


def _describe_environment_change(previous: Environment, hardware: Hardware) -> str | None:
    current = hardware.describe_environment()
    pairs: dict[str, tuple[object, object]] = {
        "device": (previous.device, current.device),
        "precision": (previous.precision, current.precision),
    }
    if hardware.device.type == "cpu":
        pairs["thread count"] = previous.threads, current.threads
    for package in sorted(current.versions.keys() - {"nadirlab", "python"}):  # the fingerprints cover nadirlab
        pairs[f"{package} version"] = previous.versions.get(package), current.versions[package]
    for name, (previous_value, current_value) in pairs.items():
        if previous_value != current_value:
            return f"its {name} was {previous_value}, not {current_value}"
    return None


def _describe_missing_validation(rows: Sequence[dict[str, float]], config: Config) -> str | None:
    validated_epochs = [epoch for epoch, row in enumerate(rows, 1) if "val/map" in row]
    for epoch in range(1, len(rows) + 1):
        if is_validation_epoch(config, epoch) and epoch not in validated_epochs:
            interval = min(validated_epochs, default=len(rows) + 1)
            return f"it was not validated after epoch {epoch}; val_interval={interval} would allow it"
    return None
