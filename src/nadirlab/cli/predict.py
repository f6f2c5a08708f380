"""`nadirlab predict`: detects objects in images and whole scenes, and writes maps, tables or previews."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nadirlab predict", description="Detect objects in images and whole scenes.")
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="such as results/demo/runs/NAME, or an export")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="an image, a GeoTIFF of any size, or a directory")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        action="append",
        default=[],
        metavar="OUT",
        help=".geojson, .gpkg, .csv, .json (COCO), .png or .jpg (a preview), or a directory (DOTA's files); repeatable",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that nadirlab did not write")
    parser.add_argument("--confidence", type=float, help="the minimum score (default: that of the run's best F1)")
    parser.add_argument("--bands", type=_parse_bands, metavar="4,3,2", help="the scene's bands (default: as trained)")
    parser.add_argument("--nodata", type=float, metavar="VALUE", help="the no-data value, if the files declare none")
    parser.add_argument(
        "--resolution", type=float, metavar="METERS", help="the scene's pixel size (default: its georeference or gsd)"
    )
    parser.add_argument("--trained-at", type=float, metavar="METERS", help="the pixel size of the training images")
    parser.add_argument("--window", type=int, metavar="PIXELS", help="the maximum side of the network's input")
    parser.add_argument(
        "--precision",
        default="auto",
        help="float32, float16 or bfloat16 (default: bfloat16 if the device supports it)",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="the directory with your custom modules")
    return parser


def _parse_bands(text: str) -> list[int]:
    try:
        return [int(band) for band in text.strip("[]").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a list of band numbers, such as 4,3,2") from None


def main(arguments: Sequence[str]) -> None:
    flags = _build_parser().parse_args(arguments)

    from nadirlab.inference.predict_options import PredictOptions
    from nadirlab.inference.sources import find_image_files
    from nadirlab.inference.writers import DetectionWriter
    from nadirlab.outputs import OutputGuard
    from nadirlab.training.hardware import keep_freed_memory
    from nadirlab.workflows.loader import list_model_files, load

    options = PredictOptions(**{field.name: getattr(flags, field.name) for field in fields(PredictOptions)})
    keep_freed_memory()
    predictor = load(flags.run, flags.device, flags.config_dir)
    files = find_image_files(flags.source.expanduser())
    guard = OutputGuard(flags.overwrite, [*files.values(), *list_model_files(flags.run.expanduser())])
    config = predictor.config
    writers = [DetectionWriter(path, config.classes, guard, len(files), config.task) for path in flags.output]
    for writer in writers:
        for name in files:
            writer.check_scene_name(name)

    start_time = time.perf_counter()
    detections = predictor.predict_files(files, options, [writer.check_scene for writer in writers])
    seconds = time.perf_counter() - start_time
    for writer in writers:
        writer.write_detections(detections.scenes, detections.by_scene)

    runtime = predictor.detector.runtime
    if (precision := predictor.choose_precision(options.precision)) != "float32":
        runtime += f", {precision}"
    print(detections, *detections.notes, f"{seconds:.1f} s with {runtime}", sep="\n  ")
    if writers:
        print(f"Written to {', '.join(str(writer.path) for writer in writers)}")
    else:
        print("Nothing was written; set an output file with -o")
    if detections.skipped:
        sys.exit("\n  ".join([f"error: {len(detections.skipped)} of the files were skipped:", *detections.skipped]))
