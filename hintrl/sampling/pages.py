"""One shard's paged KV cache, with prefix caching: a page of prompt can be found again until it is needed."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence


def page_names(tokens: Sequence[int], page_tokens: int) -> list[bytes]:
    """A name for each page. Its keys and values follow from all the text up to its end, so that is what names it."""
    digest = hashlib.blake2b(digest_size=16)
    names = []
    for start in range(0, len(tokens), page_tokens):
        digest.update(array("i", tokens[start : start + page_tokens]))
        names.append(digest.digest())
    return names


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle: dict[int, None] = {}  # named pages that nobody holds, the longest unused first
        self._spare: dict[int, None] = {}  # idle pages of finished responses. Only a branch wants one, so they go first
        self._named: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle) + len(self._spare)

    def is_held(self, name: bytes) -> bool:
        return name in self._named and self._holders[self._named[name]] > 0

    def share(self, name: bytes) -> int | None:
        """The page of that name, if there is one. It must not be written."""
        page = self._named.get(name)
        if page is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
            self._spare.pop(page, None)
        return page

    def take(self, name: bytes = b"") -> int:
        """A page to write."""
        page = self._empty.pop() if self._empty else self._evict()
        self._holders[page] = 1
        if name:
            self.name(page, name)
        return page

    def name(self, page: int, name: bytes) -> None:
        """Lets others find a page that is held. Nothing changes if it has a name, or another has this text."""
        if page not in self._names and name not in self._named:
            self._named[name] = page
            self._names[page] = name

    def give_back(self, pages: Iterable[int], as_spare: bool = False) -> None:
        idle = self._spare if as_spare else self._idle
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._names:
                idle[page] = None
            else:
                self._empty.append(page)

    def _evict(self) -> int:
        """The idle page that has been unused the longest, without its name."""
        idle = self._spare or self._idle
        page = next(iter(idle))
        del idle[page]
        name = self._names.pop(page)
        del self._named[name]
        return page
