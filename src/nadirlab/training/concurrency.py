"""Several runs on one device: a thread and a CUDA stream for each, and one lock around all work on the host.

A run releases the lock only while it launches graphs or waits. So the runs overlap on the device, while global
generators, graph capture and Lightning see one run at a time.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

_host_lock = threading.Lock()
_current_run = threading.local()
# torch caches cuDNN's execution plans for each thread, and building them takes seconds.
_shared_thread = ThreadPoolExecutor(1)


def run_concurrently(functions: Sequence[Callable[[], None]], device: torch.device) -> None:
    """Returns when all have ended, and raises the first one's exception, if any."""

    def run_locked(function: Callable[[], None]) -> None:
        with _host_lock, use_new_stream(device):
            # A graph keeps drawing from the generator state that it was captured with.
            _current_run.generator = torch.Generator(device) if device.type == "cuda" else None
            _select_generator()
            function()

    with ThreadPoolExecutor(len(functions)) as pool:
        for future in [pool.submit(run_locked, function) for function in functions]:
            future.result()


@contextmanager
def use_new_stream(device: torch.device) -> Iterator[None]:
    """Graphs cannot be captured on the default stream."""
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            stream = torch.cuda.Stream(device)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        yield


@contextmanager
def use_default_stream(device: torch.device) -> Iterator[None]:
    """In order with the current stream. Some operators, such as torchvision's deform_conv2d, are right only there."""
    with ExitStack() as stack:
        if device.type == "cuda":
            current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
            default.wait_stream(current)
            stack.callback(current.wait_stream, default)
            stack.enter_context(torch.cuda.stream(default))
        yield


def call_eagerly[T](device: torch.device, function: Callable[..., T], *args: Any) -> T:
    """For calls that run the network outside a graph."""
    with use_default_stream(device):
        return call_on_shared_thread(function, *args)


@contextmanager
def release_host() -> Iterator[None]:
    """Let other runs proceed. The block must not allocate on the device or use a global generator."""
    if not _is_concurrent():
        yield
        return
    with isolate_rng(include_cuda=False):
        _host_lock.release()
        try:
            yield
        finally:
            _host_lock.acquire()
            _select_generator()


def call_on_shared_thread[T](function: Callable[..., T], *args: Any) -> T:
    """The call uses the caller's stream, and the caller keeps the lock."""
    if not _is_concurrent() or _current_run.generator is None:
        return function(*args)
    stream = torch.cuda.current_stream()

    def call_on_stream() -> T:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream):
            return function(*args)

    return _shared_thread.submit(call_on_stream).result()


def _is_concurrent() -> bool:
    return hasattr(_current_run, "generator")


def _select_generator() -> None:
    if generator := _current_run.generator:
        torch.cuda.default_generators[generator.device.index].graphsafe_set_state(generator)
