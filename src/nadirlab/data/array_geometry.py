"""Applies the tensor functions of `nadirlab.boxes` to NumPy arrays."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def call_with_arrays(function: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
    """The arguments are copied, so they may be read-only."""
    return function(*map(torch.tensor, arrays)).numpy()
