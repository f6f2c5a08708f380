"""What is measured of a detector: accuracy, complexity and latency. docs/results.md defines each number."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ClassMetrics:
    """Scores are from 0 to 1, or None for a class with no ground truth."""

    boxes: int
    map50: float | None
    map: float | None
    precision: float | None
    recall: float | None


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Scores are from 0 to 1. AP by size is None for a size with no ground truth."""

    protocol: str
    map50: float
    map: float
    precision: float
    recall: float
    map75: float
    map_small: float | None
    map_medium: float | None
    map_large: float | None
    confidence: float  # the threshold with the best mean F1, at which precision and recall are taken
    per_class: dict[str, ClassMetrics]
    scorer: str | None = None
    max_detections: int | None = None  # per image or tile; unknown for another tool's predictions


@dataclass(frozen=True, kw_only=True)
class Complexity:
    """Of the fused inference graph and, as `train_…`, of the fused training graph, for one imgsz × imgsz image."""

    params: int
    gflops: float
    train_params: int
    train_gflops: float
    imgsz: int
    uncounted: list[str]  # operators that the GFLOPs omit
    uses_nms: bool = True  # false for an end-to-end detector


@dataclass(frozen=True, kw_only=True)
class LatencyProtocol:
    """Latencies are comparable only if their protocols are equal."""

    device: str
    runtime: str = "PyTorch"
    threads: int | None
    precision: str = "float32"
    cuda_graphs: bool = False
    batch: int
    confidence: float
    timed: str  # ISO 8601
    rounds: int


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Medians and interquartile ranges, without and with NMS."""

    latency_ms: float
    latency_iqr_ms: float
    fps: float
    latency_nms_ms: float
    latency_nms_iqr_ms: float
    fps_nms: float
    latency_method: str = "eager"  # or cuda_graph
    speed_protocol: LatencyProtocol
