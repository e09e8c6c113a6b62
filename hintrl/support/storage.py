"""Files on a disk or in an object store, which has no append, no atomic rename and no lock."""

import hashlib
import importlib.util
import itertools
import json
import os
import pathlib
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeAlias

from etils import epath

from hintrl.errors import HintRLError, first_line, how_to_install
from hintrl.support.logs import log
from hintrl.support.seeding import derive_seed

Path: TypeAlias = epath.Path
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
        raise HintRLError(f"{name} needs the gcs extra. {how_to_install('gcs')}")
    forget_listings()
    return Path(name)


def forget_listings() -> None:
    """Other hosts write to a bucket too, so a listing that gcsfs remembered would be stale."""
    if importlib.util.find_spec("gcsfs"):
        import fsspec

        for protocol in ("gs", "gcs"):
            fsspec.config.conf.setdefault(protocol, {}).setdefault("cache_timeout", 0)


def children(folder: Path) -> list[Path]:
    """A folder's entries in order, or none if it is missing.

    A folder that was made in a bucket's console is listed as its own child.
    """
    found = folder.iterdir() if folder.exists() else ()
    return sorted(path for path in found if path != folder and (path.name != folder.name or path.exists()))


def is_object_store(path: Name) -> bool:
    """A gs:// path, or one under a folder of $HINTRL_OBJECT_STORES, such as a mounted bucket or Drive."""
    mounts = filter(None, os.environ.get("HINTRL_OBJECT_STORES", "").split(os.pathsep))
    return is_url(path) or any(pathlib.Path(os.path.abspath(path)).is_relative_to(os.path.abspath(m)) for m in mounts)


def cache_folder() -> pathlib.Path:
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hintrl"
    return pathlib.Path(os.environ.get("HINTRL_CACHE") or default).expanduser()


def folder_name(text: str) -> str:
    """The text as a folder's name, which is still distinct from any other's."""
    plain = re.sub(r"[^\w.=+-]", "_", text)[-60:]
    return text if plain == text else f"{plain}_{derive_seed(text) % 16**6:06x}"


def absolute(path: Path) -> Path:
    return path if is_url(path) else Path(os.path.abspath(path))


def download(folder: Path) -> pathlib.Path:
    """A folder's files on this host's disk: itself, or a copy of a gs:// one in the cache."""
    if not is_url(folder):
        return pathlib.Path(folder)
    files = {path: path.stat() for path in children(folder) if not path.is_dir()}
    state = json.dumps([(os.fspath(path), stat.length, stat.mtime) for path, stat in files.items()])
    copy = cache_folder() / "downloads" / hashlib.sha256(state.encode()).hexdigest()[:16]
    copy.mkdir(parents=True, exist_ok=True)
    for path in files:
        if not (copy / path.name).exists():
            _copy(path, draft := copy / f".{path.name}.{os.getpid()}")
            draft.replace(copy / path.name)
    return copy


def upload(folder: Name, target: Path) -> None:
    """Copies a local folder's files. `config.json` goes last, so a model that has one is whole."""
    target.mkdir(parents=True, exist_ok=True)
    for path in sorted(pathlib.Path(folder).iterdir(), key=lambda path: path.name == "config.json"):
        upload(path, target / path.name) if path.is_dir() else _copy(path, target / path.name)


def set_aside(path: Path, target: Path) -> Path:
    """Moves a file or a folder to `target`, or to that name with a number if it is taken. Returns where it went."""
    names = (target.with_name(f"{target.name}-{number}") for number in itertools.count(2))
    free = next(name for name in itertools.chain([target], names) if not name.exists())
    free.parent.mkdir(parents=True, exist_ok=True)
    if is_object_store(path):
        _copy_tree(path, free)
        path.rmtree() if path.is_dir() else path.unlink()
    else:
        path.rename(free)
    return free


def _copy_tree(source: Path, target: Path) -> None:
    if not source.is_dir():
        return _copy(source, target)
    target.mkdir(exist_ok=True)
    for path in children(source):
        _copy_tree(path, target / path.name)


def _copy(source: Path | pathlib.Path, target: Path | pathlib.Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)


def as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_whole(path: Path, content: str | bytes) -> None:
    """A reader, or a restart after a crash, finds the old content or the new, never a part."""
    data = as_bytes(content)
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


def read_journal(path: Path, key: str = "") -> list[dict[str, Any]]:
    """Whole lines only: the last may be half written. A damaged one, or one without `key`, is skipped."""
    rows = []
    damaged = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and (not key or key in row):
            rows.append(row)
        elif line.strip():
            damaged.append(number)
    if damaged:
        log.warning("%s: %d damaged line(s) are skipped, from line %d on.", path, len(damaged), damaged[0])
    return rows


class Journal:
    """A file of JSON lines that grows, starting from `rows`. An object is rewritten instead, now and then."""

    def __init__(self, path: Path, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.path = path
        lines = [_line(row) for row in rows]
        write_whole(path, "".join(lines))
        self._lines = lines if is_object_store(path) else None
        self._written = len(lines)
        self._next_write = 0.0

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
