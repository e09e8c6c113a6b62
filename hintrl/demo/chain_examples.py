"""What the warm-ups of `demo_chain` and `demo_habit` share: the forms in which their models read and write."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from hintrl.demo import chains
from hintrl.demo.chains import Chain
from hintrl.demo.cipher import DIGITS
from hintrl.demo.tiny_model import BATCH, Example, Exchange, Mistakes
from hintrl.demo.warmup import HINT_AFTER, HINT_BEFORE, HINT_FIRST_SHARE
from hintrl.support.seeding import derive_rng

SYMBOLS = [*chains.OPERATORS, *DIGITS, *"[]=?!|"]
CHAT_TEMPLATE = "{{ bos_token }}{{ messages[-1].content }}="
WRITE_LEVELS = "?{solution}"  # answered with SAGE's three levels, separated by |
WRITE_HINT = "!{solution}"  # answered with one hint, of any strength
_STEP = "." * chains.STEP_LENGTH
OPTIONS = {"mfc": {"step_pattern": _STEP, "steps_template": "{steps}"}, "prefix_joined": {"step_pattern": _STEP}}


def solving(rng: random.Random, chain: Chain, hint: str, response: str) -> Example:
    template = HINT_BEFORE if rng.random() < HINT_FIRST_SHARE else HINT_AFTER
    prompt = template.format(question=chain.question, hint=hint) if hint else chain.question
    return [Exchange(prompt + "=", response)]


def writing(template: str, chain: Chain, reply: str) -> Example:
    return [Exchange(template.format(solution=chain.solution) + "=", reply)]


def random_opening(rng: random.Random, chain: Chain) -> str:
    """A start of the solution. Methods cut one between steps, or at a share of its characters."""
    if rng.random() < 0.5:
        return chain.opening(rng.randint(1, len(chain.operators)))
    return chain.solution[: rng.randint(1, len(chain.solution))]


def share_right(mistakes: Mistakes, makers: Sequence[Callable[[random.Random], Example]]) -> float:
    """The share of fresh examples that the model writes without a mistake, for the kind that it is worst at."""
    fresh = derive_rng("warm-up check")
    return min(float(np.mean(mistakes([make(fresh) for _ in range(8 * BATCH)]) == 0)) for make in makers)


def parse_levels(reply: str) -> list[str] | None:
    levels = reply.split("|")
    return levels if len(levels) == 3 and all(levels) else None
