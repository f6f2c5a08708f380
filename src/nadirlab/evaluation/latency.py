"""Latency and FPS by one protocol: fused inference graph, batch 1, after warm-up, with the rows interleaved."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nadirlab.boxes.nms import apply_batched_nms
from nadirlab.models.detector import Detector
from nadirlab.models.graph_capture import CaptureError, GraphCapturer
from nadirlab.models.static_check import find_external_components, find_static_violation
from nadirlab.runs.measurements import Latency, LatencyProtocol
from nadirlab.structures import Instances, NmsConfig

WARMUP_ROUNDS = 3
MIN_ROUNDS, MAX_ROUNDS = 15, 200
SECONDS_PER_ROW = 1.0
MAX_REPEATS = 8  # of all those rounds, on a machine whose speed keeps changing
MEDIAN_TOLERANCE = 0.05
CONFIDENCE = 0.25


@dataclass(frozen=True)
class LatencyTarget:
    detector: Detector  # from `copy_for_inference`
    image: Tensor  # a batch of one, as the detector takes it
    nms_iou: float


@dataclass(frozen=True)
class CapturedForward:
    """A forward pass as a CUDA graph. Each replay overwrites `outputs`: the detector's boxes and scores."""

    replay: Callable[[], None]
    outputs: tuple[Tensor, Tensor]

    def predict(self, nms_config: NmsConfig) -> list[Instances]:
        self.replay()
        return apply_batched_nms(*self.outputs, nms_config)


def capture_forward(target: LatencyTarget) -> CapturedForward | None:
    """None on a CPU, and for a detector that synchronizes with the host or overrides `predict`."""
    if not target.image.is_cuda or type(target.detector).predict is not Detector.predict:
        return None
    # Not inference mode: later captures update the graph's generator state in place.
    forward = torch.no_grad()(partial(target.detector, target.image))
    if find_external_components(target.detector) and find_static_violation(target.detector, forward):
        return None
    device = target.image.device
    outputs: list[Tensor] = []
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        for _ in range(WARMUP_ROUNDS):
            forward()
        try:
            replay = GraphCapturer().capture_function(lambda: outputs.extend(forward()))
        except CaptureError:
            return None
        finally:
            torch.cuda.synchronize(device)
    boxes, scores = outputs
    return CapturedForward(replay, (boxes, scores))


def describe_precision(device: torch.device) -> str:
    """The arithmetic of a float32 network on `device`. cuDNN uses TF32 by default, from compute capability 8.0."""
    has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    uses_tf32 = has_tf32 and torch.backends.cudnn.allow_tf32
    return "float32 with TF32 convolutions" if uses_tf32 else "float32"


def measure_latencies(
    targets: Sequence[LatencyTarget], device_name: str = "", clock: Callable[[], float] = time.perf_counter
) -> list[Latency]:
    """Each round calls every row once, so a machine that slows down or speeds up does so for all of them alike.

    On a GPU the network is replayed from a CUDA graph where possible: eager timing at batch 1 measures the host's
    kernel launches rather than the device.
    """
    calls: list[Callable[[], Any]] = []
    captures = list(map(capture_forward, targets))
    for target, capture in zip(targets, captures):
        nms_config = NmsConfig(CONFIDENCE, target.nms_iou if target.detector.uses_nms else 1.0)
        if capture:
            calls += [capture.replay, partial(capture.predict, nms_config)]
        else:
            detector = target.detector
            calls += [partial(detector, target.image), partial(detector.predict, target.image, nms_config)]
    on_gpu = any(target.image.is_cuda for target in targets)
    rng = np.random.default_rng(0)

    @torch.inference_mode()
    def time_round() -> np.ndarray:
        seconds = np.empty(len(calls))
        # Shuffled, because a call runs faster after one that left its weights in the cache.
        for index in rng.permutation(len(calls)):
            start = clock()
            calls[index]()
            if on_gpu:
                torch.cuda.synchronize(targets[index // 2].image.device)
            seconds[index] = clock() - start
        return seconds

    for _ in range(WARMUP_ROUNDS):
        warm_seconds = time_round()
    rounds = int(np.clip(SECONDS_PER_ROW * len(targets) / warm_seconds.sum(), MIN_ROUNDS, MAX_ROUNDS))
    times: list[np.ndarray] = []
    for _ in range(MAX_REPEATS):
        times += [time_round() for _ in range(rounds)]
        low, median, high = np.percentile(times, [25, 50, 75], axis=0) * 1000
        # A box plot's notch: about the median's 95 % interval.
        if np.all(1.57 * (high - low) / np.sqrt(len(times)) <= MEDIAN_TOLERANCE * median):
            break
    device = targets[0].image.device
    protocol = LatencyProtocol(
        device=device_name,
        runtime=targets[0].detector.runtime,
        threads=torch.get_num_threads() if device.type == "cpu" else None,
        precision=describe_precision(device),
        cuda_graphs=on_gpu,
        batch=1,
        confidence=CONFIDENCE,
        timed=datetime.now(UTC).isoformat(timespec="seconds"),
        rounds=len(times),
    )
    return [
        Latency(
            latency_ms=median[index],
            latency_iqr_ms=high[index] - low[index],
            fps=1000 / median[index],
            latency_nms_ms=median[index + 1],
            latency_nms_iqr_ms=high[index + 1] - low[index + 1],
            fps_nms=1000 / median[index + 1],
            latency_method="cuda_graph" if captures[index // 2] else "eager",
            speed_protocol=protocol,
        )
        for index in range(0, len(calls), 2)
    ]
