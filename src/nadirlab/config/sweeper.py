"""`hydra/sweeper=optuna`: its settings, and the search space in the syntax of Hydra's Optuna plugin."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, Override, RangeSweep
from hydra.types import RunMode
from omegaconf import OmegaConf

from nadirlab.config.identity import NON_IDENTITY_KEYS
from nadirlab.config.overrides import BASIC_SWEEPER, SWEEPER_PREFIXES, list_sweep_values, quote_paths
from nadirlab.config.schema import GROUPS
from nadirlab.errors import ConfigError
from nadirlab.serialization import flatten_keys, from_builtins

METRICS = ("map", "map50")
# These define a row or its evaluation. The first part of a dotted key is matched.
UNTUNABLE_KEYS = (*NON_IDENTITY_KEYS, "data", "protocol", "scorer", "hydra")


@dataclass(frozen=True)
class Interval:
    expression: str
    low: float
    high: float  # excluded, unless the bounds are integers
    is_log: bool

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    def list_examples(self) -> list[str]:
        """A central value, and the extremes."""
        center = math.sqrt(self.low * self.high) if self.is_log else (self.low + self.high) / 2
        maximum = self.high if self.is_integer else math.nextafter(self.high, self.low)
        return [self.format_value(value) for value in (center, self.low, maximum)]

    def format_value(self, value: float) -> str:
        """Rounds to about three digits, so that a table can print the exact value."""
        if self.is_integer:
            return str(round(value))
        scale = min(self.high - self.low, value if self.is_log else math.inf)
        rounded = round(value, 2 - math.floor(math.log10(scale)))
        return str(rounded if self.low <= rounded < self.high else value)


@dataclass(frozen=True)
class Choices:
    expression: str
    values: list[str]  # in the override grammar
    is_ordered: bool

    def list_examples(self) -> list[str]:
        """A central value, and the extremes or all others."""
        others = [self.values[0], self.values[-1]] if self.is_ordered else self.values
        return [self.values[len(self.values) // 2], *others]


@dataclass(frozen=True, kw_only=True)
class SweeperConfig:
    n_trials: int
    n_jobs: int
    metric: str
    direction: str
    sampler: dict[str, Any]  # a `_target_` and its arguments


@dataclass(frozen=True)
class TuningConfig:
    sweeper: SweeperConfig
    space: Mapping[str, Interval | Choices]  # by key, with the + of an added key


def extract_tuning_config(
    overrides: Sequence[str], loader: ConfigLoader, config_name: str
) -> tuple[TuningConfig | None, list[str]]:
    """Returns the tuning settings, if any, and the overrides that define the rows."""
    sweeper_overrides = [override for override in overrides if override.lstrip("+~").startswith(SWEEPER_PREFIXES)]
    selections = [override for override in sweeper_overrides if override.startswith("hydra/sweeper=")]
    if not selections or selections[-1] == BASIC_SWEEPER:
        return None, list(overrides)
    parser = OverridesParser.create(loader)
    for override in parser.parse_overrides(sweeper_overrides):
        if override.is_sweep_override():
            raise ConfigError(f"{override.input_line}: give one value, and write a search space as KEY=interval(A,B)")
    composed = loader.load_configuration(config_name, sweeper_overrides, RunMode.RUN)
    settings: Any = OmegaConf.to_container(composed.hydra.sweeper, resolve=True)
    parameters = [f"{key}={value}" for key, value in flatten_keys(settings.pop("params", None) or {}).items()]
    other_overrides = [quote_paths(override) for override in overrides if override not in sweeper_overrides]
    space, row_overrides = {}, []
    for override in parser.parse_overrides([*parameters, *other_overrides]):
        key = override.get_key_element()
        if _is_searched(override):
            space[key] = _parse_distribution(override)
        else:
            space.pop(key, None)  # the last override of a key wins
            row_overrides.append((key, str(override.input_line)))
    if not space:
        raise ConfigError(f'{selections[-1]} has nothing to search; add one such as "recipe.lr=interval(0.001,0.03)"')
    return TuningConfig(_validate_sweeper(settings), space), [line for key, line in row_overrides if key not in space]


def _is_searched(override: Override) -> bool:
    """`A,B` and `glob()` make rows, and any sweep of `seed` lists seeds."""
    sweep = override.value()
    is_choice = isinstance(sweep, ChoiceSweep) and not sweep.simple_form
    return (is_choice or isinstance(sweep, IntervalSweep | RangeSweep)) and override.key_or_group != "seed"


def _parse_distribution(override: Override) -> Interval | Choices:
    key, sweep, line = override.key_or_group, override.value(), str(override.input_line)
    is_group = key in (*GROUPS, "task", "experiment", "callbacks") or override.package is not None
    if is_group or key.partition(".")[0] in UNTUNABLE_KEYS:
        raise ConfigError(f"{line}: {key} cannot be tuned; for one row with each value, write {key}=A,B")
    assert isinstance(sweep, ChoiceSweep | IntervalSweep | RangeSweep)
    if sweep.tags - ({"log"} if isinstance(sweep, IntervalSweep) else set()):
        raise ConfigError(f"{line}: the only tag is log, as in tag(log,interval(A,B))")
    expression = line.partition("=")[2].replace(" ", "")
    if not isinstance(sweep, IntervalSweep):
        if sweep.shuffle:
            raise ConfigError(f"{line}: remove shuffle(), since a repeated command must sample the same values")
        return Choices(expression, list_sweep_values(override), isinstance(sweep, RangeSweep))
    assert sweep.start is not None and sweep.end is not None
    is_log = "log" in sweep.tags
    if not (0 if is_log else -math.inf) < sweep.start < sweep.end < math.inf:
        raise ConfigError(f"{line}: the bounds must be finite and increasing, and above 0 with tag(log,…)")
    return Interval(expression, sweep.start, sweep.end, is_log)


def _validate_sweeper(settings: Mapping[str, object]) -> SweeperConfig:
    if unknown_keys := sorted(settings.keys() - SweeperConfig.__annotations__.keys()):
        raise ConfigError(f"hydra.sweeper.{unknown_keys[0]} is not supported; remove it")
    try:
        sweeper = from_builtins(settings, SweeperConfig)
    except ValueError as error:
        raise ConfigError(f"hydra.sweeper: {error}") from error
    for key in ("n_trials", "n_jobs"):
        if getattr(sweeper, key) < 1:
            raise ConfigError(f"hydra.sweeper.{key}={getattr(sweeper, key)}: it must be at least 1")
    if sweeper.metric not in METRICS:
        raise ConfigError(f"hydra.sweeper.metric={sweeper.metric}: it must be one of {', '.join(METRICS)}")
    if sweeper.direction != "maximize":
        raise ConfigError(f"hydra.sweeper.direction={sweeper.direction}: it must be maximize, since the metric is mAP")
    if not isinstance(sweeper.sampler.get("seed"), int):
        raise ConfigError("hydra.sweeper.sampler.seed must be an integer, so that a repeated command continues")
    return sweeper
