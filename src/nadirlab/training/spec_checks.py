"""Checks run specs before training starts, and reports all of their errors at once."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nadirlab.config.composition import RunSpec
from nadirlab.config.schema import select_changed_options
from nadirlab.errors import ConfigError, NadirlabError
from nadirlab.models.detector import Detector
from nadirlab.models.factory import build_detector, import_target
from nadirlab.training.unused_keys import refuse_unused_keys


def build_checked_detector(spec: RunSpec, class_count: int, bands: int = 3, download: bool = True) -> Detector:
    """`build_detector`, after refusing any change to a group that the model does not support."""
    model = import_target("model", spec.config.model.get("_target_", ""))
    for group in getattr(model, "fixed_groups", ()):
        overrides = [f"{key}={value}" for key, value in spec.changes.items() if key.startswith(f"{group}.")]
        if group in select_changed_options(spec.choices, spec.config.task):
            overrides.insert(0, f"{group}={spec.choices[group]}")
        if overrides:
            name = getattr(model, "name", model.__name__)
            raise ConfigError(f"{name} is a comparison detector with a fixed {group}, so it refuses {overrides[0]}")
    return build_detector(spec.config, class_count, bands, download)


def map_run_specs[T](specs: Sequence[RunSpec], function: Callable[[RunSpec], T]) -> list[T]:
    """Check each spec for keys without effect and apply `function`. One ConfigError lists every distinct error."""
    results = []
    labels_by_message: dict[str, list[str]] = {}
    for spec in specs:
        try:
            with _convert_module_errors():
                refuse_unused_keys(spec)
                results.append(function(spec))
        except NadirlabError as error:
            labels_by_message.setdefault(str(error), []).append(spec.label)
    if labels_by_message:
        lines = [
            message if len(labels) == len(specs) else f"{message}\n  in: {'; '.join(labels)}"
            for message, labels in labels_by_message.items()
        ]
        raise ConfigError("\n".join(lines))
    return results


@contextmanager
def _convert_module_errors() -> Iterator[None]:
    """Report an exception in a user's module as a ConfigError, with its innermost line outside installed packages."""
    try:
        yield
    except (NadirlabError, OSError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if "site-packages" not in frame.filename), frames[-1])
        raise ConfigError(f"{frame.filename}:{frame.lineno}: {type(error).__name__}: {error}") from error
