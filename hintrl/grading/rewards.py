"""Verdicts from a user's reward functions and an environment's own reward: their weighted sum, as in TRL.

The sum is what is trained on. Whether a response is correct is decided by one of them, unless the user sets a mark
for the sum.
"""

import math
from collections import Counter
from collections.abc import Sequence

from hintrl.errors import HintRLError, suggest
from hintrl.grading.reward_function import Graded, RewardFunction
from hintrl.records import Award, Outcome, Problem, Response, Verdict
from hintrl.support.plugins import each_reference

ENVIRONMENT = "environment"


class Rewards:
    def __init__(
        self,
        references: str | Sequence[str],
        weights: Sequence[float],
        correct_by: str,
        correct_at: float | None,
        seconds: float,
    ) -> None:
        references = each_reference(references)
        self._functions = [RewardFunction(reference, seconds) for reference in references]
        self._names = [*_names_of(references), ENVIRONMENT]
        self._weights = [*(weights or [1.0] * len(references)), 1.0]
        self._deciding = deciding_reward(references, correct_by)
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
        if self._deciding is not None:
            decisive = dict(given).get(self._deciding)
        else:
            decisive = given[0][1] if self._correct_at is None and len(scores) == 1 else total
        if decisive is None:
            return Verdict(Outcome.CHECKER_ERROR, detail="the reward that reward.correct_by names gave None or NaN")
        is_correct = decisive >= (1.0 if self._correct_at is None else self._correct_at)
        outcome = Outcome.CORRECT if is_correct else Outcome.WRONG
        return Verdict(
            Outcome.CUT_OFF if response.cut_off else outcome,
            score=total,
            feedback="\n".join(score.feedback for score in scores if score.feedback),
            scores=tuple((self._names[number], value) for number, value in given) if len(scores) > 1 else (),
        )


def deciding_reward(references: Sequence[str], correct_by: str) -> int | None:
    """The place of the reward that `correct_by` names, with the environment's last. None if it is unset."""
    if not correct_by:
        return None
    names = [*_names_of(references), ENVIRONMENT]
    if correct_by not in (*names, *references):
        raise HintRLError(f"reward.correct_by names no reward: {correct_by}. {suggest(correct_by, names)}")
    return names.index(correct_by) if correct_by in names else references.index(correct_by)


def check_deciding_reward(
    references: Sequence[str], environment_rewards: bool, correct_by: str, correct_at: float | None, prefix: str
) -> None:
    """Refuses a sum of which nobody has said when it is correct. `prefix` is that of a mix's source's keys."""
    names = [*_names_of(references), *([ENVIRONMENT] if environment_rewards else [])]
    if deciding_reward(references, correct_by) == len(references) and not environment_rewards:
        raise HintRLError("reward.correct_by names the environment, but there is none with a get_reward.")
    if len(names) > 1 and not correct_by and correct_at is None:
        raise HintRLError(
            f"The rewards {', '.join(names)} are summed, and a wrong answer may earn some of them. Name the one that "
            f"decides what is correct, as in --config.{prefix}reward.correct_by={names[0]}. Or set "
            f"{prefix}reward.correct_at to the sum that only a correct response reaches."
        )


def _environments_score(value: float) -> Award:
    if math.isinf(value):
        return Award(fault="the environment's get_reward gave a number that is not finite")
    return Award(None if math.isnan(value) else value)


def _names_of(references: Sequence[str]) -> list[str]:
    """The name of each function in the metrics. Functions that share a name are numbered."""
    names = [reference.rpartition(":")[2] for reference in references]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
