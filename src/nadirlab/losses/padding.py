"""Index lists padded to a capacity, so that a loss has static shapes and never synchronizes with the host.

A capacity of None means the exact length, which is read from the device.
"""

import torch
from torch import Tensor


def expand_counts(counts: Tensor, capacity: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Repeat group i `counts[i]` times. Returns each entry's group, its offset in that group, and its validity."""
    ends = counts.cumsum(0)
    total = counts.sum()
    indices = torch.arange(int(total) if capacity is None else capacity, device=counts.device)
    groups = torch.searchsorted(ends, indices, right=True).clamp(max=len(counts) - 1)
    return groups, indices - (ends - counts)[groups], indices < total


def select_indices(mask: Tensor, capacity: int | None) -> tuple[Tensor, Tensor]:
    """The indices at which the 1-D `mask` is true, and their validity."""
    indices, _, valid = expand_counts(mask.long(), capacity)
    return indices, valid


def make_sort_key(values: Tensor) -> Tensor:
    """float32 values as int64 of the same order, in the range of int32, to be packed with a second key."""
    bits = values.view(torch.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
