"""Loads a study directory as the sections of its report."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from nadirlab.config.baseline import Baseline, format_config_value, matches_baseline
from nadirlab.errors import ConfigError, DataError
from nadirlab.report.options import OPTIONS_FILE, ReportOptions, load_options, save_options
from nadirlab.report.output_files import is_tracked, start_tracking
from nadirlab.report.row_labels import NAME_KEY
from nadirlab.report.run_groups import RunGroup, group_comparable_runs
from nadirlab.report.section import Section
from nadirlab.runs.code_versions import find_code_changes, load_code_hashes
from nadirlab.runs.layout import RECORD_FILE
from nadirlab.runs.storage import load_external_results, load_record, load_study

MAX_COMPARED_ROWS = 50  # bounds the pairwise comparison of code versions


@dataclass(frozen=True)
class Study:
    directory: Path
    sections: Sequence[Section]
    problems: Sequence[str]  # a message for each file that could not be read

    @property
    def name(self) -> str:
        return self.directory.resolve().name


def validate_study_directory(directory: Path) -> None:
    """Raises DataError unless `directory` has a readable run record or a sweep has started in it. Writes nothing."""
    if is_tracked(directory):
        return
    reason = f"it has no runs/*/{RECORD_FILE}. Studies are in results/NAME"
    for path in directory.glob(f"runs/*/{RECORD_FILE}"):
        try:
            load_record(path.parent)
        except DataError as error:
            reason = str(error)
        else:
            return
    raise DataError(f"{directory} is not a study: {reason}")


def read_study(study_directory: Path, options: ReportOptions | None = None) -> Study:
    """`options` defaults to those that the study stores."""
    records, record_problems = load_study(study_directory)
    external_results, external_problems = load_external_results(study_directory)
    options = options or load_options(study_directory)
    if not options.baseline and not (study_directory / OPTIONS_FILE).exists():
        configured_baselines = (record.config.baseline for record in reversed(records))
        options = replace(options, baseline=next(filter(None, configured_baselines), None))

    sections: list[Section] = []
    for rows in group_comparable_runs(records, options.baseline, load_code_hashes(study_directory)):
        evaluation_key = rows[0].first_run.evaluation_key
        comparable_results = [result for result in external_results if result.evaluation_key == evaluation_key]
        code_changes = _find_section_code_changes(rows, sections)
        sections.append(Section(rows, comparable_results, code_changes, options, study_directory))
    return Study(study_directory, sections, [*record_problems, *external_problems])


def _find_section_code_changes(rows: Sequence[RunGroup], preceding_sections: Sequence[Section]) -> list[str]:
    preceding_rows: list[RunGroup] = []
    for section in preceding_sections:
        if section.rows[0].first_run.evaluation_key == rows[0].first_run.evaluation_key:
            preceding_rows += section.rows
    names: set[str] = set()
    for row in rows:
        for preceding_row in preceding_rows[:MAX_COMPARED_ROWS]:
            names.update(find_code_changes(row.first_run, preceding_row.first_run))
    return sorted(names)


def validate_row_options(study: Study, options: ReportOptions, stored_options: ReportOptions) -> None:
    """Checks that a new --ours or --baseline names a row. A stored one may name a row that has no run yet."""
    names = [name for section in study.sections for name in section.row_names.values()]
    if options.ours not in (None, stored_options.ours) and not any(
        section.is_row_named(row, options.ours) for section in study.sections for row in section.rows
    ):
        raise ConfigError(f"--ours: there is no row '{options.ours}'; the rows are: {'; '.join(names)}")
    runs = [row.first_run for section in study.sections for row in section.rows]
    if options.baseline not in (None, "baseline", stored_options.baseline) and not any(
        matches_baseline(options.baseline, run.choices, run.config) for run in runs
    ):
        raise ConfigError(f"--baseline matches no row; the rows are: {'; '.join(names)}")


def validate_name_keys(study: Study, keys: Collection[str]) -> None:
    """Raises ConfigError for a --name key that is no row, setting, value or dataset of the study."""
    valid_keys = set()
    for section in study.sections:
        valid_keys.add(f"data={section.rows[0].first_run.data.name}")
        for row, settings in zip(section.rows, section.labels.varying):
            valid_keys.add(f"{NAME_KEY}={section.row_names[row]}")
            for key, value in {**section.labels.shared, **settings}.items():
                valid_keys |= {key, f"{key}={format_config_value(value)}"}
    for key in keys:
        if key not in valid_keys:
            matches = get_close_matches(key, valid_keys) or sorted(valid_keys & {f"{NAME_KEY}={key}"})
            hint = f"did you mean {' or '.join(map(repr, matches))}?" if matches else "use row=ROW, KEY=VALUE or KEY"
            raise ConfigError(f"--name: the study has no '{key}'; {hint}")


def prepare_study(study_directory: Path, baseline: Baseline, margin: float | None = None) -> None:
    """Call it before a sweep trains. It starts tracking the report's files, and stores the options that are given."""
    start_tracking(study_directory)
    if baseline or margin:
        stored = load_options(study_directory)
        options = replace(stored, baseline=baseline or stored.baseline, margin=margin or stored.margin)
        if options != stored:
            save_options(options, study_directory)
