"""Formats tables as LaTeX that needs the booktabs and graphicx packages."""

from dataclasses import replace
from itertools import batched

from nnunetv2_mamba.experiments.study.tables import Table

MAX_FLOAT_ROWS = 40  # a float cannot continue on the next page
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after a row's \\, they would be its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "\n": " ", "\r": " "}
)


def format_latex_table(table: Table) -> str:
    """Format a table as floats that shrink to the line width if they are wider.

    Args:
        table: The table. All its text is escaped.

    Returns:
        One `table*` environment per `MAX_FLOAT_ROWS` rows.
    """
    return "".join(_format_float(replace(table, rows=list(rows))) for rows in batched(table.rows, MAX_FLOAT_ROWS))


def _format_float(table: Table) -> str:
    heading, *rows = (
        " & ".join(text.translate(_ESCAPES) for text in row) + r" \\"
        for row in [table.headings, *([cell.text for cell in row] for row in table.rows)]
    )
    alignment = ("l" * table.text_column_count).ljust(len(table.headings), "r")
    lines = [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{f'{table.caption} {table.note}'.strip().translate(_ESCAPES)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
