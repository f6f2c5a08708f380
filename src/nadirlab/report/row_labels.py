"""Finds the settings that distinguish a table's rows, and derives a unique name for each row."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nadirlab.config.baseline import format_config_value, get_config_value
from nadirlab.config.identity import get_identity_config
from nadirlab.config.schema import GROUPS
from nadirlab.report.run_groups import RunGroup

NAME_KEY = "row"
START_TIME_KEY = "first run"
TRAINING_KEYS = ("epochs", "imgsz", "batch", "devices", "weights", "precision", "scorer", "callbacks")
# If all rows agree in these, a dedicated footnote describes them.
DATA_KEYS = ("data.bands", "data.nodata", "data.tile", "data.overlap", "data.scales")

type Settings = Mapping[str, object]  # group or dotted key → option or value


@dataclass(frozen=True)
class RowLabels:
    varying: Sequence[Settings]  # one per row, all with the same keys
    shared: Settings


def compute_row_labels(rows: Sequence[RunGroup]) -> RowLabels:
    row_settings = [_get_settings(row) for row in rows]
    keys = list(dict.fromkeys(key for settings in row_settings for key in settings))
    for row, settings in zip(rows, row_settings):
        # A key that only other rows override has its option's value in this row.
        settings |= {key: get_config_value(row.first_run.config, key) for key in keys if key not in settings}

    for key in _find_varying_callback_keys(rows):
        keys.append(key)
        for row, settings in zip(rows, row_settings):
            settings[key] = get_identity_config(row.first_run.config).get(key)

    first_settings = row_settings[0]
    varying_keys = []
    for key in keys:
        if any(settings[key] != first_settings[key] for settings in row_settings):
            varying_keys.append(key)
    if not varying_keys:
        varying_keys = [NAME_KEY if first_settings[NAME_KEY] else "model"]

    varying = []
    for settings in row_settings:
        varying.append({key: settings[key] for key in varying_keys})
    # Rows have equal settings if they read different files of the same name, such as weights.
    if any(varying.count(settings) > 1 for settings in varying):
        for row, settings in zip(rows, varying):
            settings[START_TIME_KEY] = row.first_run.started[:19].replace("T", " ")
    shared = {key: first_settings[key] for key in keys if key not in (*varying_keys, *DATA_KEYS)}
    return RowLabels(varying, shared)


def _get_settings(row: RunGroup) -> dict[str, object]:
    run = row.first_run
    settings: dict[str, object] = {NAME_KEY: run.config.row}
    settings |= {group: run.choices[group] for group in GROUPS}
    settings |= {key.removesuffix("._target_"): value for key, value in run.changes.items()}
    settings |= {key: get_config_value(run.config, key) for key in (*TRAINING_KEYS, *DATA_KEYS)}
    return settings


def _find_varying_callback_keys(rows: Sequence[RunGroup]) -> list[str]:
    """The callbacks' arguments and `val_interval`, where they differ between the rows that they have an effect on."""
    values_by_key = defaultdict(set)
    for row in rows:
        config = row.first_run.config
        for key in get_identity_config(replace(config, val_interval=1)):
            if key == "val_interval" or key.startswith("callbacks."):
                values_by_key[key].add(format_config_value(get_config_value(config, key)))
    return sorted(key for key, values in values_by_key.items() if len(values) > 1)


def build_row_names(rows: Sequence[RunGroup], labels: RowLabels, baseline: RunGroup | None) -> list[str]:
    """Returns the experiment's name for each row or, without one, its overrides relative to `baseline`."""
    baseline_settings = labels.varying[rows.index(baseline)] if baseline and len(rows) > 1 else {}

    def describe_overrides(settings: Settings) -> str:
        overrides = {key: value for key, value in settings.items() if value != baseline_settings.get(key)}
        overrides.pop(NAME_KEY, None)
        return format_settings(overrides) or "baseline"

    names = [row.first_run.config.row or describe_overrides(settings) for row, settings in zip(rows, labels.varying)]
    name_counts = Counter(names)
    for index, settings in enumerate(labels.varying):
        if name_counts[names[index]] > 1 and settings is not baseline_settings:
            names[index] += f" {describe_overrides(settings)}"
    return [name if names.index(name) == index else f"{name} ({index + 1})" for index, name in enumerate(names)]


def format_settings(settings: Settings, separator: str = " ") -> str:
    return separator.join(f"{key}={format_config_value(value)}" for key, value in settings.items())


def matches_row_name(name: str, query: str | None) -> bool:
    """The order of the overrides in a name is not significant."""
    return query is not None and sorted(name.split()) == sorted(query.split())
