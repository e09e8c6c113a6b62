"""Puts the data, the plotting library and our script into one file."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from hintrl.errors import HintRLError, how_to_install
from hintrl.reporting.runs import Run
from hintrl.support import storage
from hintrl.text.templates import cut_middle, fill

TRANSCRIPT_BYTES = 8 * 2**20  # for all runs together
LONGEST_TEXT = 3000


def transcripts(run: Run, budget: int) -> dict[str, Any]:
    """As many steps as the budget allows, spread over the run."""
    folder = run.workdir.transcripts
    files = [path for path in storage.children(folder) if path.suffix == ".jsonl"]
    records: list[dict[str, Any]] = []
    for record in (_shortened(row) for index in _spread(len(files)) for row in storage.read_journal(files[index])):
        if (budget := budget - len(_embed(record))) < 0:
            break
        records.append(record)
    return {"run": run.name, "steps": len(files), "records": sorted(records, key=lambda record: record["step"])}


def plotting_library() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise HintRLError(f"A report needs the report extra. {how_to_install('report')}") from error
    return get_plotlyjs()


def render(data: Mapping[str, Any]) -> str:
    page, script = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.js"))
    return fill(page, data=_embed(data), plotly=plotting_library(), script=script)


def _embed(value: Any) -> str:
    """Without a literal <, nothing in it can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _spread(count: int) -> Iterator[int]:
    """The ends, then the middle, then the quarters, and so on."""
    yield from dict.fromkeys([0, count - 1] if count else [])
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def _shortened(value: Any) -> Any:
    if isinstance(value, str):
        return cut_middle(value, LONGEST_TEXT)
    if isinstance(value, Mapping):
        return {key: _shortened(item) for key, item in value.items()}
    return [_shortened(item) for item in value] if isinstance(value, Sequence) else value
