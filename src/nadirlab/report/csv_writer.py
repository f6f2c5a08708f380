"""Formats tables as CSV at full precision. A spreadsheet never evaluates a user's text as a formula."""

import csv
import io
from collections.abc import Sequence

from nadirlab.file_io import escape_csv_cell
from nadirlab.report.table import Table, concatenate_tables

BYTE_ORDER_MARK = "\ufeff"


def format_csv(tables: Sequence[Table]) -> str:
    flat = concatenate_tables(tables)
    header = [name.replace("mAP50–95", "mAP50-95").replace("Δ ", "delta ") for name in flat.columns]
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_csv_cell, header))
    writer.writerows(map(escape_csv_cell, row) for row in flat.rows)
    text = buffer.getvalue()
    # Excel decodes UTF-8 only after a byte order mark.
    return text if text.isascii() else BYTE_ORDER_MARK + text
