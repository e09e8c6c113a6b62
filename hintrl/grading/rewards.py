"""Verdicts from a user's reward functions and an environment's own reward: their weighted sum, as in TRL."""

import math
from collections import Counter
from collections.abc import Sequence

from hintrl.grading.reward_function import Award, Graded, RewardFunction
from hintrl.records import Outcome, Problem, Response, Verdict
from hintrl.support.plugins import each_reference


class Rewards:
    def __init__(
        self, references: str | Sequence[str], weights: Sequence[float], correct_at: float, seconds: float
    ) -> None:
        references = each_reference(references)
        self._functions = [RewardFunction(reference, seconds) for reference in references]
        self._names = [*_names_of(references), "environment"]
        self._weights = [*(weights or [1.0] * len(references)), 1.0]
        self._correct_at = correct_at

    def check(self, problem: Problem, has_environment: bool) -> None:
        for function in self._functions:
            function.check(problem, has_environment)

    def grade(self, groups: Sequence[Graded]) -> list[list[Verdict]]:
        by_function = [function.score(groups) for function in self._functions]
        verdicts = []
        for number, (_, responses) in enumerate(groups):
            by_response = zip(*(scores[number] for scores in by_function), strict=True)
            verdicts.append([self.verdict(*pair) for pair in zip(by_response, responses, strict=True)])
        return verdicts

    def verdict(self, scores: Sequence[Award], response: Response) -> Verdict:
        """A function that gives None is left out of the sum. One that fails leaves the response without a verdict."""
        if response.environment_score is not None:
            scores = [*scores, _environments_score(response.environment_score)]
        faults = [score.fault for score in scores if score.fault]
        given = [(number, score.value) for number, score in enumerate(scores) if score.value is not None]
        if faults or not given:
            giver = "reward.function" if self._functions else "the environment's get_reward"
            return Verdict(Outcome.CHECKER_ERROR, detail=faults[0] if faults else f"{giver} gave None or NaN")
        total = sum(self._weights[number] * value for number, value in given)
        outcome = Outcome.CORRECT if total >= self._correct_at else Outcome.WRONG
        return Verdict(
            Outcome.CUT_OFF if response.cut_off else outcome,
            score=total,
            feedback="\n".join(score.feedback for score in scores if score.feedback),
            scores=tuple((self._names[number], value) for number, value in given) if len(scores) > 1 else (),
        )


def _environments_score(value: float) -> Award:
    if math.isinf(value):
        return Award(fault="the environment's get_reward gave a number that is not finite")
    return Award(None if math.isnan(value) else value)


def _names_of(references: Sequence[str]) -> list[str]:
    """For the metrics. Functions that share a name are numbered."""
    names = [reference.rpartition(":")[2] for reference in references]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
