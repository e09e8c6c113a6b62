"""Keeps the source of the user's functions in the workdir, and shows what has changed when a run resumes."""

import difflib
import hashlib
from collections.abc import Mapping
from typing import Any

from hintrl.data.generated import is_generated
from hintrl.run.workdir import Workdir
from hintrl.support import storage
from hintrl.support.keys import SEVERAL, outside_mix
from hintrl.support.logs import log
from hintrl.support.plugins import Source, is_reference, load_function, source_of

MOST_LINES = 40
KEYS = (
    *("method_function", "method.", "loss.", "reward.function", "optim.function", "teacher.model"),
    *("task.tools", "task.environment"),
)
Versions = dict[str, list[dict[str, Any]]]  # by config key, oldest first


def keep_sources(workdir: Workdir, config: Mapping[str, Any], step: int) -> Versions:
    """`step` is the first that this code will train."""
    stored: Versions = workdir.read_record().get("source", {}) if workdir.holds_run else {}
    kept = {}
    config = {**config, **_listed_functions(config)}
    for key, reference in config.items():
        source = source_of(load_function(reference, key)) if _names_a_function(key, config) else None
        if source:
            earlier = stored.get(key, []) if step > 1 else []
            kept[key] = _with_version(workdir, key, source, earlier, step)
    return kept


def _listed_functions(config: Mapping[str, Any]) -> dict[str, str]:
    """Each function of a list, under a numbered key."""
    numbered = {}
    for key, value in config.items():
        if outside_mix(key) in SEVERAL and isinstance(value, list | tuple):
            numbered.update({f"{key}.{number}": one for number, one in enumerate(value, 1)})
    return numbered


def _names_a_function(key: str, config: Mapping[str, Any]) -> bool:
    if not (isinstance(config[key], str) and is_reference(config[key])):
        return False
    if outside_mix(key) == "data.train":
        return is_generated(config[key])  # other data is known by its fingerprint
    if key.startswith("method.") and not key.endswith("parser"):
        return False  # an option that only looks like one
    if key == "teacher.model" and config["teacher.url"]:
        return False  # a server's name for its model
    return outside_mix(key).startswith(KEYS)


def _with_version(
    workdir: Workdir, key: str, source: Source, earlier: list[dict[str, Any]], step: int
) -> list[dict[str, Any]]:
    """The function's versions, with this one stored and added if it is new."""
    file = f"source/{key}.{_digest(source.whole)}.py"
    if earlier and earlier[-1]["file"] == file:
        return earlier
    if earlier:
        _show_change(workdir, key, earlier[-1]["file"], source.whole, step)
    (workdir.path / "source").mkdir(exist_ok=True)
    storage.write_whole(workdir.path / file, source.whole)
    return [*earlier, {"from_step": step, "file": file, "function": _digest(source.own)}]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _show_change(workdir: Workdir, key: str, earlier: str, now: str, step: int) -> None:
    before = (workdir.path / earlier).read_bytes().decode() if (workdir.path / earlier).exists() else ""
    lines = list(difflib.unified_diff(before.splitlines(), now.splitlines(), earlier, "now", n=1, lineterm=""))
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = ["..."]
    shown = "\n".join(lines)
    log.warning(
        "The source of %s has changed. config.json records that the new one trains from step %d.\n%s", key, step, shown
    )
