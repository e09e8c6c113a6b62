"""A user's reward function, called as TRL calls one. It runs on the main thread, where math-verify needs it."""

import asyncio
import inspect
import json
import math
from collections.abc import Awaitable, Sequence
from typing import Any

from hintrl.errors import HintRLError
from hintrl.records import Award, Problem, Response
from hintrl.support.deadline import Overdue, Stopped, deadline, stopping
from hintrl.support.event_loop import event_loop, run_async
from hintrl.support.plugins import accepted_by, describe, load_function

MOST_OVERDUE = 3  # calls in a row
Graded = tuple[Problem, Sequence[Response]]


class RewardFunction:
    def __init__(self, reference: str, seconds: float) -> None:
        self._reference = reference
        self._seconds = seconds
        self._function = load_function(reference, "reward.function")
        self._overdue = 0

    def check(self, problem: Problem, has_environment: bool) -> None:
        """Refuses a function that needs a column which the data lacks, without calling it."""
        offered = _keywords(problem, [])
        if has_environment:
            offered["environments"] = []
        try:
            inspect.signature(self._function).bind(**accepted_by(self._function, offered))
        except TypeError as error:
            raise HintRLError(
                f"reward.function {self._reference} cannot be called: {error}. It is given {', '.join(offered)}."
            ) from error

    def score(self, groups: Sequence[Graded]) -> list[list[Award]]:
        """One call for each group. Those of an async function run together."""
        results = [self._call(group) for group in groups]
        if waiting := {n: result for n, result in enumerate(results) if inspect.isawaitable(result)}:
            for n, result in zip(waiting, self._await(list(waiting.values())), strict=True):
                results[n] = result
        return [self._scores(result, len(responses)) for result, (_, responses) in zip(results, groups, strict=True)]

    def _call(self, group: Graded) -> Any:
        """Its result as a list, or its error."""
        if stopping.is_set():
            raise Stopped
        try:
            with deadline(self._seconds):
                result = self._function(**accepted_by(self._function, _keywords(*group)))
                if inspect.isawaitable(result):
                    return _listed(result)
                result = list(result)  # a lazy one does its work here
        except (Exception, Overdue, SystemExit, asyncio.CancelledError) as error:
            result = error
        return self._counted(result)

    def _await(self, calls: Sequence[Any]) -> list[Any]:
        """The deadline starts afresh whenever one ends, since they may queue for the user's own semaphore."""
        tasks = [asyncio.ensure_future(call, loop=event_loop()) for call in calls]
        try:
            while pending := [task for task in tasks if not task.done()]:
                with deadline(self._seconds):
                    while not any(task.done() for task in pending):
                        run_async(asyncio.wait(pending, timeout=0.2, return_when=asyncio.FIRST_COMPLETED))
        except Overdue:
            pass  # what is still pending is counted below
        finally:
            late = [task for task in tasks if not task.done()]
            for task in late:
                event_loop().call_soon_threadsafe(task.cancel)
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

    def _scores(self, result: Any, count: int) -> list[Award]:
        if not isinstance(result, BaseException):
            try:
                if len(result) != count:
                    raise ValueError(f"it returned {len(result)} rewards for {count} completions")
                return [_score_of(one) for one in result]
            except Exception as error:
                result = error
        return [Award(fault=self._fault(result))] * count

    def _fault(self, error: BaseException) -> str:
        if isinstance(error, Overdue):
            where = describe(error).removeprefix("Overdue")
            return f"reward.function did not return within reward.function_seconds ({self._seconds:g}){where}"
        return f"reward.function: {describe(error)}"


def _score_of(result: Any) -> Award:
    """The award for a function's result, which is a reward, or that with feedback as text."""
    value, feedback = result if isinstance(result, tuple) else (result, "")
    if not isinstance(feedback, str):
        feedback = json.dumps(feedback, ensure_ascii=False, default=str) if feedback else ""
    feedback = feedback.encode(errors="replace").decode()  # a tokenizer would refuse half of a surrogate pair
    if value is None or math.isnan(float(value)):
        return Award(None, feedback)
    if math.isinf(float(value)):
        return Award(fault="reward.function gave a number that is not finite")
    return Award(float(value), feedback)


async def _listed(call: Awaitable[Any]) -> list[Any] | BaseException:
    try:
        return list(await call)
    except (SystemExit, asyncio.CancelledError) as error:  # these would end the event loop, or pass for our own
        return error


def _keywords(problem: Problem, responses: Sequence[Response]) -> dict[str, list[Any]]:
    """The keywords that a reward function is called with.

    Where the row's prompt is a list of messages, or is left to an environment, so is each completion.
    """
    columns = {"question": problem.question, "answer": problem.answer, "solution": problem.solution, **problem.columns}
    prompt = columns.get("prompt") if problem.question or "prompt" in columns else [{"role": "user", "content": ""}]
    is_chat = isinstance(prompt, list)
    keywords = {
        **{str(name): [value] * len(responses) for name, value in columns.items()},
        "prompts": [_as_opened(prompt if is_chat else problem.question, response) for response in responses],
        "completions": [_as_chat(response) if is_chat else response.text for response in responses],
        "completion_ids": [list(response.tokens) for response in responses],
    }
    if any(response.environment is not None for response in responses):
        keywords["environments"] = [response.environment for response in responses]
    return keywords


def _as_opened(prompt: Any, response: Response) -> Any:
    """The prompt, with what the environment added to it."""
    opening = response.episode.opening if response.episode else ""
    if not opening:
        return prompt
    if isinstance(prompt, str):
        return prompt + opening
    content: Any = prompt[-1].get("content") or ""
    added: Any = [{"type": "text", "text": opening}] if isinstance(content, list) else opening
    return [*prompt[:-1], {**prompt[-1], "content": content + added}]


def _as_chat(response: Response) -> list[dict[str, Any]]:
    if response.episode:
        return [message.as_dict() for message in response.episode.messages]
    return [{"role": "assistant", "content": response.text}]
