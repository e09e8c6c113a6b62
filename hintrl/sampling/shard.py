"""One shard's rows and their pages: who is admitted, who grows, and who is set aside when the pool runs out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hintrl.sampling.jobs import Completion, Job
from hintrl.sampling.pages import Pages
from hintrl.sampling.splice import Seams

HEADROOM = 0.1  # the share of the pool that new rows leave for the running ones to grow into


@dataclass(order=True)
class Row:
    """One continuation. Its tokens are all its state, so it can be set aside and recomputed anywhere."""

    age: tuple[int, int, int]  # its job's step and number, and its own number. The youngest is the greatest
    job: Job = field(compare=False)
    names: list[bytes] = field(compare=False)  # of the pages of its prompt, less the last token
    seams: Seams = field(compare=False)
    limit: int = field(compare=False)
    key: tuple[int, int] = field(compare=False)
    completion: Completion = field(compare=False, default_factory=Completion)
    pages: list[int] = field(compare=False, default_factory=list)

    @property
    def cached(self) -> int:
        """Tokens in its pages: all but the last, which is fed next."""
        return len(self.job.prompt) + len(self.completion.tokens) - 1


class Window(NamedTuple):
    """A page to prefill, with the tokens from `start` to `end` of the row whose pages are `table`."""

    row: Row
    start: int
    end: int
    table: list[int]


class Shard:
    def __init__(self, pages: int, page_tokens: int, chunk_tokens: int) -> None:
        self.pages, self._page_tokens, self._chunk_tokens = Pages(pages), page_tokens, chunk_tokens
        self.rows: list[Row] = []
        self.windows: list[Window] = []  # to be prefilled before the next chunk, in this order
        self.copies: list[tuple[int, int]] = []  # and then copied, as (source, target)

    def has_room(self, row: Row) -> bool:
        """An empty shard always has: the pool is never smaller than a row."""
        held = sum(map(self.pages.is_held, row.names[: self._whole_prompt_pages(row)]))
        needed = self._pages_for_next_chunk(row) - held + 1
        return not self.rows or self.pages.available - needed >= HEADROOM * self.pages.count

    def admit(self, row: Row) -> int:
        """Gives it pages for its text and its next chunk. Returns how many of its tokens were already cached.

        A row writes on from the middle of its prompt's last page, so it gets a copy of that one.
        """
        size, whole, reused = self._page_tokens, self._whole_prompt_pages(row), 0
        names = row.names if row.job.count > 1 and not row.completion.tokens else row.names[:whole]
        found = [self.pages.share(name) for name in names]  # first, so that taking a page evicts none of them
        table: list[int] = []
        for number, start in enumerate(range(0, row.cached, size)):
            end, page = min(start + size, row.cached), found[number] if number < len(names) else None
            if page is None:
                page = self.pages.take(names[number] if number < len(names) else b"")
                self.windows.append(Window(row, start, end, table))
            else:
                reused += end - start
            table.append(page)
        row.pages = list(table)
        if len(names) > whole:
            row.pages[-1] = self.pages.take()
            self.copies.append((table[-1], row.pages[-1]))
        row.pages += [self.pages.take() for _ in range(self._pages_for_next_chunk(row) - len(row.pages))]
        self.rows.append(row)
        return reused

    def prefilled(self) -> None:
        self.pages.give_back(source for source, _ in self.copies)
        self.windows, self.copies = [], []

    def grow(self) -> list[Row]:
        """Gives every row pages for its next chunk, oldest first. Returns the youngest, if they had to give way."""
        self.rows.sort()
        set_aside = []
        for row in self.rows:  # it shortens from the end
            while row.pages and len(row.pages) < self._pages_for_next_chunk(row):
                if self.pages.available:
                    row.pages.append(self.pages.take())
                else:
                    set_aside.append(self.rows[-1])
                    self.release(self.rows.pop())
        return set_aside

    def release(self, row: Row) -> None:
        self.pages.give_back(reversed(row.pages))  # a prompt's first pages are the likeliest to be wanted again
        row.pages = []

    def _whole_prompt_pages(self, row: Row) -> int:
        return (len(row.job.prompt) - 1) // self._page_tokens

    def _pages_for_next_chunk(self, row: Row) -> int:
        return -(-min(row.cached + self._chunk_tokens, len(row.job.prompt) + row.limit - 1) // self._page_tokens)
