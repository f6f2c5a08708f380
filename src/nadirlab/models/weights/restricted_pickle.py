"""Reads the tensors of a checkpoint without running anything in it.

Upstream files hold whole pickled modules, which torch's safe loader refuses. Here each class in them becomes a
placeholder, so no code is imported or called.
"""

import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nadirlab.errors import DataError
from nadirlab.models.weights.module_types import infer_module_types

ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
}
# What valid checkpoints also reference: module classes, training options, paths and NumPy values.
PLACEHOLDER_PACKAGES = {
    "models",
    "ultralytics",
    "yolov5",
    "utils",
    "argparse",
    "pathlib",
    "numpy",
    "datetime",
    "collections",
}
PLACEHOLDER_NAMES = {
    "__builtin__": {"set", "frozenset", "slice", "range", "xrange", "getattr", "dict", "list", "tuple", "object"},
    "_codecs": {"encode"},
    "copy_reg": {"_reconstructor"},
    "torch": {"Size", "device", "float16", "float32", "bfloat16"},
}
PLACEHOLDER_NAMES |= {"builtins": PLACEHOLDER_NAMES["__builtin__"], "copyreg": PLACEHOLDER_NAMES["copy_reg"]}


class _Placeholder(dict):
    """Accepts any arguments, and stores its state as dictionary items."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, *args: Any) -> "_Placeholder":
        return _Placeholder()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in ALLOWED_GLOBALS:
            return ALLOWED_GLOBALS[module, name]
        if (
            module.partition(".")[0] in PLACEHOLDER_PACKAGES
            or module.startswith("torch.nn.")
            or name in PLACEHOLDER_NAMES.get(module, ())
        ):
            # A new class each time, because a pickle can set attributes on a class.
            return type("Placeholder", (_Placeholder,), {})
        raise pickle.UnpicklingError(f"it tries to run {module}.{name}, which a weights file does not need")


_PICKLE_MODULE = types.SimpleNamespace(__name__="restricted_pickle", Unpickler=_RestrictedUnpickler)


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, Tensor]
    module_types: dict[str, str] | None  # module name → class name; None unless nadirlab wrote the file


def read_weights(path: Path) -> StoredWeights:
    """From a nadirlab checkpoint, an upstream `.pt` (its EMA, if it has one) or a state dict."""
    try:
        # torch reads older formats and TorchScript archives through code paths that bypass this unpickler.
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise pickle.UnpicklingError("it is a TorchScript program")
        with path.open("rb") as file:
            if file.read(4) != b"PK\x03\x04":
                raise zipfile.BadZipFile
        content = torch.load(path, "cpu", pickle_module=_PICKLE_MODULE, weights_only=False)
        root = next((content[key] for key in ("ema", "model", "state_dict") if content.get(key)), content)
        tensors = dict(_iterate_tensors(root, ""))
        module_types = None
        if {"format", "config", "state_dict"} <= content.keys():
            module_types = dict(content.get("module_types") or infer_module_types(tensors))
    except zipfile.BadZipFile:
        raise DataError(f"{path} is not a PyTorch checkpoint, or is truncated; copy it again") from None
    except Exception as error:  # a corrupt pickle can raise any exception type
        raise DataError(f"cannot load {path}: {error}") from error
    if not tensors:
        raise DataError(f"{path} contains no tensors")
    return StoredWeights(tensors, module_types)


def _iterate_tensors(node: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if "_modules" not in node:
        yield from ((prefix + name, value) for name, value in node.items() if isinstance(value, Tensor))
        return
    yield from _iterate_tensors(node["_parameters"] | node["_buffers"], prefix)
    for name, child in node["_modules"].items():
        if child is not None:
            yield from _iterate_tensors(child, f"{prefix}{name}.")
