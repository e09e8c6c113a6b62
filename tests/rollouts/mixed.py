"""A run with a tool, an environment, a mix of the two, and a curriculum. Other processes import it."""

import random

from hintrl import method
from hintrl.demo import cipher, lookup
from hintrl.methods.hint import hint

CONFIG = "demo_tool:tests.rollouts.mixed:lengthening"
KEYS = {
    "mix.codes.weight": 3,
    "mix.codes.data.train": "tests.rollouts.mixed:words",
    "mix.game.data.train": "",
    "mix.game.task.tools": "",
    "mix.game.task.environment": "tests.rollouts.mixed:Parity",
}


def _length(run_state):
    return min(3 + run_state.get("seen", 0) // 8, 5)


def words(seed, run_state):
    word = cipher.random_word(random.Random(seed))[: _length(run_state)]
    return {"question": word, "answer": lookup.lookup(word), "hint": lookup.HINT}


@method(needs=["hints"])
def lengthening(problem, context):
    groups = yield from hint(problem, context)
    context.run_state.add("seen", 1)
    context.log("length", _length(context.run_state))
    return groups


class Parity:
    """Asks twice, and rewards half of all replies."""

    def reset(self, seed):
        self.said = []
        return cipher.random_word(random.Random(seed))

    def respond(self, text):
        self.said.append(text)
        return "a" if len(self.said) == 1 else None

    def get_reward(self):
        return sum("".join(self.said).encode()) % 2
