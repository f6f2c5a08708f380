"""A run with more epochs continues from a shorter run's state, if that gives the same run."""

import shutil
from dataclasses import replace

import pytest
from support import assert_same_runs, build_module, compose_spec, train_run
from sweep_support import SMALL_MODEL, use_one_thread

from nadirlab.runs.storage import load_record, save_record
from nadirlab.sweeps import planning, tasks
from nadirlab.training.extension import count_shared_epochs, find_extension_source
from nadirlab.training.hardware import choose_hardware
from nadirlab.training.module import DetectionModule
from nadirlab.training.preflight import Preflight
from nadirlab.training.step import TrainingStep
from nadirlab.training.trainer import fit_module

# The warmup outlasts the shared epochs, and a gradient is pending after them.
SGD_RECIPE = ["recipe=yolov5", "recipe.hold=0.5", "recipe.warmup_epochs=0", "recipe.warmup_steps=4"]
SGD_RECIPE += ["recipe.nominal_batch=16", "recipe.whole_share=0.25"]


@pytest.fixture(scope="module")
def options(quick):
    with use_one_thread():
        yield [*quick, *SMALL_MODEL, "imgsz=64", "workers=0"]


@pytest.fixture(scope="module")
def short_run(options, tmp_path_factory):
    """The directory of a run of 4 epochs, with a state after epoch 2."""
    return train_run(tmp_path_factory.mktemp("short"), *options, "epochs=4", "val_interval=2", "study=short")[1]


@pytest.fixture(scope="module")
def preflight():
    return Preflight()


def find_source(preflight, run_directory, *overrides):
    job = preflight.prepare_job(compose_spec(*overrides, f"results_dir={run_directory.parents[2]}"))
    return find_extension_source(job, choose_hardware("cpu", "auto", 0))


def assert_extension_equals_scratch(results_directory, overrides, expected_step_counts):
    """`results_directory` has the shorter run. The counts are those of the run from scratch and the extended one."""
    scratch_directory, step_counts = results_directory / "scratch", []
    accumulate_gradients = TrainingStep.accumulate_gradients

    def count_step(*arguments):
        step_counts[-1] += 1
        accumulate_gradients(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingStep, "accumulate_gradients", count_step)
        for directory in (scratch_directory, results_directory):
            step_counts.append(0)
            train_run(directory, *overrides, "study=long")
    assert_same_runs(results_directory / "long", scratch_directory / "long")
    assert step_counts == expected_step_counts


def test_extension_is_identical_after_other_validation_epochs(options, short_run, tmp_path):
    shutil.copytree(short_run, tmp_path / "short/runs/renamed")
    assert_extension_equals_scratch(tmp_path, [*options, "epochs=6", "val_interval=6"], [12, 8])


def test_extension_is_identical_with_accumulation_and_best_epoch(options, tmp_path):
    train_run(tmp_path, *options, *SGD_RECIPE, "epochs=2")
    assert_extension_equals_scratch(tmp_path, [*options, *SGD_RECIPE, "epochs=4"], [8, 6])


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ("epochs=10", 5),
        ("epochs=10 recipe.optimizer=sgd", 6),  # its learning rate changes only between epochs
        ("epochs=10 recipe.whole_share=0.7", 3),
        ("epochs=10 recipe.no_flip_share=0.8", 2),
        ("epochs=10 recipe.final_lr=1", 9),
        ("epochs=10 recipe.optimizer=sgd recipe.hold=0", 0),
        ("epochs=10 callbacks=early_stopping", 0),
    ],
)
def test_shared_epochs_end_before_the_schedules_differ(tiny, options, overrides, expected_count):
    assert count_shared_epochs(build_module(tiny, *options, *overrides.split())) == expected_count


@pytest.mark.parametrize("override", ["seed=1", "recipe.lr=0.004", "data.split=holdout"])
def test_other_runs_are_not_extended(options, preflight, short_run, override):
    assert find_source(preflight, short_run, *options, "epochs=6", override) is None


def test_state_is_not_used_if_the_result_would_differ(options, preflight, short_run, tmp_path):
    run_directory = shutil.copytree(short_run, tmp_path / "short/runs/renamed")

    def find_obstacle(*overrides):
        return find_source(preflight, run_directory, *options, "epochs=6", *overrides).obstacle

    assert find_obstacle() is None
    assert find_obstacle("val_interval=1") == "it was not validated after epoch 1; val_interval=2 would allow it"
    record = load_record(run_directory)
    save_record(replace(record, environment=replace(record.environment, threads=7)), run_directory)
    assert find_obstacle() == "its thread count was 7, not 1"
    (run_directory / "extend.ckpt").write_bytes((short_run / "extend.ckpt").read_bytes()[:1000])
    assert find_obstacle() == "its extend.ckpt is damaged"


def test_state_takes_three_times_the_size_of_the_weights(short_run):
    assert (short_run / "extend.ckpt").stat().st_size < 3 * (short_run / "model.ckpt").stat().st_size


def test_plan_subtracts_the_shared_epochs(options, short_run, monkeypatch):
    monkeypatch.setattr(tasks, "estimate_durations", lambda specs: [60.0] * len(specs))
    overrides = [*options, "epochs=6", f"results_dir={short_run.parents[2]}"]
    plans = planning.plan_runs([compose_spec(*overrides, f"seed={seed}") for seed in (0, 1)])
    assert [plan.work.seconds for plan in plans] == [40, 60]


class ProgressRecordingModule(DetectionModule):
    def training_step(self, block, block_index):
        self.weights.append(self.detector.head.one_to_many_weight.item())


def test_loss_schedule_advances_each_epoch_and_prevents_extension(tiny):
    module = build_module(tiny, "model=yolo26n", "imgsz=64", "epochs=3", module_type=ProgressRecordingModule)
    assert count_shared_epochs(module) == 0
    module.weights = []
    fit_module(module)
    assert module.weights == pytest.approx([0.8, 0.45, 0.1])
