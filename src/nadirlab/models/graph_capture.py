"""Captures functions in CUDA graphs."""

import gc
from collections.abc import Callable

import torch

from nadirlab.errors import GpuPathError, TrainingError


class CaptureError(TrainingError):
    """The function must run eagerly. The message says why."""


class GraphCapturer:
    """A set of graphs that never run concurrently, and so share a memory pool."""

    def __init__(self) -> None:
        # Destroying any graph frees its stream's cuBLAS workspace, which the others use, so all live until `close`.
        self.graphs: list[torch.cuda.CUDAGraph] = []

    def capture_function(self, function: Callable[[], None]) -> Callable[[], None]:
        """On the current stream, which must not be the default one. `function` must have run there before."""
        if torch.cuda.mem_get_info()[0] < 2 * (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()):
            torch.cuda.empty_cache()  # the allocator cannot release its cache during a capture
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # finalizers may call CUDA functions that are illegal during a capture
        try:
            graph.capture_begin(self.graphs[0].pool() if self.graphs else None, capture_error_mode="thread_local")
            try:
                function()
            finally:
                _end_capture(graph)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"the capture failed: {str(error).splitlines()[0]}") from error
        finally:
            gc.enable()
        self.graphs.append(graph)
        return graph.replay

    def close(self) -> None:
        for graph in self.graphs:
            graph.reset()
        self.graphs = []


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError as error:  # torch 2.11 then leaves its allocator and generator in their capturing state
        raise GpuPathError(f"the capture failed: {str(error.__context__ or error).splitlines()[0]}") from error
