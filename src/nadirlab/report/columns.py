"""The numeric columns of the ablation and comparison tables, and the record fields that they show."""

from dataclasses import dataclass

from nadirlab.report.table import Column


@dataclass(frozen=True)
class ComplexityColumn:
    column: Column
    field_name: str  # in `Complexity`
    divisor: float
    decimals: int


METHOD_COLUMN = Column("row", "Method", is_label=True)
STATUS_COLUMN = Column("status", "Status")
SEED_COUNT_COLUMN = Column("n", "n")
# Column key, which is also the heading → field of `Metrics`.
METRIC_COLUMNS = {
    "P": "precision",
    "R": "recall",
    "mAP50": "map50",
    "mAP75": "map75",
    "mAP50–95": "map",
    "AP small": "map_small",
    "AP medium": "map_medium",
    "AP large": "map_large",
}
INFERENCE_COMPLEXITY_COLUMNS = (
    ComplexityColumn(Column("Params (M)", "Params (M)"), "params", 1e6, 3),
    ComplexityColumn(Column("GFLOPs", "GFLOPs"), "gflops", 1, 2),
)
TRAINING_COMPLEXITY_COLUMNS = (
    ComplexityColumn(Column("train Params (M)", "Training Params (M)"), "train_params", 1e6, 3),
    ComplexityColumn(Column("train GFLOPs", "Training GFLOPs"), "train_gflops", 1, 2),
)
COMPLEXITY_COLUMNS = (*INFERENCE_COMPLEXITY_COLUMNS, *TRAINING_COMPLEXITY_COLUMNS)
FPS_COLUMN = Column("FPS", "FPS")
# Column → prefix of the fields of `Latency`.
LATENCY_COLUMNS = {Column("ms", "Latency (ms)"): "latency", Column("ms with NMS", "Latency + NMS (ms)"): "latency_nms"}
# The numeric columns of a LaTeX table without --columns. More would not fit a page at a legible size.
DEFAULT_LATEX_KEYS = ("status", "P", "R", "mAP50", "mAP50–95", "AP small", "Params (M)", "GFLOPs", "FPS")
# Column → key in an experiment's `paper.reported`.
REPORTED_COLUMNS = {
    Column("paper P", "Reported P"): "precision",
    Column("paper R", "Reported R"): "recall",
    Column("paper mAP50", "Reported mAP50"): "map50",
    Column("paper mAP50–95", "Reported mAP50–95"): "map",
    Column("paper Params (M)", "Reported Params (M)"): "params",
    Column("paper GFLOPs", "Reported GFLOPs"): "gflops",
    Column("paper FPS", "Reported FPS"): "fps",
    Column("paper ms", "Reported Latency (ms)"): "latency_ms",
}
