"""The sampling half of a step: draws problems, runs the method on each, and replaces those that return nothing."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from hintrl.data import order
from hintrl.errors import HintRLError
from hintrl.methods.interface import Method
from hintrl.records import Problem
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.episode import Episode
from hintrl.run.checkpoints import Progress


@dataclass(frozen=True)
class Collector:
    method: Method
    options: Mapping[str, Any]
    problems: Sequence[Problem]
    actor: Actor
    seed: int
    total_steps: int
    problems_per_step: int
    max_rounds: int

    def collect(self, progress: Progress, on_chunk: Callable[[], None]) -> list[Episode]:
        """The episodes of the next step. `progress` is only read, so a step that is abandoned has changed nothing."""
        episodes: list[Episode] = []
        seen = Counter[str]()  # a step that spans two epochs may hold a problem twice
        for _ in range(self.max_rounds):
            if not (missing := self.problems_per_step - sum(bool(episode.groups) for episode in episodes)):
                break
            fresh = []
            for problem in order.take(self.problems, self.seed, progress.problems_drawn + len(episodes), missing):
                seen[problem.id] += 1
                fresh.append(self._episode(problem, progress, seen[problem.id]))
            self.actor.run(self.method, fresh, on_chunk)
            episodes += fresh
        return episodes

    def _episode(self, problem: Problem, progress: Progress, visit: int) -> Episode:
        episode = self.actor.episode(problem, self.seed, progress.step + 1, visit)
        context = episode.context
        context.step, context.total_steps, context.problems = progress.step + 1, self.total_steps, self.problems
        context.options = SimpleNamespace(**self.options)
        context.memory = _through_json(progress.memory.get(problem.id, {}))
        return episode


def record_step(progress: Progress, episodes: Sequence[Episode], tokens_sampled: int) -> None:
    memories = {episode.problem.id: _through_json(episode.context.memory) for episode in episodes}
    progress.memory = {name: memory for name, memory in {**progress.memory, **memories}.items() if memory}
    progress.step += 1
    progress.problems_drawn += len(episodes)
    progress.tokens_sampled += tokens_sampled


def _through_json(memory: dict[str, Any]) -> dict[str, Any]:
    """So that a resumed run sees just what an unbroken one does."""
    try:
        return json.loads(json.dumps(memory))
    except (TypeError, ValueError) as error:
        raise HintRLError(f"context.memory is checkpointed as JSON, but {error}.") from error
