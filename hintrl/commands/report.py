"""`hintrl report`"""

import html
import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from hintrl.errors import HintRLError, how_to_install, suggest
from hintrl.reporting import curves, files, page, runs, tables
from hintrl.support import storage
from hintrl.support.logs import log


@dataclass(frozen=True)
class Report:
    """What `report` returns. Printed, it is the tables; in a notebook, it is the page."""

    out: storage.Path
    summary: tables.Table = field(repr=False)
    benchmarks: tables.Table = field(repr=False)

    def __str__(self) -> str:
        shown = [
            tabulate(table, "firstrow", disable_numparse=True) for table in (self.summary, self.benchmarks) if table
        ]
        return "\n\n".join([*shown, f"The report is {self.out}."])

    def _repr_html_(self) -> str:
        source = html.escape(self.out.read_bytes().decode())
        return (
            f'<iframe sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0" srcdoc="{source}"></iframe>'
        )


def report(
    folders: Sequence[storage.Name] | storage.Name, out: storage.Name, baseline: str = "", figures: str = "pdf"
) -> Report:
    """Compares the runs in `folders`, each a workdir or a folder of them, in one HTML page.

    Beside it go the scores and the curves as CSV, the tables as LaTeX, and a folder of `figures`: pdf, svg or none.
    Differences are from `baseline`: by default `grpo`, else the first method.
    """
    paths = [storage.locate(folder) for folder in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    if (target := storage.locate(out)).suffix != ".html":
        raise HintRLError(f"The report's name must end in .html, and {target} does not.")
    if figures not in ("pdf", "svg", "none"):
        raise HintRLError(f"figures must be pdf, svg or none, not {figures!r}.")
    found = runs.find_runs(paths)
    arms = runs.group_by_seed(found)
    labels = [arm.label for arm in arms]
    if baseline and baseline not in (*labels, runs.UNTRAINED):
        raise HintRLError(f"No run is labelled {baseline}. {suggest(baseline, [*labels, runs.UNTRAINED])}")
    baseline = baseline or next((label for label in labels if label.split()[0] == "grpo"), labels[0])
    untrained = next(filter(None, (runs.read_benchmarks(path / runs.UNTRAINED) for path in paths)), {})
    cells = tables.benchmark_cells(arms, untrained, baseline)

    made = Report(target, tables.summary(arms), tables.benchmark_table(cells))
    data: dict[str, Any] = {
        "arms": labels,
        "baseline": baseline,
        "summary": made.summary,
        "benchmarks": made.benchmarks,
        "charts": curves.charts(arms),
        "differences": runs.config_differences(arms),
        "transcripts": [page.transcripts(run, page.TRANSCRIPT_BYTES // len(found)) for run in found],
    }
    target.parent.mkdir(parents=True, exist_ok=True)
    storage.write_whole(target, page.render(data))
    storage.write_whole(target.with_suffix(".csv"), files.scores_csv(cells or tables.held_out_cells(arms)))
    storage.write_whole(target.with_suffix(".tex"), files.latex([made.summary, made.benchmarks]))
    storage.write_whole(target.with_name(f"{target.stem}-curves.csv"), files.curves_csv(curves.all_points(arms)))
    if figures != "none" and not importlib.util.find_spec("matplotlib"):
        log.warning("No figures were written: they need matplotlib. %s", how_to_install("report"))
    elif figures != "none":
        (folder := target.with_name(f"{target.stem}-figures")).mkdir(exist_ok=True)
        for chart in data["charts"]:
            name = re.sub(r"\W+", "-", chart["title"].lower())
            storage.write_whole(folder / f"{name}.{figures}", files.figure(chart, labels, figures))
    return made
