"""Reads and writes the records of a study directory, in every released format."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from nadirlab.config.schema import DEFAULT_OPTIONS
from nadirlab.errors import DataError
from nadirlab.file_io import write_text
from nadirlab.runs.layout import EXTERNAL_DIRECTORY, RECORD_FILE
from nadirlab.runs.measurements import Latency
from nadirlab.runs.records import ExternalResult, FinishedRun, RunRecord
from nadirlab.serialization import compute_digest, from_builtins, to_builtins

FORMAT = 2
# In the file these are `{}` until they are known, and `cost` also holds the fields of `latency`.
OPTIONAL_SECTIONS = ("environment", "training", "metrics", "cost")


def serialize_record(record: RunRecord) -> dict[str, Any]:
    """The content of run.json."""
    content = to_builtins(record) | {"format": FORMAT}
    content |= {key: content[key] or {} for key in OPTIONAL_SECTIONS}
    content["cost"] |= content.pop("latency") or {}
    return content


def save_record(record: RunRecord, run_directory: Path) -> None:
    _write_json(run_directory / RECORD_FILE, serialize_record(record))


def load_record(run_directory: Path) -> RunRecord:
    """A `FinishedRun` if the status is `finished`."""
    return _load_file(run_directory / RECORD_FILE, _parse_record)


def load_finished_run(run_directory: Path) -> FinishedRun:
    record = load_record(run_directory)
    if not isinstance(record, FinishedRun):
        raise DataError(f"{run_directory} has not finished training (status: {record.status}); repeat its sweep")
    return record


def load_study(study_directory: Path) -> tuple[list[RunRecord], list[str]]:
    """The study's records, oldest first, and a message for each record that is unreadable or a duplicate."""
    records, problems = _load_files(study_directory.glob(f"runs/*/{RECORD_FILE}"), _parse_record)
    # Of duplicates, keep a finished run, and then the one that was not renamed.
    records.sort(key=lambda record: (record.status != "finished", f"-seed{record.seed}-" not in record.name))
    by_identity: dict[str, RunRecord] = {}
    for record in records:
        original = by_identity.setdefault(record.identity, record)
        if original is not record:
            problems.append(f"{study_directory / 'runs' / record.name} is the same run as {original.name}")
    return sorted(by_identity.values(), key=lambda record: record.started), problems


def select_finished(records: Iterable[RunRecord]) -> list[FinishedRun]:
    return [record for record in records if isinstance(record, FinishedRun)]


def save_external_result(result: ExternalResult, study_directory: Path) -> None:
    """Replaces a result with the same name and evaluation key."""
    stem = re.sub(r"[^A-Za-z0-9-]", "_", result.name)[:60]
    path = (
        study_directory / EXTERNAL_DIRECTORY / f"{stem}-{compute_digest(result.name, result.evaluation_key)[:8]}.json"
    )
    path.parent.mkdir(exist_ok=True)
    _write_json(path, to_builtins(result) | {"format": FORMAT})


def load_external_results(study_directory: Path) -> tuple[list[ExternalResult], list[str]]:
    paths = study_directory.glob(f"{EXTERNAL_DIRECTORY}/[!.]*.json")
    return _load_files(paths, lambda content, path: from_builtins(content, ExternalResult))


def _parse_record(content: dict[str, Any], path: Path) -> RunRecord:
    cost = content["cost"]
    latency = {field.name: cost[field.name] for field in fields(Latency) if field.name in cost}
    content |= {key: content[key] or None for key in OPTIONAL_SECTIONS}
    # A group that is newer than the run had its default option.
    content["choices"] = DEFAULT_OPTIONS | {"task": "detect"} | content["choices"]
    # The directory's name is the run's name, so that a user can rename it.
    content |= {"latency": latency or None, "name": path.absolute().parent.name}
    return from_builtins(content, FinishedRun if content["status"] == "finished" else RunRecord)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _load_file[T](path: Path, parse: Callable[[dict[str, Any], Path], T]) -> T:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise DataError(f"{path} has format {content['format']}, from a newer nadirlab; upgrade to read it")
        return parse(content, path)
    except (OSError, ValueError, TypeError, KeyError) as error:
        message = f"{path} is not a readable run record ({error}); restore it, or delete its directory"
        raise DataError(message) from error


def _load_files[T](paths: Iterable[Path], parse: Callable[[dict[str, Any], Path], T]) -> tuple[list[T], list[str]]:
    loaded, problems = [], []
    for path in sorted(paths):
        try:
            loaded.append(_load_file(path, parse))
        except DataError as error:
            problems.append(str(error))
    return loaded, problems
