"""Finds the existing runs that satisfy a request, by fingerprint and in every study, and reuses them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from nadirlab.config.identity import EXPERIMENT_KEYS
from nadirlab.errors import DataError
from nadirlab.runs.code_versions import find_code_changes, find_hash_conflicts, load_code_hashes
from nadirlab.runs.layout import RECORD_FILE, RESUME_FILE
from nadirlab.runs.records import RunRecord
from nadirlab.runs.storage import load_record, load_study, save_record
from nadirlab.serialization import compute_digest
from nadirlab.sweeps.run_files import copy_results, has_complete_checkpoint, remove_temporary_files
from nadirlab.sweeps.run_request import RunRequest

TABLE_KEYS = ("study", "baseline", "sequential", "tuning", *EXPERIMENT_KEYS)
CacheState = Literal["finished", "stale", "resumable", "new"]


@dataclass(frozen=True)
class CacheStatus:
    state: CacheState
    run_directory: Path  # in the request's study; the user may have renamed it
    source: Path | None = None  # the finished run to reuse, in any study
    edited_names: Sequence[str] = ()  # the definitions that changed since the stale run was trained
    has_damaged_checkpoint: bool = False


class _StoredRun(NamedTuple):
    directory: Path
    record: RunRecord

    def is_reusable(self) -> bool:
        return self.record.status == "finished" and has_complete_checkpoint(self.directory)


def find_cached_runs(requests: Sequence[RunRequest]) -> list[CacheStatus]:
    """The status of each request. Nothing is written."""
    study_directories = {request.study_directory for request in requests}
    runs_by_key: dict[tuple, list[_StoredRun]] = defaultdict(list)
    for results_directory in {directory.parent for directory in study_directories}:
        for runs_directory in sorted(results_directory.glob("*/runs")):
            records, _ = load_study(runs_directory.parent)
            for record in records:
                run = _StoredRun(runs_directory / record.name, record)
                runs_by_key[_get_lookup_key(results_directory, record)].append(run)
    code_hashes = {directory: load_code_hashes(directory) for directory in study_directories}
    statuses = []
    for request in requests:
        candidates = runs_by_key[_get_lookup_key(request.study_directory.parent, request.record)]
        statuses.append(_get_cache_status(request, candidates, code_hashes[request.study_directory]))
    return statuses


def _get_lookup_key(results_directory: Path, record: RunRecord) -> tuple:
    """A run's identity without its code, so that stale runs match too."""
    return results_directory, record.seed, record.fingerprints.config, record.fingerprints.data


def _get_cache_status(
    request: RunRequest, candidates: Sequence[_StoredRun], study_code_hashes: Mapping[str, str]
) -> CacheStatus:
    request.load_saved_record()  # raises on an unreadable record, which may be a finished run's

    def is_current(run: _StoredRun) -> bool:
        original_identity = compute_digest(run.record.fingerprints, run.record.seed)
        return request.record.identity in (run.record.identity, original_identity)

    def is_in_study(run: _StoredRun) -> bool:
        return run.directory.parent == request.run_directory.parent

    def rank_run(run: _StoredRun) -> tuple:
        was_last_used = not find_hash_conflicts(run.record.code_hashes, study_code_hashes)
        return is_current(run), is_in_study(run), was_last_used, run.record.started

    existing = next((run for run in candidates if is_in_study(run) and is_current(run)), None)
    run_directory = existing.directory if existing else request.run_directory
    best = max(filter(_StoredRun.is_reusable, candidates), key=rank_run, default=None)
    edited_names = []
    if best and not is_current(best):
        edited_names = find_code_changes(best.record, request.record) or ["the detector's modules"]
    if best and (is_current(best) or request.spec.config.accept_stale):
        destination = best.directory if is_in_study(best) else run_directory
        return CacheStatus("finished", destination, best.directory, edited_names)
    if existing:
        state: CacheState = "resumable" if (run_directory / RESUME_FILE).exists() else "new"
        return CacheStatus(state, run_directory, has_damaged_checkpoint=existing.record.status == "finished")
    return CacheStatus("stale" if best else "new", run_directory, edited_names=edited_names)


def find_finished_copy(request: RunRequest) -> Path | None:
    """The run's directory, in this study or another, if a process has finished it since `find_cached_runs`."""
    if request.read_status() == "finished":
        return request.run_directory
    for path in sorted(request.study_directory.parent.glob(f"*/runs/{request.record.name}/{RECORD_FILE}")):
        with suppress(DataError):
            run = _StoredRun(path.parent, load_record(path.parent))
            if run.record.identity == request.record.identity and run.is_reusable():
                return run.directory
    return None


def _choose_wandb_id(request: RunRequest) -> str | None:
    """A W&B run belongs to one study. A copy keeps an id only if it restores a run that this study has logged."""
    previous = request.load_saved_record()
    return previous.wandb_id if previous and previous.status == "finished" else None


def reuse_run(request: RunRequest, source: Path) -> None:
    """Satisfy `request`, whose lock the caller holds, with the finished run in `source`."""
    original, config = load_record(source), request.spec.config
    is_copy = source != request.run_directory
    table_values = {key: getattr(config, key) for key in TABLE_KEYS if is_copy or getattr(config, key)}
    is_stale = original.fingerprints != request.record.fingerprints
    record = replace(
        original,
        config=replace(original.config, **table_values),
        data=replace(original.data, root=request.record.data.root),
        accepted=request.record.version if is_stale else None,
        latency=None if is_copy else original.latency,  # it must be measured together with this study's rows
        wandb_id=_choose_wandb_id(request) if is_copy else original.wandb_id,
    )
    if is_copy:
        copy_results(source, request.run_directory)
    if is_copy or record != original:
        save_record(record, request.run_directory)
    remove_temporary_files(request.run_directory)
    note = " (stale, accepted)" if is_stale else ""
    print(f"{request.title}\n  already finished{note}: {source}", flush=True)
