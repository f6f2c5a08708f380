"""Writes a report's files through `OutputGuard`, so that no content that a user created is lost.

A study from version 0.4.0 or from version control has no stored hashes, so its report files may or may not have been
edited. Their hashes are recorded when tracking starts, and each is copied to backup/ before it is first replaced.
"""

import hashlib
import json
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Literal

from nadirlab.errors import OutputExistsError
from nadirlab.file_io import write_text
from nadirlab.outputs import HASH_DIRECTORY, OutputGuard
from nadirlab.runs.layout import RECORD_FILE

FIGURES_DIRECTORY = "figures"
BACKUP_DIRECTORY = "backup"
INITIAL_HASHES_FILE = Path(HASH_DIRECTORY, "initial.json")
REPORT_FILE_PATTERNS = ("*.md", "*.tex", "*.csv", "*.html", f"{FIGURES_DIRECTORY}/*.png", f"{FIGURES_DIRECTORY}/*.pdf")

type ConflictPolicy = Literal["error", "keep", "overwrite"]
"""What happens to an existing file that nadirlab did not write, or that was edited since."""


def is_tracked(study_directory: Path) -> bool:
    return (study_directory / INITIAL_HASHES_FILE).exists()


def start_tracking(study_directory: Path) -> None:
    """Records the files that may be an earlier report. In a directory without runs, all files are the user's."""
    if is_tracked(study_directory):
        return
    hashes = {}
    if any(study_directory.glob(f"runs/*/{RECORD_FILE}")):
        for pattern in REPORT_FILE_PATTERNS:
            for path in filter(Path.is_file, study_directory.glob(pattern)):
                hashes[path.relative_to(study_directory).as_posix()] = _hash_file(path)
    (study_directory / HASH_DIRECTORY).mkdir(parents=True, exist_ok=True)
    write_text(study_directory / INITIAL_HASHES_FILE, json.dumps(hashes))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ReportFiles:
    """The outputs of one command in one study. File names are POSIX paths relative to the study directory."""

    def __init__(self, study_directory: Path, on_conflict: ConflictPolicy) -> None:
        self.study_directory = study_directory
        self.on_conflict = on_conflict
        self.guard = OutputGuard(overwrite=on_conflict == "overwrite", root=study_directory)
        self.kept_names: set[str] = set()
        self.backup_count = 0

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Under the `error` policy, nothing is written unless every file can be."""
        start_tracking(self.study_directory)
        initial_hashes = json.loads((self.study_directory / INITIAL_HASHES_FILE).read_bytes())
        outdated = {}
        backup_names = []
        conflicts = {}
        for name, content in contents.items():
            path = self.study_directory / name
            is_identical = path.is_file() and path.read_bytes() == content
            is_output = self.guard.is_unmodified_output(path)
            if is_identical and is_output:
                continue
            if is_identical or is_output:
                outdated[name] = content
            elif path.is_file() and initial_hashes.get(name) == _hash_file(path):
                backup_names.append(name)
                outdated[name] = content
            elif message := self._find_conflict(path):
                conflicts[name] = message
            else:
                outdated[name] = content

        if conflicts and self.on_conflict != "keep":
            raise OutputExistsError("\n".join(conflicts.values()))
        self.kept_names.update(conflicts)
        for name in backup_names:
            self._back_up_file(name)
        for name, content in outdated.items():
            # Each of these files has been checked or backed up above.
            with replace(self.guard, overwrite=True).write_file(self.study_directory / name) as temporary_path:
                temporary_path.write_bytes(content)

    def remove_outdated_files(self, paths: Iterable[Path]) -> None:
        """Removes only those that nadirlab wrote and nobody has edited, under any policy."""
        for path in paths:
            if self.guard.is_unmodified_output(path):
                path.unlink(missing_ok=True)

    def print_backup_notice(self) -> None:
        if self.backup_count:
            backup_directory = self.study_directory / BACKUP_DIRECTORY
            message = (
                f"The study had no hashes of its report files. Those that changed were copied to {backup_directory}"
            )
            print(message, file=sys.stderr, flush=True)

    def print_notices(self) -> None:
        self.print_backup_notice()
        if self.kept_names:
            command = shlex.join(["nadirlab", "report", str(self.study_directory), "--overwrite"])
            names = ", ".join(sorted(self.kept_names))
            message = f"Not updated, because nadirlab did not write the current content: {names}. To replace: {command}"
            print(message, file=sys.stderr, flush=True)

    def _find_conflict(self, path: Path) -> str | None:
        if path.parent.exists() and not path.parent.is_dir():
            return f"{path.parent} is not a directory; move it"
        if path.is_dir():
            return f"the output file {path} is a directory; move it"
        try:
            self.guard.check_path(path)
        except OutputExistsError:
            return f"{path} exists, and nadirlab did not write its current content; move it or add --overwrite"
        return None

    def _back_up_file(self, name: str) -> None:
        backup_path = self.study_directory / BACKUP_DIRECTORY / name
        numbered_paths = (backup_path.with_stem(f"{backup_path.stem}-{number}") for number in count(2))
        target = next(path for path in numbered_paths if not path.exists()) if backup_path.exists() else backup_path
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(self.study_directory / name, target)
        self.backup_count += 1
