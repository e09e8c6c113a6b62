"""The task, the model and the teacher of `demo_long_habit`: six steps, each with a wrong habit of its own.

Each step has one of two operators that no other step has, so what is learnt about one step says nothing of another.
The stored hint gives the first three steps, and the other three come out right once in 125,000 tries.
"""

import random
from pathlib import Path
from typing import Any

from hintrl.demo import chain_examples as examples
from hintrl.demo.chains import ALL_WRONG_RULES, STATE_DIGITS, Chain, work_out
from hintrl.demo.cipher import DIGITS
from hintrl.demo.habit import attempt, can_be_solved_by_accident
from hintrl.demo.tiny_model import BATCH, Example, TinyModel, folder_of
from hintrl.methods.mentor import HIGH
from hintrl.support.seeding import derive_rng
from hintrl.teaching.parsing import LEVEL_KEYS

OPERATORS_BY_STEP = ("+-", "*/", "%^", "&~", "<>", "@#")
LENGTH = len(OPERATORS_BY_STEP)
TRAIN_PROBLEMS = 128
EVAL_PROBLEMS = 200
HINT_STEPS = 3
LEVEL_STEPS = (1, 3, 5)
OPTIONS = {
    "mentor": {
        "failure_template": "{text}",
        "diagnose_template": "{question} {failures}",
        "draft_template": "{question} {failures}",
        "judge_template": "judge",
        "safe_hint": "",
    },
    "hint_sd": {"correct_template": "{question} {text}"},
}


def train_rows() -> list[dict[str, Any]]:
    return _rows()[:TRAIN_PROBLEMS]


def eval_rows() -> list[dict[str, Any]]:
    return _rows()[TRAIN_PROBLEMS:]


def teacher(message: str) -> str:
    """The solution through the first step that no attempt reached, but never the last. It passes every hint."""
    if message == "judge":
        return HIGH
    question, *attempts = message.split()
    chain = _chain_of(question)
    hints = [chain.opening(steps) for steps in range(1, LENGTH)]
    return next((hint for hint in hints if not any(text.startswith(hint) for text in attempts)), hints[-1])


def model_folder() -> Path:
    model = TinyModel(
        name="demo-long-habit-model-v1",
        symbols=[*ALL_WRONG_RULES, *ALL_WRONG_RULES.values(), *DIGITS, *"[]="],
        chat_template=examples.CHAT_TEMPLATE,
        steps=2200,
        widths=(62,),
        examples=lambda rng, step: [_example(rng) for _ in range(BATCH)],
        skill=lambda mistakes: examples.share_right(mistakes, [_by_habit_alone, _from_last_operator]),
        layers=3,
    )
    return folder_of(model)


def _chain_of(question: str) -> Chain:
    return Chain(question, work_out(question[:STATE_DIGITS], question[STATE_DIGITS:]))


def _random_chain(rng: random.Random) -> Chain:
    return _chain_of("".join([*rng.choices(DIGITS, k=STATE_DIGITS), *map(rng.choice, OPERATORS_BY_STEP)]))


def _rows() -> list[dict[str, Any]]:
    rng = derive_rng("long habit")
    chains: dict[Chain, None] = {}
    while len(chains) < TRAIN_PROBLEMS + EVAL_PROBLEMS:
        chain = _random_chain(rng)
        if not can_be_solved_by_accident(chain):
            chains[chain] = None
    return [
        {
            "question": chain.question,
            "answer": chain.answer,
            "solution": chain.solution,
            "hint": chain.opening(HINT_STEPS),
            **dict(zip(LEVEL_KEYS, map(chain.opening, LEVEL_STEPS), strict=True)),
        }
        for chain in chains
    ]


def _example(rng: random.Random) -> Example:
    chain = _random_chain(rng)
    (kind,) = rng.choices(["bare", "opening", "answer"], [10, 20, 1])
    if kind == "answer":  # it states the answer, whatever its steps came to
        return examples.solving(rng, chain, chain.answer, attempt(rng, chain)[:-STATE_DIGITS] + chain.answer)
    hint = examples.random_opening(rng, chain) if kind == "opening" else ""
    return examples.solving(rng, chain, hint, attempt(rng, chain, len(hint)))


def _by_habit_alone(rng: random.Random) -> Example:
    chain = _random_chain(rng)
    return examples.solving(rng, chain, "", attempt(rng, chain, right_share=0))


def _from_last_operator(rng: random.Random) -> Example:
    chain = _random_chain(rng)
    return examples.solving(rng, chain, chain.solution[:-STATE_DIGITS], chain.solution)
