"""The folders that a report is given, and the workdirs in them."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hintrl.run.workdir import Workdir
from hintrl.support import storage

Folders = storage.Name | Sequence[storage.Name] | Mapping[str, storage.Name | Sequence[storage.Name]]


class Folder(NamedTuple):
    path: storage.Path
    name: str = ""  # for the legend


def named_folders(given: Folders) -> list[Folder]:
    if isinstance(given, Mapping):
        return [Folder(storage.locate(path), name) for name, paths in given.items() for path in _each(paths)]
    return [_parsed(entry) for entry in _each(given)]


def workdirs_in(folder: storage.Path) -> list[Workdir]:
    """The folder itself if it is one, or else those directly inside it."""
    if Workdir(folder).holds_run:
        return [Workdir(folder)]
    inside = storage.children(folder) if folder.is_dir() else []
    return [Workdir(path) for path in inside if path.is_dir() and Workdir(path).holds_run]


def _each(paths: storage.Name | Sequence[storage.Name]) -> Sequence[storage.Name]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def _parsed(entry: storage.Name) -> Folder:
    """`NAME=DIR` or `DIR`. A sweep's workdirs have = in their own names, so a folder that exists comes first."""
    name, equals, path = os.fspath(entry).partition("=")
    is_named = isinstance(entry, str) and equals and "/" not in name and not os.path.exists(entry)
    return Folder(storage.locate(path), name) if is_named else Folder(storage.locate(entry))
