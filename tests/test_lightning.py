"""Lightning's conventions: distributed validation, loggers and callbacks."""

import csv
import json
import socket
from dataclasses import asdict, replace

import pytest
import torch
import wandb
from support import TRAIN, build_module, compose_spec, read_wandb_records, run_command, train_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nadirlab.config.identity import get_identity_config
from nadirlab.errors import ConfigError
from nadirlab.evaluation.detection_metric import DetectionMetric
from nadirlab.evaluation.tile_batches import predict_tiles
from nadirlab.runs.storage import load_record
from nadirlab.training import callbacks, wandb_run
from nadirlab.training.checkpoint import load_checkpoint
from nadirlab.training.plugins import build_callbacks
from nadirlab.training.preflight import Preflight
from nadirlab.training.trainer import fit_module

USER_CALLBACK = """
import json, lightning

class RecordTiles(lightning.Callback):
    def __init__(self, prefix):
        self.prefix, self.indices = prefix, []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.indices += batch.indices

    def on_train_epoch_end(self, trainer, module):
        module.log("user/epoch_squared", float((trainer.current_epoch + 1) ** 2))

    def on_train_end(self, trainer, module):
        with open(f"{self.prefix}{trainer.global_rank}.json", "w") as file:
            json.dump([self.indices, trainer.callback_metrics["val/map50"].item()], file)
"""


def read_curves(run_directory):
    return list(csv.DictReader((run_directory / "curves.csv").read_text().splitlines()))


def test_ddp_validation_with_a_user_callback_and_loggers(learned, quick, tmp_path):
    (tmp_path / "options/callbacks").mkdir(parents=True)
    (tmp_path / "options/recording.py").write_text(USER_CALLBACK)
    (tmp_path / "options/callbacks/record.yaml").write_text("record: {_target_: recording.RecordTiles, prefix: rank}")
    overrides = [*quick, "model=yolov8n", "model.widths=[16,16,16,16,16]", "model.depths=[1,1,1,1]", "epochs=2"]
    overrides += [f"weights={learned[1]}", "data.tile=128", "data.overlap=32", "recipe.norm_batches=0", "batch=10"]
    overrides += ["precision=32-true"]
    plugins = ["--config-dir", "options", *overrides, "devices=2", "callbacks=record", "logger=[tensorboard,csv]"]
    run_command(TRAIN, *plugins, cwd=tmp_path)
    (run_directory,) = tmp_path.glob("results/tiny/runs/*")
    metrics = load_record(run_directory).metrics

    job = Preflight().prepare_job(compose_spec(*overrides))
    (first_indices, first_map50), (second_indices, second_map50) = (
        json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)
    )
    assert sorted(first_indices + second_indices) == list(range(len(job.val)))
    assert set(job.val.image_indices[first_indices]) & set(job.val.image_indices[second_indices])
    assert first_map50 == second_map50 == pytest.approx(metrics.map50)

    metric = DetectionMetric(job.spec.config, job.val, job.dataset.classes)
    detector = load_checkpoint(run_directory / "model.ckpt").detector.copy_for_inference()
    metric.update(dict(enumerate(predict_tiles(detector, job.val, 5, "coco", metric.nms_config))))
    metric.compute()
    assert metrics.map50 > 0.01
    single_process = replace(metric.evaluation.metrics, per_class=None)
    assert asdict(replace(metrics, per_class=None)) == pytest.approx(asdict(single_process), abs=1e-6)

    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("user/epoch_squared")] == [(1, 1), (2, 4)]
    assert [(event.step, event.value) for event in events.Scalars("val/map")] == [(2, pytest.approx(metrics.map))]
    rows = csv.DictReader((run_directory / "csv/metrics.csv").read_text().splitlines())
    assert [row["loss/box"] for row in rows] == [row["loss/box"] for row in read_curves(run_directory)]
    assert not (tmp_path / "results/tiny/wandb").exists()


def test_early_stopping_counts_validations(quick, tmp_path):
    stopping = ["callbacks=early_stopping", "callbacks.early_stopping.patience=1"]
    stopping += ["callbacks.early_stopping.min_delta=2"]
    record, run_directory = train_run(tmp_path, *quick, "imgsz=64", "epochs=9", "val_interval=2", *stopping)
    assert (record.training.epochs, record.training.reported_epoch) == (4, 4)
    assert [bool(row["val/map"]) for row in read_curves(run_directory)] == [False, True, False, True]


def test_run_stopped_between_validations_is_evaluated_and_prints_progress(tiny, capsys, monkeypatch):
    class StopAfterFirstEpoch(callbacks.HistoryCallback):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            trainer.should_stop = True

    monkeypatch.setattr(callbacks, "PROGRESS_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("nadirlab.data.datasets.batch_dataset.MAX_BLOCK_STEPS", 1)
    module, history = build_module(tiny, "imgsz=64", "batch=2", "epochs=9"), StopAfterFirstEpoch()
    fit_module(module, [history, callbacks.ProgressCallback(history, "")])
    selected = module.selector.selected
    assert selected.epoch == 1 and len(selected.evaluation.predictions) == 3
    torch.testing.assert_close(selected.state_dict, module.step.ema.detector.state_dict())
    assert "epoch 1/9  step 2/3  loss" in capsys.readouterr().out


def test_only_plugins_that_can_change_a_run_are_part_of_its_identity():
    def get_identity(*overrides):
        return get_identity_config(compose_spec(*overrides).config)

    assert get_identity() == get_identity("logger=csv") == get_identity("val_interval=3")
    assert get_identity() != get_identity("callbacks=early_stopping")
    assert get_identity("recipe.select=best") != get_identity("recipe.select=best", "val_interval=3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{_target_:lightning.pytorch.callbacks.ModelCheckpoint}", "recipe.select=best"),
        ("{_target_:lightning.pytorch.callbacks.EarlyStopping,monitr:x}", "callbacks.mine: .*monitr"),
        ("{_target_:torch.nn.ReLU}", "not a subclass"),
        ("{patience:1}", "needs a _target_"),
    ],
)
def test_unusable_callback_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        build_callbacks(compose_spec(f"+callbacks.mine={options}").config)


def test_wandb_replaces_a_deleted_id_omits_the_hostname_and_never_raises(tmp_path, monkeypatch, capsys):
    init = wandb.init

    def refuse_deleted_id(mode, id, **options):
        if id == "deleted":
            raise wandb.errors.CommError("run deleted was previously created and deleted; try a new run id")
        return init(**options | {"mode": "offline", "id": id, "resume": None})

    config = compose_spec("wandb.mode=online").config.wandb
    monkeypatch.setattr(wandb_run, "is_logged_in", lambda: True)
    monkeypatch.setattr(wandb, "init", refuse_deleted_id)
    with wandb_run.open_wandb_run(tmp_path, config, "deleted") as run:
        assert run.id != "deleted"
    (log_path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    hosts = {message.run.host for message in read_wandb_records(log_path) if message.HasField("run")}
    assert hosts and socket.gethostname() not in hosts
    assert "offline" not in capsys.readouterr().out
    monkeypatch.setattr(wandb, "init", lambda **options: 1 / 0)
    with wandb_run.open_wandb_run(tmp_path, config, None) as run:
        assert run is None
    assert "W&B failed" in capsys.readouterr().err
