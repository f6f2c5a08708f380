"""The command line. Each command imports what it needs when it runs, so that --help and `report` start quickly."""

import importlib
import os
import sys
from collections.abc import Sequence

from nadirlab.errors import NadirlabError

COMMANDS = {
    "train": "train, evaluate and log each run of a sweep, and write the study's report",
    "plan": "print the parameters, GFLOPs, status and remaining time of each run, without training",
    "speed": "measure the latency of a study's rows, for example after a sweep on a cluster",
    "report": "write a study's tables, verdicts, figures and report.html",
    "dashboard": "save a W&B workspace that compares a study's rows",
    "audit": "print a dataset's statistics and annotation problems",
    "evaluate": "evaluate a run, or another tool's predictions, on a dataset",
    "predict": "detect objects in images and whole scenes; write GeoJSON, GeoPackage, CSV and more",
    "export": "export a run to ONNX Runtime or OpenVINO, in float or int8, checked against PyTorch",
}
USAGE = "\n".join(
    [
        "usage: nadirlab COMMAND [--help] ...\n       nadirlab --version\n",
        "Ablation studies of object detectors on overhead imagery.\n",
        *(f"  {name:<11}{summary}" for name, summary in COMMANDS.items()),
    ]
)
INTERRUPT_STATUS = 130


def main(arguments: Sequence[str] | None = None) -> None:
    # Windows would write redirected output in a code page that has no ✓ or Δ. The variable is for the workers.
    os.environ["PYTHONIOENCODING"] = "utf-8:backslashreplace"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    command, *command_arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        return print(USAGE)
    if command == "--version":
        from importlib.metadata import version

        return print(version("nadirlab"))
    if command not in COMMANDS:
        sys.exit(f"error: there is no command {command}\n\n{USAGE}")
    try:
        importlib.import_module(f"nadirlab.cli.{command}").main(command_arguments)
    except BrokenPipeError:  # as in `| head`
        sys.exit(1)
    except (NadirlabError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPT_STATUS)
