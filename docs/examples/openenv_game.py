"""Plays an OpenEnv environment. OpenEnv has no mapping between text and actions, so `Player` is that.

hintrl train --config=cpu:grpo --workdir=runs/game --config.task.environment=docs/examples/openenv_game.py:Player
"""

import random
import re
from typing import Any

from openenv.core import Action, Environment, Observation, State


class Guess(Action):
    number: int


class Clue(Observation):
    text: str


class GuessingGame(Environment):
    """Stands for any OpenEnv environment."""

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Clue:
        self.secret = random.Random(seed).randint(1, 9)
        return Clue(text="I am thinking of a number from 1 to 9. Guess it.")

    def step(self, action: Guess, timeout_s: float | None = None, **_: Any) -> Clue:
        if action.number == self.secret:
            return Clue(text="Right.", done=True, reward=1.0)
        return Clue(text="Higher." if action.number < self.secret else "Lower.", reward=0.0)

    @property
    def state(self) -> State:
        return State()


class Player:
    def __init__(self) -> None:
        self.game = GuessingGame()  # or a client of its server, whose session then serves many episodes

    def close(self) -> None:
        self.game.close()

    def reset(self, seed: int) -> str:
        self.reward = 0.0
        return self.game.reset(seed=seed).text

    def respond(self, text: str) -> str | None:
        numbers = re.findall(r"[0-9]{1,9}", text)
        if not numbers:
            return "Say a number."
        clue = self.game.step(Guess(number=int(numbers[-1])))
        self.reward += clue.reward
        return None if clue.done else clue.text

    def get_reward(self) -> float:
        return self.reward
