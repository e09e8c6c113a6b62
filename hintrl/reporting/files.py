"""A report's files: its CSV, LaTeX and vector figures, which share a folder with the user's own."""

import csv
import io
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from hintrl.reporting import page
from hintrl.reporting.tables import Cell, Table
from hintrl.support import storage
from hintrl.support.outputs import Outputs
from hintrl.workdir import migrations

DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (8, 2, 1, 2)))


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
    header = [*Cell._fields[:-1], *(f"seed_{seed}" for seed in seeds)]
    return as_csv([header, *([*cell[:-1], *map(cell.by_seed.get, seeds)] for cell in cells)])


def curves_csv(points: Iterable[Sequence[Any]]) -> str:
    return as_csv([["method", "seed", "step", "tokens_sampled", "metric", "value"], *points])


def latex(tables: Sequence[Table]) -> str:
    """The tables as LaTeX.

    It needs the booktabs package. After `\\\\`, a row's opening bracket would be read as a length.
    """
    made = (tabulate(table, "firstrow", "latex_booktabs", disable_numparse=True) for table in tables if table)
    return "\n\n".join(made).replace("\n [", "\n {}[") + "\n"


def figure(chart: Mapping[str, Any], arms: Sequence[str], kind: str) -> bytes:
    from matplotlib.figure import Figure  # in the report extra

    axes, handles, labels = (page := Figure(figsize=(4.8, 3.2), layout="constrained")).subplots(), [], []
    for line in chart["lines"]:
        colour, dash = f"C{arms.index(line['arm']) % 10}", DASHES[chart["metrics"].index(line["metric"]) % len(DASHES)]
        y = {
            name: [float("nan") if x is None else x for x in line[name]]
            for name in ("mean", "low", "high")
            if name in line
        }
        handles += axes.plot(line["x"], y["mean"], linestyle=dash, color=colour, marker="." if line["dotted"] else "")
        labels.append(line["arm"] + f": {line['metric']}" * (len(chart["metrics"]) > 1))
        if "low" in y:
            axes.fill_between(line["x"], y["low"], y["high"], color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel(chart["axis"])
    axes.set_ylabel(chart["title"], parse_math=False)
    legend = axes.legend(handles, labels, fontsize="x-small", frameon=False)
    legend.set_in_layout(False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    page.savefig(sink := io.BytesIO(), format=kind)
    return sink.getvalue()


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
    return (
        storage.as_bytes(latex([data.get(name, []) for name in ("summary", "benchmarks", "rewards")])) if data else None
    )
