"""MENTOR's teacher for `demo_habit` and `demo_chain`: a second tiny model, which reads failed attempts.

For the question `371+*%`, say that the best attempt got only `+051` right. The teacher is warmed up to:

- diagnose: say how far they came, and at which operator they all fail, as `+051*`;
- draft: correct that step, as the hint `+051*275`;
- judge: rate a hint LOW if it has every step, and so the answer;
- repair: write the steps again, without the last of the chain.
"""

import random
import re
from collections.abc import Sequence
from pathlib import Path

from hintrl.demo import chain, habit
from hintrl.demo import chain_examples as examples
from hintrl.demo.chains import STATE_DIGITS, STEP_LENGTH, WRONG_RULES, Chain, random_chain
from hintrl.demo.cipher import DIGITS
from hintrl.demo.tiny_model import BATCH, Example, Exchange, TinyModel, folder_of
from hintrl.methods.mentor import HIGH, LOW, NO_DIAGNOSIS
from hintrl.text.templates import fill

OPTIONS = {
    "failure_template": "{text}",
    "diagnose_template": "{failures}diagnose{question}",
    "draft_template": "{failures}draft{diagnosis}|{question}",
    "judge_template": "{hint}judge{question}",
    "repair_template": "repair{diagnosis}|{question}",
    "safe_hint": "",
}
WORDS = ["diagnose", "draft", "judge", "repair", "\n\n", HIGH, LOW, NO_DIAGNOSIS]
_SYMBOL = re.compile("|".join([*map(re.escape, WORDS), "."]))
GROUP_SIZE = 8

# The stages of its warm-up end at these steps.
SOLVING = 400
FEW_ATTEMPTS = 1100
STEPS = 2000


def model_folder() -> Path:
    checks = [lambda rng: _diagnosis(rng, GROUP_SIZE), lambda rng: _draft(rng, GROUP_SIZE), _verdict, _repair]
    model = TinyModel(
        name="demo-chain-teacher-v1",
        symbols=[*examples.SYMBOLS, *WRONG_RULES.values(), ":", *WORDS],
        chat_template=examples.CHAT_TEMPLATE,
        steps=STEPS,
        widths=(24, 57, 135),
        examples=_batch,
        skill=lambda mistakes: examples.share_right(mistakes, checks),
        wanted_skill=0.8,
        layers=3,
        context=256,
        rope_theta=1000.0,
    )
    return folder_of(model)


def _batch(rng: random.Random, step: int) -> list[Example]:
    """A warm-up batch. The tables come first, then one or two attempts, and last whole groups, which are costly."""
    if step < SOLVING:
        return [_solution(rng) for _ in range(2 * BATCH)]
    if step < FEW_ATTEMPTS or step % 4 == 0:
        reading = [rng.choice([_diagnosis, _draft])(rng, rng.randint(1, 2)) for _ in range(BATCH - 6)]
        return reading + [make(rng) for make in (_verdict, _repair) for _ in range(3)]
    counts = rng.choices([4, 6, GROUP_SIZE], [1, 1, 6], k=BATCH // 2)
    return [rng.choice([_diagnosis, _draft])(rng, count) for count in counts]


def _failed_group(rng: random.Random, count: int) -> tuple[Chain, list[str]]:
    """A problem and its attempts: those of `demo_habit` at any stage of training, or the guesses of `demo_chain`."""
    if rng.random() < 0.1:
        return random_chain(rng, chain.LENGTH), ["".join(rng.choices(DIGITS, k=STATE_DIGITS)) for _ in range(count)]
    problem = random_chain(rng, habit.LENGTH)
    right_share = rng.uniform(0.4 / count, 0.9 / count**0.5)
    attempts: list[str] = []
    while len(attempts) < count:
        attempt = habit.attempt(rng, problem, right_share=right_share)
        if attempt != problem.solution:
            attempts.append(attempt)
    return problem, attempts


def _through_first_wrong_step(problem: Chain, attempts: Sequence[str]) -> str:
    """The solution, as far as the first step that no attempt reached."""
    openings = (problem.opening(steps) for steps in range(1, len(problem.operators) + 1))
    return next(opening for opening in openings if not any(attempt.startswith(opening) for attempt in attempts))


def _exchange(template: str, problem: Chain, reply: str, attempts: Sequence[str] = (), **fields: str) -> Example:
    """The message is the one that `mentor` would send."""
    message = fill(OPTIONS[template], question=problem.question, failures="\n\n".join(attempts), **fields)
    return [Exchange(_SYMBOL.findall(message + "="), _SYMBOL.findall(reply))]


def _solution(rng: random.Random) -> Example:
    problem = random_chain(rng, rng.randint(1, habit.LENGTH))
    return [Exchange(f"|{problem.question}=", problem.solution)]


def _diagnosis(rng: random.Random, count: int) -> Example:
    problem, attempts = _failed_group(rng, count)
    diagnosis = _through_first_wrong_step(problem, attempts)[:-STATE_DIGITS]
    return _exchange("diagnose_template", problem, diagnosis, attempts)


def _draft(rng: random.Random, count: int) -> Example:
    problem, attempts = _failed_group(rng, count)
    hint = _through_first_wrong_step(problem, attempts)
    diagnosis = rng.choice([hint[:-STATE_DIGITS], NO_DIAGNOSIS])
    return _exchange("draft_template", problem, hint, attempts, diagnosis=diagnosis)


def _verdict(rng: random.Random) -> Example:
    problem, attempts = _failed_group(rng, 1)
    hint = _through_first_wrong_step(problem, attempts)
    if rng.random() < 0.25:
        hint = hint[:-STATE_DIGITS]  # a diagnosis that is used as the hint
    verdict = LOW if hint == problem.solution else HIGH
    return _exchange("judge_template", problem, f"{verdict}:", hint=hint)


def _repair(rng: random.Random) -> Example:
    problem = random_chain(rng, habit.LENGTH)
    diagnosis = rng.choice([problem.solution[:-STATE_DIGITS], NO_DIAGNOSIS])
    return _exchange("repair_template", problem, problem.solution[:-STEP_LENGTH], diagnosis=diagnosis)
