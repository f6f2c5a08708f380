"""Compares the code hashes of runs, and stores those of a study's latest sweep."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from nadirlab.file_io import write_text
from nadirlab.runs.layout import CODE_FILE
from nadirlab.runs.records import RunRecord


def find_code_changes(first: RunRecord, second: RunRecord) -> list[str]:
    """The definitions that both runs use, in different versions. Empty if the runs are comparable."""
    changed = find_hash_conflicts(first.code_hashes, second.code_hashes)
    return [name for name in changed if name != "nadirlab"] or changed


def find_hash_conflicts(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    return [name for name, code_hash in first.items() if second.get(name, code_hash) != code_hash]


def load_code_hashes(study_directory: Path) -> dict[str, str]:
    """The hashes at the study's latest sweep. After an edit is reverted, they differ from its newest runs'."""
    with suppress(OSError, ValueError, TypeError):  # they only decide which table comes first
        return dict(json.loads((study_directory / CODE_FILE).read_bytes()))
    return {}


def save_code_hashes(study_directory: Path, records: Iterable[RunRecord]) -> None:
    stored = load_code_hashes(study_directory)
    updated = dict(stored)
    for record in records:
        updated |= record.code_hashes
    if updated != stored:
        study_directory.mkdir(parents=True, exist_ok=True)
        write_text(study_directory / CODE_FILE, json.dumps(updated))
