"""One row's search: an in-memory Optuna study, which asks the same trials whenever it is told the same scores."""

from dataclasses import dataclass
from pathlib import Path

import optuna
from hydra.utils import get_class
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from nadirlab.config.sweeper import Choices, Interval, TuningConfig
from nadirlab.errors import ConfigError

# Below any mAP. Optuna's samplers ignore a trial in the state FAIL, and so would sample near it again.
FAILED_SCORE = -1.0


@dataclass
class Trial:
    number: int  # from 1
    values: dict[str, str]  # key → value, in the override grammar
    score: float | None = None  # None until it has finished
    error: str | None = None
    run_directory: Path | None = None  # None if its config was refused

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]


class TrialSearch:
    def __init__(self, config: TuningConfig) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.config = config
        self.trials: list[Trial] = []
        self._study = optuna.create_study(direction="maximize", sampler=_build_sampler(config))
        self._distributions = {key: _build_distribution(domain) for key, domain in config.space.items()}

    @property
    def best_trial(self) -> Trial | None:
        """The first of equal ones. None if no trial has finished."""
        finished_trials = [trial for trial in self.trials if trial.score is not None]
        return max(finished_trials, key=lambda trial: trial.score or 0, default=None)

    def ask_round(self) -> list[Trial]:
        """The next trials, or none at `n_trials`. Rounds start at the same numbers for any `n_trials`."""
        sweeper, start_index = self.config.sweeper, len(self.trials)
        # The startup trials depend on no score, so they can all train in parallel.
        end_index = max(start_index + sweeper.n_jobs, sweeper.sampler.get("n_startup_trials", 0))
        for index in range(start_index, min(end_index, sweeper.n_trials)):
            samples = self._study.ask(self._distributions).params
            values = {key: _format_sample(domain, samples[key]) for key, domain in self.config.space.items()}
            self.trials.append(Trial(index + 1, values))
        return self.trials[start_index:]

    def tell_score(self, trial: Trial) -> None:
        self._study.tell(trial.number - 1, FAILED_SCORE if trial.score is None else trial.score)


def _build_sampler(config: TuningConfig) -> optuna.samplers.BaseSampler:
    arguments = dict(config.sweeper.sampler)
    try:
        return get_class(arguments.pop("_target_"))(**arguments)
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigError(f"hydra.sweeper.sampler: {error}") from error


def _build_distribution(domain: Interval | Choices) -> BaseDistribution:
    if isinstance(domain, Choices):
        indices = range(len(domain.values))
        return IntDistribution(0, indices[-1]) if domain.is_ordered else CategoricalDistribution(indices)
    if domain.is_integer:
        return IntDistribution(int(domain.low), int(domain.high), domain.is_log)
    return FloatDistribution(domain.low, domain.high, domain.is_log)


def _format_sample(domain: Interval | Choices, sample: float) -> str:
    return domain.values[int(sample)] if isinstance(domain, Choices) else domain.format_value(sample)
