"""`hintrl report`"""

import html
import importlib.util
import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any

from tabulate import tabulate

from hintrl.commands.flags import Baseline, Flag
from hintrl.errors import HintRLError, how_to_install, suggest
from hintrl.parallel import hosts
from hintrl.reporting import comparisons, excerpts, files, headline, page, rescoring, runs, tables
from hintrl.reporting.breakdowns import breakdowns
from hintrl.reporting.charts import Chart, colour_of
from hintrl.reporting.curves import Curves, all_points
from hintrl.reporting.figures import figure
from hintrl.reporting.files import Target
from hintrl.reporting.manifest import Manifest, manifest_in
from hintrl.reporting.runs import Folder, Folders, named_folders, read_benchmarks, workdirs_in
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.training.diagnosis import diagnose
from hintrl.workdir.models import open_checkpoint


@dataclass(frozen=True)
class Report:
    """What `report` returns. Printed, it is the tables; in a notebook, it is the page."""

    out: storage.Path
    result: str  # its opening sentences
    summary: tables.Rows = field(repr=False)
    benchmarks: tables.Rows = field(repr=False)
    rewards: tables.Rows = field(repr=False)

    def __str__(self) -> str:
        made = filter(None, (self.summary, self.benchmarks, self.rewards))
        shown = [tabulate(rows, "firstrow", disable_numparse=True) for rows in made]
        return "\n\n".join([self.result, *shown, f"The report is {self.out}."])

    def _repr_html_(self) -> str:
        source = html.escape(self.out.read_bytes().decode())
        return (
            f'<iframe sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0" srcdoc="{source}"></iframe>'
        )


def report(
    folders: Annotated[Folders, Flag("workdirs, or folders of them", "[NAME=]DIR", positional=True, nargs="+")],
    out: Annotated[storage.Name, Flag("the page; its CSV and LaTeX files go beside it", "FILE.html")],
    baseline: Baseline = "",
    figures: Annotated[str, Flag("the format of the charts' files", "pdf|svg|none")] = "pdf",
    search: Annotated[str, Flag("only the transcripts with this text or problem id", "TEXT")] = "",
    score: Annotated[
        str | int | bool, Flag("score them with a checkpoint", "STEP|best", nargs="?", const=True)
    ] = False,
    watch: Annotated[float, Flag("rewrite the page this often, until Ctrl-C", "SECONDS", nargs="?", const=30.0)] = 0.0,
) -> Report:
    """Compares the runs in `folders`, each a workdir or a folder of them, in one HTML page.

    `NAME=DIR`, or a dict, names runs for the legend. `score=True` takes each run's last checkpoint.
    """
    show_logs()
    target = storage.locate(out)
    if target.suffix != ".html":
        raise HintRLError(f"The report's name must end in .html, and {target} does not.")
    if figures not in ("pdf", "svg", "none"):
        raise HintRLError(f"figures must be pdf, svg or none, not {figures!r}.")
    if not 0 <= watch < math.inf:
        raise HintRLError(f"watch is a number of seconds, and cannot be {watch}.")
    if watch and score:
        raise HintRLError("Scoring needs the devices that the run is using, so it cannot be combined with watching.")
    page.plotting_library()

    writer = _ReportWriter(named_folders(folders), Target(target), baseline, search)
    if watch:
        _keep_current(writer, watch)
    return _scored_report(writer, figures, score) if score else writer.write(figures)


def report_without(left_out: Collection[storage.Path], folder: storage.Path, baseline: str) -> Report:
    """A sweep's report: of the runs in its folder, but for those that are outdated."""
    return _ReportWriter([Folder(folder)], Target(folder / "report.html"), baseline, "", left_out).write("pdf")


@dataclass(frozen=True)
class _ReportWriter:
    folders: Sequence[Folder]
    target: Target
    baseline: str
    search: str
    left_out: Collection[storage.Path] = ()

    def write(self, figures: str, score: str | int | bool = False, refresh_seconds: float = 0.0) -> Report:
        found = [run for run in runs.find_runs(self.folders) if run.workdir.path not in self.left_out]
        self.target.make_way()
        arms = runs.group_by_seed(found)
        manifest = manifest_in(self.folders[0].path) if len(self.folders) == 1 else Manifest()
        baseline = self._baseline_among(arms, manifest.baseline, may_come=bool(refresh_seconds))
        untrained = (read_benchmarks(folder.path / runs.UNTRAINED) for folder in self.folders)
        results = comparisons.benchmark_results(arms, next(filter(None, untrained), {}))
        cells = comparisons.benchmark_cells(arms, results, baseline)
        held_out = comparisons.held_out_cells(arms, baseline)
        if self.baseline and not any(cell.difference is not None for cell in [*cells, *held_out]):
            log.warning("Nothing is compared with the baseline %s: it and another method need a score.", self.baseline)

        first = [
            tables.summary(arms, held_out, baseline, manifest.target),
            tables.benchmarks(cells, baseline, manifest.published),
            tables.rewards(arms, results),
        ]
        detail = [tables.differences(cells, baseline), *breakdowns(arms, results, baseline)]
        detail.append(tables.learning_rates(self.folders[0].path, manifest.trials))
        for_paper = [part for part in [*first, *detail] if isinstance(part, tables.Table) and part.rows]
        curves = Curves(arms)
        charts = [*curves.charts(), *(part for part in detail if isinstance(part, Chart))]
        sentences = headline.result(arms, held_out, cells, baseline)
        made = Report(self.target.page, "\n".join(sentences), *(table.rows for table in first))
        latex = files.latex(for_paper)
        data = {
            "title": manifest.title,
            "result": sentences,
            "setting": headline.setting(arms, manifest.task),
            "arms": [[arm.label, colour_of(arm.label, [x.label for x in arms])] for arm in arms],
            "tables": [asdict(table) for table in [*for_paper, tables.settings(arms)] if table.rows],
            "diagnoses": [[arm.name_of(run), diagnose(run.rows)] for arm in arms for run in arm.runs],
            "charts": [{**vars(chart), "series": list(map(vars, chart.series))} for chart in charts],
            "smoothing": {"window": curves.window, "span": curves.span},
            "search": self.search,
            "transcripts": self._transcripts(arms, score),
            "latex": latex,
            "refresh_seconds": refresh_seconds,
        }
        target = self.target
        contents: dict[storage.Path, str | bytes] = {
            target.page: page.render(data),
            target.scores: files.scores_csv(cells or held_out),
            target.latex: latex,
            target.curves: files.curves_csv(all_points(arms)),
        }
        if figures != "none":
            contents.update(self._figures([chart for chart in charts if not chart.section], curves, figures))
        target.outputs.write(contents)
        target.remove_stale_figures(figures, contents)
        return made

    def _baseline_among(self, arms: Sequence[runs.Arm], usual: str, may_come: bool) -> str:
        """The label of the arm that differences are taken from.

        `usual` is an experiment's own. `may_come` says that runs are still being added.
        """
        known = [*(arm.label for arm in arms), runs.UNTRAINED]
        if self.baseline and self.baseline not in known and not may_come:
            raise HintRLError(f"No run is labelled {self.baseline}. {suggest(self.baseline, known)}")
        of_grpo = (arm.label for arm in arms if [x.config["method_name"] for x in arm.runs[0].stages] == ["grpo"])
        return self.baseline or (usual if usual in known else next(of_grpo, known[0]))

    def _transcripts(self, arms: Sequence[runs.Arm], score: str | int | bool) -> list[dict[str, Any]]:
        found = {arm.name_of(run): run for arm in arms for run in arm.runs}
        which = "" if score is True else f"@{score}"
        # Every run's checkpoint is found before any is loaded.
        checkpoints = [open_checkpoint(f"{run.workdir.path}{which}") if score else None for run in found.values()]
        text_bytes = excerpts.TEXT_BYTES // len(found)
        token_bytes = excerpts.TOKEN_BYTES // len(found) // (2 if score else 1)
        transcripts = []
        for (name, run), checkpoint in zip(found.items(), checkpoints, strict=True):
            excerpt = excerpts.excerpt_of(run, text_bytes, token_bytes, self.search)
            if checkpoint:
                rescoring.add_scores(excerpt, checkpoint)
            transcripts.append(excerpt.for_page(name))
        if self.search and not any(transcript["records"] for transcript in transcripts):
            log.warning("No stored transcript holds %r.", self.search)
        return transcripts

    def _figures(self, charts: Sequence[Chart], curves: Curves, kind: str) -> dict[storage.Path, bytes]:
        if not importlib.util.find_spec("matplotlib"):
            log.warning("No figures were written: they need matplotlib. %s", how_to_install("report"))
            return {}
        figures = {}
        for chart in charts:
            name = re.sub(r"\W+", "-", chart.title.lower())
            figures[self.target.figures / f"{name}.{kind}"] = figure(chart, curves.window, curves.span, kind)
        return figures


@hosts.command
def _scored_report(writer: _ReportWriter, figures: str, score: str | int | bool) -> Report:
    """The report with scores. Every host's devices score, and process 0 alone writes."""
    return writer.write(figures, score)


def _keep_current(writer: _ReportWriter, seconds: float) -> None:
    """Rewrites the page whenever a run has logged more, until Ctrl-C. A run may start later than this."""
    log.info("Keeping %s current. Ctrl-C ends that, and writes the figures.", writer.target.page)
    written = None
    try:
        while True:
            state = _sizes_of_metrics(writer.folders)
            started = [folder for folder in writer.folders if workdirs_in(folder.path)]
            if state != written and started:
                replace(writer, folders=started).write(figures="none", refresh_seconds=seconds)
            elif state != written:
                log.info("Waiting for a run to start in %s.", writer.folders[0].path)
            written = state
            time.sleep(seconds)
    except KeyboardInterrupt:
        log.info("Writing the final page.")


def _sizes_of_metrics(folders: Sequence[Folder]) -> dict[str, int]:
    logs = [workdir.metrics_file for folder in folders for workdir in workdirs_in(folder.path)]
    return {str(file): file.stat().length if file.exists() else 0 for file in logs}
