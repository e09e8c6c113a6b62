"""The task, the model and the teacher of `demo_quest`: five rooms, with a reward only after the last.

Each room shows a sign, which is a letter, and has ten doors. A secret table gives each sign's right door. The next
sign follows from the doors taken so far, and no two rooms share one. So a hint at the start can name only the first
door, and the other four are all guessed once in 10,000 tries.
"""

import random
import re
from pathlib import Path
from typing import Any

import numpy as np

from hintrl.demo.cipher import DIGITS
from hintrl.demo.tiny_model import BATCH, Example, Exchange, Mistakes, TinyModel, folder_of
from hintrl.demo.warmup import HINT_AFTER, HINT_BEFORE
from hintrl.methods.mentor import HIGH
from hintrl.support.seeding import derive_rng
from hintrl.teaching.parsing import LEVEL_KEYS

ROOMS = ("abcde", "fghij", "klmno", "pqrst", "uvwxy")  # the signs of each
DOORS = {sign: derive_rng("quest", sign).choice(DIGITS) for signs in ROOMS for sign in signs}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '=' }}{% endfor %}"
)
HINTED_SHARE = 0.4  # of the warm-up's turns
OPTIONS = {
    "mentor": {
        "diagnose_template": "first {question}",
        "draft_template": "first {question}",
        "judge_template": "judge ",
        "safe_hint": "",
    },
    "hint_sd": {"correct_template": "correct {question}\n{turns}"},
}
_TURN = re.compile(r"assistant:(?:\s+(?!user:)(\S+))?(?:\s+user:\s+(\w))?")  # the door taken, and the next sign


class Quest:
    """The environment. The first sign is the row's question."""

    def reset(self, question: str, seed: int) -> None:
        self._seed = seed
        self._signs = [question]
        self._doors: list[str] = []

    def respond(self, door: str) -> str | None:
        """The next room's sign, whichever door was taken, or None after the last room."""
        self._doors.append(door)
        if len(self._doors) == len(ROOMS):
            return None
        self._signs.append(derive_rng(self._seed, *self._doors).choice(ROOMS[len(self._doors)]))
        return self._signs[-1]

    def get_reward(self) -> bool:
        return len(self._doors) == len(ROOMS) and self._doors == [DOORS[sign] for sign in self._signs]


def problem(seed: int) -> dict[str, Any]:
    sign = random.Random(seed).choice(ROOMS[0])
    return {"question": sign, "seed": seed, "hint": DOORS[sign], **dict.fromkeys(LEVEL_KEYS, DOORS[sign])}


def teacher(message: str) -> str:
    """Knows the table. It names the first door for MENTOR, and the right door of each wrong turn for HINT-SD."""
    verb, _, body = message.partition(" ")
    if verb == "judge":
        return HIGH
    if verb == "first":
        return DOORS[body]
    sign = body[0]
    corrections = []
    for number, (door, next_sign) in enumerate(_TURN.findall(body), 1):
        if door != DOORS[sign]:
            corrections.append(f"Turn {number}: {DOORS[sign]}")
        sign = next_sign
    return "\n".join(corrections)


def model_folder() -> Path:
    """A model that takes the door which a hint has just named, and otherwise guesses."""
    model = TinyModel(
        name="demo-quest-model-v1",
        symbols=[*DOORS, *DIGITS, *"[]="],
        chat_template=CHAT_TEMPLATE,
        steps=400,
        widths=(36,),
        examples=lambda rng, step: [_episode(rng, HINTED_SHARE) for _ in range(BATCH)],
        skill=_following,
    )
    return folder_of(model)


def _episode(rng: random.Random, hinted_share: float) -> Example:
    """Its doors are random, so the model learns nothing of the table."""
    turns: list[Exchange] = []
    for signs in ROOMS:
        read = rng.choice(signs)
        door = rng.choice(DIGITS)
        if rng.random() < hinted_share:
            template = HINT_AFTER if turns else rng.choice([HINT_AFTER, HINT_BEFORE])
            read = template.format(question=read, hint=door)
        turns.append(Exchange(read + "=", door))
    return turns


def _following(mistakes: Mistakes) -> float:
    """The share of fresh episodes, with a hint at every turn, in which it follows all."""
    fresh = derive_rng("warm-up check")
    return float(np.mean(mistakes([_episode(fresh, 1.0) for _ in range(8 * BATCH)]) == 0))
