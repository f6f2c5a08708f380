"""Initial weights that depend only on the seed and the module's name, so that variants share their common tensors."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def use_named_seed(seed: int, name: str) -> Iterator[None]:
    """Seed the CPU generator from `seed` and `name`, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8]))
        yield


def initialize_weights(module: nn.Module, seed: int, name: str = "") -> None:
    """Reset nadirlab's and torch.nn's modules, children first. Other modules keep their constructor's weights."""
    if not type(module).__module__.startswith(("nadirlab.", "torch.nn.")):
        return
    for key, child in module.named_children():
        initialize_weights(child, seed, f"{name}.{key}")
    if hasattr(module, "reset_parameters"):
        with use_named_seed(seed, name):
            module.reset_parameters()  # type: ignore[operator]
