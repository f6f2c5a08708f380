"""Writes each of a study's tables as Markdown, LaTeX and CSV."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import BaseFileLock, FileLock

from nadirlab.report import latex, markdown
from nadirlab.report.ablation import build_ablation_table
from nadirlab.report.column_selection import select_columns, validate_column_names
from nadirlab.report.csv_writer import format_csv
from nadirlab.report.options import ReportOptions, load_options, save_options
from nadirlab.report.output_files import ReportFiles
from nadirlab.report.section_results import TABLE_TITLES, SectionResults, collect_tables, compute_section_results
from nadirlab.report.study import Study, read_study, validate_name_keys, validate_row_options, validate_study_directory
from nadirlab.report.table import Table

TABLE_FILE = "ablation.md"
HTML_FILE = "report.html"
LATEX_DOCUMENT_FILE = "tables.tex"
SETUP_STEM = "setup"
TABLE_SUFFIXES = (".md", ".tex", ".csv")


def write_ablation(study_directory: Path) -> None:
    """Writes only the ablation table, which is fast enough to follow every job. Edited files are kept silently."""
    files = ReportFiles(study_directory, "keep")
    with _create_table_lock(study_directory):
        study = read_study(study_directory)
        tables = [build_ablation_table(section) for section in study.sections]
        files.write_files(_format_table_files(study, "ablation", tables))
    files.print_backup_notice()


def write_tables(study_directory: Path, overwrite: bool = False) -> None:
    """Writes all tables with the stored options. Without `overwrite`, edited files are kept and named on stderr."""
    files = ReportFiles(study_directory, "overwrite" if overwrite else "keep")
    update_tables(files)
    files.print_notices()


def update_tables(files: ReportFiles, options: ReportOptions | None = None) -> tuple[Study, list[SectionResults]]:
    """Writes all tables. `options` replace the stored options, unless they are invalid or a file is in conflict."""
    study_directory = files.study_directory
    with _create_table_lock(study_directory):
        stored_options = load_options(study_directory)
        options = options or stored_options
        study = read_study(study_directory, options)
        validate_row_options(study, options, stored_options)
        validate_name_keys(study, options.names.keys() - stored_options.names.keys())
        results = [compute_section_results(section) for section in study.sections]
        if options.columns and options.columns != stored_options.columns:
            validate_column_names(collect_tables(results, "ablation"), options.columns)

        contents = _format_setup_files(study, results)
        present_kinds = [SETUP_STEM] if contents else []
        outdated_paths = []
        for kind in TABLE_TITLES:
            tables = collect_tables(results, kind)
            if tables or kind == "ablation":
                contents |= _format_table_files(study, kind, tables)
                present_kinds.append(kind)
            else:
                outdated_paths += [study_directory / f"{kind}{suffix}" for suffix in TABLE_SUFFIXES]
        contents[LATEX_DOCUMENT_FILE] = latex.format_document(present_kinds).encode()
        files.write_files(contents)
        files.remove_outdated_files(outdated_paths)
        if options != stored_options:
            # A study without report.json takes its baseline from its runs, so that one has to be stored as well.
            baseline = study.sections[0].options.baseline if study.sections else options.baseline
            save_options(replace(options, baseline=baseline), study_directory)
    return study, results


def format_summary(study: Study, results: Sequence[SectionResults]) -> str:
    """The ablation table and the verdicts, as a command prints them."""
    summary = markdown.format_document(study.name, collect_tables(results, "ablation"), study.problems)
    if verdict_tables := collect_tables(results, "verdicts"):
        summary += "\n" + markdown.format_document(TABLE_TITLES["verdicts"], verdict_tables)
    return summary


def _create_table_lock(study_directory: Path) -> BaseFileLock:
    """Held from reading the records to writing the tables, so that older tables never replace newer ones."""
    validate_study_directory(study_directory)
    return FileLock(study_directory / ".lock")


def _format_setup_files(study: Study, results: Sequence[SectionResults]) -> dict[str, bytes]:
    """File name → content, with one paragraph per section. Empty until a run has finished."""
    paragraphs = list(dict.fromkeys(result.setup for result in results if result.setup))
    if not paragraphs:
        return {}
    return {
        f"{SETUP_STEM}.md": markdown.format_paragraphs(f"{study.name}: Experimental setup", paragraphs).encode(),
        f"{SETUP_STEM}.tex": latex.format_paragraphs(paragraphs).encode(),
    }


def _format_table_files(study: Study, kind: str, tables: Sequence[Table]) -> dict[str, bytes]:
    """File name → content."""
    title = TABLE_TITLES[kind]
    if kind == "ablation":
        markdown_title = study.name
        latex_tables: Sequence[Table] = [
            select_columns(table, section.options.columns or ()) for table, section in zip(tables, study.sections)
        ]
    else:
        markdown_title = f"{study.name}: {title}"
        latex_tables = [select_columns(table, ()) for table in tables] if kind == "comparison" else tables
    return {
        f"{kind}.md": markdown.format_document(markdown_title, tables, study.problems).encode(),
        f"{kind}.tex": latex.format_fragment(latex_tables, f"{study.name}-{kind}").encode(),
        f"{kind}.csv": format_csv(tables).encode(),
    }
