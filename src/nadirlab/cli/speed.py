"""`nadirlab speed`: measures the latency of a study's rows, as a local sweep does when it ends."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from nadirlab.config.composition import add_module_directories
from nadirlab.errors import ConfigError, DataError
from nadirlab.report.writer import HTML_FILE
from nadirlab.runs.storage import load_study, select_finished
from nadirlab.sweeps.latency import measure_study_latency
from nadirlab.sweeps.report_builder import build_report
from nadirlab.sweeps.workers import WorkerPool


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("nadirlab speed", description="Measure each row's latency on an idle device.")
    parser.add_argument("study", type=Path, metavar="STUDY_DIR", help="such as results/demo")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument(
        "--runtime",
        choices=("pytorch", "onnx", "openvino"),
        default="pytorch",
        help="onnx and openvino export each row",
    )
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="the directory with your own modules")
    parser.add_argument("--overwrite", action="store_true", help="replace the report files that you edited")
    flags = parser.parse_args(arguments)
    records, _ = load_study(flags.study)
    if not select_finished(records):
        raise DataError(f"{flags.study} has no finished runs. Studies are in results/NAME")
    if flags.runtime != "pytorch" and flags.device not in ("auto", "cpu"):
        raise ConfigError(f"--device {flags.device}: --runtime {flags.runtime} runs only on the CPU")
    add_module_directories(flags.config_dir)
    with closing(WorkerPool()) as workers:
        if not measure_study_latency(flags.study, flags.device, workers, runtime=flags.runtime):
            raise DataError(f"no row of {flags.study} could be measured")
        build_report(flags.study, workers, (flags.study / HTML_FILE).exists(), overwrite=flags.overwrite)
