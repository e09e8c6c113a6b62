"""Lets a reward function, in the training process, read an environment that lives in a worker."""

import operator
import pickle
from collections.abc import Callable
from typing import Any

from hintrl.tools.runner import Seen

Look = Callable[[int, Callable[..., Any], tuple[Any, ...]], Seen]  # as `Runner.look`, for one environment
_ACTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("getitem", "contains", "eq")},
    **{"getattr": getattr, "setattr": setattr, "len": len, "bool": bool, "iter": iter, "next": next},
    **{"str": str, "repr": repr, "float": float, "int": int},
}


class Remote:
    """An object in a worker. Its attributes are copied as they are read, and its methods run there."""

    _look: Look
    _place: int

    def __init__(self, look: Look, place: int = 0, its_class: type | None = None) -> None:
        for name, value in (("_look", look), ("_place", place), ("_class", its_class or Remote)):
            object.__setattr__(self, name, value)

    __slots__ = ("_class", "_look", "_place")
    __hash__ = object.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self._class  # type: ignore[attr-defined]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _act(self, _call, arguments, keywords)


def _act(remote: Remote, action: Callable[..., Any], *arguments: Any) -> Any:
    seen = remote._look(remote._place, action, arguments)
    found: Any = pickle.loads(seen.copy) if seen.copy else Remote(remote._look, seen.number)
    if seen.is_error:
        raise found
    return _ready(found) if seen.was_awaited else found


async def _ready(value: Any) -> Any:
    return value


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)


def _forward(name: str, action: Callable[..., Any]) -> None:
    def method(self: Remote, *arguments: Any) -> Any:
        if name == "eq" and type(arguments[0]) is Remote:
            return self is arguments[0]
        return _act(self, action, *arguments)

    setattr(Remote, f"__{name}__", method)


for _name, _action in _ACTIONS.items():
    _forward(_name, _action)
