"""State for a whole run, which methods and generated sources read and change."""

import json
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from hintrl.errors import HintRLError


class _Change(NamedTuple):
    name: str
    value: Any
    replaces: bool
    keep: int = 0


class RunState(Mapping[str, Any]):
    """Reads as a mapping of the state at the step's start. Changes show from the next step on.

    So what a problem reads never depends on which others have finished. The values are JSON's, and are checkpointed.
    """

    def __init__(self, snapshot: Mapping[str, Any] | None = None) -> None:
        self._snapshot = snapshot or {}
        self._changes: list[_Change] = []

    def __getitem__(self, name: str) -> Any:
        return self._snapshot[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._snapshot)

    def __len__(self) -> int:
        return len(self._snapshot)

    def add(self, name: str, value: Any, keep: int = 0) -> None:
        """A number is summed, a list extends the one that is there, and a dict adds each of its values likewise.

        With `keep`, a list holds only so many of its newest items.
        """
        if keep < 0:
            raise HintRLError(f"run_state.add keeps 0 (all) or more items, not {keep}.")
        change = _Change(name, _as_stored(name, value), replaces=False, keep=keep)
        _sum(name, None, change.value, keep)  # a value that cannot be added is refused on the user's line
        self._changes.append(change)

    def set(self, name: str, value: Any) -> None:
        """Replaces a value. Of the problems of one step, the last has its way."""
        self._changes.append(_Change(name, _as_stored(name, value), replaces=True))


def snapshot_of(value: Any) -> Any:
    """A copy that cannot be changed. Its keys are sorted, so their order does not depend on having been stored."""
    if isinstance(value, Mapping):
        return MappingProxyType({key: snapshot_of(value[key]) for key in sorted(value)})
    return tuple(map(snapshot_of, value)) if isinstance(value, list) else value


def merged(state: Mapping[str, Any], views: Iterable[RunState]) -> dict[str, Any]:
    """The next state, with the changes of each view in turn."""
    result = dict(state)
    for view in views:
        for name, value, replaces, keep in view._changes:
            result[name] = value if replaces else _sum(name, result.get(name), value, keep)
    return result


def _as_stored(name: str, value: Any) -> Any:
    """A copy that has been through JSON, so that a resumed run sees just what an unbroken one does."""
    if not isinstance(name, str):
        raise HintRLError(f"A name in run_state is text, not {type(name).__name__}.")
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_plain))
    except (TypeError, ValueError) as error:
        raise HintRLError(f"run_state is checkpointed as JSON, which cannot hold {name!r}: {error}.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, MappingProxyType):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


def _sum(name: str, held: Any, added: Any, keep: int) -> Any:
    if isinstance(added, int | float) and isinstance(held, int | float | None):
        return (held or 0) + added
    if isinstance(added, list) and isinstance(held, list | None):
        return [*(held or []), *added][-keep:]
    if isinstance(added, dict) and isinstance(held, dict | None):
        held = held or {}
        return {**held, **{key: _sum(f"{name}.{key}", held.get(key), x, keep) for key, x in added.items()}}
    onto = "" if held is None else f" to the {type(held).__name__} that is there"
    raise HintRLError(
        f"run_state.add takes a number, a list or a dict of those, and cannot add a {type(added).__name__}{onto} "
        f"under {name!r}. run_state.set replaces a value."
    )
