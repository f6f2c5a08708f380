"""`nadirlab.train`: the Python form of `nadirlab train -m`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from nadirlab.config.composition import Composer
from nadirlab.config.overrides import quote_string
from nadirlab.errors import ConfigError
from nadirlab.sweeps.results import SweepResult
from nadirlab.sweeps.sweep import run_sweep

GRAMMAR_KEYWORDS = ("null", "true", "false", "inf", "nan")


def train(
    *overrides: str, config_dir: str | os.PathLike[str] | None = None, overwrite: bool = False, **keys: Any
) -> SweepResult:
    """Train every combination of the given values, reuse the finished runs, and write the study's report.

        result = nadirlab.train("recipe.lr=0.01,0.02", neck=["none", "se"], data="custom", data__root=path)

    `overrides` are command-line arguments. In a keyword, `__` stands for a dot, and a string is read as on the command
    line. A list or range sweeps a top-level key, and is the value of a nested key, as in `data__bands=[1, 2]`.
    `overwrite` replaces the report files that you edited.

    Raises `ConfigError` or `DataError` before any training. If a run fails, raises `SweepError` after the other runs
    have finished; its `result` has them.
    """
    for override in overrides:
        if not isinstance(override, str):
            raise ConfigError(f"each positional argument must be a KEY=VALUE string, not {override!r}")
    keyword_overrides = [format_override(key, value) for key, value in keys.items()]
    composer = Composer(None if config_dir is None else os.fspath(config_dir))
    return run_sweep(composer.compose_runs([*overrides, *keyword_overrides]), overwrite)


def format_override(keyword: str, value: Any) -> str:
    key = keyword.replace("__", ".")
    if isinstance(value, str):
        return f"{key}={value}"
    if isinstance(value, list | tuple | range) and "." not in key:
        if not value:
            raise ConfigError(f"{key}={value!r} has no values to sweep")
        return f"{key}={','.join(map(_format_value, value))}"
    return f"{key}={_format_value(value)}"


def _format_value(value: Any) -> str:
    """In Hydra's override grammar."""
    if value is None:
        return "null"
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_literal = re.fullmatch(r"[A-Za-z_][\w-]*", text, re.ASCII) and text.lower() not in GRAMMAR_KEYWORDS
        return text if is_literal else quote_string(text)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(map(_format_value, value)) + "]"
    return str(value)
