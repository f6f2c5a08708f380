"""`nadirlab report`: writes a study's tables, verdicts, figures and HTML page from its run records."""

import argparse
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import fields, replace
from pathlib import Path

from nadirlab.config.baseline import Baseline
from nadirlab.config.composition import add_module_directories
from nadirlab.errors import ConfigError
from nadirlab.report.options import METRIC_LABELS, ReportOptions, load_options
from nadirlab.report.study import validate_study_directory
from nadirlab.sweeps.report_builder import rebuild_report
from nadirlab.sweeps.workers import WorkerPool


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().parse_args(arguments)
    if flags.tables and flags.layer:
        raise ConfigError("--layer has no effect with --tables, which draws no heatmaps")
    validate_study_directory(flags.study)
    options = load_options(flags.study)
    for field in fields(ReportOptions):
        if (value := getattr(flags, field.name, None)) is not None:
            options = replace(options, **{field.name: value or getattr(ReportOptions, field.name)})
    names = options.names | {key: " ".join(name.split()) for key, name in flags.name}
    options = replace(options, names={key: name for key, name in names.items() if name})
    add_module_directories(flags.config_dir)
    with closing(WorkerPool()) as workers:
        rebuild_report(flags.study, workers, options, figures=not flags.tables, overwrite=flags.overwrite)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nadirlab report",
        description="Write a study's tables, verdicts, figures and report.html.",
        epilog="The study stores the options from --baseline to --name. Pass '' to restore an option's default.",
    )
    parser.add_argument("study", type=Path, metavar="STUDY_DIR", help="the study directory, such as results/demo")
    parser.add_argument("--tables", action="store_true", help="write only the tables and verdicts, which is faster")
    parser.add_argument(
        "--baseline",
        type=parse_baseline,
        metavar="ROW",
        help="the reference row: an experiment's row name, or overrides such as 'neck=se epochs=30'",
    )
    parser.add_argument(
        "--ours", metavar="ROW", help="the proposed row in figures, as named in the verdicts (default: the best row)"
    )
    parser.add_argument(
        "--metric",
        choices=[*METRIC_LABELS, ""],
        metavar="map|map50",
        help="the metric to test (default: map under the coco protocol, otherwise map50)",
    )
    parser.add_argument(
        "--margin", type=parse_margin, metavar="POINTS", help="the equivalence margin, in AP points (default: 0.5)"
    )
    parser.add_argument("--layer", help="the layer for the heatmaps, such as attention or neck.top_down.p3")
    parser.add_argument(
        "--columns",
        type=parse_columns,
        metavar="A,B",
        help="the columns of ablation.tex, such as mAP50,mAP50-95,Params,GFLOPs,FPS, or all (default: the main ones)",
    )
    parser.add_argument(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "NAME"),
        help="a display name for an option (neck=bifpn BiFPN), a row (row=full Ours), a column (loss.ratio Ratio) "
        "or the dataset (data=uav UAVDT); repeatable",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace report files that you edited or created")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="the directory with your custom modules")
    return parser


def parse_baseline(text: str) -> Baseline:
    if "=" not in text:
        return text
    baseline = {}
    for override in text.split():
        key, _, value = override.partition("=")
        baseline[key] = value
    return baseline


def parse_margin(text: str) -> float:
    with suppress(ValueError):
        if 0 < (margin := float(text or ReportOptions.margin)) < math.inf:
            return margin
    raise argparse.ArgumentTypeError(f"expected a positive number, but got '{text}'")


def parse_columns(text: str) -> list[str]:
    return [name for name in text.split(",") if name.strip()]
