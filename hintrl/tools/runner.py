"""Calls a user's tools and environments on this process's main thread, each call under a deadline."""

import copy
import inspect
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pydantic

from hintrl.messages import CallOutcome, ToolCall
from hintrl.support.deadline import Overdue, Stopped, deadline, stopping
from hintrl.support.event_loop import run_async
from hintrl.support.plugins import describe
from hintrl.tools.copies import copy_for_trainer

_CONVERSION = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class TaskCode(NamedTuple):
    """All of the user's code that a task's episodes run."""

    functions: Mapping[str, Callable[..., Any]]  # the tools that belong to no environment, by name
    make_environment: Callable[[], Any] | None
    type_hints: Mapping[str, Mapping[str, Any]]  # of each tool's parameters


class Result(NamedTuple):
    outcome: CallOutcome
    value: Any = None  # of a call that was not answered, the error's text


class Seen(NamedTuple):
    """What a reward function found in an environment. That is a copy, an error, or a kept object's number."""

    copy: bytes = b""
    is_error: bool = False
    number: int = 0
    was_awaited: bool = False


class _BadArguments(Exception):
    pass


class Runner:
    """Holds environments by their numbers. `run` calls one of the other public methods."""

    def __init__(self, code: TaskCode, catches_interrupt: bool) -> None:
        self.environments: dict[int, Any] = {}
        self._code = code
        self._catches_interrupt = catches_interrupt  # in the training process, KeyboardInterrupt is the user's
        self._kept: dict[int, list[Any]] = {}  # the objects that a reward function has reached, by environment
        self._adapters = {
            tool: {name: pydantic.TypeAdapter(tuple[hint], config=_CONVERSION) for name, hint in hints.items()}  # type: ignore[valid-type]
            for tool, hints in code.type_hints.items()
        }

    def run(self, seconds: float, operation: str, *arguments: Any) -> Result:
        if stopping.is_set() and operation != "close":
            raise Stopped
        try:
            with deadline(seconds):
                return Result(CallOutcome.ANSWERED, getattr(self, operation)(*arguments))
        except Overdue:
            return Result(CallOutcome.TIMED_OUT)
        except _BadArguments as error:
            return Result(CallOutcome.MALFORMED, str(error))
        except BaseException as error:
            if isinstance(error, Stopped | KeyboardInterrupt) and not self._catches_interrupt:
                raise
            return Result(CallOutcome.FAILED, _as_text(_text_of(error) if operation == "call" else describe(error)))

    def make(self, number: int) -> None:
        assert self._code.make_environment
        self.environments[number] = self._code.make_environment()

    def reset(self, number: int, row: Mapping[str, Any]) -> str:
        self._kept[number] = [self.environments[number]]
        opening = _awaited(self.environments[number].reset(**copy.deepcopy(row)))  # other episodes get the same row
        return "" if opening is None else _as_text(opening)

    def call(self, number: int, call: ToolCall) -> str:
        tool = self._code.functions.get(call.name) or getattr(self.environments[number], call.name)
        return _as_text(_awaited(tool(**self._converted(tool, call))))

    def respond(self, number: int, text: str) -> str | None:
        reply = _awaited(self.environments[number].respond(text))
        return None if reply is None else _as_text(reply)

    def get_reward(self, number: int) -> float:
        reward = _awaited(self.environments[number].get_reward())
        try:
            return math.nan if reward is None else float(reward)
        except (TypeError, ValueError) as error:
            raise TypeError(f"it gave {reward!r:.60}, not a number") from error

    def look(self, number: int, place: int, action: Callable[..., Any], arguments: tuple[Any, ...]) -> Seen:
        """What `action` gives for an environment, or for an object that was reached from it."""
        kept = self._kept[number]
        try:
            found = action(kept[place], *arguments)
            was_awaited = inspect.isawaitable(found)
            found = _awaited(found)
        except Exception as error:
            return Seen(copy_for_trainer(error) or copy_for_trainer(RuntimeError(describe(error))), is_error=True)
        copied = b"" if callable(found) and not isinstance(found, type) else copy_for_trainer(found)
        if not copied:
            kept.append(found)
        return Seen(copied, number=len(kept) - 1, was_awaited=was_awaited)

    def close(self, number: int) -> None:
        self._kept.pop(number, None)
        close_environment(self.environments.pop(number, None))

    def _converted(self, tool: Callable[..., Any], call: ToolCall) -> dict[str, Any]:
        """The call's arguments, in the types that the tool's hints give."""
        arguments = json.loads(call.arguments)
        signature = inspect.signature(tool)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise _BadArguments(f"{call.name}: {error}.") from error
        for name, adapter in self._adapters[call.name].items():
            if name not in arguments or arguments[name] is signature.parameters[name].default:
                continue
            try:
                (arguments[name],) = adapter.validate_python((arguments[name],))
            except pydantic.ValidationError as error:
                raise _BadArguments(f"{call.name}, argument {name}: {error.errors()[0]['msg']}.") from error
        return arguments


def close_environment(environment: Any) -> None:
    if callable(getattr(environment, "close", None)):
        _awaited(environment.close())


def _awaited(result: Any) -> Any:
    return run_async(result) if inspect.isawaitable(result) else result


def _text_of(error: BaseException) -> str:
    """An error's own text. Printing it may fail, as it does for a key that is a huge number."""
    try:
        return str(error) or type(error).__name__
    except Exception:
        return type(error).__name__


def _as_text(value: Any) -> str:
    """A list of typed parts gives their text, and anything else is printed."""
    if isinstance(value, list) and value and all(isinstance(x, Mapping) and x.get("type") == "text" for x in value):
        value = "".join(str(part.get("text", "")) for part in value)
    return str(value).encode(errors="replace").decode()  # a tokenizer would refuse half of a surrogate pair
