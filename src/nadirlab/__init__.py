"""Ablation studies of object detectors on overhead imagery."""

import importlib
import os
from typing import Any

# These disable update checks and telemetry. Each library reads its variable once, on import.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


# Imported on first use, so that the command line starts quickly.
_FUNCTION_MODULES = {
    "audit": "nadirlab.workflows.audit",
    "evaluate": "nadirlab.workflows.evaluate",
    "load": "nadirlab.workflows.loader",
    "train": "nadirlab.sweeps.api",
}


def __getattr__(name: str) -> Any:
    if name == "stats":
        return importlib.import_module("nadirlab.stats")
    if name in _FUNCTION_MODULES:
        return getattr(importlib.import_module(_FUNCTION_MODULES[name]), name)
    raise AttributeError(f"module 'nadirlab' has no attribute {name!r}")
