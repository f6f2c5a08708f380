"""Implements --columns. A column is selected by its key or by its heading."""

from collections.abc import Sequence
from dataclasses import replace

from nadirlab.errors import ConfigError
from nadirlab.report.columns import DEFAULT_LATEX_KEYS, SEED_COUNT_COLUMN
from nadirlab.report.table import DASH, Column, Table

ALL_COLUMNS = "all"


def select_columns(table: Table, names: Sequence[str]) -> Table:
    """Keeps the order of `names`, with labels first. If it has no label or no numeric column, the defaults stay."""
    if ALL_COLUMNS in names:
        return table
    label_columns = table.columns[: table.label_count]
    numeric_columns = table.columns[table.label_count :]
    columns = [
        *(_find_columns(label_columns, names) or label_columns),
        *(_find_columns(numeric_columns, names) or _select_default_columns(table)),
    ]
    keys = {column.key for column in columns}
    notes = [note for note in table.notes if not note.column_keys or keys.intersection(note.column_keys)]
    return replace(table, columns=columns, notes=notes)


def _select_default_columns(table: Table) -> list[Column]:
    """The main numeric columns that have a value, and the seed count if it varies."""
    columns = []
    for column in table.columns[table.label_count :]:
        texts = {row[column.key].text for row in table.rows} - {DASH}
        if (column.key in DEFAULT_LATEX_KEYS and texts) or (column == SEED_COUNT_COLUMN and len(texts) > 1):
            columns.append(column)
    return columns


def validate_column_names(tables: Sequence[Table], names: Sequence[str]) -> None:
    columns = list(dict.fromkeys(column for table in tables for column in table.columns))
    for name in names:
        if name != ALL_COLUMNS and not _find_columns(columns, [name]):
            headings = ", ".join(column.heading for column in columns)
            raise ConfigError(f"--columns: there is no column '{name}'; the columns are: {headings}")


def _find_columns(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    matches = []
    for name in map(_normalize_name, names):
        matches += [column for column in columns if name in map(_normalize_name, (column.key, column.heading))]
    return list(dict.fromkeys(matches))


def _normalize_name(name: str) -> str:
    return name.strip().casefold().replace("–", "-").removesuffix(" (m)").removesuffix(" (ms)")
