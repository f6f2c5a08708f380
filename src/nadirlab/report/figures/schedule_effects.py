"""Each method's effect against the training budget."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from nadirlab.report.figures.style import BLUE, PAGE_WIDTH, CaptionedFigure, add_legend, wrap_label
from nadirlab.report.schedule_table import get_trend_label
from nadirlab.report.schedule_trends import ScheduleTrend, get_epochs
from nadirlab.report.section import Section

MAX_PANELS = 16
MAX_COLUMNS = 4
MARGIN_COLOR = "0.92"


def draw_schedule_effects(section: Section, trends: Sequence[ScheduleTrend]) -> CaptionedFigure | None:
    trends = trends[:MAX_PANELS]
    if not trends:
        return None
    row_count = -(-len(trends) // MAX_COLUMNS)
    column_count = -(-len(trends) // row_count)
    figure = Figure((min(PAGE_WIDTH, 1.3 + 2.2 * column_count), 0.4 + 2.0 * row_count))
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    margin = section.options.margin
    for axes, trend in zip(panels.flat, trends):
        epochs = list(map(get_epochs, trend.comparisons))
        estimates = [result.comparison for result in trend.comparisons]
        differences = [estimate.difference for estimate in estimates]
        half_widths = [estimate.high - estimate.difference for estimate in estimates]
        axes.axhspan(-margin, margin, color=MARGIN_COLOR, lw=0)
        axes.axhline(0, color="0.3", lw=0.6)
        axes.errorbar(epochs, differences, half_widths, fmt="o-", color=BLUE, ms=4, capsize=2, elinewidth=0.8)
        first = trend.comparisons[0]
        title = f"{get_trend_label(section, first.variant)} vs. {get_trend_label(section, first.reference)}"
        axes.set(xscale="log", xlabel="Epochs", title=f"{wrap_label(title, 28)}\n({trend.label})")
        axes.set_xticks(epochs, list(map(str, epochs)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.margins(x=0.15)
    for axes in panels.flat[len(trends) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel(f"Δ {section.metric_label} (points)")
    add_legend(figure, [Patch(color=MARGIN_COLOR)], [f"Equivalence margin (±{margin:g})"], 1)
    caption = (
        f"Difference in {section.metric_label} from the reference against the training budget, with 95% CIs over "
        "seeds. Each point is a complete training schedule."
    )
    return CaptionedFigure("schedules", caption, figure)
