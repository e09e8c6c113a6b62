"""Puts the data, the plotting library and our scripts into one file."""

import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from hintrl.errors import HintRLError, how_to_install
from hintrl.text.templates import fill

SCRIPTS = ("page.place.js", "page.charts.js", "page.tokens.js", "page.transcripts.js", "page.js")


def plotting_library() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise HintRLError(f"A report needs the report extra. {how_to_install('report')}") from error
    return get_plotlyjs()


def render(data: Mapping[str, Any]) -> str:
    script = "\n".join(map(_read, SCRIPTS))
    return fill(
        _read("page.html"), data=embedded(data), style=_read("page.css"), plotly=plotting_library(), script=script
    )


def data_in(page: bytes) -> dict[str, Any] | None:
    """What `render` was given, or None if the page is not a report."""
    found = re.search(rb'<script id="data" type="application/json">([^<]*)</script>', page)
    return json.loads(found[1]) if found and b"<title>hintrl report</title>" in page else None


def embedded(value: Any) -> str:
    """The data as JSON without a literal <, so that nothing in it can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
