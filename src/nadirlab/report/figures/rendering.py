"""Draws and encodes all figures of a section."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nadirlab.errors import DataError
from nadirlab.report.figures.dataset_statistics import draw_distributions
from nadirlab.report.figures.diagram import draw_architecture
from nadirlab.report.figures.error_analysis import (
    draw_class_pr_curves,
    draw_confusion_matrix,
    draw_error_breakdown,
    draw_mean_pr_curves,
)
from nadirlab.report.figures.forest import draw_forest_plot
from nadirlab.report.figures.image_grids import draw_detection_comparison, draw_heatmaps, draw_samples
from nadirlab.report.figures.schedule_effects import draw_schedule_effects
from nadirlab.report.figures.style import CaptionedFigure, encode_figure, use_report_style
from nadirlab.report.figures.tradeoff import draw_tradeoff
from nadirlab.report.figures.training_curves import draw_loss_terms, draw_training_curves
from nadirlab.report.section import Section
from nadirlab.report.section_results import SectionResults


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    caption: str
    png: bytes
    pdf: bytes


def render_figures(results: SectionResults) -> tuple[list[RenderedFigure], list[str]]:
    """Returns the figures whose inputs exist, and a message for each input that is unreadable."""
    if not results.section.has_figures:
        return [], []
    draw_functions: list[Callable[[Section], CaptionedFigure | None]] = [
        partial(draw_forest_plot, results=results.comparisons, effects=results.effects),
        partial(draw_schedule_effects, trends=results.trends),
        draw_tradeoff,
        draw_training_curves,
        draw_loss_terms,
        draw_mean_pr_curves,
        draw_confusion_matrix,
        draw_class_pr_curves,
        draw_error_breakdown,
        draw_detection_comparison,
        draw_heatmaps,
        draw_samples,
        draw_distributions,
        draw_architecture,
    ]
    figures = []
    problems = []
    with use_report_style(results.section):
        for draw_figure in draw_functions:
            try:
                if drawn := draw_figure(results.section):
                    figures.append(RenderedFigure(drawn.name, drawn.caption, *encode_figure(drawn.figure)))
            except DataError as error:
                problems.append(str(error))
    return figures, problems
