"""`nadirlab evaluate`: prints the metrics of a run, or of another tool's predictions, on a dataset."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from nadirlab.cli.data_arguments import add_data_arguments
from nadirlab.config.schema import PROTOCOLS
from nadirlab.report.columns import METRIC_COLUMNS
from nadirlab.report.markdown import escape_markdown, format_table
from nadirlab.report.section import BOX_TYPES
from nadirlab.report.table import format_percent
from nadirlab.report.writer import TABLE_FILE
from nadirlab.runs.measurements import ClassMetrics, Metrics
from nadirlab.serialization import to_builtins


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nadirlab evaluate", description="Evaluate a run, or another tool's predictions.")
    add_data_arguments(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--run", type=Path, metavar="RUN_DIR", help="such as results/demo/runs/NAME, or an export")
    source.add_argument(
        "--predictions", type=Path, metavar="PATH", help="COCO results, or a directory of DOTA or YOLO text files"
    )
    parser.add_argument(
        "--split",
        choices=("train", "val", "test"),
        help="default: the split that the run or study was evaluated on, else val, else all images",
    )
    parser.add_argument(
        "--include-training-images", action="store_true", help="count the run's training images in the metrics"
    )
    parser.add_argument("--protocol", choices=PROTOCOLS, help="default: the run's or the study's, else coco")
    parser.add_argument("--scorer", choices=("hotcoco", "pycocotools"), default="hotcoco", help="the COCO AP backend")
    parser.add_argument("--first-id", type=int, choices=(0, 1), help="the first class's category_id in COCO results")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="the directory with your custom modules")
    parser.add_argument(
        "-o", "--output", type=Path, help="write the detections: NAME.json for COCO, a directory for DOTA"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that nadirlab did not write")
    parser.add_argument("--study", type=Path, metavar="STUDY_DIR", help="add the predictions to this study's table")
    parser.add_argument("--name", help="the name of that row (default: the predictions' file name)")
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = _build_parser().parse_args(arguments)

    from nadirlab.workflows.evaluate import evaluate

    result = evaluate(**{key: value for key, value in vars(flags).items() if key != "json"})
    print(f"Dataset: {len(result.image_paths)} images ({result.split})", *result.warnings, sep="\n  ", file=sys.stderr)
    if flags.output:
        print(f"Detections written to {flags.output}", file=sys.stderr)
    if flags.study:
        print(f"Added to {flags.study / TABLE_FILE}; run nadirlab report to update report.html", file=sys.stderr)
    if flags.json:
        print(json.dumps(to_builtins(result.metrics or {}), indent=2))
    elif result.metrics:
        print(_format_metrics(result.metrics, result.task))


def _format_metrics(metrics: Metrics, task: str) -> str:
    per_class = {name: class_metrics for name, class_metrics in metrics.per_class.items() if class_metrics.boxes}
    rows = [_format_row("all", sum(class_metrics.boxes for class_metrics in per_class.values()), metrics)]
    rows += [_format_row(name, class_metrics.boxes, class_metrics) for name, class_metrics in per_class.items()]
    return f"{format_table(rows, text_columns=1)}\n\nMetrics in %, {metrics.protocol} protocol, {BOX_TYPES[task]}."


def _format_row(name: str, box_count: int, metrics: Metrics | ClassMetrics) -> dict[str, str]:
    row = {"class": escape_markdown(name), "boxes": str(box_count)}
    for heading, key in METRIC_COLUMNS.items():
        row[heading] = format_percent(heading, [getattr(metrics, key)]).text if hasattr(metrics, key) else ""
    return row
