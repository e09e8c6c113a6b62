"""Verdicts from a user's reward functions: their weighted sum, as in TRL."""

from collections import Counter
from collections.abc import Sequence

from hintrl.grading.reward_function import Graded, RewardFunction, Score
from hintrl.records import Outcome, Problem, Response, Verdict
from hintrl.support.plugins import each_reference


class Rewards:
    def __init__(
        self, references: str | Sequence[str], weights: Sequence[float], correct_at: float, seconds: float
    ) -> None:
        references = each_reference(references)
        self._functions = [RewardFunction(reference, seconds) for reference in references]
        self._names = _names_of(references)
        self._weights = weights or [1.0] * len(references)
        self._correct_at = correct_at

    def check(self, problem: Problem) -> None:
        for function in self._functions:
            function.check(problem)

    def grade(self, groups: Sequence[Graded]) -> list[list[Verdict]]:
        by_function = [function.score(groups) for function in self._functions]
        verdicts = []
        for number, (_, responses) in enumerate(groups):
            by_response = zip(*(scores[number] for scores in by_function), strict=True)
            verdicts.append([self._verdict(*pair) for pair in zip(by_response, responses, strict=True)])
        return verdicts

    def _verdict(self, scores: Sequence[Score], response: Response) -> Verdict:
        """A function that gives None is left out of the sum. One that fails leaves the response without a verdict."""
        faults = [score.fault for score in scores if score.fault]
        given = [(number, score.value) for number, score in enumerate(scores) if score.value is not None]
        if faults or not given:
            return Verdict(Outcome.CHECKER_ERROR, detail=faults[0] if faults else "reward.function gave None or NaN")
        total = sum(self._weights[number] * value for number, value in given)
        outcome = Outcome.CORRECT if total >= self._correct_at else Outcome.WRONG
        return Verdict(
            Outcome.CUT_OFF if response.cut_off else outcome,
            score=total,
            feedback="\n".join(score.feedback for score in scores if score.feedback),
            scores=tuple((self._names[number], value) for number, value in given) if len(scores) > 1 else (),
        )


def _names_of(references: Sequence[str]) -> list[str]:
    """For the metrics. Functions that share a name are numbered."""
    names = [reference.rpartition(":")[2] for reference in references]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
