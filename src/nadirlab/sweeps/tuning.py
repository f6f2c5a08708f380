"""`hydra/sweeper=optuna`: gives each row the same number of trials, on scenes held out from the training split.

It keeps no state. A repeated command asks the same trials, and reads their scores from the finished runs.
"""

import csv
import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nadirlab.config.composition import Composer, RunSpec
from nadirlab.config.schema import TuningSummary
from nadirlab.errors import ConfigError, OutputExistsError, TrainingError
from nadirlab.outputs import OutputGuard
from nadirlab.runs.layout import TRACEBACK_FILE
from nadirlab.runs.records import FinishedRun
from nadirlab.serialization import compute_digest
from nadirlab.sweeps.run_request import RunRequest
from nadirlab.sweeps.trial_search import Trial, TrialSearch

if TYPE_CHECKING:
    from nadirlab.sweeps.sweep import Sweep

TRIAL_SEED = 1000  # not one of the usual seeds, so that no reported run shares the luck of the best trial
TRIAL_STUDY_SUFFIX = "-trials"


@dataclass(frozen=True, eq=False)
class _TunedRow:
    spec: RunSpec  # of any seed
    label: str
    search: TrialSearch
    trials_path: Path  # the CSV file, in the trials' study


def tune_rows(specs: Sequence[RunSpec], sweep: "Sweep", overwrite: bool) -> tuple[list[RunSpec], list[Path]]:
    """Returns `specs` with each row's best values, and the trial directories of the rows whose trials all failed."""
    composer = Composer(next(map(str, specs[0].module_directories[1:]), None))
    rows: dict[str, _TunedRow] = {}
    requests, _ = sweep.prepare_requests(specs)
    for request in requests:
        if (row_key := _get_row_key(request.spec)) not in rows:
            rows[row_key] = _create_row(request)

    while trials := [(row, trial) for row in rows.values() for trial in row.search.ask_round()]:
        _train_trials(trials, composer, sweep)
        for row, trial in trials:
            row.search.tell_score(trial)

    failed_directories = []
    for row in rows.values():
        _save_trials(row, overwrite)
        _print_best_trial(row)
        if row.search.best_trial is None:
            failed_directories += [trial.run_directory for trial in row.search.trials if trial.run_directory]
    tuned_specs = []
    for spec in specs:
        row = rows[_get_row_key(spec)]
        if best_trial := row.search.best_trial:
            tuned_spec = composer.apply_overrides(spec, best_trial.overrides)
            tuned_specs.append(replace(tuned_spec, config=replace(tuned_spec.config, tuning=_summarize_tuning(row))))
    if not tuned_specs:
        raise TrainingError(f"every trial failed; see {failed_directories[0] / TRACEBACK_FILE}")
    return tuned_specs, failed_directories


def _get_row_key(spec: RunSpec) -> str:
    return compute_digest(replace(spec.config, seed=0))


def _create_row(request: RunRequest) -> _TunedRow:
    spec, study_directory = request.spec, request.study_directory
    assert spec.tuning is not None
    label = " ".join(word for word in spec.label.split(" ") if not word.startswith("seed="))
    row_name = request.record.name.partition(f"-seed{spec.config.seed}-")[0]
    file_name = f"{row_name}-{compute_digest(request.record.fingerprints, spec.tuning)[:8]}.csv"
    trials_directory = study_directory.with_name(study_directory.name + TRIAL_STUDY_SUFFIX)
    return _TunedRow(spec, label, TrialSearch(spec.tuning), trials_directory / file_name)


def _compose_trial(row: _TunedRow, trial: Trial, composer: Composer) -> RunSpec:
    spec = composer.apply_overrides(row.spec, [*trial.overrides, "data.split=holdout", f"seed={TRIAL_SEED}"])
    config = replace(spec.config, study=row.trials_path.parent.name, baseline=None, sequential=False, extendable=False)
    label = " ".join(filter(None, [row.label, f"trial {trial.number}:", *trial.overrides]))
    return replace(spec, config=config, label=label)


def _train_trials(trials: Sequence[tuple[_TunedRow, Trial]], composer: Composer, sweep: "Sweep") -> None:
    """Sets each trial's score or error."""
    specs = [_compose_trial(row, trial, composer) for row, trial in trials]
    accepted_trials, accepted_specs = [], []
    for (row, trial), spec in zip(trials, specs):
        try:
            sweep.prepare_requests([spec])
        except ConfigError as error:
            trial.error = str(error)
            if trial is row.search.trials[-1] and all(map(_is_refused, row.search.trials)):
                raise  # no value of this row has been valid
            print(f"{spec.label}\n  REFUSED: {error}", file=sys.stderr, flush=True)
        else:
            accepted_trials.append((row, trial))
            accepted_specs.append(spec)
    requests = sweep.train_unpublished(accepted_specs) if accepted_specs else []
    for (row, trial), request in zip(accepted_trials, requests):
        record = request.load_saved_record() or request.record
        trial.run_directory, trial.error = request.run_directory.absolute(), record.error
        if isinstance(record, FinishedRun):
            trial.score = getattr(record.metrics, row.search.config.sweeper.metric)


def _is_refused(trial: Trial) -> bool:
    return trial.error is not None and trial.run_directory is None


def _summarize_tuning(row: _TunedRow) -> TuningSummary:
    config = row.search.config
    return TuningSummary(
        space={key.lstrip("+"): domain.expression for key, domain in config.space.items()},
        trial_count=config.sweeper.n_trials,
        metric=config.sweeper.metric,
        trials_file=f"{row.trials_path.parent.name}/{row.trials_path.name}",
    )


def _save_trials(row: _TunedRow, overwrite: bool) -> None:
    search, text = row.search, io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    keys = [key.lstrip("+") for key in search.config.space]
    writer.writerow(["trial", *keys, search.config.sweeper.metric, "best", "run", "error"])
    for trial in search.trials:
        run_name = trial.run_directory.name if trial.run_directory else None
        is_best = trial is search.best_trial
        writer.writerow([trial.number, *trial.values.values(), trial.score, is_best, run_name, trial.error])
    try:
        OutputGuard(overwrite, root=row.trials_path.parent).write_text(row.trials_path, text.getvalue())
    except OutputExistsError:
        print(f"{row.trials_path} was edited, so it is kept; --overwrite replaces it", file=sys.stderr, flush=True)


def _print_best_trial(row: _TunedRow) -> None:
    trials, best_trial = row.search.trials, row.search.best_trial
    if best_trial is None:
        outcome = f"all {len(trials)} trials failed, so the row is not trained"
    else:
        outcome = f"{' '.join(best_trial.overrides)} (trial {best_trial.number} of {len(trials)})"
        if best_trial.score == 0:
            outcome += ", but no trial scored above 0, so the choice is arbitrary"
    print(f"Tuned {row.label or 'the run'}: {outcome}; see {row.trials_path}", flush=True)
