"""A report's files, with its CSV and its LaTeX. They share a folder with the user's own."""

import csv
import io
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

from tabulate import tabulate

from hintrl.reporting import page
from hintrl.reporting.comparisons import Cell
from hintrl.reporting.tables import Table
from hintrl.support import storage
from hintrl.support.outputs import Outputs
from hintrl.workdir import migrations

# The file compiles by itself, and \input takes it into a paper that loads booktabs.
_LATEX = r"""\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\hintrlend{}
\else
  \documentclass{article}
  \usepackage[paperwidth=60cm,paperheight=40cm,margin=1cm]{geometry}
  \usepackage{booktabs}
  \def\hintrlend{\end{document}}
  \begin{document}
\fi

{tables}

\hintrlend
"""


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""
    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow(
            f"'{x}" if isinstance(x, str) and x.lstrip().startswith(tuple("=+-@")) else x for x in row
        )
    return text.getvalue()


def scores_csv(cells: Sequence[Cell]) -> str:
    seeds = sorted({seed for cell in cells for seed in cell.by_seed})
    header = [*Cell._fields[:-2], *(f"seed_{seed}" for seed in seeds)]
    return as_csv([header, *([*cell[:-2], *map(cell.by_seed.get, seeds)] for cell in cells)])


def curves_csv(points: Iterable[Sequence[Any]]) -> str:
    return as_csv([["method", "seed", "step", "tokens_sampled", "metric", "value"], *points])


def latex(tables: Sequence[Table]) -> str:
    """The tables as LaTeX, each under a comment with its title and its note."""
    parts = []
    for table in tables:
        body = tabulate(table.rows, "firstrow", "latex_booktabs", disable_numparse=True)
        body = re.sub(r"\n (?=[\[*])", "\n {}", body)  # \\ would take a row's opening [ or * for its own argument
        body = re.sub(r"(?<=[ \[])-(?=\d)", "$-$", body)
        comment = " ".join(f"{table.title}. {table.note}".split())
        parts.append(f"% {comment}\n\\par\\bigskip\\noindent\n{body}")
    return _LATEX.replace("{tables}", "\n\n".join(parts))


class Target:
    def __init__(self, out: storage.Path) -> None:
        self.page = out
        self.scores = out.with_suffix(".csv")
        self.latex = out.with_suffix(".tex")
        self.curves = out.with_name(f"{out.stem}-curves.csv")
        self.figures = out.with_name(f"{out.stem}-figures")
        self.outputs = Outputs(out.with_name(f".{out.stem}.written.json"))

    def make_way(self) -> None:
        """Refuses, before the work, if a file would be overwritten that is not hintrl's or that was edited."""
        named = [self.page, self.latex, self.scores, self.curves]
        migrations.make_way_for_report(self.outputs, named, self.figures, _latex_of_page)
        self.outputs.check(named)

    def remove_stale_figures(self, kind: str, current: Container[storage.Path]) -> None:
        """Deletes its own unedited figures of that kind whose charts the report no longer has."""
        for path in storage.children(self.figures):
            if path.suffix == f".{kind}" and path not in current and self.outputs.may_replace(path):
                path.unlink()


def _latex_of_page(content: bytes) -> bytes | None:
    """The LaTeX tables that go with a page, or None if hintrl did not write it."""
    data = page.data_in(content)
    return storage.as_bytes(migrations.latex_of_report(data)) if data else None
