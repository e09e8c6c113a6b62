"""The task of `demo_tool`: give a word's code, which only a tool knows.

A code is five digits that follow from a hash, so nothing can be learnt about it, and a guess is right once in 100,000
tries. The hint is the tool's name, and says nothing of the problem.
"""

import random
from typing import Any

from hintrl.demo.cipher import random_word
from hintrl.support.seeding import derive_seed
from hintrl.teaching.parsing import LEVEL_KEYS

CODE_LENGTH = 5
HINT = "lookup"


def lookup(word: str) -> str:
    """Gives the code of a word.

    Args:
        word: The word to look up.
    """
    return f"{derive_seed('code', word) % 10**CODE_LENGTH:0{CODE_LENGTH}}"


def problem(seed: int) -> dict[str, Any]:
    word = random_word(random.Random(seed))
    return {"question": word, "answer": lookup(word), "hint": HINT, **dict.fromkeys(LEVEL_KEYS, HINT)}


def teacher(message: str, seed: int) -> str:
    """Has one piece of advice, whatever went wrong. With it, the methods that need a teacher can be tried."""
    return "HIGH" if message.startswith("judge") else HINT
