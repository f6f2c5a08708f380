"""The inputs of figures that need a model or the images. Each is built once and cached in its run's directory."""

import io
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section
from nadirlab.report.study import Study
from nadirlab.runs.layout import ANALYSIS_FILE, CHECKPOINT_FILE, PREDICTIONS_FILE
from nadirlab.runs.records import RunRecord
from nadirlab.serialization import compute_digest

ARTIFACT_DIRECTORY = "exhibits"
HEATMAP_COUNT = 3  # the first sample images


@dataclass(frozen=True)
class ReportArtifact:
    kind: Literal["analysis", "samples", "heat", "graph", "versus", "distribution"]
    run_directory: Path
    path: Path
    layer: str | None = None  # for `heat`
    baseline: Path | None = None  # for `versus`: the baseline's run directory

    @property
    def is_cached(self) -> bool:
        """False for a truncated archive, so that it is rebuilt."""
        return zipfile.is_zipfile(self.path) if self.path.suffix == ".npz" else self.path.exists()

    @property
    def is_buildable(self) -> bool:
        """False in a published study, which has no weights or predictions."""
        source_file = CHECKPOINT_FILE if self.kind in ("heat", "graph") else PREDICTIONS_FILE
        return (self.run_directory / source_file).exists()


def get_analysis_artifact(section: Section, run: RunRecord) -> ReportArtifact:
    run_directory = section.get_run_directory(run)
    return ReportArtifact("analysis", run_directory, run_directory / ANALYSIS_FILE)


def get_samples_artifact(section: Section) -> ReportArtifact:
    run_directory = _get_example_directory(section, section.evaluated_rows[0])
    return ReportArtifact("samples", run_directory, run_directory / ARTIFACT_DIRECTORY / "samples.npz")


def get_distribution_artifact(section: Section) -> ReportArtifact:
    run_directory = _get_example_directory(section, section.evaluated_rows[0])
    return ReportArtifact("distribution", run_directory, run_directory / ARTIFACT_DIRECTORY / "distribution.npz")


def get_heatmap_artifact(section: Section, row: RunGroup) -> ReportArtifact:
    run_directory = _get_example_directory(section, row)
    stem = "heat"
    if layer := section.options.layer:
        stem += f"-{re.sub(r'[^A-Za-z0-9_.]', '_', layer)[:60]}-{compute_digest(layer)[:4]}"
    return ReportArtifact("heat", run_directory, run_directory / ARTIFACT_DIRECTORY / f"{stem}.npz", layer)


def get_graph_artifact(section: Section, row: RunGroup) -> ReportArtifact:
    run_directory = _get_example_directory(section, row)
    return ReportArtifact("graph", run_directory, run_directory / ARTIFACT_DIRECTORY / "model_graph.json")


def get_detections_artifact(section: Section) -> ReportArtifact:
    baseline_run = section.get_example_run(section.evaluated_rows[0])
    run_directory = _get_example_directory(section, section.proposed_row)
    baseline_digest = compute_digest(baseline_run.fingerprints, baseline_run.seed)[:8]
    path = run_directory / ARTIFACT_DIRECTORY / f"versus-{baseline_digest}.npz"
    return ReportArtifact("versus", run_directory, path, baseline=section.get_run_directory(baseline_run))


def _get_example_directory(section: Section, row: RunGroup) -> Path:
    return section.get_run_directory(section.get_example_run(row))


def find_missing_artifacts(study: Study) -> list[ReportArtifact]:
    """The artifacts that the study's figures need, that are not cached, and that can be built."""
    artifacts = []
    for section in study.sections:
        for row in section.evaluated_rows:
            artifacts += [get_analysis_artifact(section, run) for run in row.finished_runs]
        if not section.has_figures:
            continue
        artifacts += [get_samples_artifact(section), get_distribution_artifact(section)]
        artifacts += [get_heatmap_artifact(section, row) for row in section.plotted_rows]
        artifacts.append(get_graph_artifact(section, section.evaluated_rows[0]))
        if len(section.evaluated_rows) > 1:
            artifacts += [get_graph_artifact(section, section.proposed_row), get_detections_artifact(section)]
    return [artifact for artifact in artifacts if not artifact.is_cached and artifact.is_buildable]


def encode_jpeg(image: np.ndarray) -> np.ndarray:
    """Encodes an (H, W, 3) uint8 image as a 1-D array of JPEG bytes."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=92, subsampling=0)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def decode_jpeg(encoded: np.ndarray) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(encoded.tobytes())))
