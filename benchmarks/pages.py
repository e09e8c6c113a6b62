"""Puts measured tables into a page of the docs, so that none is copied by hand."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hintrl.support.estimates import Estimate


def points(found: Estimate, sign: str = "") -> str:
    """An estimate and its interval in points, as `41 [-2, 83]`. With "+" as `sign`, each has its sign."""
    return "{} [{}, {}]".format(*(f"{100 * x:{sign}z.0f}" for x in found))


def markdown(table: Sequence[Sequence[str]]) -> str:
    """The header comes first. The first column holds the names of methods."""
    header, *rows = table
    lines = [header, ["---"] * len(header), *([f"`{name}`", *cells] for name, *cells in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def write_tables(page: Path, tables: Mapping[str, str]) -> None:
    """Each takes the place of the table that follows the line `<!-- table: NAME -->`."""

    def replaced(found: re.Match[str]) -> str:
        return f"<!-- table: {found[1]} -->\n{tables[found[1]]}\n"

    page.write_text(re.sub(r"<!-- table: (\w+) -->\n(?:\|.*\n)*", replaced, page.read_text()))
