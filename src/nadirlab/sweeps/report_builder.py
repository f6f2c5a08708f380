"""Builds a study's report. Only artifacts that are not cached yet need a worker process, and with it torch."""

import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from nadirlab.errors import ConfigError
from nadirlab.file_io import write_text
from nadirlab.outputs import HASH_DIRECTORY
from nadirlab.report.artifacts import find_missing_artifacts, get_heatmap_artifact
from nadirlab.report.options import OPTIONS_FILE, ReportOptions, load_options
from nadirlab.report.output_files import ReportFiles
from nadirlab.report.section_results import SectionResults
from nadirlab.report.study import Study, read_study
from nadirlab.report.writer import HTML_FILE, TABLE_FILE, format_summary, update_tables
from nadirlab.runs.layout import CODE_FILE, EXTERNAL_DIRECTORY, RECORD_FILE
from nadirlab.serialization import compute_digest
from nadirlab.sweeps import tasks
from nadirlab.sweeps.workers import WorkerPool

PAGE_DIGEST_FILE = Path(HASH_DIRECTORY, "page_inputs")  # the digest of the inputs of the current page
PAGE_INPUT_PATTERNS = (f"runs/*/{RECORD_FILE}", f"{EXTERNAL_DIRECTORY}/*", OPTIONS_FILE, CODE_FILE)


def build_report(
    study_directory: Path, workers: WorkerPool, figures: bool, force_redraw: bool = True, overwrite: bool = False
) -> list[SectionResults]:
    """Updates the report after a sweep or a latency measurement, and prints its tables.

    Without `overwrite`, a file that the user edited or created is kept, and one line on stderr names it.
    Without `force_redraw`, figures that are up to date are not drawn again.
    """
    files = ReportFiles(study_directory, "overwrite" if overwrite else "keep")
    return _write_report(files, workers, None, figures, force_redraw or overwrite)


def rebuild_report(
    study_directory: Path, workers: WorkerPool, options: ReportOptions, figures: bool, overwrite: bool
) -> None:
    """Implements `nadirlab report`. Without `overwrite`, a file that the user edited or created is an error."""
    if options.layer not in (None, load_options(study_directory).layer):
        _validate_layer(read_study(study_directory, options), workers)
    files = ReportFiles(study_directory, "overwrite" if overwrite else "error")
    _write_report(files, workers, options, figures, force_redraw=True)


def _write_report(
    files: ReportFiles, workers: WorkerPool, options: ReportOptions | None, figures: bool, force_redraw: bool
) -> list[SectionResults]:
    study_directory = files.study_directory
    page_path = study_directory / HTML_FILE
    digest_path = study_directory / PAGE_DIGEST_FILE
    try:
        study, results = update_tables(files, options)
        with FileLock(study_directory / ".page"):
            digest = _compute_input_digest(study_directory)
            is_page_current = page_path.exists() and digest_path.exists() and digest_path.read_text() == digest
            if figures and (force_redraw or not is_page_current):
                study, results = _write_page(files, workers, study, results)
                # A page or figure that was kept is out of date, so the next sweep tries again.
                write_text(digest_path, "" if files.kept_names else digest)
    finally:
        files.print_notices()

    print(f"\n{format_summary(study, results)}", flush=True)
    main_names = [TABLE_FILE, HTML_FILE] if figures else [TABLE_FILE]
    if written_paths := [str(study_directory / name) for name in main_names if name not in files.kept_names]:
        print(f"Written to {' and '.join(written_paths)}", flush=True)
    if page_path.exists() and not figures and not is_page_current:
        print(f"{page_path} and the figures are out of date; nadirlab report updates them.", flush=True)
    return results


def _write_page(
    files: ReportFiles, workers: WorkerPool, study: Study, results: list[SectionResults]
) -> tuple[Study, list[SectionResults]]:
    """Returns the study and its results, which are recomputed if a run's analysis may have been rebuilt."""
    from nadirlab.report.html_report import write_html_report  # Matplotlib is slow to import

    artifact_problems: Sequence[str] = []
    if missing_artifacts := find_missing_artifacts(study):
        artifact_problems = workers.call(tasks.build_artifacts, missing_artifacts)
        study, results = update_tables(files)
    for problem in write_html_report(files, study, results, artifact_problems):
        print(f"Skipped: {problem}", file=sys.stderr, flush=True)
    return study, results


def _validate_layer(study: Study, workers: WorkerPool) -> None:
    """Raises ConfigError if no row has a heatmap of `options.layer`, so that the study does not store that option."""
    artifacts = []
    for section in study.sections:
        if section.has_figures:
            artifacts += [get_heatmap_artifact(section, row) for row in section.plotted_rows]
    if artifacts and not any(artifact.path.exists() for artifact in artifacts):
        problems = workers.call(tasks.build_artifacts, artifacts)
        if len(problems) == len(artifacts):
            raise ConfigError("\n".join(problems))


def _compute_input_digest(study_directory: Path) -> str:
    paths = [path for pattern in PAGE_INPUT_PATTERNS for path in study_directory.glob(pattern)]
    return compute_digest(sorted((path.parent.name, path.name, path.stat().st_mtime_ns) for path in paths))
