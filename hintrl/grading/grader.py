"""Grades groups of responses in the background, each by the grader that its problem calls for."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from hintrl.errors import HintRLError
from hintrl.grading import text
from hintrl.grading.choice import grade_choice
from hintrl.grading.code import grade_code
from hintrl.grading.kinds import kind_of
from hintrl.grading.pool import CheckerError, CheckerPool
from hintrl.grading.reward_function import Graded
from hintrl.grading.rewards import Rewards
from hintrl.grading.sandbox import Sandbox, bubblewrap_fault
from hintrl.records import Outcome, Problem, Response, Verdict
from hintrl.support.logs import log
from hintrl.text.answers import final_answers

_INTEGER = re.compile(r"-?[1-9][0-9]*|0")


@dataclass(frozen=True)
class GraderSettings:
    """The config's `reward` section describes each field."""

    grader: str = "auto"
    extract: str = "boxed"
    timeout_seconds: float = 5.0
    workers: int = 0
    function: str | Sequence[str] = ""
    weights: Sequence[float] = ()
    function_seconds: float = 300.0
    correct_at: float = 1.0
    code_seconds: float = 10.0
    code_memory_mib: int = 2048
    unsafe_code: bool = False


class Grader:
    def __init__(self, settings: GraderSettings) -> None:
        self.settings = settings
        self._function = None
        if settings.function:
            self._function = Rewards(
                settings.function, settings.weights, settings.correct_at, settings.function_seconds
            )
        self._sandbox = Sandbox(settings.code_seconds, settings.code_memory_mib, settings.unsafe_code)
        workers = settings.workers or min(os.cpu_count() or 1, 16)
        self._checkers = CheckerPool(workers)
        self.threads = ThreadPoolExecutor(workers, thread_name_prefix="hintrl-grader")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self._checkers.close()

    def check(self, problems: Iterable[Problem]) -> None:
        """Refuses now what could not be graded later."""
        problems = list(problems)
        if self._function:
            for problem in {tuple(problem.columns): problem for problem in problems}.values():
                self._function.check(problem)
        elif any(problem.tests for problem in problems):
            if self.settings.grader == "exact":
                raise HintRLError("Code problems have no answer to match exactly. Set reward.grader=auto.")
            self._sandbox.check()
            if bubblewrap_fault():
                log.warning("The model's code runs without a sandbox, with your rights.")

    def submit(self, problem: Problem, responses: Sequence[Response]) -> Future[list[Verdict]]:
        """For the built-in graders. A user's function must be called on the main thread, through `grade_all`."""
        assert not self._function
        return self.threads.submit(lambda: [self.grade(problem, response) for response in responses])

    def grade_all(self, groups: Sequence[Graded]) -> list[list[Verdict]]:
        if self._function:
            return self._function.grade(groups)
        return [verdicts.result() for verdicts in [self.submit(*group) for group in groups]]

    def grade(self, problem: Problem, response: Response) -> Verdict:
        if response.cut_off:
            return Verdict(Outcome.CUT_OFF)
        if self.settings.grader == "exact":
            if not (answer := response.text.strip()):
                return Verdict(Outcome.NO_ANSWER)
            return Verdict(Outcome.CORRECT if answer == problem.answer else Outcome.WRONG, answer)
        kind = kind_of(problem)
        if kind == "choice":
            return grade_choice(problem, response.text)

        last_number = self.settings.extract == "last_number"
        answers = [] if problem.tests else final_answers(response.text, last_number, problem.question)
        extracted = ", ".join(dict.fromkeys(answers)) or None
        try:
            if problem.tests:
                return grade_code(self._sandbox, problem.tests, response.text)
            if not extracted:
                return Verdict(Outcome.NO_ANSWER)
            if kind == "text":
                equal = text.matches(problem.answer, answers)
            elif _INTEGER.fullmatch(extracted) and _INTEGER.fullmatch(problem.answer):  # most answers need no algebra
                equal = extracted == problem.answer
            else:
                equal = self.ask_checker("matches", _spellings(problem), list(map(text.without_quotes, answers)))
            return Verdict(Outcome.CORRECT if equal else Outcome.WRONG, extracted)
        except TimeoutError:
            return Verdict(Outcome.TIMED_OUT, extracted)
        except CheckerError as error:
            return Verdict(Outcome.CHECKER_ERROR, extracted, str(error))

    def ask_checker(self, function: str, *arguments: object) -> Any:
        """Runs a function of `hintrl.grading.maths` under the deadline. Raises TimeoutError or CheckerError."""
        return self._checkers.call(function, *arguments, deadline=self.settings.timeout_seconds)


def warn_of_checker_errors(task: str, details: Sequence[str], responses: int) -> None:
    effect = "so it has no score" if len(details) == responses else "which count against its score"
    log.warning(
        "The checker failed on %d of the %d responses of %s, %s (%s).",
        len(details),
        responses,
        task,
        effect,
        details[0],
    )


def _spellings(problem: Problem) -> list[str]:
    """[3, 5] is an interval, unless the question asks for factors, as DeepMind's do."""
    listed = re.fullmatch(r"\[([-\d, ]+)\]", problem.answer)
    asks_for_factors = listed and re.search(r"\bfactors\b", problem.question)
    return [problem.answer, listed[1]] if listed and asks_for_factors else [problem.answer]
