"""The rounds of `seed=auto`, with generated scores in place of training."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, get_composer, parse_markdown_table, run_cli
from sweep_support import SMALL_MODEL, run_tasks_inline

import nadirlab
from nadirlab.errors import ConfigError
from nadirlab.runs.storage import load_study, save_record
from nadirlab.sweeps.auto_seed import train_until_resolved
from nadirlab.sweeps.results import RunResult, SweepResult

GAINS = {"none": 0, "se": 0.1, "ema": 0.02, "cbam": 0}  # the noise has a standard deviation of 0.01


class SimulatedStudy:
    def __init__(self, directory, failing_run=None):
        self.directory, self.failing_run, self.trained = directory, failing_run, []
        (self.template,), _ = load_study(ROOT / "tests/released/format2")

    def train_round(self, specs):
        runs = []
        for spec in specs:
            option, seed = spec.choices["attention"], spec.config.seed
            if (option, seed) == self.failing_run:
                continue
            score = 0.5 + GAINS[option] + np.random.default_rng([seed, *option.encode()]).normal(0, 0.01)
            record = replace(
                self.template,
                seed=seed,
                choices=spec.choices,
                changes={},
                config=spec.config,
                metrics=replace(self.template.metrics, map=score),
                training=replace(self.template.training, seconds=3600),
                fingerprints=replace(self.template.fingerprints, config=option),
            )
            run_directory = self.directory / f"runs/{option}-seed{seed}-0"
            if not run_directory.exists():
                run_directory.mkdir(parents=True)
                save_record(record, run_directory)
                self.trained.append(option)
            runs.append(RunResult(run_directory, spec.label, record))
        return SweepResult(runs, [], [self.directory])

    def run_sweep(self, *overrides):
        """Returns each row's number of runs so far."""
        specs = get_composer().compose_runs([f"attention={','.join(GAINS)}", "seed=auto", *overrides])
        train_until_resolved(specs, self.train_round)
        return dict(Counter(self.trained))


def test_resolved_rows_stop_and_a_raised_budget_continues_the_same_test(tmp_path, capsys):
    counts = SimulatedStudy(tmp_path / "direct").run_sweep("max_seeds=30")
    assert counts["se"] == 3 < counts["ema"] < counts["cbam"] == counts["none"] == 30
    assert "raise max_seeds" in capsys.readouterr().out
    staged = SimulatedStudy(tmp_path / "staged")
    assert staged.run_sweep("max_seeds=4") == {"none": 4, "se": 3, "ema": 4, "cbam": 4}
    assert staged.run_sweep("max_seeds=30") == staged.run_sweep("max_seeds=30") == counts
    tables = []
    for name in ("direct", "staged"):
        run_cli(capsys, "report", "--tables", tmp_path / name)
        tables.append((tmp_path / name / "verdicts.md").read_text(encoding="utf-8").partition("\n")[2])
    assert tables[0] == tables[1] and "interim analyses" in tables[0]
    verdicts = {row["Method"]: row["Verdict"] for row in parse_markdown_table(tables[0])}
    assert verdicts == {"+ Backbone SE": "better", "+ EMA": "better", "+ CBAM": "unresolved"}


def test_round_that_exceeds_the_time_budget_does_not_start(tmp_path, capsys):
    assert SimulatedStudy(tmp_path).run_sweep("max_hours=4") == {"none": 4, "se": 3, "ema": 4, "cbam": 4}
    assert "needs about 6 h" in capsys.readouterr().out


def test_row_with_a_failed_run_stops(tmp_path):
    counts = SimulatedStudy(tmp_path, failing_run=("cbam", 3)).run_sweep("max_seeds=6")
    assert counts == {"none": 6, "se": 3, "ema": 6, "cbam": 3}


@pytest.mark.parametrize(
    ("overrides", "message"), [(["seed=auto", "max_seeds=7"], "3, 4, 6, 8"), (["max_seeds=6"], "without seed=auto")]
)
def test_invalid_budget_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        nadirlab.train(*overrides)


def test_real_sweep_reuses_earlier_seeds_and_stores_its_margin(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    overrides = [*quick, *SMALL_MODEL, "imgsz=64", "logger=none", "loss=ciou,giou"]
    with run_tasks_inline():
        nadirlab.train(*overrides)
        result = nadirlab.train(*overrides, seed="auto", margin=100)
    assert capsys.readouterr().out.count("already finished") == 2
    assert [(run.record.seed, run.record.config.sequential) for run in result.runs] == [
        (0, True),
        (1, True),
        (2, True),
    ] * 2
    assert "±100 points" in (result.study_directory / "verdicts.md").read_text(encoding="utf-8")
