"""The demo's generated task: translate a word through a secret table of digits.

The word `cahkd` has an answer such as `c7a1h4k0d7`. Guessing all five digits succeeds once in
100,000 tries, so every group collapses. A hint, such as `c7a1k0d7`, lists some entries and never all.
"""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.records import TIER_COLUMNS
from hintrl.support.seeding import derive_rng

LETTERS = "abcdefghijkl"
DIGITS = "0123456789"
WORD_LENGTH = 5
TRAIN_WORDS = 200
EVAL_WORDS = 64
HINT_ENTRIES = 4
LEVEL_ENTRIES = (2, 3, 4)


def random_table(rng: random.Random) -> dict[str, str]:
    return {letter: rng.choice(DIGITS) for letter in LETTERS}


def random_word(rng: random.Random) -> str:
    return "".join(rng.sample(LETTERS, WORD_LENGTH))


def entries(letters: Sequence[str], table: Mapping[str, str]) -> str:
    return "".join(letter + table[letter] for letter in letters)


def train_rows() -> list[dict[str, Any]]:
    return _rows()[:TRAIN_WORDS]


def eval_rows() -> list[dict[str, Any]]:
    """Words that are not in the training pool."""
    return _rows()[TRAIN_WORDS:]


def _rows() -> list[dict[str, Any]]:
    rng = derive_rng("cipher")
    table = random_table(rng)
    words: dict[str, None] = {}
    while len(words) < TRAIN_WORDS + EVAL_WORDS:
        words[random_word(rng)] = None
    return [_row(word, table) for word in words]


def _row(word: str, table: Mapping[str, str]) -> dict[str, Any]:
    revealed = derive_rng("cipher", word).sample(word, WORD_LENGTH)
    return {
        "question": word,
        "answer": entries(word, table),
        "solution": entries(word, table),
        "abstract_hint": entries(revealed[:HINT_ENTRIES], table),
        **{f"level_{level}": entries(revealed[:count], table) for level, count in enumerate(LEVEL_ENTRIES, 1)},
        # Each tier has four entries, and withholds another one.
        **{
            column: [entries(letter, table) for letter in (revealed[tier:] + revealed[:tier])[:HINT_ENTRIES]]
            for tier, column in enumerate(TIER_COLUMNS.values())
        },
    }
