"""Logs to W&B what a study's training runs do not: its tables, and the runs that it reused."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nadirlab.config.schema import Config
from nadirlab.file_io import write_text
from nadirlab.report.section_results import SectionResults
from nadirlab.runs.layout import CURVES_FILE
from nadirlab.runs.records import FinishedRun
from nadirlab.runs.storage import save_record
from nadirlab.serialization import compute_digest
from nadirlab.sweeps.run_request import RunRequest
from nadirlab.training.wandb_run import (
    log_run_summary,
    open_training_run,
    open_wandb_run,
    read_history,
)

SUMMARY_STATE_FILE = ".summary"


def log_reused_run(request: RunRequest) -> None:
    """Gives a finished run a W&B run in this study, if it has none, so that the study's dashboard shows it."""
    config, run_directory, record = request.spec.config, request.run_directory, request.load_saved_record()
    if not config.uses_wandb or not isinstance(record, FinishedRun) or record.wandb_id:
        return
    history = read_history(run_directory / CURVES_FILE)
    with request.get_lock(), open_training_run(record, request.study_directory, config.wandb, history) as run:
        if run is not None:
            log_run_summary(run, record)
            save_record(replace(record, wandb_id=run.id), run_directory)


def log_study_tables(study_directory: Path, config: Config, sections: Sequence[SectionResults]) -> None:
    """One summary run holds the study's tables. They are logged again whenever they have changed."""
    if not config.uses_wandb:
        return
    tables = {}
    for number, section in enumerate(sections, 1):
        for name, table in section.tables.items():
            tables[name if number == 1 else f"{name}_{number}"] = table.flatten()
    state_path, digest = study_directory / SUMMARY_STATE_FILE, compute_digest(tables, config.wandb)
    run_id, logged_digest = json.loads(state_path.read_bytes()) if state_path.exists() else (None, None)
    if logged_digest == digest:
        return
    import wandb

    study = study_directory.name
    metadata = {"name": f"{study}-summary", "job_type": "summary", "config": {"study": study}}
    with open_wandb_run(study_directory, config.wandb, run_id, **metadata) as run:
        if run is not None:
            for name, flat_table in tables.items():
                run.log({name: wandb.Table(list(flat_table.columns), flat_table.rows, allow_mixed_types=True)})
            write_text(state_path, json.dumps([run.id, digest]))
