"""Checks one replay of a CUDA graph against an eager call before the graph is used."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from nadirlab.models.graph_capture import CaptureError, GraphCapturer

# Of the eager call's change to a tensor. Atomic additions in half precision differ by about 1 % between calls.
REPLAY_TOLERANCE = 0.1
GRADIENT_FLOOR = 1e-3  # of the whole gradient's norm


@contextmanager
def preserve_state(state: Mapping[str, Tensor]) -> Iterator[list[Tensor]]:
    """Restores the tensors and the CUDA generator on exit. Yields copies of the tensors' values on entry."""
    tensors = list(state.values())
    saved = [tensor.clone() for tensor in tensors]
    with torch.random.fork_rng([tensors[0].device] if tensors[0].is_cuda else [], device_type="cuda"):
        try:
            yield saved
        finally:
            torch._foreach_copy_(tensors, saved)


def capture_checked(
    capturer: GraphCapturer, function: Callable[[], None], state: Mapping[str, Tensor]
) -> Callable[[], None]:
    """The replay of `function`, whose only effect is to modify `state`. The state is left as it was."""
    with preserve_state(state):
        function()
        expected = [tensor.clone() for tensor in state.values()]
    replay = capturer.capture_function(function)
    with preserve_state(state) as initial:
        replay()
        changes, errors, sizes = (
            _compute_distances(expected, other) for other in (initial, list(state.values()), None)
        )
    bounds = REPLAY_TOLERANCE * changes + 1e-5 * sizes + 1e-6
    # Some gradients, such as that of a bias before a batch norm, are rounding noise alone.
    is_gradient = torch.tensor([name.startswith("gradients") for name in state])
    bounds[is_gradient] += GRADIENT_FLOOR * changes[is_gradient].max()
    # Where the eager call is not finite, the run reports its loss as diverged.
    mismatches = (~(errors <= bounds) & bounds.isfinite()).nonzero()
    if len(mismatches):
        raise CaptureError(f"a replay and an eager step give different values for {list(state)[mismatches[0]]}")
    return replay


def _compute_distances(tensors: list[Tensor], others: list[Tensor] | None) -> Tensor:
    differences = [tensor.float() for tensor in tensors]
    if others is not None:
        differences = list(torch._foreach_sub(differences, [other.float() for other in others]))
    return torch.stack(torch._foreach_norm(differences)).cpu()
