"""The identity of a run: fingerprints of its config, its data and the code that produces it."""

import hashlib
import re
import sys
from dataclasses import replace
from functools import cache

from torch import nn

from nadirlab.code_versions.reachability import hash_reachable_code
from nadirlab.code_versions.release import NUMERICS_VERSION, apply_release_version, select_edited
from nadirlab.config.composition import RunSpec
from nadirlab.config.identity import get_identity_config
from nadirlab.config.schema import GROUPS, Config, select_changed_options
from nadirlab.data.dataset import Dataset
from nadirlab.models.factory import iterate_targets
from nadirlab.models.weights.weight_import import resolve_weights_path
from nadirlab.runs.records import Fingerprints, RunRecord
from nadirlab.serialization import compute_digest

# The code that turns a detector and a dataset into metrics. The data's fingerprint covers the readers.
PIPELINE = (
    "nadirlab.data.imagery.preprocessing.fit_preprocessor",
    "nadirlab.data.datasets.tiling.choose_tiling",
    "nadirlab.data.datasets.tile_dataset.build_validation_tiles",
    "nadirlab.training.module.DetectionModule",
    "nadirlab.training.trainer.fit_module",
)
LAYER_PACKAGES = ("nadirlab.blocks", "nadirlab.losses", "nadirlab.models")


def _is_builtin_layer(module: str, name: str) -> bool:
    """Builders refer to many layer classes, of which a run uses only some."""
    value = getattr(sys.modules.get(module), name, None)
    return module.startswith(LAYER_PACKAGES) and isinstance(value, type) and issubclass(value, nn.Module)


@cache
def _hash_pipeline_code() -> dict[str, str]:
    return apply_release_version(hash_reachable_code(PIPELINE, is_excluded=_is_builtin_layer))


def hash_detector_code(config: Config, detector: nn.Module) -> dict[str, str]:
    """Dotted name → version, for the definitions that this detector, its loss and the callbacks are built from."""
    class_names = {f"{base.__module__}.{base.__name__}" for layer in detector.modules() for base in type(layer).__mro__}
    targets = {
        target for _, target in iterate_targets({group: getattr(config, group) for group in (*GROUPS, "callbacks")})
    }

    def is_unused_layer(module: str, name: str) -> bool:
        return f"{module}.{name}" not in class_names and _is_builtin_layer(module, name)

    return apply_release_version(hash_reachable_code(targets, class_names, is_unused_layer))


def is_detector_code_unchanged(record: RunRecord, detector: nn.Module) -> bool:
    """Whether the user's own code in `detector` is as it was in the run. An upgrade of nadirlab is no change."""
    current = hash_detector_code(replace(record.config, callbacks={}), detector)
    definitions = record.version.definitions
    stored = select_edited(definitions)
    if stored == definitions:  # up to 0.4.0, all code was hashed, by another method
        stored = {}
    return select_edited(current) == {name: version for name, version in stored.items() if name in current}


def compute_config_fingerprint(config: Config) -> str:
    values = get_identity_config(config)
    if config.weights:
        with resolve_weights_path(config.weights).open("rb") as file:
            values["weights"] = hashlib.file_digest(file, "sha256").hexdigest()
    return compute_digest(values)


def compute_fingerprints(
    config: Config, dataset: Dataset, detector_code: dict[str, str]
) -> tuple[Fingerprints, dict[str, str]]:
    """The run's fingerprints, and the version of each definition behind them."""
    pipeline_code = _hash_pipeline_code()
    fingerprints = Fingerprints(
        config=compute_config_fingerprint(config),
        data=dataset.fingerprint,
        code=compute_digest(NUMERICS_VERSION, select_edited(pipeline_code)),
        modules=compute_digest(select_edited(detector_code)),
    )
    return fingerprints, dict(sorted((pipeline_code | detector_code).items()))


def build_run_name(spec: RunSpec, fingerprints: Fingerprints) -> str:
    """The model, the options that are not defaults, the seed, and a digest that makes the name unique."""
    choices = spec.choices
    changes = [f"{group}_{option}" for group, option in select_changed_options(choices, spec.config.task).items()]
    slug = re.sub(r"[^\w-]", "_", "-".join([choices["model"], *changes]), flags=re.ASCII)[:80]
    return f"{slug}-seed{spec.config.seed}-{compute_digest(fingerprints)[:8]}"
