"""Conversion between dataclasses and JSON values, for use at file boundaries."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np


def from_builtins[T](value: Any, target_type: type[T]) -> T:
    """Raises ValueError, with the path of the key, if `value` does not match `target_type`."""
    return msgspec.convert(value, target_type)


def to_builtins(value: Any) -> Any:
    """Dataclasses become dictionaries, and NumPy scalars become Python numbers."""
    return msgspec.to_builtins(value, enc_hook=np.generic.item)


def compute_digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=to_builtins).encode()).hexdigest()[:16]


def flatten_keys(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted keys, as they are typed on the command line."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
