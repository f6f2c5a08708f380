"""W&B runs, whose errors never stop training: the records on disk are the source of truth. No torch."""

import csv
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nadirlab.config.schema import WandbConfig
from nadirlab.runs.records import FinishedRun, RunRecord
from nadirlab.runs.storage import serialize_record
from nadirlab.serialization import to_builtins


@contextmanager
def report_wandb_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # besides wandb.Error, it raises OSError and others when its service process dies
        print(f"  W&B failed, and the results are only on disk: {error}", file=sys.stderr, flush=True)


@contextmanager
def open_wandb_run(study_directory: Path, config: WandbConfig, run_id: str | None, /, **metadata: Any) -> Iterator[Any]:
    """Yields the run, or None if W&B failed. Its id differs from `run_id` if the server refused that one."""
    run, exit_code = None, 1
    with report_wandb_errors():
        run = _start_run(study_directory, config, run_id, metadata)
    try:
        yield run
        exit_code = 0
    finally:
        if run is not None:
            with report_wandb_errors():
                run.finish(exit_code)


@contextmanager
def open_training_run(
    record: RunRecord, study_directory: Path, config: WandbConfig, history: Sequence[dict[str, float]]
) -> Iterator[Any]:
    """The W&B run of `record`, in the group of its row, with the rows of `history` logged."""
    settings = to_builtins(record.config)
    columns = {key: value for key, value in settings.items() if not isinstance(value, dict)} | record.choices
    with open_wandb_run(
        study_directory,
        config,
        record.wandb_id,
        name=record.name,
        group=record.name.replace(f"-seed{record.seed}-", "-"),
        job_type="train",
        config=columns | {"study": study_directory.name, "settings": settings},
    ) as run:
        if run is not None:
            with report_wandb_errors():
                run.define_metric("*", step_metric="epoch")
                for row in [] if run.resumed else history:
                    run.log(row)
        yield run


def log_run_summary(run: Any, record: FinishedRun) -> None:
    content = serialize_record(record)
    run.summary.update({"metrics": content["metrics"], "cost": content["cost"]})


def read_history(curves_path: Path) -> list[dict[str, float]]:
    rows = []
    for row in csv.DictReader(curves_path.read_text(encoding="utf-8").splitlines()):
        rows.append({key: float(value) for key, value in row.items() if value} | {"epoch": int(row["epoch"])})
    return rows


def is_logged_in() -> bool:
    """Whether an API key is configured. `wandb.login` would prompt for one."""
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    settings = wandb.setup().settings
    return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))


def _start_run(study_directory: Path, config: WandbConfig, run_id: str | None, metadata: dict[str, Any]) -> Any:
    import wandb

    new_id = uuid.uuid4().hex[:16]
    if config.mode == "online":
        reason = "it has no API key (run `wandb login`)"
        # The server never accepts the id of a deleted run again.
        for candidate_id in filter(None, (run_id, new_id)) if is_logged_in() else ():
            try:
                return _init_run(study_directory, config, "online", candidate_id, metadata)
            except wandb.Error as error:
                reason = str(error)
        print(f"  W&B cannot log online, so this run is logged offline: {reason}", flush=True)
    # An offline run cannot be resumed, so the new log replaces the old one.
    for directory in study_directory.glob(f"wandb/offline-run-*-{run_id}"):
        shutil.rmtree(directory, ignore_errors=True)
    return _init_run(study_directory, config, "offline", run_id or new_id, metadata)


def _init_run(study_directory: Path, config: WandbConfig, mode: Any, run_id: str, metadata: dict[str, Any]) -> Any:
    import wandb

    # These keep the machine's name, hardware, packages and git state out of the run.
    settings = wandb.Settings(
        silent=mode != "online",
        console="off",
        host="nadirlab",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    return wandb.init(
        mode=mode,
        project=config.project,
        entity=config.entity,
        id=run_id,
        resume="allow" if mode == "online" else None,
        dir=study_directory.absolute(),  # the service process keeps its first working directory
        reinit="create_new",  # concurrent runs share a process
        settings=settings,
        **metadata,
    )
