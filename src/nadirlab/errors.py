"""Errors that the command line prints as a message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class NadirlabError(Exception):
    """An error that the user can correct. The message names the cause and the fix."""


class ConfigError(NadirlabError):
    """The config or a command's arguments are invalid."""


class DataError(NadirlabError):
    """An input file is missing, corrupt or ambiguous."""


class OutputExistsError(NadirlabError):
    """Writing an output would replace a file that must be preserved."""


class TrainingError(NadirlabError):
    """A run failed."""


class GpuPathError(TrainingError):
    """Graph capture, compilation or rendering on the GPU failed. The run is retried without them, in a new process."""


@contextmanager
def convert_gpu_errors(operation: str) -> Iterator[None]:
    """Triton and torch.compile raise many exception types."""
    try:
        yield
    except NadirlabError:
        raise
    except Exception as error:
        raise GpuPathError(f"{operation} failed: {type(error).__name__}: {error}") from error
