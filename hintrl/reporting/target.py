"""The files of a report, which share a folder with the user's own."""

from collections.abc import Container

from hintrl.reporting import files, page
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.outputs import Outputs

WRITING_SECONDS = 60  # within which a report's other files followed its page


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
        named = [self.page, self.scores, self.latex, self.curves]
        earlier = [] if self.outputs.ledger.exists() else self._written_without_a_ledger()
        self.outputs.check(path for path in named if path not in earlier)
        kept = self.page.with_name(f"{self.page.stem}-earlier")
        for path in reversed(earlier):
            storage.set_aside(path, kept / path.relative_to(self.page.parent))
        if earlier:
            log.info("An earlier report's files, which may have been edited, are kept in %s.", kept)

    def remove_stale_figures(self, kind: str, current: Container[storage.Path]) -> None:
        """Deletes its own unedited figures of that kind whose charts the report no longer has."""
        for path in storage.children(self.figures):
            if path.suffix == f".{kind}" and path not in current and self.outputs.may_replace(path):
                path.unlink()

    def _written_without_a_ledger(self) -> list[storage.Path]:
        """The files of an earlier release's report that show no sign of an edit."""
        data = page.data_in(self.page.read_bytes()) if self.page.exists() and not self.page.is_dir() else None
        if not data:
            return []
        beside = [self.scores, self.curves, *storage.children(self.figures)]
        tables = files.latex([data.get("summary", []), data.get("benchmarks", [])])
        if self.latex.exists() and self.latex.read_bytes() == storage.as_bytes(tables):
            beside.append(self.latex)
        written = self.page.stat().mtime
        return [self.page, *(x for x in beside if x.exists() and abs(x.stat().mtime - written) <= WRITING_SECONDS)]
