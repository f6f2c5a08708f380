"""The device, precision and loader workers for a run, and a description of the machine for its record."""

import ctypes
import platform
from dataclasses import dataclass
from importlib.metadata import version

import torch

from nadirlab.config.schema import DEVICE_PATTERN
from nadirlab.errors import ConfigError
from nadirlab.models.precision import choose_default_precision
from nadirlab.runs.records import Environment
from nadirlab.training.placement import SINGLE_PROCESS, ProcessPlacement

PACKAGES = ("nadirlab", "torch", "torchvision", "timm", "lightning", "numpy", "opencv-python-headless")
PRECISION_OPTIONS = {"bfloat16": "bf16-mixed", "float16": "16-mixed", "float32": "32-true"}
MAX_WORKERS = 8
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    workers: int
    rank: int = 0
    rank_count: int = 1
    saves_memory: bool = False  # no images and no graphs are kept on the GPU

    @property
    def dtype(self) -> torch.dtype:
        """Of autocast."""
        return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision, torch.float32)

    def describe_environment(self) -> Environment:
        return Environment(
            device=get_device_name(self.device),
            precision=self.precision,
            threads=torch.get_num_threads(),
            workers=self.workers,
            system=f"{platform.system()} {platform.machine()}",
            versions={"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        )


def choose_hardware(
    device: str, precision: str, workers: int | None, placement: ProcessPlacement = SINGLE_PROCESS
) -> Hardware:
    """Parallel jobs are assigned GPUs round-robin, unless `device` names one."""
    if not DEVICE_PATTERN.fullmatch(device):
        raise ConfigError(f"device={device}: it must be auto, cpu, cuda or cuda:N")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    selected, gpu_count = torch.device(device), torch.cuda.device_count()
    on_gpu = selected.type == "cuda"
    if on_gpu:
        if (selected.index or 0) + placement.rank_count > gpu_count:
            request = f"device={device}" + (f" devices={placement.rank_count}" if placement.rank_count > 1 else "")
            raise ConfigError(f"{request}: torch sees {gpu_count} CUDA devices here; use device=auto, or fewer devices")
        first_index = placement.slot_index * placement.rank_count if selected.index is None else selected.index
        selected = torch.device("cuda", (first_index + placement.rank) % gpu_count)
    if precision == "auto":
        precision = PRECISION_OPTIONS[choose_default_precision(selected)]
    elif precision == "16-mixed" and not on_gpu:
        raise ConfigError("precision=16-mixed needs a CUDA device; use precision=auto")
    if workers is None:
        from lightning.fabric.utilities.data import suggested_max_num_workers  # slow to import

        # On a CPU, each worker takes a core from the model.
        available_count = suggested_max_num_workers(placement.slot_count * placement.rank_count)
        workers = min(
            max(available_count // placement.concurrent_runs, 1) if on_gpu else available_count // 6, MAX_WORKERS
        )
    return Hardware(selected, precision, workers, placement.rank, placement.rank_count, placement.saves_memory)


def keep_freed_memory() -> None:
    """By default glibc unmaps large tensors after every step. The page faults take a seventh of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 2**30)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
