"""Derives a section's experimental design from its settings: which rows are compared, and whether they form a grid."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from nadirlab.config.schema import DEFAULT_OPTIONS
from nadirlab.report.row_labels import NAME_KEY, START_TIME_KEY
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section

type RowPair = tuple[RunGroup, RunGroup]  # reference and variant
type SettingSet = frozenset[tuple[str, str]]


class RowSettings:
    """The settings in which a row differs from the baseline, by kind."""

    def __init__(self, settings: dict[str, str], baseline_settings: dict[str, str]) -> None:
        changes = frozenset(settings.items() - baseline_settings.items())
        self.modules = frozenset(change for change in changes if change[0].partition(".")[0] in DEFAULT_OPTIONS)
        self.model = frozenset(change for change in changes if change[0].partition(".")[0] == "model")
        self.training = changes - self.modules - self.model


def is_architecture_key(key: str) -> bool:
    return key.partition(".")[0] in ("model", *DEFAULT_OPTIONS)


def plan_comparison_families(section: Section) -> list[list[RowPair]]:
    """The comparisons, in families that are tested independently, so that a sweep of a training key changes no other.

    A row is compared with a control that differs from it in architecture or in training settings, never in both.
    """
    all_settings = get_varying_settings(section)
    settings = {row: RowSettings(values, all_settings[0]) for row, values in zip(section.rows, all_settings)}
    rows_by_settings: dict[tuple[SettingSet, ...], RunGroup] = {}
    for row in section.evaluated_rows:
        rows_by_settings.setdefault((settings[row].modules, settings[row].model, settings[row].training), row)

    families: dict[Hashable, list[RowPair]] = defaultdict(list)
    unchanged: SettingSet = frozenset()
    for row in section.evaluated_rows:
        modules, model, training = settings[row].modules, settings[row].model, settings[row].training
        architecture_family = ("architecture", training)
        training_keys = frozenset(key for key, _ in training)
        training_family = ("training", modules, model, training_keys, row.first_run.config.tuning is None)
        candidates = [
            (architecture_family, (unchanged, model, training)),
            (architecture_family, (unchanged, unchanged, training)),
            (training_family, (modules, model, unchanged)),
        ]
        for family, control_settings in candidates:
            if rows_by_settings.get(control_settings, row) is not row:
                families[family].append((rows_by_settings[control_settings], row))
                break
    return [pairs + _pair_cumulative_rows(pairs, settings) for pairs in families.values()]


def _pair_cumulative_rows(pairs: Sequence[RowPair], settings: dict[RunGroup, RowSettings]) -> list[RowPair]:
    """Consecutive variants of each control, if every one keeps the modules of the preceding one and adds more."""
    variants_by_control = defaultdict(list)
    for control, variant in pairs:
        if settings[variant].modules != settings[control].modules:
            variants_by_control[control].append(variant)
    cumulative_pairs: list[RowPair] = []
    for variants in variants_by_control.values():
        if all(settings[earlier].modules < settings[later].modules for earlier, later in pairwise(variants)):
            cumulative_pairs += pairwise(variants)
    return cumulative_pairs


def find_factors(section: Section) -> dict[str, list[str]]:
    """Factor → each row's level. Keys that always change together are one factor, named after the first key."""
    row_settings = get_varying_settings(section)
    factors = {}
    seen_patterns = set()
    for key in row_settings[0]:
        levels = [settings[key] for settings in row_settings]
        pattern = tuple(map(levels.index, levels))
        if pattern not in seen_patterns:
            seen_patterns.add(pattern)
            factors[key] = levels
    return factors


def get_varying_settings(section: Section) -> list[dict[str, str]]:
    keys = [key for key in section.labels.varying[0] if key not in (NAME_KEY, START_TIME_KEY)]
    row_settings = []
    for row, settings in zip(section.rows, section.labels.varying):
        # Tuned rows have equal settings if their searches were equal, whichever values those chose.
        searches = {}
        if tuning := row.first_run.config.tuning:
            searches = {key: f"best of {tuning.trial_count} in {space}" for key, space in tuning.space.items()}
        row_settings.append({key: searches.get(key, str(settings[key])) for key in keys})
    return row_settings
