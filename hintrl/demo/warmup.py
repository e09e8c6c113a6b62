"""The model of `demo`, which is warmed up to copy from a hint.

Each example has a fresh random table, so the model knows nothing of the secret one.
"""

import random
from pathlib import Path

import numpy as np

from hintrl.demo import cipher
from hintrl.demo.tiny_model import BATCH, Example, Exchange, Mistakes, TinyModel, folder_of
from hintrl.support.seeding import derive_rng

FULL_HINT_STEPS = 500  # at the start: copying is found sooner where every digit can be copied
EARLY_CHECK_STEP = 700  # a model that copies nothing by now will not
REVEALED_ENTRIES = (0, 2, 3, 4, 4, 5, 5, 5)
HINT_FIRST_SHARE = 0.3
HINT_WRITING_ROWS = 4  # of each batch

HINT_AFTER = "{question}[{hint}]"
HINT_BEFORE = "[{hint}]{question}"
WRITE_HINTS = "?{solution}"  # answered with three levels, separated by |


def model_folder() -> Path:
    model = TinyModel(
        name="demo-model-v1",
        symbols=[*cipher.LETTERS, *cipher.DIGITS, *"[]=?|"],
        chat_template="{{ bos_token }}{{ messages[-1].content }}=",
        steps=2000,
        widths=(34,),
        examples=lambda rng, step: _batch(rng, cipher.WORD_LENGTH if step < FULL_HINT_STEPS else None),
        skill=lambda mistakes: min(_copying(mistakes, withheld) for withheld in (0, 1, 2)),
        is_hopeless=lambda step, mistakes: step == EARLY_CHECK_STEP and _copying(mistakes, 0) < 0.5,
    )
    return folder_of(model)


def _translation(rng: random.Random, revealed: int | None) -> Example:
    table = cipher.random_table(rng)
    word = cipher.random_word(rng)
    hint = cipher.entries(rng.sample(word, revealed or rng.choice(REVEALED_ENTRIES)), table)
    template = HINT_BEFORE if rng.random() < HINT_FIRST_SHARE else HINT_AFTER
    prompt = template.format(question=word, hint=hint) if hint else word
    return [Exchange(prompt + "=", cipher.entries(word, table))]


def _hint_writing(rng: random.Random) -> Example:
    table = cipher.random_table(rng)
    word = cipher.random_word(rng)
    levels = "|".join(cipher.entries(word[:count], table) for count in cipher.LEVEL_ENTRIES)
    return [Exchange(WRITE_HINTS.format(solution=cipher.entries(word, table)) + "=", levels)]


def _batch(rng: random.Random, revealed: int | None) -> list[Example]:
    return [_hint_writing(rng) if row < HINT_WRITING_ROWS else _translation(rng, revealed) for row in range(BATCH)]


def _copying(mistakes: Mistakes, withheld: int) -> float:
    """The share of fresh examples in which the model misses no more than the hint withholds."""
    fresh = derive_rng("warm-up check")
    counts = [mistakes(_batch(fresh, cipher.WORD_LENGTH - withheld)) for _ in range(8)]
    return float(np.mean(np.concatenate(counts) <= withheld))
