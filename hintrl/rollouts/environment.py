"""What one episode acts on: the tools, and an environment of its own.

A tool's error is the model's to read. An error in the environment's other methods says nothing about the model, so it
is raised, and leaves the episode without a verdict.
"""

import copy
import functools
import inspect
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from hintrl.messages import CallOutcome, Message, ToolCall
from hintrl.rollouts.toolkit import EpisodeThread, Toolkit, Work, reset_arguments
from hintrl.rollouts.waits import Service
from hintrl.support.deadline import Overdue
from hintrl.support.plugins import describe
from hintrl.text.calls import Malformed, Turn


class EnvironmentFault(Exception):
    pass


class Reaction(NamedTuple):
    """An environment's reaction to a turn. Without messages, the episode is over."""

    messages: tuple[Message, ...] = ()
    call_outcomes: tuple[CallOutcome, ...] = ()


class World:
    """Its public methods are services, to be used with `yield from`. Close it at the episode's end."""

    def __init__(self, toolkit: Toolkit) -> None:
        self.environment: Any = None
        self._toolkit = toolkit
        self._tools = toolkit.tools_with(None)
        self._thread = EpisodeThread(toolkit.settings.tool_seconds, toolkit.dispatcher.uses_main_thread)

    def open(self, row: Mapping[str, Any], seed: int) -> Service[str]:
        """The text that a fresh environment adds to the question."""
        if not self._toolkit.make_environment:
            return ""
        return (yield from self._beside_decoding(functools.partial(self._reset, row, seed)))

    def react(self, turn: Turn) -> Service[Reaction]:
        """The results of the turn's calls, or if it has none, what the environment says to it."""
        if turn.attempts:
            return (yield from self._beside_decoding(functools.partial(self._make_calls, turn)))
        if self._toolkit.responds:
            return (yield from self._beside_decoding(functools.partial(self._respond, turn.content)))
        return Reaction()

    def score(self) -> Service[float | None]:
        """The environment's own reward, or None if it has no `get_reward`."""
        if not self._toolkit.gives_reward:
            return None
        return (yield from self._beside_decoding(self._get_reward))

    def close(self) -> None:
        self._thread.close()

    def _beside_decoding(self, work: Work) -> Service[Any]:
        def result_or_fault() -> Any:
            try:
                return work()
            except EnvironmentFault as fault:
                return fault

        result = yield self._toolkit.dispatcher.start(result_or_fault)
        if isinstance(result, EnvironmentFault):
            raise result
        return result

    def _reset(self, row: Mapping[str, Any], seed: int) -> str:
        assert self._toolkit.make_environment
        self.environment = self._ask_environment("constructor", self._toolkit.make_environment)
        self._tools = self._toolkit.tools_with(self.environment)
        reset = self.environment.reset
        arguments = copy.deepcopy(reset_arguments(reset, row, seed))  # the other episodes get the same row
        opening = self._ask_environment("reset", functools.partial(reset, **arguments))
        return "" if opening is None else _as_text(opening)

    def _respond(self, text: str) -> Reaction:
        reply = self._ask_environment("respond", functools.partial(self.environment.respond, text))
        return Reaction() if reply is None else Reaction((Message("user", _as_text(reply)),))

    def _get_reward(self) -> float:
        reward = self._ask_environment("get_reward", self.environment.get_reward)
        try:
            return math.nan if reward is None else float(reward)
        except (TypeError, ValueError) as error:
            raise EnvironmentFault(f"the environment's get_reward gave {reward!r:.60}, not a number") from error

    def _ask_environment(self, what: str, work: Work) -> Any:
        try:
            return self._thread.call(work)
        except Overdue as error:
            seconds = self._toolkit.settings.tool_seconds
            raise EnvironmentFault(f"the environment's {what} took over task.tool_seconds ({seconds:g})") from error
        except (Exception, SystemExit) as error:
            raise EnvironmentFault(f"the environment's {what} failed: {describe(error)}") from error

    def _make_calls(self, turn: Turn) -> Reaction:
        """One after the other, since a later call may depend on what an earlier one did."""
        messages = []
        outcomes = []
        for attempt in turn.attempts:
            outcome, text = self._make_call(attempt)
            if outcome is not CallOutcome.ANSWERED:
                text = str({"error": text})  # as in TRL
            messages.append(
                Message("tool", _as_text(text), name="" if isinstance(attempt, Malformed) else attempt.name)
            )
            outcomes.append(outcome)
        return Reaction(tuple(messages), tuple(outcomes))

    def _make_call(self, attempt: ToolCall | Malformed) -> tuple[CallOutcome, str]:
        """What came of it, and the result or the error's text."""
        if isinstance(attempt, Malformed):
            return CallOutcome.MALFORMED, attempt.reason
        if attempt.name not in self._tools:
            return CallOutcome.MALFORMED, f"There is no tool {attempt.name}. The tools are: {', '.join(self._tools)}."
        tool = self._tools[attempt.name]
        arguments = json.loads(attempt.arguments)
        try:
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:
            return CallOutcome.MALFORMED, f"{attempt.name}: {error}."
        try:
            return CallOutcome.ANSWERED, _as_text(self._thread.call(functools.partial(tool, **arguments)))
        except Overdue:
            return CallOutcome.TIMED_OUT, f"{attempt.name} took more than {self._toolkit.settings.tool_seconds:g} s."
        except (Exception, SystemExit) as error:
            return CallOutcome.FAILED, str(error) or type(error).__name__


def _as_text(value: Any) -> str:
    """A list of typed parts gives their text, and anything else is printed."""
    if isinstance(value, list) and value and all(isinstance(x, Mapping) and x.get("type") == "text" for x in value):
        value = "".join(str(part.get("text", "")) for part in value)
    return str(value).encode(errors="replace").decode()  # a tokenizer would refuse half of a surrogate pair
