"""Checks and cleans a run directory. A file that the user added or edited is never deleted or overwritten."""

import filecmp
import shutil
import sys
import zipfile
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from nadirlab.errors import OutputExistsError
from nadirlab.file_io import atomic_write, find_temporary_files
from nadirlab.outputs import OutputGuard
from nadirlab.report.artifacts import ARTIFACT_DIRECTORY
from nadirlab.runs import layout

# What training and the report write in a run directory, except STATE_NAMES, which a copy of the run does not get.
RESULT_NAMES = (
    layout.CHECKPOINT_FILE,
    layout.CURVES_FILE,
    layout.PREDICTIONS_FILE,
    layout.ANALYSIS_FILE,
    layout.TRAINING_IMAGES_FILE,
    "batch.jpg",
    "predictions.jpg",
    ARTIFACT_DIRECTORY,
)
STATE_NAMES = (layout.RECORD_FILE, layout.RESUME_FILE, layout.EXTEND_FILE, layout.TRACEBACK_FILE)


def has_complete_checkpoint(run_directory: Path) -> bool:
    """A torch checkpoint is a ZIP archive, whose index is at the end, so any truncation is detected."""
    try:
        with zipfile.ZipFile(run_directory / layout.CHECKPOINT_FILE) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


def back_up_files(run_directory: Path, names: Iterable[str | Path] = RESULT_NAMES) -> None:
    """Move the named files, which are about to be replaced, to a new directory `previous-N`."""
    paths = [run_directory / name for name in names]
    existing_paths = [path for path in paths if path.exists(follow_symlinks=False)]
    if not existing_paths:
        return
    candidates = (run_directory / f"previous-{number}" for number in count(1))
    backup_directory = next(path for path in candidates if not path.exists())
    for path in existing_paths:
        destination = backup_directory / path.relative_to(run_directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)
    print(f"  moved the files that this run replaces to {backup_directory}", flush=True)


def copy_results(source: Path, destination: Path) -> None:
    """Copy a finished run's files, except its record. Its caller writes that last, to mark the copy as complete."""
    all_names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    visible_names = [name for name in all_names if not any(part.startswith(".") for part in name.parts)]
    names = [
        name
        for name in visible_names
        if str(name) not in STATE_NAMES and not _are_files_equal(source / name, destination / name)
    ]
    back_up_files(destination, names)
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(destination / name) as temporary_path:
            shutil.copyfile(source / name, temporary_path)


def _are_files_equal(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)


def save_traceback(run_directory: Path, trace: str) -> None:
    try:
        OutputGuard(root=run_directory).write_text(run_directory / layout.TRACEBACK_FILE, trace)
    except OutputExistsError:
        print(trace, file=sys.stderr, flush=True)


def remove_failure_files(run_directory: Path) -> None:
    """Delete the traceback and the partial writes that a failed or killed attempt left."""
    traceback_path = run_directory / layout.TRACEBACK_FILE
    if OutputGuard(root=run_directory).is_unmodified_output(traceback_path):
        traceback_path.unlink()
    for path in find_temporary_files(run_directory):
        # A user's `.20270101-notes` matches the pattern too.
        if path.name.partition("-")[2] in (*RESULT_NAMES, *STATE_NAMES):
            path.unlink()


def remove_temporary_files(run_directory: Path) -> None:
    """Delete what a finished run no longer needs."""
    remove_failure_files(run_directory)
    resume_path, checkpoint_path = run_directory / layout.RESUME_FILE, run_directory / layout.CHECKPOINT_FILE
    # A resume.ckpt that is newer than the final checkpoint was put there by the user.
    if resume_path.exists() and resume_path.stat().st_mtime_ns <= checkpoint_path.stat().st_mtime_ns:
        resume_path.unlink()
