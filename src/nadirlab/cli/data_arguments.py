"""The arguments that `audit` and `evaluate` share. Each corresponds to the config key of the same name."""

import argparse
from pathlib import Path


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a dataset's directory, data.yaml or COCO file")
    parser.add_argument("--task", choices=("detect", "obb"), help="axis-aligned or oriented boxes (default: detect)")
    parser.add_argument("--format", help="the annotations to read, if there are several: a format or a directory name")
    parser.add_argument("--classes", type=lambda text: text.split(","), metavar="A,B", help="the classes, in order")
    parser.add_argument("--crowd", choices=("ignore", "object"), help="what COCO's iscrowd marks (default: ignore)")
    parser.add_argument("--json", action="store_true", help="print only JSON")


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)
