"""Writes a study's figures, and a self-contained HTML page with its tables and figures."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2
from PIL import Image

from nadirlab.report.figures.rendering import RenderedFigure, render_figures
from nadirlab.report.figures.style import DPI
from nadirlab.report.output_files import FIGURES_DIRECTORY, ReportFiles
from nadirlab.report.section_results import TABLE_TITLES, SectionResults
from nadirlab.report.study import Study
from nadirlab.report.verdict_tables import summarize_verdicts
from nadirlab.report.writer import HTML_FILE

EMBEDDED_DPI = 200
DEVICE_PIXEL_RATIO = 1.5  # embedded pixels per CSS pixel


@dataclass(frozen=True)
class EmbeddedFigure:
    caption: str
    stem: str  # of its PNG and PDF files
    jpeg_base64: str
    width: int  # in CSS pixels


@dataclass(frozen=True)
class PageSection:
    results: SectionResults
    summary: str
    figures: Mapping[str, EmbeddedFigure]  # by name


def write_html_report(
    files: ReportFiles, study: Study, results: Sequence[SectionResults], artifact_problems: Sequence[str]
) -> list[str]:
    """Returns `artifact_problems` and a message for each unreadable input of a figure. The page lists them too."""
    problems = list(artifact_problems)
    contents = {}
    page_sections = []
    for section_number, section_results in enumerate(results, 1):
        figures, figure_problems = render_figures(section_results)
        problems += figure_problems
        embedded_figures = {}
        for figure in figures:
            stem = figure.name if section_number == 1 else f"{figure.name}_{section_number}"
            contents[f"{FIGURES_DIRECTORY}/{stem}.png"] = figure.png
            contents[f"{FIGURES_DIRECTORY}/{stem}.pdf"] = figure.pdf
            embedded_figures[figure.name] = _embed_figure(figure, stem)
        summary = summarize_verdicts(section_results.section, section_results.comparisons)
        page_sections.append(PageSection(section_results, summary, embedded_figures))

    problems = list(dict.fromkeys(problems))
    contents[HTML_FILE] = _render_page(study, page_sections, problems).encode()
    files.write_files(contents)
    existing_paths = set(study.directory.glob(f"{FIGURES_DIRECTORY}/*"))
    files.remove_outdated_files(existing_paths - {study.directory / name for name in contents})
    return problems


def _embed_figure(figure: RenderedFigure, stem: str) -> EmbeddedFigure:
    with Image.open(io.BytesIO(figure.png)) as image:
        size = (image.width * EMBEDDED_DPI // DPI, image.height * EMBEDDED_DPI // DPI)
        resized = image.convert("RGB").resize(size, Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    resized.save(buffer, "JPEG", quality=90, subsampling=0)
    jpeg_base64 = base64.b64encode(buffer.getvalue()).decode()
    return EmbeddedFigure(figure.caption, stem, jpeg_base64, int(resized.width / DEVICE_PIXEL_RATIO))


def _render_page(study: Study, page_sections: Sequence[PageSection], problems: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nadirlab.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        study_name=study.name,
        page_sections=page_sections,
        table_titles=TABLE_TITLES,
        problems=[*study.problems, *problems],
    )
