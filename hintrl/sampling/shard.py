"""One shard's rows and their pages: who is admitted, who grows, and who is set aside when the pool runs out."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hintrl.sampling.jobs import Completion, Job
from hintrl.sampling.pages import Pages, page_names
from hintrl.sampling.splice import Seams
from hintrl.support import buckets

HEADROOM = 0.1  # the share of the pool that new rows leave for the running ones to grow into


class Age(NamedTuple):
    """The order in which rows are served. The youngest is the greatest."""

    step: int
    job: int
    row: int


@dataclass(order=True)
class Continuation:
    """One continuation. Its tokens are all its state, so it can be set aside and recomputed anywhere."""

    age: Age
    job: Job = field(compare=False)
    names: list[bytes] = field(compare=False)  # of the pages of its prompt, less the last token
    seams: Seams = field(compare=False)
    limit: int = field(compare=False)
    key: tuple[int, int] = field(compare=False)
    completion: Completion = field(compare=False, default_factory=Completion)
    pages: list[int] = field(compare=False, default_factory=list)
    entry: int = field(compare=False, default=0)  # where its state is, in each recurrent layer's cache
    routes: list[np.ndarray] = field(compare=False, default_factory=list)  # of its cached tokens, in pieces

    @property
    def cached(self) -> int:
        """Tokens in its pages: all but the last, which is fed next."""
        return len(self.job.prompt) + len(self.completion.tokens) - 1

    def routes_so_far(self) -> np.ndarray | None:
        if len(self.routes) > 1:
            self.routes = [np.concatenate(self.routes)]
        return self.routes[0] if self.routes else None

    @property
    def last_token(self) -> int:
        return (self.completion.tokens or self.job.prompt)[-1]

    @property
    def is_new(self) -> bool:
        return not self.completion.tokens

    @property
    def is_first_of_group(self) -> bool:
        return self.age.row == 0

    @property
    def is_done(self) -> bool:
        return self.completion.finished or len(self.completion.tokens) == self.limit


class Prefill(NamedTuple):
    """A page to fill, with the tokens from `start` to `end` of the row whose pages are `table`."""

    row: Continuation
    start: int
    end: int
    table: list[int]


class Copy(NamedTuple):
    source: int
    target: int


class Shard:
    def __init__(self, pages: int, page_tokens: int, chunk_tokens: int) -> None:
        self.pages = Pages(pages)
        self.rows: list[Continuation] = []
        self.prefills: list[Prefill] = []  # to be done before the next chunk, in this order
        self.copies: list[Copy] = []  # and then these
        self.routes: dict[int, np.ndarray] = {}  # that each page was computed with, if the sampler keeps routes
        self._page_tokens = page_tokens
        self._chunk_tokens = chunk_tokens

    def has_room(self, row: Continuation) -> bool:
        """Whether the row may start here. In an empty shard it may, since the pool is never smaller than a row."""
        held = sum(self.pages.is_held(name) for name in self._shared_names(row)[: self._whole_prompt_pages(row)])
        needed = self._pages_for_next_chunk(row) - held + 1
        return not self.rows or self.pages.available - needed >= HEADROOM * self.pages.count

    def admit(self, row: Continuation) -> int:
        """Gives the row pages for its text and its next chunk. Returns how many of its tokens were already cached."""
        names = self._shared_names(row)
        table, reused = self._cached_pages(row, names)
        row.pages = list(table)
        if len(names) > self._whole_prompt_pages(row):
            row.pages[-1] = self.pages.take()
            self.copies.append(Copy(table[-1], row.pages[-1]))
        while len(row.pages) < self._pages_for_next_chunk(row):
            row.pages.append(self.pages.take())
        self.rows.append(row)
        return reused

    def prefilled(self) -> None:
        self.pages.give_back(copy.source for copy in self.copies)
        self.prefills = []
        self.copies = []

    def complete_routes(self) -> None:
        """Gives the rows that were just admitted the routes of the pages that they found, or had prefilled."""
        self.routes.update({copy.target: self.routes[copy.source] for copy in self.copies})
        for row in self.rows:
            known = sum(map(len, row.routes))
            if known < row.cached:
                first, within = divmod(known, self._page_tokens)
                pages = row.pages[first : buckets.ceil_div(row.cached, self._page_tokens)]
                row.routes.append(np.concatenate([self.routes[page] for page in pages])[within:][: row.cached - known])

    def grow(self) -> list[Continuation]:
        """Gives every row pages for its next chunk, oldest first. Returns the youngest, if they had to give way."""
        self.rows.sort()
        set_aside = []
        for row in self.rows:  # the list shortens from its end
            while row.pages and len(row.pages) < self._pages_for_next_chunk(row):
                if self.pages.available:
                    row.pages.append(self.pages.take())
                else:
                    youngest = self.rows.pop()
                    self.release(youngest)
                    set_aside.append(youngest)
        return set_aside

    def keep_text(self, row: Continuation) -> None:
        """Names the row's whole pages, so that its next turn or a branch finds them after it is released."""
        text = [*row.job.prompt, *row.completion.tokens]
        whole_pages = row.cached // self._page_tokens
        names = page_names(text[: whole_pages * self._page_tokens], self._page_tokens)
        for page, name in zip(row.pages, names, strict=False):
            self.pages.name(page, name)
        routes = row.routes_so_far()
        if routes is not None:
            for number, page in enumerate(row.pages[:whole_pages]):
                self.routes[page] = routes[number * self._page_tokens :][: self._page_tokens]

    def release(self, row: Continuation) -> None:
        """Gives its pages back, last first: a prompt's first pages are the likeliest to be wanted again."""
        wanted_again = len(row.pages) if row.job.is_turn else self._whole_prompt_pages(row)
        self.pages.give_back(reversed(row.pages[wanted_again:]), as_spare=True)
        self.pages.give_back(reversed(row.pages[:wanted_again]))
        row.pages = []

    def _shared_names(self, row: Continuation) -> list[bytes]:
        """The names of the pages that the row shares with others.

        A row writes on from the middle of its prompt's last page. A group prefills that once, and each row copies it.
        """
        starts_in_a_group = row.job.count > 1 and row.is_new
        return row.names if starts_in_a_group else row.names[: self._whole_prompt_pages(row)]

    def _cached_pages(self, row: Continuation, names: list[bytes]) -> tuple[list[int], int]:
        """Pages for the row's text so far, and how many tokens the shared ones hold. The others are to be prefilled."""
        found = [self.pages.share(name) for name in names]  # first, so that taking a page evicts none of them
        table: list[int] = []
        reused = 0
        for number, start in enumerate(range(0, row.cached, self._page_tokens)):
            end = min(start + self._page_tokens, row.cached)
            is_named = number < len(names)
            page = found[number] if is_named else None
            if page is None:
                page = self.pages.take(names[number] if is_named else b"")
                self.prefills.append(Prefill(row, start, end, table))
            else:
                reused += end - start
            table.append(page)
        return table, reused

    def _whole_prompt_pages(self, row: Continuation) -> int:
        return (len(row.job.prompt) - 1) // self._page_tokens

    def _pages_for_next_chunk(self, row: Continuation) -> int:
        most_ever = len(row.job.prompt) + row.limit - 1
        return buckets.ceil_div(min(row.cached + self._chunk_tokens, most_ever), self._page_tokens)


class RecurrentShard(Shard):
    """A shard of a model with recurrent layers. Each row also has a state, which pages cannot restore."""

    def __init__(self, pages: int, page_tokens: int, chunk_tokens: int, slots: int) -> None:
        super().__init__(pages, page_tokens, chunk_tokens)
        self._slots = slots
        self._round = 0  # of admitting rows, and prefilling them
        self._starting: dict[bytes, int] = {}  # for each prompt that this round prefills, the entry of its state
        self._free_entries: list[int] = []

    def grow(self) -> list[Continuation]:
        """Gives rows their pages, and starts a round, in which the states of rows that have gone are free."""
        set_aside = super().grow()
        taken = {row.entry for row in self.rows}
        self._free_entries = [entry for entry in range(self._slots) if entry not in taken]
        self._starting = {}
        self._round += 1
        return set_aside

    def admit(self, row: Continuation) -> int:
        names = self._shared_names(row)
        if names and names[-1] in self._starting:
            row.entry = self._starting[names[-1]]
        else:
            row.entry = self._free_entries.pop()
        if names:
            self._starting[names[-1]] = row.entry
        return super().admit(row)

    def _shared_names(self, row: Continuation) -> list[bytes]:
        """Names by which a row finds all of its prompt's pages, or none. No later round finds them."""
        names = super()._shared_names(row)
        covers_its_text = row.is_new and len(names) == len(row.names)
        return [b"%d %b %b" % (self._round, names[-1], name) for name in names] if covers_its_text else []
