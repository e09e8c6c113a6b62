"""The task and the model of `demo_habit`. The model takes the steps, with wrong habits.

For each operator it also knows a wrong rule, which a letter names, and mostly applies that: `371+*` gets `a129c692`.
A hint is the start of the solution. The model copies that, and goes on by habit, so a hinted response has the same
form as a bare one.
"""

import itertools
import random
from pathlib import Path
from typing import Any

from hintrl.demo import chain_examples as examples
from hintrl.demo.chains import ALL_WRONG_RULES, STATE_DIGITS, STEP_LENGTH, WRONG_RULES, Chain, random_chain, work_out
from hintrl.demo.tiny_model import BATCH, Example, TinyModel, folder_of
from hintrl.errors import HintRLError
from hintrl.records import TIER_COLUMNS
from hintrl.teaching.parsing import LEVEL_KEYS

LENGTH = 3
RIGHT_SHARE = 0.02  # of the steps that the model takes unaided


def problem(seed: int, solutions: str = "worked") -> dict[str, Any]:
    """The row for a seed. `solutions` are worked, or only the answers."""
    if solutions not in ("worked", "answers"):
        raise HintRLError("In data.options, solutions are worked or answers.")
    rng = random.Random(seed)
    chain = random_chain(rng, LENGTH)
    while can_be_solved_by_accident(chain):
        chain = random_chain(rng, LENGTH)
    return {
        "question": chain.question,
        "answer": chain.answer,
        "solution": chain.solution if solutions == "worked" else chain.answer,
        "hint": chain.opening(LENGTH - 1),
        **dict(zip(LEVEL_KEYS, _levels(chain), strict=True)),
        TIER_COLUMNS["solution"]: chain.steps[:-1],
    }


def attempt(rng: random.Random, chain: Chain, shown: int = 0, right_share: float = RIGHT_SHARE) -> str:
    """A response by habit, when a hint has `shown` so many characters of the solution."""
    rules = []
    for number, operator in enumerate(chain.operators):
        is_shown = shown > number * STEP_LENGTH
        rules.append(operator if is_shown or rng.random() < right_share else ALL_WRONG_RULES[operator])
    return work_out(chain.question[:STATE_DIGITS], rules)


def model_folder() -> Path:
    model = TinyModel(
        name="demo-habit-model-v1",
        symbols=[*examples.SYMBOLS, *WRONG_RULES.values()],
        chat_template=examples.CHAT_TEMPLATE,
        steps=1500,
        widths=(40,),
        examples=lambda rng, step: [_example(rng) for _ in range(BATCH)],
        skill=lambda mistakes: examples.share_right(mistakes, [_by_habit_alone, _from_last_operator, _writing_levels]),
        layers=3,
    )
    return folder_of(model)


def can_be_solved_by_accident(chain: Chain) -> bool:
    """Whether some mix of right and wrong rules ends in the answer. That would reward a right step with no hint."""
    mixes = itertools.product(*((operator, ALL_WRONG_RULES[operator]) for operator in chain.operators))
    attempts = {work_out(chain.question[:STATE_DIGITS], rules) for rules in mixes} - {chain.solution}
    return any(attempt.endswith(chain.answer) for attempt in attempts)


def _levels(chain: Chain) -> list[str]:
    """One step, two steps, and those with the operator of the last."""
    return [chain.opening(1), chain.opening(2), chain.solution[:-STATE_DIGITS]]


def _example(rng: random.Random) -> Example:
    chain = random_chain(rng, LENGTH)
    kinds = {"bare": 10, "opening": 16, "answer": 1, "levels": 3, "one hint": 2}
    match rng.choices(list(kinds), list(kinds.values()))[0]:
        case "bare":
            return examples.solving(rng, chain, "", attempt(rng, chain))
        case "opening":
            hint = examples.random_opening(rng, chain)
            return examples.solving(rng, chain, hint, attempt(rng, chain, len(hint)))
        case "answer":  # it states the answer, whatever its steps came to
            return examples.solving(rng, chain, chain.answer, attempt(rng, chain)[:-STATE_DIGITS] + chain.answer)
        case "levels":
            return _writing_levels(rng)
    return examples.writing(examples.WRITE_HINT, chain, rng.choice(_levels(chain)))


def _by_habit_alone(rng: random.Random) -> Example:
    chain = random_chain(rng, LENGTH)
    return examples.solving(rng, chain, "", attempt(rng, chain, right_share=0))


def _from_last_operator(rng: random.Random) -> Example:
    chain = random_chain(rng, LENGTH)
    return examples.solving(rng, chain, _levels(chain)[-1], chain.solution)


def _writing_levels(rng: random.Random) -> Example:
    chain = random_chain(rng, LENGTH)
    return examples.writing(examples.WRITE_LEVELS, chain, "|".join(_levels(chain)))
