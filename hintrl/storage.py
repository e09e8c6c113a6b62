"""Files on a disk or in an object store, which has no append, no atomic rename and no lock."""

import importlib.util
import json
import os
import pathlib
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

from etils import epath

from hintrl.errors import HintRLError, first_line

Path = epath.Path
Name = str | os.PathLike[str]

MIN_REWRITE_SECONDS = 2.0  # Cloud Storage allows one write a second to an object


def is_url(name: Name) -> bool:
    return "://" in os.fspath(name)


def locate(name: Name) -> Path:
    name = os.fspath(name)
    if not is_url(name):
        return Path(os.path.expanduser(name))
    if not name.startswith("gs://"):
        raise HintRLError(f"Cannot open {name}: give a local path or a gs:// one.")
    if not importlib.util.find_spec("gcsfs"):
        raise HintRLError(f"{name} needs the gcs extra: pip install 'hintrl[gcs]'.")
    return Path(name)


def is_object_store(path: Name) -> bool:
    """A gs:// path, or one under a folder of $HINTRL_OBJECT_STORES, such as a mounted bucket or Drive."""
    mounts = filter(None, os.environ.get("HINTRL_OBJECT_STORES", "").split(os.pathsep))
    return is_url(path) or any(pathlib.Path(os.path.abspath(path)).is_relative_to(os.path.abspath(m)) for m in mounts)


def cache_folder() -> pathlib.Path:
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hintrl"
    return pathlib.Path(os.environ.get("HINTRL_CACHE") or default).expanduser()


def write_whole(path: Path, content: str | bytes) -> None:
    """A reader, or a restart after a crash, finds the old content or the new, never a part."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if is_object_store(path):
        path.write_bytes(data)  # an object appears whole
        return
    draft = path.with_name(f".{path.name}.draft")
    with open(draft, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


def read_json(path: Path | pathlib.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise HintRLError(f"Cannot read {path} ({first_line(error)}).") from error


def read_versioned(path: Path | pathlib.Path, newest: int) -> dict[str, Any]:
    """A JSON object with a `format` number."""
    stored = read_json(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise HintRLError(f"{path} was not written by hintrl. Choose another folder.")
    if stored["format"] > newest:
        raise HintRLError(f"{path} was written by a newer hintrl. Upgrade to read it.")
    return stored


def read_journal(path: Path) -> list[dict[str, Any]]:
    """Whole lines only: the last may be half written."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            if line.strip():
                rows.append(json.loads(line))
        except ValueError as error:
            raise HintRLError(f"{path}, line {number} is damaged ({first_line(error)}).") from error
    return rows


class Journal:
    """A file of JSON lines that grows, starting from `rows`. An object is rewritten instead, now and then."""

    def __init__(self, path: Path, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.path = path
        lines = [_line(row) for row in rows]
        write_whole(path, "".join(lines))
        self._lines = lines if is_object_store(path) else None
        self._written, self._next_write = len(lines), 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def add(self, *rows: Mapping[str, Any]) -> None:
        if self._lines is None:
            with open(self.path, "a") as file:
                file.write("".join(map(_line, rows)))
            return
        self._lines += map(_line, rows)
        if time.monotonic() >= self._next_write:
            self.flush()

    def flush(self) -> None:
        if self._lines is not None and len(self._lines) > self._written:
            started = time.monotonic()
            write_whole(self.path, "".join(self._lines))
            ended = time.monotonic()
            self._written, self._next_write = len(self._lines), ended + max(MIN_REWRITE_SECONDS, 20 * (ended - started))


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
