"""Grades groups of responses in the background."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

from hintrl.grading.extract import extract
from hintrl.grading.pool import CheckerError, CheckerPool
from hintrl.records import Outcome, Problem, Prompt, Verdict


@dataclass(frozen=True)
class GraderSettings:
    """The config's `reward` section describes each field."""

    grader: str = "auto"
    extract: str = "boxed"
    timeout_seconds: float = 5.0
    workers: int = 0


class Response(NamedTuple):
    text: str
    cut_off: bool = False


class Grader:
    def __init__(self, settings: GraderSettings) -> None:
        self.settings = settings
        workers = settings.workers or min(os.cpu_count() or 1, 16)
        self._checkers = CheckerPool(workers)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="hintrl-grader")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._checkers.close()

    def submit(self, prompt: Prompt, responses: Sequence[Response]) -> Future[list[Verdict]]:
        return self._threads.submit(lambda: [self.grade(prompt.problem, response) for response in responses])

    def grade(self, problem: Problem, response: Response) -> Verdict:
        if response.cut_off:
            return Verdict(Outcome.CUT_OFF)
        if self.settings.grader == "exact":
            answer = response.text.strip()
            if not answer:
                return Verdict(Outcome.NO_ANSWER)
            return Verdict(Outcome.CORRECT if answer == problem.answer.strip() else Outcome.WRONG, answer)
        return self._grade_maths(problem, response.text)

    def _grade_maths(self, problem: Problem, text: str) -> Verdict:
        answer = extract(text, last_number=self.settings.extract == "last_number")
        if answer is None:
            return Verdict(Outcome.NO_ANSWER)
        try:
            equal = self._checkers.call("equal", problem.answer, answer, deadline=self.settings.timeout_seconds)
        except TimeoutError:
            return Verdict(Outcome.TIMED_OUT, answer)
        except CheckerError as error:
            return Verdict(Outcome.CHECKER_ERROR, answer, str(error))
        return Verdict(Outcome.CORRECT if equal else Outcome.WRONG, answer)
