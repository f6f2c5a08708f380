"""Formats tables as Markdown that is also readable in a terminal. A user's text is never parsed as markup."""

import re
from collections.abc import Mapping, Sequence

from rich.cells import cell_len

from nadirlab.report.table import DASH, Cell, Table

# An underscore between two letters or digits is never emphasis, so names such as p2_dyhead need no escape.
SPECIAL_CHARACTER_PATTERN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
RUNS_NOTE = "Runs: the suffix of the row's directory names under runs/."


def escape_markdown(value: object) -> str:
    return SPECIAL_CHARACTER_PATTERN.sub(r"\\\g<0>", " ".join(str(value).split()))


def format_document(title: str, tables: Sequence[Table], problems: Sequence[str] = ()) -> str:
    blocks = [f"# {escape_markdown(title)}"]
    for table in tables:
        blocks += _format_blocks(table)
    blocks += [f"Skipped: {escape_markdown(problem)}" for problem in problems]
    return "\n\n".join(blocks) + "\n"


def format_paragraphs(title: str, paragraphs: Sequence[str]) -> str:
    return "\n\n".join([f"# {escape_markdown(title)}", *map(escape_markdown, paragraphs)]) + "\n"


def _format_blocks(table: Table) -> list[str]:
    """The caption, the grid and the notes."""
    headings = [escape_markdown(column.heading) for column in table.columns]
    rows = []
    for row in table.rows:
        rows.append([_format_cell(row[column.key]) for column in table.columns])
    notes = [note.text for note in table.notes]
    if table.shows_runs:
        headings.append("Runs")
        notes.append(RUNS_NOTE)
        for cells, run_names in zip(rows, table.run_names):
            suffixes = dict.fromkeys(name.rpartition("-")[2] for name in run_names)
            cells.append(escape_markdown(" ".join(suffixes) or DASH))
    return [
        escape_markdown(table.caption),
        _format_grid(headings, rows, table.label_count),
        "\n".join(f"- {escape_markdown(note)}" for note in notes),
    ]


def _format_cell(cell: Cell) -> str:
    text = escape_markdown(cell.text)
    return f"**{text}**" if cell.bold else text


def format_table(rows: Sequence[Mapping[str, str]], text_columns: int) -> str:
    """`rows` map headings to escaped text. The columns after the first `text_columns` are right-aligned."""
    return _format_grid(list(rows[0]), [list(row.values()) for row in rows], text_columns)


def _format_grid(headings: Sequence[str], rows: Sequence[Sequence[str]], label_count: int) -> str:
    widths = [max(3, *map(cell_len, column)) for column in zip(headings, *rows)]
    delimiters = ["-" * width if index < label_count else "-" * (width - 1) + ":" for index, width in enumerate(widths)]

    def format_line(cells: Sequence[str]) -> str:
        padded_cells = []
        for index, (cell, width) in enumerate(zip(cells, widths)):
            padding = " " * (width - cell_len(cell))
            padded_cells.append(cell + padding if index < label_count else padding + cell)
        return f"| {' | '.join(padded_cells)} |"

    return "\n".join(map(format_line, (headings, delimiters, *rows)))
