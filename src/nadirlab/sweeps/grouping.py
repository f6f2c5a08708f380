"""Splits a sweep's runs into the groups that share a device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from nadirlab.sweeps.run_request import RunRequest

MAX_DEFAULT_CONCURRENCY = 10
SATURATING_PIXELS = 2**24  # in one step of all runs together; beyond it, another run only takes memory


def choose_concurrency(request: RunRequest, has_gpu: bool) -> int:
    config = request.spec.config
    if config.concurrent_runs:
        return config.concurrent_runs
    if not has_gpu or config.device == "cpu" or config.devices > 1:
        return 1
    return min(max(SATURATING_PIXELS // request.batch_pixels, 1), MAX_DEFAULT_CONCURRENCY)


def group_requests(requests: Sequence[RunRequest], has_gpu: bool, slot_count: int) -> list[list[RunRequest]]:
    """Groups of about equal size, in the sweep's order, and enough of them to keep `slot_count` devices busy."""
    compatible_requests: dict[tuple, list[RunRequest]] = defaultdict(list)
    for index, request in enumerate(requests):
        concurrency = choose_concurrency(request, has_gpu)
        key = request.spec.config.device if concurrency > 1 else index
        compatible_requests[concurrency, key].append(request)
    groups = []
    for (concurrency, _), members in compatible_requests.items():
        group_count = min(slot_count * math.ceil(len(members) / concurrency / slot_count), len(members))
        boundaries = [len(members) * index // group_count for index in range(group_count + 1)]
        groups += [members[start:stop] for start, stop in pairwise(boundaries)]
    return groups
