"""Keeps the source of the user's functions in the workdir, and shows what has changed when a run resumes."""

import difflib
import hashlib
from collections.abc import Mapping
from typing import Any

from hintrl.run.workdir import Workdir
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.plugins import is_reference, load_function, source_of

MOST_LINES = 40
KEYS = ("method_function", "method.", "loss.", "reward.function", "optim.function", "teacher.model")
Versions = dict[str, list[dict[str, Any]]]  # by config key, oldest first


def keep_sources(workdir: Workdir, config: Mapping[str, Any], step: int) -> Versions:
    """`step` is the first that this code will train."""
    stored: Versions = workdir.read_record().get("source", {}) if workdir.holds_run else {}
    kept = {}
    for key, reference in config.items():
        if key.startswith("method.") and not key.endswith("parser"):
            continue
        if not (key.startswith(KEYS) and isinstance(reference, str) and is_reference(reference)):
            continue
        if (key == "teacher.model" and config["teacher.url"]) or not (
            source := source_of(load_function(reference, key))
        ):
            continue
        versions, file = stored.get(key, []) if step > 1 else [], f"source/{key}.{_digest(source.whole)}.py"
        if versions and versions[-1]["file"] != file:
            _show_change(workdir, key, versions[-1]["file"], source.whole, step)
        if not versions or versions[-1]["file"] != file:
            (workdir.path / "source").mkdir(exist_ok=True)
            storage.write_whole(workdir.path / file, source.whole)
            versions = [*versions, {"from_step": step, "file": file, "function": _digest(source.own)}]
        kept[key] = versions
    return kept


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _show_change(workdir: Workdir, key: str, earlier: str, now: str, step: int) -> None:
    before = (workdir.path / earlier).read_bytes().decode() if (workdir.path / earlier).exists() else ""
    lines = list(difflib.unified_diff(before.splitlines(), now.splitlines(), earlier, "now", n=1, lineterm=""))
    shown = "\n".join(lines[:MOST_LINES] + ["..."] * (len(lines) > MOST_LINES))
    log.warning(
        "The source of %s has changed. config.json records that the new one trains from step %d.\n%s", key, step, shown
    )
