"""The style that all figures share, and their encoding as PNG and PDF."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import fill, shorten
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.container import Container
from matplotlib.figure import Figure
from rich.cells import cell_len

from nadirlab.report.figures.fonts import outline_fallback_text, select_font_families
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section

COLUMN_WIDTH = 3.5  # inches
PAGE_WIDTH = 7.2
DPI = 300
LEGEND_LABEL_LENGTH = 40  # characters per line
LEGEND_HANDLE_WIDTH = 0.5  # inches, with its padding
LEGEND_CHARACTER_WIDTH = 0.06
# The Okabe–Ito palette, which is colorblind-safe.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PINK = "#cc79a7"
SKY_BLUE = "#56b4e9"
YELLOW = "#f0e442"
GRAY = "#555555"
RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "text.parse_math": False,  # a $ in a class name is literal
    "text.usetex": False,
}

type LegendHandle = Artist | Container


@dataclass(frozen=True)
class CaptionedFigure:
    name: str  # the file stem
    caption: str
    figure: Figure


@dataclass(frozen=True)
class RowStyle:
    color: str
    marker: str
    line_style: str


ROW_STYLES = (
    RowStyle(GRAY, "o", "-"),
    RowStyle(BLUE, "s", "--"),
    RowStyle(ORANGE, "D", ":"),
    RowStyle(GREEN, "^", "-."),
    RowStyle(PINK, "v", "-"),
    RowStyle(SKY_BLUE, "P", "--"),
)


def get_row_styles(section: Section) -> dict[RunGroup, RowStyle]:
    """A row has the same style in every figure."""
    return dict(zip(section.plotted_rows, ROW_STYLES))


@contextmanager
def use_report_style(section: Section) -> Iterator[None]:
    class_names = section.rows[0].first_run.data.classes
    user_text = "".join([*class_names, *section.method_labels.values(), *section.options.names.values()])
    rc_params = RC_PARAMS | {"font.family": select_font_families(user_text)}
    with mpl.rc_context(rc_params), warnings.catch_warnings():
        # `select_font_families` has already named any missing glyphs.
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        yield


def wrap_label(text: str, width: int) -> str:
    """Wraps at `width` characters, and truncates to about three lines."""
    max_length = 3 * width
    return fill(shorten(text, max_length, placeholder="…") if " " in text else text[:max_length], width)


def add_legend(figure: Figure, handles: Sequence[LegendHandle], labels: Sequence[str], column_count: int) -> None:
    # The leading space keeps Matplotlib from hiding a label that starts with an underscore.
    texts = [f" {wrap_label(label, LEGEND_LABEL_LENGTH)}" for label in labels]
    figure.legend(handles, texts, loc="outside lower center", ncols=column_count)  # type: ignore[call-overload]


def add_row_legend(figure: Figure, section: Section, handles: dict[RunGroup, LegendHandle]) -> None:
    """Uses as few legend rows as fit the figure's width, and fills them evenly."""
    names = [section.method_labels[row] for row in handles]
    character_count = min(max(map(cell_len, names)), LEGEND_LABEL_LENGTH)
    entry_width = LEGEND_HANDLE_WIDTH + LEGEND_CHARACTER_WIDTH * character_count
    max_columns = max(int(figure.get_figwidth() / entry_width), 1)
    row_count = math.ceil(len(names) / max_columns)
    add_legend(figure, list(handles.values()), names, math.ceil(len(names) / row_count))


def encode_figure(figure: Figure) -> tuple[bytes, bytes]:
    """Returns the PNG and the PDF."""
    png_buffer = io.BytesIO()
    figure.savefig(png_buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": 2})
    figure.set_layout_engine("none")  # reuses the PNG's layout
    outline_fallback_text(figure)
    pdf_buffer = io.BytesIO()
    figure.savefig(pdf_buffer, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    return png_buffer.getvalue(), pdf_buffer.getvalue()
