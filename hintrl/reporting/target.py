"""The files of a report, which share a folder with the user's own."""

from collections.abc import Container

from hintrl.reporting import files, page
from hintrl.support import storage
from hintrl.support.outputs import Outputs
from hintrl.workdir import migrations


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
    return storage.as_bytes(files.latex([data.get("summary", []), data.get("benchmarks", [])])) if data else None
