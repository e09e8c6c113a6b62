"""Writes a command's files without replacing one that hintrl did not write, or that was edited since."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping

from hintrl.errors import HintRLError
from hintrl.support import storage

FORMAT = 1
KEPT_DIGESTS = 16  # of a file, since a crash or a second writer may leave an earlier version in place


class Outputs:
    """The files that a command writes among the user's own.

    `ledger` is a file with the digests of what was written, by paths relative to its folder.
    """

    def __init__(self, ledger: storage.Path, advice: str = "Move it away, or choose another --out.") -> None:
        self.ledger = ledger
        self._advice = advice

    def may_replace(self, path: storage.Path) -> bool:
        return not path.exists() or (not path.is_dir() and self.has_written(path, path.read_bytes()))

    def has_written(self, path: storage.Path, content: str | bytes) -> bool:
        return _digest(content) in self._digests().get(self._name(path), ())

    def check(self, paths: Iterable[storage.Path]) -> None:
        for path in paths:
            if not self.may_replace(path):
                cause = "was edited since hintrl wrote it" if self._name(path) in self._digests() else "is not hintrl's"
                raise HintRLError(f"{path} {cause}, and would be overwritten. {self._advice}")

    def write(self, files: Mapping[storage.Path, str | bytes]) -> None:
        """Writes all the files, or none if one is refused."""
        self.check(files)
        self.claim(files)
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_whole(path, content)

    def claim(self, files: Mapping[storage.Path, str | bytes]) -> None:
        """Records these contents as hintrl's own."""
        digests = self._digests()
        for path, content in files.items():
            digest = _digest(content)
            others = [x for x in digests.get(self._name(path), ()) if x != digest]
            digests[self._name(path)] = [*others, digest][-KEPT_DIGESTS:]
        self.ledger.parent.mkdir(parents=True, exist_ok=True)
        storage.write_whole(self.ledger, json.dumps({"format": FORMAT, "files": digests}))

    def _digests(self) -> dict[str, list[str]]:
        return storage.read_versioned(self.ledger, FORMAT)["files"] if self.ledger.exists() else {}

    def _name(self, path: storage.Path) -> str:
        return os.path.relpath(path, self.ledger.parent)


def _digest(content: str | bytes) -> str:
    return hashlib.sha256(storage.as_bytes(content)).hexdigest()[:16]
