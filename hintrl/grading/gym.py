"""Judges reasoning-gym's problems with its own scorers, in checker processes, since some evaluate the answer."""

import base64
import functools
import importlib
import json
import pickle
import re
from typing import Any

from hintrl.grading.pool import CheckerError, CheckerPool
from hintrl.records import Outcome, Problem, Verdict
from hintrl.text.answers import after_thinking, final_answers

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


def grade_gym(checkers: CheckerPool, problem: Problem, text: str, last_number: bool, seconds: float) -> Verdict:
    """The answer is in `<answer>` tags, as reasoning-gym's own prompts ask, or else where we look for any."""
    assert problem.scorer
    tagged = [answer.strip() for answer in _TAGGED.findall(after_thinking(text))[-1:]]
    extracted = ", ".join(dict.fromkeys(tagged or final_answers(text, last_number, problem.question)))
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


def prepare() -> None:
    importlib.import_module("reasoning_gym")


def score(generator: str, options: str, entry: str, answer: str) -> float:
    """Runs in the checker process."""
    return float(_dataset(generator, options).score_answer(answer, pickle.loads(base64.b64decode(entry))))


@functools.cache
def _dataset(generator: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(generator, seed=0, size=1, **json.loads(options))
