"""Trains one run, and saves its checkpoint, predictions and record."""

import copy
import gc
from contextlib import ExitStack, closing
from dataclasses import replace

import lightning

from nadirlab.evaluation.analysis import analyze_run
from nadirlab.evaluation.complexity import compute_complexity
from nadirlab.evaluation.predictions import save_predictions
from nadirlab.models.detector import Detector
from nadirlab.models.weights.module_types import list_module_types
from nadirlab.runs.layout import CHECKPOINT_FILE, CURVES_FILE, EXTEND_FILE, PREDICTIONS_FILE, RESUME_FILE
from nadirlab.runs.measurements import Complexity
from nadirlab.runs.records import FinishedRun, RunRecord, TrainingSummary
from nadirlab.runs.storage import save_record
from nadirlab.runs.training_images import save_training_image_hashes
from nadirlab.serialization import compute_digest
from nadirlab.training.callbacks import HistoryCallback, ProgressCallback
from nadirlab.training.checkpoint import save_checkpoint
from nadirlab.training.concurrency import release_host
from nadirlab.training.data_module import DetectionDataModule
from nadirlab.training.extension import ExtensionCheckpoint, restore_shorter_run
from nadirlab.training.hardware import Hardware
from nadirlab.training.job import Job
from nadirlab.training.module import DetectionModule
from nadirlab.training.plugins import build_callbacks, build_loggers
from nadirlab.training.resume import ResumeCheckpoint
from nadirlab.training.trainer import fit_module
from nadirlab.training.visualization import AnnotatedImage, draw_batch, draw_predictions, select_annotated_images
from nadirlab.training.wandb_logger import RunLogger, log_detections, log_precision_recall
from nadirlab.training.wandb_run import log_run_summary, open_training_run, report_wandb_errors

_row_costs: dict[str, Complexity] = {}


def run_job(job: Job, record: RunRecord, hardware: Hardware, log_prefix: str = "") -> None:
    """Train or resume the run, and save `record` as finished. The caller records a failure."""
    try:
        _train_job(job, record, hardware, log_prefix)
    finally:
        gc.collect()  # the trainer and the module refer to each other, and hold the loader's workers


def _train_job(job: Job, record: RunRecord, hardware: Hardware, log_prefix: str) -> None:
    config, classes = job.spec.config, job.dataset.classes
    lightning.seed_everything(config.seed, verbose=False)
    module = DetectionModule(config, DetectionDataModule(config, classes, job.train, job.val, hardware), log_prefix)
    history = HistoryCallback(job.run_directory / CURVES_FILE)
    callbacks = [history, *build_callbacks(config)]
    resume = ResumeCheckpoint(job.run_directory / RESUME_FILE, callbacks)
    # In this order, so that a run that is killed between the two writes saves both when it resumes.
    checkpoints = [ExtensionCheckpoint(job.run_directory / EXTEND_FILE, module, history), resume]
    completed_epochs = resume.restore_state(module) or restore_shorter_run(job, module, history)
    if hardware.rank:
        return fit_module(module, [*callbacks, *checkpoints], completed_epochs=completed_epochs)

    with ExitStack() as stack:
        loggers, wandb_run = build_loggers(config, job.run_directory), None
        for logger in loggers:
            for row in history.rows:
                logger.log_metrics(row, int(row["epoch"]))
        if config.uses_wandb:
            wandb_run = stack.enter_context(open_training_run(record, job.study_directory, config.wandb, history.rows))
        if wandb_run is not None:
            loggers.insert(0, RunLogger(experiment=wandb_run))
            record = replace(record, wandb_id=wandb_run.id)
        record = _start_run(job, record, module, completed_epochs)
        with closing(ProgressCallback(history, log_prefix)) as progress:
            fit_module(module, [*callbacks, progress, *checkpoints], loggers, completed_epochs)
        # Saved first: the report can repeat the analysis, and W&B can hang on a bad connection.
        finished, images = _finish_run(job, record, module, history)
        with release_host():
            precisions = analyze_run(job.run_directory, finished)["precision"]
        if wandb_run is not None:
            with report_wandb_errors():
                log_run_summary(wandb_run, finished)
                log_precision_recall(wandb_run, classes, precisions)
                log_detections(wandb_run, classes, images)


def _start_run(job: Job, record: RunRecord, module: DetectionModule, completed_epochs: int) -> RunRecord:
    weight_import = module.weight_import
    if weight_import:
        print(f"  {module.log_prefix}{weight_import.describe()}", flush=True)
    if completed_epochs:
        print(f"  {module.log_prefix}resumed after epoch {completed_epochs}", flush=True)
    record = replace(
        record,
        environment=module.hardware.describe_environment(),
        weights=weight_import.summarize() if weight_import else None,
        cost=_count_row_costs(job, module.detector),
    )
    save_training_image_hashes(job.run_directory, (sample.metadata.digest for sample in job.dataset.train))
    save_record(record, job.run_directory)
    draw_batch(job.run_directory / "batch.jpg", module.data.batches, job.dataset.classes, _get_caption(record))
    return record


def _finish_run(
    job: Job, record: RunRecord, module: DetectionModule, history: HistoryCallback
) -> tuple[FinishedRun, list[AnnotatedImage]]:
    classes, directory, selected = job.dataset.classes, job.run_directory, module.selector.selected
    assert selected is not None and selected.evaluation is not None
    evaluation, tiles = selected.evaluation, job.train
    module_types = list_module_types(module.detector)
    save_checkpoint(
        directory / CHECKPOINT_FILE,
        selected.state_dict,
        record.config,
        classes,
        tiles.preprocessor,
        tiles.tiling,
        module_types,
    )
    save_predictions(directory / PREDICTIONS_FILE, module.metric.samples, evaluation.predictions)
    confidence = evaluation.metrics.confidence
    images = select_annotated_images(job.val, evaluation.tile_predictions, confidence)
    caption = f"{_get_caption(record)}: detections at confidence {confidence:.2f}"
    draw_predictions(directory / "predictions.jpg", images, classes, caption)
    training = TrainingSummary(
        epochs=len(history.rows),
        reported_epoch=selected.epoch,
        steps=module.schedule.update_count,
        cuda_graphs=module.uses_graphs,
        crop=module.data.batches.crop,
        seconds=history.rows[-1]["seconds"],
    )
    finished = FinishedRun(**vars(replace(record, status="finished", metrics=evaluation.metrics, training=training)))
    save_record(finished, directory)
    return finished, images


def _get_caption(record: RunRecord) -> str:
    return f"{record.data.name} (synthetic)" if record.data.synthetic else record.data.name


def _count_row_costs(job: Job, detector: Detector) -> Complexity:
    """Once for all seeds of a row."""
    key = compute_digest(job.fingerprints)
    if key not in _row_costs:
        _row_costs[key] = compute_complexity(copy.deepcopy(detector).cpu(), job.spec.config.imgsz, job.train.band_count)
    return _row_costs[key]
