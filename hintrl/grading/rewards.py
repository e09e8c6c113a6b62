"""Verdicts from a user's reward functions, an environment's own reward and a judge: their weighted sum, as in TRL.

The sum is what is trained on. Whether a response is correct is decided by one of them, unless the user sets a mark
for the sum.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress

from hintrl.errors import HintRLError, suggest
from hintrl.grading.reward_function import Graded, RewardFunction
from hintrl.keys import RewardSettings
from hintrl.records import Award, Outcome, Problem, Response, Verdict
from hintrl.support.plugins import each_reference

ENVIRONMENT = "environment"
JUDGE = "judge"
JUDGE_CORRECT_AT = 0.7  # a judge seldom gives its top score


class Rewards:
    def __init__(self, settings: RewardSettings) -> None:
        references = each_reference(settings.function)
        self._functions = [RewardFunction(reference, settings.function_seconds) for reference in references]
        self._names = _all_names(references)
        self._weights = [*(settings.weights or [1.0] * len(references)), 1.0, 1.0]
        self._deciding = deciding_reward(references, settings.correct_by)
        self._correct_at = settings.correct_at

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

    def verdict(self, by_function: Sequence[Award], response: Response) -> Verdict:
        """A function that gives None is left out of the sum. One that fails leaves the response without a verdict."""
        of_environment = None if response.environment_score is None else _environments_score(response.environment_score)
        by_place = {number: x for number, x in enumerate([*by_function, of_environment, response.judged]) if x}
        scores = list(by_place.values())
        faults = [score.fault for score in scores if score.fault]
        given = [(number, score.value) for number, score in by_place.items() if score.value is not None]
        if faults or not given:
            giver = "reward.function" if self._functions else "the environment's get_reward"
            return Verdict(Outcome.CHECKER_ERROR, detail=faults[0] if faults else f"{giver} gave None or NaN")
        total = sum(self._weights[number] * value for number, value in given)
        deciding = self._deciding
        if deciding is None and self._correct_at is None and len(scores) == 1:
            deciding = given[0][0]
        decisive = total if deciding is None else dict(given).get(deciding)
        if decisive is None:
            return Verdict(Outcome.CHECKER_ERROR, detail="the reward that reward.correct_by names gave None or NaN")
        usual_mark = JUDGE_CORRECT_AT if deciding == len(self._names) - 1 else 1.0
        is_correct = decisive >= (usual_mark if self._correct_at is None else self._correct_at)
        outcome = Outcome.CORRECT if is_correct else Outcome.WRONG
        return Verdict(
            Outcome.CUT_OFF if response.cut_off else outcome,
            score=total,
            feedback="\n".join(score.feedback for score in scores if score.feedback),
            scores=tuple((self._names[number], value) for number, value in given) if len(scores) > 1 else (),
        )


def deciding_reward(references: Sequence[str], correct_by: str) -> int | None:
    """The place of the reward that `correct_by` names, or None. The environment and the judge come last."""
    if not correct_by:
        return None
    names = _all_names(references)
    if correct_by not in (*names, *references):
        raise HintRLError(f"reward.correct_by names no reward: {correct_by}. {suggest(correct_by, names)}")
    return names.index(correct_by) if correct_by in names else references.index(correct_by)


def check_deciding_reward(settings: RewardSettings, environment_rewards: bool, prefix: str) -> None:
    """Refuses a sum of which nobody has said when it is correct. `prefix` is that of a mix's source's keys."""
    references = each_reference(settings.function)
    are_given = [*[True] * len(references), environment_rewards, bool(settings.judge)]
    names = list(compress(_all_names(references), are_given))
    deciding = deciding_reward(references, settings.correct_by)
    if deciding is not None and not are_given[deciding]:
        lack = "reward.judge is not set" if settings.correct_by == JUDGE else "there is none with a get_reward"
        raise HintRLError(f"reward.correct_by names the {settings.correct_by}, but {lack}.")
    if len(names) > 1 and deciding is None and settings.correct_at is None:
        raise HintRLError(
            f"The rewards {', '.join(names)} are summed, and a wrong answer may earn some of them. Name the one that "
            f"decides what is correct, as in --config.{prefix}reward.correct_by={names[0]}. Or set "
            f"{prefix}reward.correct_at to the sum that only a correct response reaches."
        )


def _environments_score(value: float) -> Award:
    if math.isinf(value):
        return Award(fault="the environment's get_reward gave a number that is not finite")
    return Award(None if math.isnan(value) else value)


def _all_names(references: Sequence[str]) -> list[str]:
    return [*_names_of(references), ENVIRONMENT, JUDGE]


def _names_of(references: Sequence[str]) -> list[str]:
    """The name of each function in the metrics. Functions that share a name are numbered."""
    names = [reference.rpartition(":")[2] for reference in references]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
