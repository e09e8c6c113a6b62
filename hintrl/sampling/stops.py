"""Stop strings. They are found on the host between chunks, since one string has many spellings in tokens."""

import bisect
from collections.abc import Callable, Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str], decode: Callable[[Sequence[int]], str]) -> None:
        self._strings = strings
        self._decode = decode
        # A token is at least a byte. One more keeps a leading space that decoding might strip.
        self._reach = max((len(string.encode()) for string in strings), default=0) + 1

    def find_end(self, tokens: Sequence[int], checked: int) -> int | None:
        """The fewest tokens whose text holds a stop string. The first `checked` are known to hold none."""
        start = max(checked - self._reach, 0)

        def holds_stop(end: int) -> bool:
            text = self._decode(tokens[start:end])
            return any(string in text for string in self._strings)

        if not holds_stop(len(tokens)):
            return None
        return bisect.bisect_left(range(len(tokens) + 1), True, lo=checked + 1, key=holds_stop)

    def first_in(self, text: str) -> str:
        """The stop string that starts first in the text, or "" if it holds none."""
        return min((string for string in self._strings if string in text), key=text.index, default="")

    def trim(self, text: str) -> str:
        """The text before the first stop string."""
        first = self.first_in(text)
        return text.partition(first)[0] if first else text
