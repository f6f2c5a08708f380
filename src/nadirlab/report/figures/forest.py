"""The forest plot: each difference and effect with its confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nadirlab.report.figures.style import (
    BLUE,
    GRAY,
    GREEN,
    PAGE_WIDTH,
    RED,
    CaptionedFigure,
    LegendHandle,
    add_legend,
    wrap_label,
)
from nadirlab.report.section import Section
from nadirlab.report.verdicts import BootstrapInterval, ComparisonResult, describe_effect
from nadirlab.stats import Comparison
from nadirlab.stats.effects import Effect

MAX_ENTRIES = 40
LABEL_WIDTH = 44  # characters
VERDICT_COLORS = {"better": GREEN, "worse": RED, "equivalent": BLUE}
MARGIN_COLOR = "0.92"
BOOTSTRAP_COLOR = "0.6"


@dataclass(frozen=True)
class ForestEntry:
    label: str
    estimate: Comparison
    annotation: str
    marker: str
    bootstrap_interval: BootstrapInterval | None = None


def draw_forest_plot(
    section: Section, results: Sequence[ComparisonResult], effects: Sequence[Effect]
) -> CaptionedFigure | None:
    baseline_name = section.describe_in_sentence(section.rows[0])
    has_other_references = any(result.reference is not section.rows[0] for result in results)
    entries = _build_entries(section, results, effects, has_other_references)[:MAX_ENTRIES]
    if not entries:
        return None

    margin = section.options.margin
    figure = Figure((PAGE_WIDTH * 0.8, 1.0 + 0.3 * len(entries)))
    axes = figure.subplots()
    axes.axvspan(-margin, margin, color=MARGIN_COLOR, lw=0)
    axes.axvline(0, color="0.3", lw=0.6)
    for y, entry in enumerate(entries):
        color = VERDICT_COLORS.get(entry.annotation, GRAY)
        axes.plot([entry.estimate.low, entry.estimate.high], [y, y], color=color, lw=1.6)
        axes.plot(entry.estimate.difference, y, entry.marker, color=color, ms=4.5)
        if interval := entry.bootstrap_interval:
            axes.plot([interval.low, interval.high], [y + 0.24] * 2, color=BOOTSTRAP_COLOR, lw=0.8)
        axes.text(1.02, y, entry.annotation, transform=axes.get_yaxis_transform(), va="center", color=color, size=7)
    if len(entries) > len(results):
        axes.axhline(len(results) - 0.5, color="0.7", lw=0.5)
    axes.set_yticks(range(len(entries)), [entry.label for entry in entries])
    axes.set(ylim=(len(entries) - 0.4, -0.6), xlabel=f"Δ {section.metric_label} (percentage points)")
    axes.spines.left.set_visible(False)
    axes.tick_params("y", length=0)

    handles: dict[str, LegendHandle] = {}
    if any(entry.estimate.seed_count > 1 for entry in entries):
        handles["95% CI (seeds)"] = Line2D([], [], color=GRAY, lw=1.6)
    if any(entry.bootstrap_interval for entry in entries):
        handles["95% CI (scenes)"] = Line2D([], [], color=BOOTSTRAP_COLOR, lw=0.8)
    handles[f"Equivalence margin (±{margin:g})"] = Patch(color=MARGIN_COLOR)
    add_legend(figure, list(handles.values()), list(handles), 3)
    reference = "each method's reference" if has_other_references else baseline_name
    caption = f"Difference in {section.metric_label} from {reference}, with 95% CIs and Holm-adjusted verdicts."
    return CaptionedFigure("forest", caption, figure)


def _build_entries(
    section: Section, results: Sequence[ComparisonResult], effects: Sequence[Effect], show_references: bool
) -> list[ForestEntry]:
    entries = []
    for result in results:
        label = wrap_label(section.method_labels[result.variant], LABEL_WIDTH)
        if show_references:
            reference = wrap_label(f"vs. {section.method_labels[result.reference]}", LABEL_WIDTH)
            label += ("\n" if len(label) + len(reference) >= LABEL_WIDTH else " ") + reference
        entries.append(ForestEntry(label, result.comparison, result.comparison.verdict, "o", result.bootstrap_interval))
    for effect in effects:
        annotation = "interaction" if len(effect.levels) > 1 else "main effect"
        label = wrap_label(describe_effect(section, effect), LABEL_WIDTH)
        entries.append(ForestEntry(label, effect.estimate, annotation, "D"))
    return entries
