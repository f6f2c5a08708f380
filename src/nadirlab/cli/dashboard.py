"""`nadirlab dashboard`: saves a W&B workspace that compares a study's rows. It uses the network."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nadirlab.errors import ConfigError, DataError
from nadirlab.runs.storage import load_study
from nadirlab.training.wandb_run import is_logged_in


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "nadirlab dashboard", description="Save a W&B workspace that compares a study's rows."
    )
    parser.add_argument(
        "study", type=Path, metavar="STUDY_DIR", help="whose runs were logged online, or have been synced"
    )
    parser.add_argument("--entity", help="the W&B user or team (default: the runs', else your default one)")
    parser.add_argument("--project", help="default: the runs'")
    flags = parser.parse_args(arguments)
    if not (records := load_study(flags.study)[0]):
        raise DataError(f"{flags.study} is not a study: it has no runs. Studies are in results/NAME")
    try:
        import wandb_workspaces  # noqa: F401
    except ImportError as error:
        raise ConfigError("the dashboard needs wandb-workspaces: pip install wandb-workspaces") from error
    import wandb

    if not is_logged_in():
        raise ConfigError("W&B has no API key; run `wandb login`")
    wandb_config = records[-1].config.wandb
    try:
        entity = flags.entity or wandb_config.entity or wandb.Api().default_entity
        print(_build_workspace(flags.study.resolve().name, entity, flags.project or wandb_config.project).save().url)
    except wandb.Error as error:
        raise ConfigError(f"W&B refused the dashboard; sync the runs first, and check the entity: {error}") from error


def _build_workspace(study: str, entity: Any, project: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    def build_line_plot(key: str) -> Any:
        return panels.LinePlot(title=key, x="epoch", y=[key], groupby_aggfunc="mean", groupby_rangefunc="minmax")

    def build_scatter_plot(cost: str) -> Any:
        return panels.ScatterPlot(x=panels.SummaryMetric(f"cost.{cost}"), y=panels.SummaryMetric("metrics.map"))

    bars = [
        panels.BarPlot(title=key, metrics=[f"metrics.{key}"], groupby_rangefunc="stddev") for key in ("map50", "map")
    ]
    sections = {
        "Tables": [panels.WeavePanelSummaryTable(table_name=name) for name in ("verdicts", "ablation", "per_class")],
        "Metrics": [
            *bars,
            build_scatter_plot("gflops"),
            build_scatter_plot("params"),
            panels.RunComparer(diff_only=True),
        ],
        "Training": [build_line_plot(key) for key in ("val/map50", "val/map", "loss/box", "lr")],
        "Detections": [panels.MediaBrowser(media_keys=["detections"])],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=re.sub(r"[^\w -]", " ", f"nadirlab {study}"),  # W&B takes symbols for emojis
        sections=[workspaces.Section(name=name, panels=members, is_open=True) for name, members in sections.items()],
        runset_settings=workspaces.RunsetSettings(
            filters=[workspaces.Config("study") == study], groupby=[workspaces.Metric("Group")]
        ),
    )
