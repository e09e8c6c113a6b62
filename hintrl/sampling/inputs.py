"""The arrays that the host sends to the sampler's programs, and the sizes that they come in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hintrl.methods.requests import MOST_CHOICES
from hintrl.model.routes import RouteShape
from hintrl.sampling import splice
from hintrl.sampling.shard import Continuation, Copy, Prefill
from hintrl.support import buckets

FEWEST_SLOTS = 8  # fewer rows take as long, since the weights must be read
MOST_WIDTHS = 6
FEWEST_PREFILL_TOKENS = 256
COPIES_AT_ONCE = 32


@dataclass(frozen=True)
class Paging:
    """The sampler's sizes, on each shard."""

    shards: int
    slots: int
    pages: int
    page_tokens: int
    prefill_pages: int  # the most that one call prefills
    longest: int  # tokens that a row is expected to reach. A longer one costs another shape

    @property
    def decode_widths(self) -> list[int]:
        """The numbers of slots that are compiled, in rising order."""
        return buckets.halvings(self.slots, FEWEST_SLOTS, MOST_WIDTHS)

    @property
    def prefill_widths(self) -> list[int]:
        """The numbers of pages that are compiled, in rising order."""
        narrow = buckets.ceil_div(self.prefill_pages, 4)
        is_worth_compiling = narrow * self.page_tokens >= FEWEST_PREFILL_TOKENS
        return [narrow, self.prefill_pages] if is_worth_compiling else [self.prefill_pages]

    def decode_width(self, rows: int) -> int:
        """The fewest slots, of those that are compiled, that hold so many rows."""
        return next(width for width in self.decode_widths if width >= rows)

    def prefill_width(self, pages: int) -> int:
        """How many pages the next call takes, when so many are waiting."""
        return next((width for width in self.prefill_widths if width >= pages), self.prefill_pages)

    def table_width(self, pages: int = 0) -> int:
        expected = buckets.round_up(buckets.ceil_div(self.longest, self.page_tokens), 2)
        return buckets.doubled(expected, pages)


class Prefills(NamedTuple):
    """Pages to prefill, N on each shard: their text, their positions, and the tables of their rows."""

    pieces: splice.Pieces
    start_BN: Any
    end_BN: Any
    table_BNM: Any
    entry_BN: Any  # for its row's recurrent state
    given_BN: Any = None  # how many of its first tokens have their routes given, in a model with experts
    routes_BNUR: Any = None


class Slots(NamedTuple):
    """The rows that are being decoded, S on each shard. The host owns this, and sends it with each chunk."""

    token_BS: Any  # the next to feed
    position_BS: Any  # of that token
    written_BS: Any  # response tokens so far
    limit_BS: Any  # of those; 0 in an empty slot
    temperature_BS: Any
    key_BS2: Any
    table_BSM: Any
    choices_BSK: Any
    entry_BS: Any  # that holds its recurrent state


def prefills_of(
    paging: Paging, width: int, by_shard: Sequence[Sequence[Prefill]], shape: RouteShape | None
) -> Prefills:
    def zeros(*more_axes: int) -> np.ndarray:
        return np.zeros((paging.shards, width, *more_axes), np.int32)

    most_pages = max((len(page.table) for pages in by_shard for page in pages), default=0)
    pieces = splice.Pieces(zeros(paging.page_tokens), zeros(paging.page_tokens), zeros(), zeros())
    table_BNM = zeros(paging.table_width(most_pages))
    prefills = Prefills(pieces, start_BN=zeros(), end_BN=zeros(), table_BNM=table_BNM, entry_BN=zeros())
    if shape:
        prefills = prefills._replace(
            given_BN=zeros(), routes_BNUR=shape.zeros(paging.shards, width, paging.page_tokens)
        )
    for shard, pages in enumerate(by_shard):
        for place, page in enumerate(pages):
            earlier = page.row.routes_so_far()
            if earlier is not None:  # its log-probs so far came under these
                given = earlier[page.start : page.end]
                prefills.given_BN[shard, place] = len(given)
                prefills.routes_BNUR[shard, place, : len(given)] = given
            prefills.start_BN[shard, place] = page.start
            prefills.end_BN[shard, place] = page.end
            prefills.entry_BN[shard, place] = page.row.entry
            prefills.table_BNM[shard, place, : len(page.table)] = page.table
            for column, value in zip(pieces, _text_of(page, paging.page_tokens), strict=True):
                column[shard, place] = value
    return prefills


def _text_of(page: Prefill, page_tokens: int) -> splice.Pieces:
    """A page's share of its row's prompt, and then of what the row wrote before it was set aside."""
    job = page.row.job
    prompt_end = max(min(page.end, len(job.prompt)), page.start)
    pieces = splice.cut(job.bare, job.prompt, page.row.seams, page.start, prompt_end, page_tokens)
    written = page.row.completion.tokens[max(page.start - len(job.prompt), 0) : max(page.end - len(job.prompt), 0)]
    filled = prompt_end - page.start - pieces.hint_length
    pieces.bare_U[filled : filled + len(written)] = written
    return pieces


def copies_of(by_shard: Sequence[Sequence[Copy]]) -> tuple[np.ndarray, np.ndarray]:
    """Sources and targets, padded with -1."""
    source_BC = np.full((len(by_shard), COPIES_AT_ONCE), -1, np.int32)
    target_BC = source_BC.copy()
    for shard, copies in enumerate(by_shard):
        source_BC[shard, : len(copies)] = [copy.source for copy in copies]
        target_BC[shard, : len(copies)] = [copy.target for copy in copies]
    return source_BC, target_BC


def slots_of(paging: Paging, width: int, by_shard: Sequence[Sequence[Continuation]]) -> Slots:
    shape = paging.shards, width
    most_pages = max((len(row.pages) for rows in by_shard for row in rows), default=0)
    slots = Slots(
        token_BS=np.zeros(shape, np.int32),
        position_BS=np.zeros(shape, np.int32),
        written_BS=np.zeros(shape, np.int32),
        limit_BS=np.zeros(shape, np.int32),
        temperature_BS=np.ones(shape, np.float32),
        key_BS2=np.zeros((*shape, 2), np.uint32),
        table_BSM=np.zeros((*shape, paging.table_width(most_pages)), np.int32),
        choices_BSK=np.full((*shape, MOST_CHOICES), -1, np.int32),
        entry_BS=np.zeros(shape, np.int32),
    )
    for shard, rows in enumerate(by_shard):
        for slot, row in enumerate(rows):
            slots.token_BS[shard, slot] = row.last_token
            slots.position_BS[shard, slot] = row.cached
            slots.written_BS[shard, slot] = len(row.completion.tokens)
            slots.limit_BS[shard, slot] = row.limit
            slots.temperature_BS[shard, slot] = row.job.temperature
            slots.key_BS2[shard, slot] = row.key
            slots.entry_BS[shard, slot] = row.entry
            slots.table_BSM[shard, slot, : len(row.pages)] = row.pages
            if row.job.choices:
                slots.choices_BSK[shard, slot, : len(row.job.choices)] = row.job.choices
    return slots
