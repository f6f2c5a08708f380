"""Matches the `baseline` key against a row's config."""

from collections.abc import Mapping

from nadirlab.config.schema import Config, get_default_options

Baseline = str | Mapping[str, object] | None
"""The name of an experiment's row, or groups and dotted keys with their values."""


def matches_baseline(baseline: Baseline, choices: Mapping[str, str], config: Config) -> bool:
    """An ablation group that a `baseline` mapping omits must have its default option."""
    if not isinstance(baseline, Mapping):
        return config.row == baseline
    for key, expected in {**get_default_options(config.task), **baseline}.items():
        actual = choices[key] if key in choices else get_config_value(config, key)
        if str(expected) not in (str(actual), format_config_value(actual)):
            return False
    return True


def get_config_value(config: Config, key: str) -> object:
    """The value at a dotted key, or None if there is none. A constructor is represented by its `_target_`."""
    if key == "callbacks":
        return "+".join(config.callbacks) or "none"
    node: object = config
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else getattr(node, part, None)
    return node.get("_target_") if isinstance(node, dict) else node


def format_config_value(value: object) -> str:
    """Formats a value in Hydra's override syntax."""
    if isinstance(value, list):
        return f"[{','.join(map(format_config_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
