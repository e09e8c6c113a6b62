"""Keeps the source of the user's functions in the workdir, and shows what has changed when a run resumes."""

import difflib
import hashlib
from collections.abc import Mapping
from typing import Any

from hintrl.support import storage
from hintrl.support.code_digest import code_digest
from hintrl.support.credentials import hidden_in_text
from hintrl.support.logs import log
from hintrl.support.plugins import Source, load_function, source_of
from hintrl.workdir import migrations
from hintrl.workdir.files import Workdir
from hintrl.workdir.identity import CODE, functions_in

MOST_LINES = 40
Versions = dict[str, list[dict[str, Any]]]  # by config key, oldest first


def keep_sources(workdir: Workdir, config: Mapping[str, Any], step: int) -> Versions:
    """The versions of each function, with today's stored if it is new. `step` is the first that today's will train."""
    stored: Versions = workdir.read_record()["source"] if workdir.holds_run else {}
    kept = {}
    for key, reference in functions_in(config).items():
        function = load_function(reference, key)
        source = source_of(function)
        if source:
            earlier = [version for version in stored.get(key, []) if version["from_step"] < step]
            kept[key] = _with_version(workdir, key, source, code_digest(function), earlier, step)
    return kept


def edited_functions(workdir: Workdir, config: Mapping[str, Any]) -> list[str]:
    """The config's functions whose code is not what trained the run's last steps."""
    record = workdir.read_record()
    edited = []
    for key, reference in functions_in(config).items():
        function = load_function(reference, key)
        source = source_of(function)
        has_other_digest = record["identity"].get(CODE + reference) not in (None, code_digest(function))
        if has_other_digest or (source and migrations.file_was_edited(record, key, _file_of(key, source))):
            edited.append(reference)
    return list(dict.fromkeys(edited))


def _with_version(
    workdir: Workdir, key: str, source: Source, code: str, earlier: list[dict[str, Any]], step: int
) -> list[dict[str, Any]]:
    file = _file_of(key, source)
    if earlier and earlier[-1]["file"] == file and earlier[-1].get("code", code) == code:
        return earlier
    text = hidden_in_text(source.whole)
    if earlier:
        _show_change(workdir, key, earlier[-1]["file"], text, step)
    (workdir.path / "source").mkdir(exist_ok=True)
    storage.write_whole(workdir.path / file, text)
    return [*earlier, {"from_step": step, "file": file, "function": _digest(source.own), "code": code}]


def _file_of(key: str, source: Source) -> str:
    return f"source/{key}.{_digest(source.whole)}.py"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _show_change(workdir: Workdir, key: str, earlier: str, now: str, step: int) -> None:
    stored = (workdir.path / earlier).read_bytes().decode() if (workdir.path / earlier).exists() else ""
    before = hidden_in_text(stored)  # whatever was stored, no key is printed
    lines = list(difflib.unified_diff(before.splitlines(), now.splitlines(), earlier, "now", n=1, lineterm=""))
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = ["..."]
    shown = "\n".join(lines) or "The change is in a hidden value, or in other code that it uses."
    log.warning(
        "The source of %s has changed. config.json records that the new one trains from step %d.\n%s", key, step, shown
    )
