"""Who holds which of one shard's pages. A page of prompt text can be found again by its name, until it is needed."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence


def page_names(tokens: Sequence[int], page_tokens: int) -> list[bytes]:
    """A page's keys and values follow from all the text up to its end, so that is what names it."""
    digest, names = hashlib.blake2b(digest_size=16), []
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
        self._named: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def is_held(self, name: bytes) -> bool:
        return name in self._named and self._named[name] not in self._idle

    def share(self, name: bytes) -> int | None:
        """The page of that name, if there is one. It must not be written."""
        if (page := self._named.get(name)) is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return page

    def take(self, name: bytes = b"") -> int:
        """A page to write."""
        if self._empty:
            page = self._empty.pop()
        else:
            del self._idle[page := next(iter(self._idle))], self._named[self._names.pop(page)]
        self._holders[page] = 1
        if name:
            self._named[name], self._names[page] = page, name
        return page

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page] and page in self._names:
                self._idle[page] = None
            elif not self._holders[page]:
                self._empty.append(page)
