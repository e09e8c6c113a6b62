"""A user's reward function, called as TRL calls one."""

import asyncio
import inspect
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.errors import HintRLError
from hintrl.records import Outcome, Problem, Response, Verdict
from hintrl.support.plugins import describe, load_function


class RewardFunction:
    def __init__(self, reference: str, correct_at: float) -> None:
        self._reference, self._correct_at = reference, correct_at
        self._function = load_function(reference, "reward.function")
        self._parameters = inspect.signature(self._function).parameters
        self._one_at_a_time = threading.Lock()  # it need not be thread-safe

    def check(self, problem: Problem) -> None:
        """Refuses a function that needs a column which the data lacks, without calling it."""
        offered = _keywords(problem, [])
        try:
            inspect.signature(self._function).bind(**self._accepted(offered))
        except TypeError as error:
            raise HintRLError(
                f"reward.function {self._reference} cannot be called: {error}. It is given {', '.join(offered)}."
            ) from error

    def grade(self, problem: Problem, responses: Sequence[Response]) -> list[Verdict]:
        try:
            with self._one_at_a_time:
                scores = self._function(**self._accepted(_keywords(problem, responses)))
                scores = asyncio.run(scores) if inspect.iscoroutine(scores) else scores
            scores = [math.nan if score is None else float(score) for score in scores]
            if len(scores) != len(responses):
                raise ValueError(f"it returned {len(scores)} rewards for {len(responses)} completions")
        except Exception as error:
            return [Verdict(Outcome.CHECKER_ERROR, detail=f"reward.function: {describe(error)}")] * len(responses)
        return [self._verdict(score, response) for score, response in zip(scores, responses, strict=True)]

    def _accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        return {name: value for name, value in keywords.items() if takes_all or name in self._parameters}

    def _verdict(self, score: float, response: Response) -> Verdict:
        if not math.isfinite(score):
            return Verdict(Outcome.CHECKER_ERROR, detail="reward.function gave None, or a number that is not finite")
        if response.cut_off:
            return Verdict(Outcome.CUT_OFF, score=score if score < self._correct_at else 0.0)
        return Verdict(Outcome.CORRECT if score >= self._correct_at else Outcome.WRONG, score=score)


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
