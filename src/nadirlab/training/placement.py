"""The share of a machine that a training process uses. This module does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProcessPlacement:
    slot_index: int = 0  # the job's index among those that run in parallel on this machine
    slot_count: int = 1
    rank: int = 0  # the process's DDP rank
    rank_count: int = 1
    rendezvous_file: str | None = None  # for torch.distributed.FileStore
    concurrent_runs: int = 1  # in this process
    saves_memory: bool = False  # no CUDA graphs and no images on the GPU, for the retry after a GPU error


SINGLE_PROCESS = ProcessPlacement()
