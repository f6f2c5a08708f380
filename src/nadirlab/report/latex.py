"""Formats tables as LaTeX that needs only booktabs. A user's text is never parsed as markup."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

from nadirlab.report.table import CHECK_MARK, Cell, Column, Table

REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\, these would be parsed as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "–": "--",
    "±": r"$\pm$",
    "×": r"$\times$",
    "Δ": r"$\Delta$",
    CHECK_MARK: r"\checkmark{}",
}
# The letters and accents that every LaTeX font has, in NFD form.
PORTABLE_CHARACTER_PATTERN = re.compile(
    "[ -~ßæÆøØœŒłŁ]|[aeiouyAEIOU][\u0300\u0301\u0302\u0308]|[anoANO]\u0303|[aA]\u030a|[cC]\u0327"
)
FRAGMENT_PREAMBLE = r"""% Needs \usepackage{booktabs}. With graphicx, a table that is too wide is scaled to fit.
\providecommand{\checkmark}{\ensuremath{\surd}}
\providecommand{\nadirlabnotes}[1]{\par\smallskip\parbox{\linewidth}{\footnotesize #1}}
\ifdefined\nadirlabbox\else\newsavebox{\nadirlabbox}\fi
"""
SCALE_TO_LINE_WIDTH = (
    r"\ifdefined\resizebox\ifdim\wd\nadirlabbox>\linewidth"
    r"\sbox{\nadirlabbox}{\resizebox{\linewidth}{!}{\usebox{\nadirlabbox}}}\fi\fi"
)
# A float cannot break across pages, so a larger table is split.
MAX_ROWS = 40
MAX_NUMERIC_COLUMNS = 24
MAX_NOTES = 24
MAX_NOTE_LENGTH = 1000


def escape_latex(text: str) -> str:
    normalized = " ".join(unicodedata.normalize("NFC", text).split())
    # An empty group keeps consecutive hyphens from becoming a dash.
    segments = re.split(r"(?<=-)(?=-)", normalized)
    return "{}".join("".join(map(_escape_character, segment)) for segment in segments)


def _escape_character(character: str) -> str:
    if character in REPLACEMENTS:
        return REPLACEMENTS[character]
    if PORTABLE_CHARACTER_PATTERN.fullmatch(unicodedata.normalize("NFD", character)):
        return character
    code_point = f"{{[}}U+{ord(character):04X}{{]}}"
    if not character.isprintable():
        return code_point
    # XeLaTeX and LuaLaTeX define \Umathcode and accept any character; pdfLaTeX would stop with an error.
    return rf"\ifdefined\Umathcode {character}\else{code_point}\fi{{}}"


def format_fragment(tables: Sequence[Table], label: str) -> str:
    """Floats for \\input in a paper. They are labeled tab:`label`, tab:`label`-2 and so on."""
    label = re.sub(r"[^\w-]", "_", label, flags=re.ASCII)
    parts = [part for table in tables for part in _split_table(table)]
    floats = [
        _format_float(label if number == 1 else f"{label}-{number}", part) for number, part in enumerate(parts, 1)
    ]
    return FRAGMENT_PREAMBLE + "\n".join(floats)


def format_paragraphs(paragraphs: Sequence[str]) -> str:
    return "\n\n".join(map(escape_latex, paragraphs)) + "\n"


def format_document(fragment_names: Sequence[str]) -> str:
    """A complete document that inputs the fragments."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage{booktabs,graphicx}",
        r"\usepackage[landscape,margin=15mm]{geometry}",
        r"\extrafloats{500}",
        r"\begin{document}",
        *(rf"\input{{{name}}}\clearpage" for name in fragment_names),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"


def _split_table(table: Table) -> list[Table]:
    parts = []
    for numeric_columns in batched(table.columns[table.label_count :], MAX_NUMERIC_COLUMNS):
        columns = [*table.columns[: table.label_count], *numeric_columns]
        for start in range(0, len(table.rows), MAX_ROWS):
            row_range = slice(start, start + MAX_ROWS)
            parts.append(
                replace(table, columns=columns, rows=table.rows[row_range], run_names=table.run_names[row_range])
            )
    return parts


def _format_float(label: str, table: Table) -> str:
    alignments = "".join(_get_alignment(table, column) for column in table.columns)
    notes = [note.text for note in table.notes if not note.is_diagnostic]
    notes_text = " ".join(escape_latex(note[:MAX_NOTE_LENGTH]) for note in notes[:MAX_NOTES])
    lines = [
        *(_format_comment(note.text) for note in table.notes if note.is_diagnostic),
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{escape_latex(table.caption)}}}",
        rf"\label{{tab:{label}}}",
        r"\smallskip",
        r"\begin{lrbox}{\nadirlabbox}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(escape_latex(column.heading) for column in table.columns) + r" \\",
        r"\midrule",
        *(_format_row(table, index) for index in range(len(table.rows))),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{lrbox}",
        SCALE_TO_LINE_WIDTH,
        r"\usebox{\nadirlabbox}",
        rf"\nadirlabnotes{{{notes_text}}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _get_alignment(table: Table, column: Column) -> str:
    if not column.is_label:
        return "r"
    return "c" if any(row[column.key].text == CHECK_MARK for row in table.rows) else "l"


def _format_row(table: Table, index: int) -> str:
    line = " & ".join(_format_cell(table.rows[index][column.key]) for column in table.columns) + r" \\"
    if table.run_names and table.run_names[index]:
        line += " " + _format_comment(" ".join(table.run_names[index]))
    return line


def _format_cell(cell: Cell) -> str:
    text = escape_latex(cell.latex_text or cell.text)
    if cell.value is not None:
        text = text.replace("-", "$-$")
    return rf"\textbf{{{text}}}" if cell.bold else text


def _format_comment(text: str) -> str:
    """Escapes line breaks, which would end the comment, and all non-ASCII characters."""
    return "% " + text.encode("unicode_escape").decode()
