"""The part of a run's transcripts that fits in a page."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hintrl.reporting.page import embedded
from hintrl.reporting.runs import Run
from hintrl.support import storage
from hintrl.text.templates import cut_middle
from hintrl.workdir import migrations

# For all of a page's runs together.
TEXT_BYTES = 8 * 2**20
TOKEN_BYTES = 6 * 2**20
LONGEST_TEXT = 3000
SEARCHED = ("question", "answer", "hint", "text", "message", "reply", "taught_under", "outcome", "extracted")
_NOT_SHOWN = ("by_token", "prompt_ids", "episode")  # a rollout's text shows its episode
Record = dict[str, Any]


class TokenView(NamedTuple):
    """One rollout's numbers for each token. Views sort with the least wanted first."""

    priority: tuple[int, int]
    size: int
    rollout: Record  # of the page, which gets `by_token` if this view is kept
    by_token: Record
    event: Record  # likewise, for the hint that a bare rollout is scored under
    prompt_ids: Record


class Excerpt(NamedTuple):
    run: Run
    steps: int  # that the run has transcribed
    records: list[Record]
    views: list[TokenView]

    def for_page(self, name: str) -> Record:
        """The page needs the tokens' texts, and no ids."""
        for view in self.views:
            view.rollout["by_token"] = {key: value for key, value in view.by_token.items() if key != "ids"}
            if "scored" in view.by_token and "hint" in view.prompt_ids:
                view.event["scored_hint"] = cut_middle(view.prompt_ids["hint"], LONGEST_TEXT)
        records = sorted(self.records, key=lambda record: record["step"])
        return {"run": name, "steps": self.steps, "records": records}


def excerpt_of(run: Run, text_bytes: int, token_bytes: int, search: str = "") -> Excerpt:
    """As many of a run's transcripts as fit, spread over the run.

    With `search`, only those that hold it, or have it as their id.
    Each group's first rollout gets its tokens before any group's second, and so on.
    """
    files = [path for path in storage.children(run.workdir.transcripts) if path.suffix == ".jsonl"]
    records = []
    views: list[TokenView] = []  # a heap
    arrivals = itertools.count()
    for stored in _records(files, search):
        record = _shortened(stored)
        text_bytes -= len(embedded(record))
        if text_bytes < 0:
            break
        records.append(record)
        for view in _views(stored, record, arrivals):
            heapq.heappush(views, view)
            token_bytes -= view.size
        while token_bytes < 0:
            token_bytes += heapq.heappop(views).size
    return Excerpt(run, len(files), records, views)


def _records(files: Sequence[storage.Path], search: str) -> Iterator[Record]:
    for index in _spread(len(files)):
        for record in map(migrations.current_transcript, storage.read_journal(files[index])):
            if not search or record["id"] == search or _holds(record, search.casefold()):
                yield record


def _holds(record: Record, wanted: str) -> bool:
    rollouts = [rollout for event in record["events"] for rollout in event.get("rollouts", ())]
    parts = [record, *record["events"], *record["trained"], *rollouts]
    return any(wanted in (part.get(key) or "").casefold() for part in parts for key in SEARCHED)


def _views(stored: Record, shown: Record, arrivals: Iterator[int]) -> Iterator[TokenView]:
    """A rollout that differs from those before it in its outcome counts as one of its group's first."""
    for event, shown_event in zip(stored["events"], shown["events"], strict=True):
        outcomes: list[str] = []
        for rollout, shown_rollout in zip(event.get("rollouts", ()), shown_event.get("rollouts", ()), strict=True):
            if "by_token" not in rollout:
                continue
            priority = -outcomes.count(rollout["outcome"]), -next(arrivals)
            size = len(embedded(rollout["by_token"]))
            yield TokenView(priority, size, shown_rollout, rollout["by_token"], shown_event, event["prompt_ids"])
            outcomes.append(rollout["outcome"])


def _spread(count: int) -> Iterator[int]:
    """The ends, then the middle, then the quarters, and so on."""
    yield from dict.fromkeys([0, count - 1] if count else [])
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield middle
            gaps += [(low, middle), (middle, high)]


def _shortened(value: Any) -> Any:
    """A copy with long texts cut, and without the tokens' numbers or a call's own values."""
    if isinstance(value, str):
        return cut_middle(value, LONGEST_TEXT)
    if isinstance(value, Mapping):
        return {key: _shortened(item) for key, item in value.items() if key not in _NOT_SHOWN}
    return [_shortened(item) for item in value] if isinstance(value, Sequence) else value
