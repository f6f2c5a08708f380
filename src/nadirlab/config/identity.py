"""The config keys that identify a row. Runs that agree in them, in data and in code differ only by seed."""

from dataclasses import replace
from typing import Any

from nadirlab.config.schema import PLACEMENT_KEYS, Config

EXPERIMENT_KEYS = ("row", "row_number", "row_label", "paper")
# These set where and how a run is executed and stored, not what it computes.
EXECUTION_KEYS = (
    "results_dir",
    "wandb",
    "logger",
    "workers",
    "device",
    "concurrent_runs",
    "compile",
    "accept_stale",
    "figures",
    "extendable",
)
ANALYSIS_KEYS = ("study", "baseline", "margin", "sequential", "max_seeds", "max_hours", "tuning")
NON_IDENTITY_KEYS = ("seed", *ANALYSIS_KEYS, *EXECUTION_KEYS, *EXPERIMENT_KEYS)
# The content of the data has its own fingerprint, so a dataset can move.
DATA_LOCATION_KEYS = ("data.root", "data.cache_gb")
# Keys that were added after a release. At these values they are omitted, so that earlier runs keep their fingerprints.
OMITTED_DEFAULTS = {
    "val_interval": None,
    "devices": 1,
    "task": "detect",
    "recipe.hold": 0,
    "recipe.collage": 0,
    "recipe.rarity": 0,
    "recipe.transpose": 0,
    "head.grouped": True,
    **{f"head.{term}_gain": None for term in ("box", "class", "dfl", "objectness", "angle")},
    **{f"{group}.{key}": None for group, keys in PLACEMENT_KEYS.items() for key in keys},
    "recipe.rotation": 0,
    "recipe.no_flip_share": 0,
}


def get_identity_config(config: Config) -> dict[str, Any]:
    """Dotted key → value."""
    if config.recipe.select == "last" and not config.recipe.patience and not config.callbacks:
        config = replace(config, val_interval=None)  # nothing depends on the intermediate scores
    return {
        key: value
        for key, value in config.flatten_keys().items()
        if key.partition(".")[0] not in NON_IDENTITY_KEYS
        and key not in DATA_LOCATION_KEYS
        and (key, value) not in OMITTED_DEFAULTS.items()
    }
