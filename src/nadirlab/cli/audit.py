"""`nadirlab audit`: prints a dataset's statistics and problems."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nadirlab.cli.data_arguments import add_data_arguments, parse_positive_integer
from nadirlab.report.markdown import escape_markdown, format_table
from nadirlab.serialization import to_builtins

if TYPE_CHECKING:
    from nadirlab.data.audit import Problem, Quantiles
    from nadirlab.workflows.audit import AuditResult

MAX_PRINTED_LOCATIONS = 3
# Row heading → field of SplitStatistics.
COUNT_FIELDS = {
    "images": "images",
    "images with no box": "empty_images",
    "boxes": "boxes",
    "difficult": "difficult",
    "ignored regions": "ignored_regions",
    "under 8 px (P3)": "under_p3",
    "under 4 px (P2)": "under_p2",
}
QUANTILE_FIELDS = {"image long side": "image_side", "box side": "box_side", "boxes per image": "boxes_per_image"}


def main(arguments: Sequence[str]) -> None:
    options = vars(_build_parser().parse_args(arguments))
    prints_json = options.pop("json")

    from nadirlab.workflows.audit import audit

    result = audit(**options)
    print(json.dumps(to_builtins(result), indent=2) if prints_json else _format_result(result))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nadirlab audit", description="Print a dataset's statistics and problems.")
    add_data_arguments(parser)
    parser.add_argument(
        "--imgsz",
        type=parse_positive_integer,
        default=640,
        help="the training size at which small boxes are counted (default: 640)",
    )
    parser.add_argument(
        "--tile", type=int, help="tile size in scene pixels, or 0 for whole images (default: as in training)"
    )
    parser.add_argument(
        "--sheet", type=Path, metavar="FILE", help="the contact sheet (default: results/audit/NAME.jpg)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a sheet that nadirlab did not write")
    return parser


def _format_result(result: "AuditResult") -> str:
    def build_row(heading: str, values: Iterable[object]) -> dict[str, str]:
        return {"": escape_markdown(heading)} | dict(zip(result.splits, map(str, values)))

    splits = list(result.splits.values())
    rows = []
    for heading, field in COUNT_FIELDS.items():
        rows.append(build_row(heading, [getattr(split, field) for split in splits]))
    for heading, field in QUANTILE_FIELDS.items():
        rows.append(build_row(heading, [_format_quantiles(getattr(split, field)) for split in splits]))
    if result.task == "obb":
        rows.append(build_row("aspect ratio", [_format_quantiles(split.aspect_ratio, 1) for split in splits]))
        angle_counts = [split.angles or {} for split in splits]
        rows += [
            build_row(f"angle near {angle}°", [counts[angle] for counts in angle_counts]) for angle in angle_counts[0]
        ]
    class_rows = []
    for name in splits[0].classes:
        class_rows.append(build_row(name, [split.classes[name] for split in splits]))

    resized_span = f"a {result.tile} px tile" if result.tile else "an image's long side"
    blocks = [
        "\n".join([f"Format: {result.format}", *(f"Note: {note}" for note in result.notes)]),
        format_table(rows, text_columns=1),
        "Sides are in image pixels, as min / median / max.\n"
        f'"Under" counts the boxes narrower than that stride after {resized_span} is resized to {result.imgsz} px.',
    ]
    if result.task == "obb":
        blocks[-1] += "\nAn angle is that of the long side, clockwise from the image's x axis."
    if class_rows:
        blocks.append(format_table(class_rows, text_columns=1))
    blocks += [_format_problem(problem) for problem in result.problems] or ["No problems found."]
    if result.sheet:
        blocks.append(f"Contact sheet: {result.sheet}")
    return "\n\n".join(blocks)


def _format_quantiles(quantiles: "Quantiles | None", decimals: int = 0) -> str:
    if quantiles is None:
        return "–"
    return " / ".join(f"{value:.{decimals}f}" for value in (quantiles.min, quantiles.median, quantiles.max))


def _format_problem(problem: "Problem") -> str:
    description = problem.problem[0].upper() + problem.problem[1:]
    lines = [f"{description}: {problem.count}", *problem.where[:MAX_PRINTED_LOCATIONS]]
    if problem.count > MAX_PRINTED_LOCATIONS:
        lines.append("... (--json lists them all)")
    return "\n  ".join(lines)
