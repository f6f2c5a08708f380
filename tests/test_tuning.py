"""`hydra/sweeper=optuna`: the search space, the held-out split, and the trials of a sweep."""

import csv
import math
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, get_composer
from sweep_support import SMALL_MODEL, run_tasks_inline, skip_latency

import nadirlab
from nadirlab.config.composition import Composer
from nadirlab.data.annotations.reader import read_dataset
from nadirlab.errors import ConfigError, TrainingError
from nadirlab.report.comparison_plan import plan_comparison_families
from nadirlab.report.study import read_study
from nadirlab.runs.storage import load_study
from nadirlab.runs.training_images import load_training_image_hashes
from nadirlab.sweeps.job_runner import JobRunner
from nadirlab.sweeps.planning import plan_runs
from nadirlab.sweeps.results import SweepError
from nadirlab.sweeps.trial_search import TrialSearch
from nadirlab.training import run as run_module

OPTUNA = "hydra/sweeper=optuna"
LR_EXPRESSION = "tag(log,interval(0.001,0.03))"
LR_SPACE = f"recipe.lr={LR_EXPRESSION}"


def compose_tuning(*overrides):
    return get_composer().compose_runs([OPTUNA, *overrides])[0].tuning


def run_search(tuning, compute_score):
    search = TrialSearch(tuning)
    while trials := search.ask_round():
        for trial in trials:
            trial.score = compute_score(trial.values)
            search.tell_score(trial)
    return search


def compute_lr_score(values):
    """The maximum is at 0.003, and rates above 0.01 diverge."""
    rate = float(values["recipe.lr"])
    return None if rate > 0.01 else math.exp(-abs(math.log(rate / 0.003)))


def get_image_hashes(samples):
    return {sample.metadata.digest for sample in samples}


def test_lists_make_rows_and_other_sweeps_are_searched():
    space = [LR_SPACE, "batch=range(8,40,8)", "recipe.optimizer=choice(muon,sgd)", "epochs=int(interval(2,4))"]
    specs = get_composer().compose_runs(
        [OPTUNA, "hydra/sweeper/sampler=random", "imgsz=64,96", "seed=range(2)", *space]
    )
    assert [spec.label for spec in specs] == [f"imgsz={size} seed={seed}" for size in (64, 96) for seed in (0, 1)]
    trials = run_search(specs[0].tuning, lambda values: 0).trials
    values = {key: {trial.values[key] for trial in trials} for key in trials[0].values}
    assert all(0.001 <= float(rate) < 0.03 and len(rate.lstrip("0.")) <= 4 for rate in values.pop("recipe.lr"))
    assert values == {"batch": {"8", "16", "24", "32"}, "recipe.optimizer": {"muon", "sgd"}, "epochs": {"2", "3", "4"}}


def test_documented_sweeper_file_defines_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    (tmp_path / "hydra/sweeper").mkdir(parents=True)
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/tuning.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "hydra/sweeper/rates.yaml").write_text(text)
    (spec,) = Composer(str(tmp_path)).compose_runs(["hydra/sweeper=rates", "recipe.weight_decay=0.02"])
    assert (spec.tuning.sweeper.n_trials, list(spec.tuning.space)) == (12, ["recipe.lr"])
    assert spec.config.recipe.weight_decay == 0.02


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("neck=none,se", "nothing to search"),
        ("neck=choice(none,se)", "write neck=A,B"),
        ("data.overlap=range(10,50)", "cannot be tuned"),
        ("recipe.lr=tag(log,interval(0,1))", "above 0"),
        ("recipe.lr=tag(ln,interval(0.1,1))", "the only tag is log"),
        ("recipe.momentum=interval(0.5,1.2)", "from 0 to under 1"),
        (f"{LR_SPACE} hydra.sweeper.n_trials=0", "at least 1"),
        (f"{LR_SPACE} hydra.sweeper.direction=minimize", "must be maximize"),
        (f"{LR_SPACE} hydra.sweeper.sampler.seed=null", "must be an integer"),
        (f"{LR_SPACE} +hydra.sweeper.storage=study.db", "storage is not supported"),
    ],
)
def test_invalid_search_is_refused(overrides, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        compose_tuning(*overrides.split())


def test_plan_refuses_a_search():
    with pytest.raises(ConfigError, match="plan cannot know"):
        plan_runs(get_composer().compose_runs([OPTUNA, LR_SPACE]))


def test_more_trials_continue_the_search_and_avoid_failures():
    short_search, long_search = (
        run_search(compose_tuning(LR_SPACE, f"hydra.sweeper.n_trials={count}"), compute_lr_score) for count in (13, 40)
    )
    assert (len(short_search.trials), len(long_search.trials)) == (13, 40)
    assert long_search.trials[:13] == short_search.trials
    assert float(long_search.best_trial.values["recipe.lr"]) == pytest.approx(0.003, rel=0.1)
    assert sum(trial.score is None for trial in long_search.trials[10:]) <= 5  # random sampling fails 10 times in 30


def test_holdout_splits_the_training_images_by_scene(tiny, tmp_path):
    root = shutil.copytree(tiny, tmp_path / "data")
    for path in [path for path in root.rglob("*.*") if "train" in path.relative_to(root).parts]:
        index = int(re.findall(r"\d+", path.stem)[-1])
        path.rename(path.with_stem(f"scene{index % 3}_tile_{index}"))
    full, holdout = read_dataset(root), read_dataset(root, split="holdout")
    assert get_image_hashes(holdout.train) | get_image_hashes(holdout.val) == get_image_hashes(full.train)
    train_scenes, val_scenes = ({sample.path.stem[:6] for sample in samples} for samples in holdout.splits.values())
    assert (len(train_scenes), len(val_scenes), train_scenes & val_scenes) == (2, 1, set())


@pytest.fixture
def options(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with run_tasks_inline(), skip_latency(tmp_path):
        yield [*quick, *SMALL_MODEL, "imgsz=64", "workers=0", "logger=none", OPTUNA]


def test_rows_are_trained_with_their_best_trials(options, tiny, monkeypatch):
    best_rates = {"none": 0.001, "se": 0.03}
    trained_specs = []
    run_job, finish_run = run_module.run_job, JobRunner._finish_run

    def record_job(job, *arguments):
        trained_specs.append(job.spec)
        run_job(job, *arguments)

    def finish_with_score(runner, request):
        """Two steps detect nothing, so the score is replaced by one that depends on the row and the rate."""
        outcome, path = finish_run(runner, request), request.run_directory / "run.json"
        score = 1 - abs(request.spec.config.recipe.lr - best_rates[request.spec.choices["neck"]])
        path.write_text(re.sub(r'"map": [^,]+', f'"map": {score}', path.read_text()))
        return outcome

    monkeypatch.setattr(run_module, "run_job", record_job)
    monkeypatch.setattr(JobRunner, "_finish_run", finish_with_score)
    overrides = [*options, LR_SPACE, "neck=none,se", "baseline={neck:none}"]
    nadirlab.train(*overrides, "hydra.sweeper.n_trials=1")
    result = nadirlab.train(*overrides, "hydra.sweeper.n_trials=2")

    # The first trials are reused, and so is the final run of the row whose best trial is still the first.
    assert [spec.config.data.split for spec in trained_specs] == ["holdout"] * 2 + ["val"] * 2 + ["holdout"] * 2 + [
        "val"
    ]
    trials, _ = load_study(Path("results/tiny-trials"))
    rates = sorted({trial.config.recipe.lr for trial in trials})
    assert len(trials) == 4 and [run.record.config.recipe.lr for run in result.runs] == rates
    full, holdout = read_dataset(tiny), read_dataset(tiny, split="holdout")
    for trial in trials:
        assert trial.data.scored == holdout.fingerprints["val"]
        assert load_training_image_hashes(Path("results/tiny-trials/runs", trial.name)) == get_image_hashes(
            holdout.train
        )
    for run in result.runs:
        assert run.record.data.scored == full.fingerprints["val"]
        assert load_training_image_hashes(run.directory) == get_image_hashes(full.train)
        tuning = run.record.config.tuning
        assert (tuning.space, tuning.trial_count) == ({"recipe.lr": LR_EXPRESSION}, 2)
        rows = list(csv.DictReader(Path("results", tuning.trials_file).read_text().splitlines()))
        assert [float(row["recipe.lr"]) for row in rows if row["best"] == "True"] == [run.record.config.recipe.lr]
    assert result.study_directory.name == "tiny" and len(load_study(result.study_directory)[0]) == 3
    (section,) = read_study(result.study_directory).sections
    pairs = [pair for family in plan_comparison_families(section) for pair in family]
    assert tuple(run.directory.name for run in result.runs) in [
        (control.first_run.name, row.first_run.name) for control, row in pairs
    ]


def test_failed_trials_fail_only_a_row_without_a_finished_trial(options, monkeypatch):
    run_job = run_module.run_job

    def run_or_fail(job, *arguments):
        if job.spec.choices["neck"] == "se" or job.spec.config.recipe.clip == 1:
            raise TrainingError("the loss is nan")
        run_job(job, *arguments)

    monkeypatch.setattr(run_module, "run_job", run_or_fail)
    search = ["recipe.clip=choice(1,2)", "hydra.sweeper.n_trials=2", "hydra.sweeper.sampler.seed=10"]
    with pytest.raises(SweepError) as error:
        nadirlab.train(*options, *search, "neck=none,se")
    (run,) = error.value.result.runs
    assert (run.label, run.record.config.recipe.clip) == ("neck=none", 2)
    assert "the loss is nan" in Path("results", run.record.config.tuning.trials_file).read_text()
    assert all("neck_se" in directory.name for directory in error.value.result.failed_directories)
