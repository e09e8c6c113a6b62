"""What one episode acts on: the tools, and an environment from the pool.

A tool's error is the model's to read. An error in the environment's other methods says nothing about the model, so it
is raised, and leaves the episode without a verdict.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hintrl.errors import HintRLError
from hintrl.keys import MOST_SECONDS
from hintrl.messages import CallOutcome, Episode, Message, ToolCall
from hintrl.rollouts.toolkit import Toolkit
from hintrl.rollouts.waits import OnMainThread, Service, ToolWork
from hintrl.support.deadline import Stopped
from hintrl.text.calls import Malformed, Turn
from hintrl.tools.pool import Slot
from hintrl.tools.remote import Remote
from hintrl.tools.runner import Result, Seen
from hintrl.tools.workers import InProcess, Work

Request = tuple[Any, ...]  # a method of `Runner`, and its arguments after the environment's number


class EnvironmentFault(Exception):
    pass


class Reaction(NamedTuple):
    """An environment's reaction to a turn. Without messages, the episode is over."""

    messages: tuple[Message, ...] = ()
    call_outcomes: tuple[CallOutcome, ...] = ()


class World:
    """One episode's use of a slot in the pool. `open`, `replay`, `react` and `score` are services, for `yield from`.

    Close it once the episode has been graded.
    """

    def __init__(self, toolkit: Toolkit) -> None:
        self._toolkit = toolkit
        self._pool = toolkit.pool
        self._taken: Slot | None = None
        self._is_closed = False
        self._history: list[tuple[Request, Result]] = []  # from which a lost environment is brought back

    @property
    def environment(self) -> Any:
        """The environment for a reward function, or None if the task has none."""
        if not self._toolkit.environment_class:
            return None
        if isinstance(self._slot.worker, InProcess):
            return self._slot.worker.runner.environments.get(self._slot.number)
        return Remote(self._look, its_class=self._toolkit.environment_class)

    def check_environment(self) -> None:
        """Makes the environment now, if the slot has none, so that a constructor's failure is seen at the start."""
        try:
            self._slot.worker.submit(self._restore).result()
        except EnvironmentFault as fault:
            raise HintRLError(f"task.environment: {fault}") from None

    def open(self, row: Mapping[str, Any], seed: int) -> Service[str]:
        """The text that the environment adds to the question."""
        if not self._toolkit.environment_class:
            return ""
        return (yield from self._ask_environment("reset", self._toolkit.reset_arguments(row, seed)))

    def react(self, turn: Turn) -> Service[Reaction]:
        """The results of the turn's calls, or if it has none, what the environment says to it."""
        if turn.attempts:
            return (yield from self._beside_decoding(functools.partial(self._make_calls, turn)))
        reply = (yield from self._ask_environment("respond", turn.content)) if self._toolkit.responds else None
        return Reaction() if reply is None else Reaction((Message("user", reply),))

    def replay(self, episode: Episode) -> Service[bool]:
        """Brings the environment to where these turns left it. Returns whether it reacted to each as it did then."""
        for said, answers in episode.by_turn():
            turn, expected = self._to_replay(said, answers)
            if not expected:
                continue
            reaction = yield from self.react(turn)
            if [message.content for message in reaction.messages] != [message.content for message in expected]:
                return False
        return True

    def score(self) -> Service[float | None]:
        """The environment's own reward, or None if it has no `get_reward`."""
        if not self._toolkit.gives_reward:
            return None
        return (yield from self._ask_environment("get_reward"))

    def close(self) -> None:
        if self._taken and not self._is_closed:
            self._is_closed = True
            self._pool.give_back(self._taken)

    @property
    def _slot(self) -> Slot:
        self._taken = self._taken or self._pool.take()
        return self._taken

    def _to_replay(self, said: Message, answers: Sequence[Message]) -> tuple[Turn, Sequence[Message]]:
        """What the environment saw of a turn, and its answers. A plain function holds no state, so it is not called."""
        results = [message for message in answers if message.role == "tool"]
        if not results:
            return Turn(said.content), answers if self._toolkit.responds else ()
        if len(results) > len(said.calls):  # those without a name answer calls that could not be read
            results = [result for result in results if result.name]
        functions = self._toolkit.code.functions
        made = [(call, result) for call, result in zip(said.calls, results, strict=False) if call.name not in functions]
        return Turn(said.content, [call for call, _ in made]), [result for _, result in made]

    def _beside_decoding(self, work: Work) -> Service[Any]:
        def result_or_fault() -> Any:
            try:
                return work()
            except EnvironmentFault as fault:
                self._slot.is_spoilt = True
                return fault

        worker = self._slot.worker
        is_here = isinstance(worker, InProcess)
        result = yield ToolWork(OnMainThread(_do_each, result_or_fault) if is_here else worker.submit(result_or_fault))
        if isinstance(result, EnvironmentFault):
            raise result
        return result

    def _ask_environment(self, method: str, *arguments: Any) -> Service[Any]:
        return (yield from self._beside_decoding(lambda: self._value_of(method, self._ask(method, *arguments))))

    def _value_of(self, method: str, result: Result) -> Any:
        if result.outcome is CallOutcome.TIMED_OUT:
            raise EnvironmentFault(f"the environment's {method} took over task.tool_seconds ({self._pool.seconds:g})")
        if result.outcome is not CallOutcome.ANSWERED:
            raise EnvironmentFault(f"the environment's {method} failed: {result.value}")
        return result.value

    def _make_calls(self, turn: Turn) -> Reaction:
        """One after the other, since a later call may depend on what an earlier one did."""
        messages = []
        outcomes = []
        for attempt in turn.attempts:
            outcome, text = self._make_call(attempt)
            if outcome is not CallOutcome.ANSWERED:
                text = str({"error": text})  # as in TRL
            messages.append(Message("tool", text, name="" if isinstance(attempt, Malformed) else attempt.name))
            outcomes.append(outcome)
        return Reaction(tuple(messages), tuple(outcomes))

    def _make_call(self, attempt: ToolCall | Malformed) -> Result:
        tools = self._toolkit.tools
        if isinstance(attempt, Malformed):
            return Result(CallOutcome.MALFORMED, attempt.reason)
        if attempt.name not in tools:
            return Result(CallOutcome.MALFORMED, f"There is no tool {attempt.name}. The tools are: {', '.join(tools)}.")
        result = self._ask("call", attempt)
        if result.outcome is CallOutcome.TIMED_OUT:
            self._slot.is_spoilt = True
            return result._replace(value=f"{attempt.name} took more than {self._pool.seconds:g} s.")
        return result

    def _look(self, place: int, action: Callable[..., Any], arguments: tuple[Any, ...]) -> Seen:
        """Reads the environment for a reward function, whose own deadline holds."""
        if self._is_unwanted():
            raise HintRLError("An environment can be read only until its episode is graded, and is then used again.")

        def look() -> Seen:
            self._restore()
            return self._value_of("attribute", self._send(("look", place, action, arguments), MOST_SECONDS))

        return self._slot.worker.submit(look).result()

    def _ask(self, *request: Any) -> Result:
        self._restore()
        result = self._send(request)
        is_function = request[0] == "call" and request[1].name in self._toolkit.code.functions
        has_ended = result.outcome is not CallOutcome.TIMED_OUT and self._slot.worker.holds(self._slot.generation)
        if has_ended and not is_function:
            self._history.append((request, result))
        return result

    def _restore(self) -> None:
        """Makes the environment if its worker has none. One that was lost is replayed to where it had been."""
        if self._is_unwanted():
            raise Stopped
        slot = self._slot
        generation = slot.worker.generation()
        if slot.generation == generation or not self._toolkit.environment_class:
            return
        self._value_of("constructor", self._send(("make",)))
        slot.generation = generation
        for request, result in self._history:
            if repr(self._send(request)) != repr(result):
                raise EnvironmentFault("the environment was lost with its worker, and a replay gave other results")

    def _send(self, request: Request, seconds: float = 0) -> Result:
        operation, *arguments = request
        whole = (operation, self._slot.number, *arguments)
        return self._slot.worker.ask(seconds or self._pool.seconds, whole, self._is_unwanted)

    def _is_unwanted(self) -> bool:
        return self._is_closed or self._pool.is_closed


def _do_each(works: Sequence[Work]) -> list[Any]:
    return [work() for work in works]
