"""`nadirlab export`: writes a run's detector for ONNX Runtime or OpenVINO."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nadirlab export", description="Export a run, and check it against PyTorch.")
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="such as results/demo/runs/NAME")
    parser.add_argument("--format", choices=("onnx", "openvino"), help="default: from the suffix of -o, else onnx")
    parser.add_argument("--int8", action="store_true", help="quantize to int8, and print the change in mAP")
    parser.add_argument("-o", "--output", type=Path, help="NAME.onnx or NAME.xml (default: model.* in RUN_DIR)")
    parser.add_argument("--overwrite", action="store_true", help="replace files that nadirlab did not write")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="the directory with your custom modules")
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = _build_parser().parse_args(arguments)

    from nadirlab.workflows.export import export_run

    result = export_run(
        flags.run, flags.output, flags.format, int8=flags.int8, overwrite=flags.overwrite, config_dir=flags.config_dir
    )
    print(f"Written to {result.path}, for {result.runtime}")
    print(f"  Max difference from PyTorch in float32: {result.max_error:.1e}")
    if result.float_metrics and result.int8_metrics:
        for title, key in (("mAP50", "map50"), ("mAP50-95", "map")):
            before = 100 * getattr(result.float_metrics, key)
            after = 100 * getattr(result.int8_metrics, key)
            print(f"  {title} {before:.1f} in float, {after:.1f} in int8 ({after - before:+.1f})")
