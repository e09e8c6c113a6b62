"""The task and the model of `demo_chain`. The model has a procedure, and does not use it.

It can write out a chain's steps, and cannot do five of them in one pass. Yet without a cue it answers at once. The
hint is that cue, and says nothing of the problem. It follows the weak cue half of the time, and the strong one always.
"""

import random
from pathlib import Path
from typing import Any

from hintrl.demo import chain_examples as examples
from hintrl.demo.chains import Chain, random_chain
from hintrl.demo.tiny_model import BATCH, Example, TinyModel, folder_of
from hintrl.errors import HintRLError
from hintrl.records import TIER_COLUMNS
from hintrl.teaching.parsing import LEVEL_KEYS

LENGTH = 5
WEAK = "w"
STRONG = "s"
CUES = {"weak": WEAK, "strong": STRONG}


def problem(seed: int, hints: str = "weak", solutions: str = "worked") -> dict[str, Any]:
    """The row for a seed. `hints` are weak or strong. `solutions` are worked, or only the answers."""
    if hints not in CUES or solutions not in ("worked", "answers"):
        raise HintRLError("In data.options, hints are weak or strong, and solutions are worked or answers.")
    chain = random_chain(random.Random(seed), LENGTH)
    return {
        "question": chain.question,
        "answer": chain.answer,
        "solution": chain.solution if solutions == "worked" else chain.answer,
        "hint": CUES[hints],
        **dict(zip(LEVEL_KEYS, _levels(chain), strict=True)),
        **dict(zip(TIER_COLUMNS.values(), ([WEAK], [STRONG], chain.steps[:-1]), strict=True)),
    }


def model_folder() -> Path:
    model = TinyModel(
        name="demo-chain-model-v1",
        symbols=[*examples.SYMBOLS, WEAK, STRONG],
        chat_template=examples.CHAT_TEMPLATE,
        steps=1500,
        widths=(53,),
        examples=lambda rng, step: [_example(rng) for _ in range(BATCH)],
        skill=lambda mistakes: examples.share_right(mistakes, [_after_strong_cue, _writing_levels]),
        layers=3,
    )
    return folder_of(model)


def _levels(chain: Chain) -> list[str]:
    return [WEAK, STRONG, chain.opening(2)]


def _example(rng: random.Random) -> Example:
    """Shorter chains come too, since the tables are found sooner from those."""
    chain = random_chain(rng, rng.choice([1, 2, 3, 4, LENGTH, LENGTH]))
    kinds = {"bare": 5, "weak": 6, "strong": 9, "opening": 6, "answer": 1, "levels": 3, "one hint": 2}
    match rng.choices(list(kinds), list(kinds.values()))[0]:
        case "bare":
            return examples.solving(rng, chain, "", chain.answer)
        case "weak":
            return examples.solving(rng, chain, WEAK, rng.choice([chain.answer, chain.solution]))
        case "strong":
            return examples.solving(rng, chain, STRONG, chain.solution)
        case "opening":
            return examples.solving(rng, chain, examples.random_opening(rng, chain), chain.solution)
        case "answer":
            return examples.solving(rng, chain, chain.answer, chain.answer)
        case "levels":
            return _writing_levels(rng)
    chain = random_chain(rng, LENGTH)
    return examples.writing(examples.WRITE_HINT, chain, rng.choice(_levels(chain)))


def _after_strong_cue(rng: random.Random) -> Example:
    chain = random_chain(rng, LENGTH)
    return examples.solving(rng, chain, STRONG, chain.solution)


def _writing_levels(rng: random.Random) -> Example:
    chain = random_chain(rng, LENGTH)
    return examples.writing(examples.WRITE_LEVELS, chain, "|".join(_levels(chain)))
