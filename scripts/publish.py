"""Copies a study without its weights, predictions, imagery and local paths, and writes the report of the copy.

python scripts/publish.py results/STUDY results/published/NAME
"""

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from nadirlab import cli
from nadirlab.report.options import OPTIONS_FILE
from nadirlab.runs.layout import ANALYSIS_FILE, CURVES_FILE
from nadirlab.runs.records import RunRecord
from nadirlab.runs.storage import load_study, save_record


def remove_local_paths(record: RunRecord) -> RunRecord:
    """Replaces the dataset's directory by its name, and the path of the initial weights by their file name."""
    dataset_name = record.data.name
    # The longer root goes first, because it may contain the other.
    roots = sorted({record.data.root, record.config.data.root or record.data.root}, key=len, reverse=True)

    def replace_roots(text: str) -> str:
        for root in roots:
            text = text.replace(root, dataset_name)
        return text

    data = replace(record.data, root=dataset_name, warnings=list(map(replace_roots, record.data.warnings)))
    config = replace(
        record.config,
        data=replace(record.config.data, root=dataset_name),
        results_dir="results",
        weights=record.config.weights and Path(record.config.weights).name,
    )
    return replace(record, data=data, config=config)


def publish_study(study_directory: Path, output_directory: Path) -> None:
    records, problems = load_study(study_directory)
    if problems:
        sys.exit("\n".join(problems))
    if not records:
        sys.exit(f"{study_directory} has no runs")
    if unfinished_names := [record.name for record in records if record.status != "finished"]:
        sys.exit(f"these runs have not finished; repeat their sweep or remove them: {', '.join(unfinished_names)}")
    if output_directory.exists():
        sys.exit(f"{output_directory} exists; choose a new directory")

    for record in records:
        run_directory = output_directory / "runs" / record.name
        run_directory.mkdir(parents=True)
        for name in (CURVES_FILE, ANALYSIS_FILE):
            shutil.copyfile(study_directory / "runs" / record.name / name, run_directory / name)
        save_record(remove_local_paths(record), run_directory)
    if (study_directory / OPTIONS_FILE).exists():
        shutil.copyfile(study_directory / OPTIONS_FILE, output_directory / OPTIONS_FILE)
    cli.main(["report", str(output_directory)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study_directory", type=Path)
    parser.add_argument("output_directory", type=Path, help="must not exist yet")
    arguments = parser.parse_args()
    publish_study(arguments.study_directory, arguments.output_directory)
