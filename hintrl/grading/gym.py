"""Judges reasoning-gym's problems with its own scorers. They run in the sandbox, since some evaluate the answer."""

import base64
import pickle
from pathlib import Path

from hintrl.grading.pool import CheckerError, CheckerPool
from hintrl.grading.sandbox import Sandbox
from hintrl.records import Outcome, Problem, Verdict
from hintrl.text.answers import response_answers

_WORKER = Path(__file__).with_name("gym_worker.py")


def gym_checkers(sandbox: Sandbox, size: int) -> CheckerPool:
    return CheckerPool(size, lambda: sandbox.start_worker(_WORKER, "reasoning_gym"))


def grade_gym(checkers: CheckerPool, problem: Problem, text: str, extract: str, seconds: float) -> Verdict:
    """The answer is in `<answer>` tags, as reasoning-gym's own prompts ask, or else where we look for any."""
    assert problem.scorer
    asked = f"<answer> {problem.question}"  # so that tags come first, whatever the question says
    extracted = ", ".join(dict.fromkeys(response_answers(text, asked, extract)))
    if not extracted:
        return Verdict(Outcome.NO_ANSWER)
    entry = base64.b64encode(pickle.dumps(dict(problem.columns))).decode()  # JSON would lose its tuples and sets
    try:
        reward = checkers.call("score", *problem.scorer, entry, extracted, deadline=seconds)
    except TimeoutError:
        return Verdict(Outcome.TIMED_OUT, extracted)
    except CheckerError as error:
        return Verdict(Outcome.CHECKER_ERROR, extracted, str(error))
    return Verdict(Outcome.CORRECT if reward >= 1 else Outcome.WRONG, extracted, score=reward)
