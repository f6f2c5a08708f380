"""Expands overrides in Hydra's sweep grammar into one list of overrides for each run."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString

from nadirlab.errors import ConfigError

MAX_RUNS = 10_000
AUTO_SEED = "seed=auto"
FIRST_ROUND_SEEDS = range(3)
SWEEPER_PREFIXES = ("hydra/sweeper", "hydra.sweeper")
BASIC_SWEEPER = "hydra/sweeper=basic"
PATH_KEYS = ("data.root", "results_dir", "study", "weights")


@dataclass(frozen=True)
class RunOverrides:
    overrides: list[str]
    label: str  # the swept overrides
    has_auto_seed: bool


def expand_overrides(overrides: Sequence[str], loader: ConfigLoader, allows_sweep: bool) -> list[RunOverrides]:
    """The Cartesian product, in the order of Hydra's basic sweeper. The last override of a key wins."""
    alternatives_by_key: dict[str, list[str]] = {}
    swept_keys = set()
    for override in OverridesParser.create(loader).parse_overrides(list(map(quote_paths, overrides))):
        if override.key_or_group.startswith(SWEEPER_PREFIXES) and override.input_line != BASIC_SWEEPER:
            raise ConfigError(f"{override.input_line} needs hydra/sweeper=optuna; for a grid, write KEY=A,B")
        key = override.get_key_element()
        if override.input_line == AUTO_SEED:
            alternatives_by_key |= {
                key: [f"seed={seed}" for seed in FIRST_ROUND_SEEDS],
                "sequential": ["sequential=true"],
            }
            swept_keys.add(key)
            continue
        if not override.is_sweep_override():
            alternatives_by_key[key] = [str(override.input_line)]
            continue
        if not allows_sweep:
            raise ConfigError(f"{override.input_line} lists several values; add -m to run them all")
        alternatives_by_key[key] = [f"{key}={value}" for value in list_sweep_values(override)]
        swept_keys.add(key)
    if math.prod(map(len, alternatives_by_key.values())) > MAX_RUNS:
        raise ConfigError(f"this sweep has more than {MAX_RUNS} runs; split it")
    seed_overrides = [override for override in overrides if override.startswith("seed=")]
    has_auto_seed = seed_overrides[-1:] == [AUTO_SEED]
    runs = []
    for combination in itertools.product(*alternatives_by_key.values()):
        label = " ".join(override for key, override in zip(alternatives_by_key, combination) if key in swept_keys)
        runs.append(RunOverrides(list(combination), label, has_auto_seed))
    return runs


def list_sweep_values(override: Override) -> list[str]:
    if override.is_hydra_override():
        raise ConfigError(f"{override.input_line}: Hydra's settings cannot be swept; give one value")
    if not override.is_discrete_sweep():
        raise ConfigError(f"{override.input_line} is a continuous range; list its values, or add hydra/sweeper=optuna")
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
    if not values:
        raise ConfigError(f"{override.input_line} matches nothing")
    return values


def quote_paths(override: str) -> str:
    """Hydra's grammar rejects accents and brackets, and reads backslashes as escapes. Commas still make a sweep."""
    key, _, value = override.partition("=")
    is_quoted = value.startswith(("'", '"', "choice(")) or (",'" in value and value.count("'") > 1)
    if key not in PATH_KEYS or is_quoted:
        return override
    paths = [value] if os.path.exists(value) else value.split(",")  # noqa: PTH110  (Path.exists raises on a long name)
    quoted_paths = (path if path == "null" else quote_string(path) for path in paths)
    return f"{key}={','.join(quoted_paths)}"


def quote_string(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
