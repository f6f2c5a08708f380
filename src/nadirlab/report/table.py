"""A table in a form that is independent of the output format. All of its text is unescaped."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

DASH = "–"
CHECK_MARK = "✓"

type FieldValue = str | float | None


@dataclass(frozen=True)
class Column:
    key: str  # public: it is the CSV column, the W&B column and a value of --columns
    heading: str  # displayed in Markdown, LaTeX and HTML
    is_label: bool = False  # label columns identify a row; they come first and are left-aligned


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None  # the sort key
    fields: Mapping[str, FieldValue] | None = None  # CSV columns, if they are not just the column's key and the value
    bold: bool = False
    latex_text: str | None = None  # replaces a `text` that includes advice for the author


@dataclass(frozen=True)
class Note:
    text: str
    column_keys: Collection[str] = ()  # if given, the note is omitted when none of these columns is shown
    is_diagnostic: bool = False  # for the author and not for a paper's reader, so it is a comment in LaTeX


@dataclass(frozen=True)
class FlatTable:
    """Full-precision values under their public column names, for CSV and W&B."""

    columns: list[str]
    rows: list[list[FieldValue]]


@dataclass(frozen=True)
class Table:
    caption: str
    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Cell]]  # column key → cell
    notes: Sequence[Note] = ()
    run_names: Sequence[Sequence[str]] = ()  # for each row, the runs that it summarizes
    shows_runs: bool = False  # whether Markdown and HTML add a column for them

    @property
    def label_count(self) -> int:
        return sum(column.is_label for column in self.columns)

    def flatten(self) -> FlatTable:
        return _align_fields(self._build_records())

    def _build_records(self) -> list[dict[str, FieldValue]]:
        records = []
        for index, row in enumerate(self.rows):
            record: dict[str, FieldValue] = {}
            for column in self.columns:
                cell = row[column.key]
                is_text = cell.value is None and cell.text != DASH
                default_fields = {column.key: cell.text if is_text else cell.value}
                record |= default_fields if cell.fields is None else cell.fields
            if self.run_names:
                record["runs"] = " ".join(self.run_names[index])
            records.append(record)
        return records


def concatenate_tables(tables: Sequence[Table]) -> FlatTable:
    """If there are several tables, a first column, `table`, holds the number of each row's table."""
    if len(tables) == 1:
        return tables[0].flatten()
    records: list[Mapping[str, FieldValue]] = []
    for table_number, table in enumerate(tables, 1):
        flat = table.flatten()
        records += [{"table": table_number, **dict(zip(flat.columns, row))} for row in flat.rows]
    return _align_fields(records)


def _align_fields(records: Sequence[Mapping[str, FieldValue]]) -> FlatTable:
    columns = list(dict.fromkeys(key for record in records for key in record))
    return FlatTable(columns, [list(map(record.get, columns)) for record in records])


def format_number(value: float | None, decimals: int, signed: bool = False) -> Cell:
    if value is None:
        return Cell(DASH)
    sign = "+" if signed else ""
    return Cell(f"{value:{sign}z.{decimals}f}", value)


def format_percent(key: str, scores: Iterable[float | None]) -> Cell:
    """Mean ± SD, in percent, of scores from 0 to 1. `key` names the CSV columns."""
    percentages = [100 * score for score in scores if score is not None]
    mean = fmean(percentages) if percentages else None
    standard_deviation = stdev(percentages) if len(percentages) > 1 else None
    text = format_number(mean, 1).text
    if standard_deviation is not None:
        text += f" ± {standard_deviation:.1f}"
    return Cell(text, mean, {key: mean, f"{key} SD": standard_deviation})


def highlight_best(cells: Sequence[Cell], lower_is_better: bool = False) -> list[Cell]:
    """Makes every cell bold that ties for the best value as displayed, unless all cells tie."""
    displayed = {index: float(cell.text.split()[0]) for index, cell in enumerate(cells) if cell.value is not None}
    if len(set(displayed.values())) < 2:
        return list(cells)
    best = min(displayed.values()) if lower_is_better else max(displayed.values())
    return [replace(cell, bold=displayed.get(index) == best) for index, cell in enumerate(cells)]
