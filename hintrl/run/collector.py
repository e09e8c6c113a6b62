"""The sampling half of a step: draws problems, runs the method on each, and replaces those that return nothing."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from hintrl.data import order
from hintrl.errors import HintRLError
from hintrl.interface.episode import Episode
from hintrl.interface.method import Method
from hintrl.records import Problem
from hintrl.rollouts.actor import Server
from hintrl.run.budget import Budget
from hintrl.run.checkpoints import Progress


class Collected(NamedTuple):
    episodes: list[Episode]
    problems_drawn: int
    drawn_ahead_at: int | None


@dataclass
class Collector:
    method: Method
    options: Mapping[str, Any]
    problems: Sequence[Problem]
    actor: Server
    seed: int
    budget: Budget
    problems_per_step: int
    max_rounds: int
    look_ahead: int

    def __post_init__(self) -> None:
        self._scheduler = self.actor.scheduler()
        self._ahead: list[Episode] = []  # the next step's, in flight. A restart samples them afresh

    def collect(self, progress: Progress, on_chunk: Callable[[], None]) -> Collected:
        """The episodes of the next step. `progress` is only read, so a step that is abandoned has changed nothing."""
        step, count, drawn, at = (
            progress.step + 1,
            self.problems_per_step,
            progress.problems_drawn,
            progress.drawn_ahead_at,
        )
        if at is None:
            at, drawn = drawn, drawn + count
        episodes = self._ahead or self._start(progress, step, at, count)
        self._ahead, ahead_at = [], None
        if self.look_ahead and step < self.budget.steps:
            self._ahead, ahead_at, drawn = self._start(progress, step + 1, drawn, count), drawn, drawn + count

        self._scheduler.finish(episodes, on_chunk)
        for _ in range(self.max_rounds - 1):
            missing = count - sum(bool(episode.groups) for episode in episodes)
            episodes, drawn = episodes + self._start(progress, step, drawn, missing, episodes), drawn + missing
            self._scheduler.finish(episodes, on_chunk)
        return Collected(episodes, drawn, ahead_at)

    def _start(
        self, progress: Progress, step: int, at: int, count: int, earlier: Sequence[Episode] = ()
    ) -> list[Episode]:
        seen = Counter(episode.problem.id for episode in earlier)  # a step that spans two epochs may hold one twice
        episodes = []
        for problem in order.take(self.problems, self.seed, at, count):
            seen[problem.id] += 1
            episodes.append(self._episode(problem, progress, step, seen[problem.id]))
        self._scheduler.start(self.method, episodes)
        return episodes

    def _episode(self, problem: Problem, progress: Progress, step: int, visit: int) -> Episode:
        return self.actor.episode(
            problem,
            [self.seed, step, visit],
            step=step,
            total_steps=max(self.budget.total_steps(progress.step, progress.totals), step),
            problems=self.problems,
            options=SimpleNamespace(**self.options),
            memory=_through_json(progress.memory.get(problem.id, {})),
        )


def record_step(progress: Progress, collected: Collected, tokens_sampled: int) -> None:
    episodes, progress.problems_drawn, progress.drawn_ahead_at = collected
    memories = {episode.problem.id: _through_json(episode.context.memory) for episode in episodes}
    progress.memory = {name: memory for name, memory in {**progress.memory, **memories}.items() if memory}
    for episode in episodes:
        if groups := episode.sampled:
            name = episode.problem.id
            progress.solved[name] = progress.solved.get(name, False) or any(group.accuracy for group in groups)
    progress.step += 1
    progress.tokens_sampled += tokens_sampled


def _through_json(memory: dict[str, Any]) -> dict[str, Any]:
    """So that a resumed run sees just what an unbroken one does."""
    try:
        return json.loads(json.dumps(memory))
    except (TypeError, ValueError) as error:
        raise HintRLError(f"context.memory is checkpointed as JSON, but {error}.") from error
