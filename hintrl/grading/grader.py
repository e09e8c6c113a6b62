"""Grades groups of responses in the background, each by the grader that its problem calls for."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from hintrl.errors import HintRLError
from hintrl.grading import text
from hintrl.grading.code import check_packages, grade_code
from hintrl.grading.gym import grade_gym, gym_checkers
from hintrl.grading.kinds import kind_of
from hintrl.grading.multiple_choice import grade_choice
from hintrl.grading.pool import CheckerError, CheckerPool
from hintrl.grading.reward_function import Graded
from hintrl.grading.rewards import Rewards
from hintrl.grading.sandbox import Sandbox, bubblewrap_fault
from hintrl.keys import RewardSettings
from hintrl.records import Outcome, Problem, Response, Verdict
from hintrl.support.logs import log
from hintrl.text.answers import response_answers

if TYPE_CHECKING:
    from hintrl.rollouts.judge import Judge

_INTEGER = re.compile(r"-?[1-9][0-9]*|0")


class Grader:
    """Gives responses their verdicts. Where sources are mixed, `of` gives the grader of a problem's own source."""

    def __init__(
        self,
        settings: RewardSettings,
        has_environment: bool = False,
        sources: Mapping[str, "Grader"] | None = None,
        judges: Mapping[str, "Judge"] | None = None,
    ) -> None:
        self.settings = settings
        self.has_environment = has_environment
        self._sources = sources or {}
        self.judges = judges or {}  # the whole run's, by name
        self.judge = self.judges.get(settings.judge)  # it reads the responses before they come here
        self._rewards = Rewards(settings)
        self._sandbox = Sandbox(settings.code_seconds, settings.code_memory_mib, settings.unsafe_code)
        workers = settings.workers or min(os.cpu_count() or 1, 16)
        self._checkers = CheckerPool(workers)
        self._gym_checkers = gym_checkers(self._sandbox, workers)
        self.threads = ThreadPoolExecutor(workers, thread_name_prefix="hintrl-grader")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self._checkers.close()
        self._gym_checkers.close()
        for judge in self.judges.values():
            judge.close()
        for grader in self._sources.values():
            grader.close()

    @property
    def is_built_in(self) -> bool:
        """Whether only the built-in graders decide, by each problem's gold."""
        return not (self.settings.function or self.settings.judge or self.has_environment)

    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each judge, by the key that names it."""
        by_prefix = {"": self, **{f"mix.{name}.": grader for name, grader in self._sources.items()}}
        return {f"{prefix}reward.judge": one.judge.fingerprint for prefix, one in by_prefix.items() if one.judge}

    def of(self, problem: Problem) -> "Grader":
        return self._sources.get(problem.source, self)

    def can_judge(self, problem: Problem) -> bool:
        return problem.has_gold or not self.of(problem).is_built_in

    def can_judge_text(self, problem: Problem) -> bool:
        """Whether it can judge supplied text, which no environment has seen."""
        return self.can_judge(problem) and not self.of(problem).has_environment

    def check(self, problems: Iterable[Problem]) -> None:
        """Refuses now what could not be graded later."""
        by_grader: dict[Grader, list[Problem]] = {}
        for problem in problems:
            if problem.is_graded:
                by_grader.setdefault(self.of(problem), []).append(problem)
        for grader, its_own in by_grader.items():
            grader._check_own(its_own)

    def _check_own(self, problems: Sequence[Problem]) -> None:
        if self.judge:
            self.judge.check(problems, self.settings.rubric)
        if self.settings.function or self.judge:
            for problem in {tuple(problem.columns): problem for problem in problems}.values():
                self._rewards.check(problem, self.has_environment)
        elif self.settings.grader == "exact":
            if any(problem.tests for problem in problems):
                raise HintRLError("Code problems have no answer to match exactly. Set reward.grader=auto.")
        elif any(problem.tests or problem.scorer for problem in problems):
            self._sandbox.check()
            if bubblewrap_fault():
                log.warning("The model's code runs without a sandbox, with your rights.")
            check_packages(self._sandbox, problems)

    def submit(self, problem: Problem, responses: Sequence[Response]) -> Future[list[Verdict]]:
        """Starts grading with the built-in graders.

        A user's function must be called on the main thread, through `grade_all`.
        """
        assert not self.settings.function
        return self.threads.submit(lambda: [self.grade(problem, response) for response in responses])

    def grade_all(self, groups: Sequence[Graded]) -> list[list[Verdict]]:
        if self.settings.function:
            return self._rewards.grade(groups)
        return [verdicts.result() for verdicts in [self.submit(*group) for group in groups]]

    def grade(self, problem: Problem, response: Response) -> Verdict:
        if response.environment_score is not None or response.judged:
            return self._rewards.verdict([], response)
        if response.cut_off:
            return Verdict(Outcome.CUT_OFF)
        if response.only_thought:
            return Verdict(Outcome.NO_ANSWER, detail="its thought never ends")
        verdicts = []
        for with_one_answer in problem.with_each_answer():
            verdict = self._grade_text(with_one_answer, response.text)
            if verdict.correct:
                return verdict
            verdicts.append(verdict)
        return next((verdict for verdict in verdicts if verdict.outcome is not Outcome.WRONG), verdicts[0])

    def _grade_text(self, problem: Problem, said: str) -> Verdict:
        if self.settings.grader == "exact":
            if not (answer := said.strip()):
                return Verdict(Outcome.NO_ANSWER)
            return Verdict(Outcome.CORRECT if answer == problem.answer else Outcome.WRONG, answer)
        extract = self.settings.extract
        if problem.scorer:
            return grade_gym(self._gym_checkers, problem, said, extract, self.settings.timeout_seconds)
        kind = kind_of(problem)
        if kind == "choice":
            return grade_choice(problem, said)

        answers = [] if problem.tests else response_answers(said, problem.asked, extract)
        extracted = ", ".join(dict.fromkeys(answers)) or None
        try:
            if problem.tests:
                return grade_code(self._sandbox, problem.tests, said)
            if not extracted:
                return Verdict(Outcome.NO_ANSWER)
            if kind == "text":
                equal = text.matches(problem.answer, answers, problem.question)
            elif _INTEGER.fullmatch(extracted) and _INTEGER.fullmatch(problem.answer):  # most answers need no algebra
                equal = extracted == problem.answer
            else:
                unquoted = list(map(text.without_quotes, answers))
                equal = self.ask_checker("matches", _spellings(problem), unquoted, problem.question)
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
