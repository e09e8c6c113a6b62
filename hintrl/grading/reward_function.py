"""A user's reward function, called as TRL calls one. It runs on the main thread, where math-verify needs it."""

import asyncio
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hintrl.errors import HintRLError
from hintrl.records import Outcome, Problem, Response, Verdict
from hintrl.support.deadline import Overdue, Stopped, deadline
from hintrl.support.plugins import describe, load_function

MOST_OVERDUE = 3  # calls in a row
Graded = tuple[Problem, Sequence[Response]]


class RewardFunction:
    def __init__(self, reference: str, correct_at: float, seconds: float) -> None:
        self._reference, self._correct_at, self._seconds = reference, correct_at, seconds
        self._function = load_function(reference, "reward.function")
        self._parameters = inspect.signature(self._function).parameters
        self._overdue = 0

    def check(self, problem: Problem) -> None:
        """Refuses a function that needs a column which the data lacks, without calling it."""
        offered = _keywords(problem, [])
        try:
            inspect.signature(self._function).bind(**self._accepted(offered))
        except TypeError as error:
            raise HintRLError(
                f"reward.function {self._reference} cannot be called: {error}. It is given {', '.join(offered)}."
            ) from error

    def grade(self, groups: Sequence[Graded]) -> list[list[Verdict]]:
        """One call for each group. Those of an async function run together."""
        results = [self._call(group) for group in groups]
        if waiting := {n: result for n, result in enumerate(results) if inspect.isawaitable(result)}:
            for n, result in zip(waiting, self._await(list(waiting.values())), strict=True):
                results[n] = result
        return [self._verdicts(result, responses) for result, (_, responses) in zip(results, groups, strict=True)]

    def _call(self, group: Graded) -> Any:
        """Its result, or its error."""
        try:
            with deadline(self._seconds):
                result = self._function(**self._accepted(_keywords(*group)))
        except (Exception, Overdue) as error:
            result = error
        return result if inspect.isawaitable(result) else self._counted(result)

    def _await(self, calls: Sequence[Any]) -> list[Any]:
        """The deadline starts afresh whenever one ends, since they may queue for the user's own semaphore."""
        tasks = [asyncio.ensure_future(call, loop=_loop()) for call in calls]
        try:
            while pending := [task for task in tasks if not task.done()]:
                with deadline(self._seconds):
                    while not any(task.done() for task in pending):
                        _run(asyncio.wait(pending, timeout=0.2, return_when=asyncio.FIRST_COMPLETED))
        except Overdue:
            pass  # what is still pending is counted below
        finally:
            late = [task for task in tasks if not task.done()]
            for task in late:
                _loop().call_soon_threadsafe(task.cancel)
        results = [
            Overdue() if task in late or task.cancelled() else task.exception() or task.result() for task in tasks
        ]
        if stop := next((result for result in results if isinstance(result, Stopped)), None):
            raise stop
        self._counted(next((result for result in results if not isinstance(result, Overdue)), results[0]))
        return results

    def _counted(self, result: Any) -> Any:
        self._overdue = self._overdue + 1 if isinstance(result, Overdue) else 0
        if self._overdue >= MOST_OVERDUE:
            raise HintRLError(f"{MOST_OVERDUE} times in a row, {self._fault(result)}")
        return result

    def _verdicts(self, result: Any, responses: Sequence[Response]) -> list[Verdict]:
        if not isinstance(result, BaseException):
            try:
                if len(results := list(result)) != len(responses):
                    raise ValueError(f"it returned {len(results)} rewards for {len(responses)} completions")
                return [self._verdict(one, response) for one, response in zip(results, responses, strict=True)]
            except Exception as error:
                result = error
        return [Verdict(Outcome.CHECKER_ERROR, detail=self._fault(result))] * len(responses)

    def _fault(self, error: BaseException) -> str:
        if isinstance(error, Overdue):
            where = describe(error).removeprefix("Overdue")
            return f"reward.function did not return within reward.function_seconds ({self._seconds:g}){where}"
        return f"reward.function: {describe(error)}"

    def _accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        return {name: value for name, value in keywords.items() if takes_all or name in self._parameters}

    def _verdict(self, result: Any, response: Response) -> Verdict:
        """`result` is a reward, or that with feedback as text."""
        score, feedback = result if isinstance(result, tuple) else (result, "")
        if score is None or not math.isfinite(score := float(score)):
            return Verdict(Outcome.CHECKER_ERROR, detail="reward.function gave None, or a number that is not finite")
        if response.cut_off:
            return Verdict(Outcome.CUT_OFF, score=score, feedback=str(feedback or ""))
        return Verdict(
            Outcome.CORRECT if score >= self._correct_at else Outcome.WRONG, score=score, feedback=str(feedback or "")
        )


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a semaphore or a client is bound to the loop that first used it."""
    return asyncio.new_event_loop()


@functools.cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="hintrl-reward")


def _run(work: Any) -> None:
    if asyncio._get_running_loop():  # in a notebook, this thread's loop is the kernel's
        _helper().submit(_loop().run_until_complete, work).result()
    else:
        _loop().run_until_complete(work)


def _keywords(problem: Problem, responses: Sequence[Response]) -> dict[str, list[Any]]:
    """Where the row's prompt is a list of messages, so is each completion."""
    columns = {"question": problem.question, "answer": problem.answer, "solution": problem.solution, **problem.columns}
    prompt = columns.get("prompt")
    chat = isinstance(prompt, list)
    return {
        **{str(name): [value] * len(responses) for name, value in columns.items()},
        "prompts": [prompt if chat else problem.question] * len(responses),
        "completions": [[{"role": "assistant", "content": r.text}] if chat else r.text for r in responses],
        "completion_ids": [list(response.tokens) for response in responses],
    }
