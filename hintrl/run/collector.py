"""The sampling half of a step: draws problems, runs the method on each, and replaces those that return nothing."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from hintrl.data import order
from hintrl.interface.method import Method
from hintrl.interface.visit import Visit
from hintrl.records import Group, Problem
from hintrl.rollouts.runner import Runner
from hintrl.run.budget import Budget
from hintrl.run.checkpoints import Progress


class Collected(NamedTuple):
    visits: list[Visit]
    problems_drawn: int
    drawn_ahead_at: int | None

    @property
    def groups(self) -> list[Group]:
        """Those to train on."""
        return [group for visit in self.visits for group in visit.groups if group.rollouts]


@dataclass
class Collector:
    method: Method
    options: Mapping[str, Any]
    problems: Sequence[Problem]
    runner: Runner
    seed: int
    budget: Budget
    problems_per_step: int
    max_rounds: int
    look_ahead: int

    def __post_init__(self) -> None:
        self._scheduler = self.runner.scheduler()
        self._ahead: list[Visit] = []  # the next step's, in flight. A restart samples them afresh
        self._last_visits: dict[str, Visit] = {}  # by problem, of the visits that `progress` does not have yet
        self._drawn = 0  # how far into the endless order of problems the run has come

    def collect(self, progress: Progress, on_chunk: Callable[[], None]) -> Collected:
        """The visits of the next step. `progress` is only read, so a step that is abandoned has changed nothing."""
        step = progress.step + 1
        self._drawn = progress.problems_drawn
        self._last_visits = {visit.problem.id: visit for visit in self._ahead}
        visits = self._ahead or self._start(progress, step, self._first_problems(progress))
        drawn_ahead_at = self._look_ahead(progress)

        self._scheduler.finish(visits, on_chunk)
        for _ in range(self.max_rounds - 1):
            missing = self.problems_per_step - sum(bool(visit.groups) for visit in visits)
            visits = visits + self._start(progress, step, self._draw(missing), earlier=visits)
            self._scheduler.finish(visits, on_chunk)
        self._hand_memory_ahead()
        return Collected(visits, self._drawn, drawn_ahead_at)

    def _first_problems(self, progress: Progress) -> list[Problem]:
        """A run that resumes takes those that it had drawn ahead."""
        if progress.drawn_ahead_at is None:
            return self._draw(self.problems_per_step)
        return order.take(self.problems, self.seed, progress.drawn_ahead_at, self.problems_per_step)

    def _look_ahead(self, progress: Progress) -> int | None:
        """Starts the step after the next, if the run looks ahead. Returns where in the order its problems are."""
        step = progress.step + 2
        self._ahead = []
        if not self.look_ahead or step > self.budget.steps:
            return None
        drawn_at = self._drawn
        self._ahead = self._start(progress, step, self._draw(self.problems_per_step))
        return drawn_at

    def _hand_memory_ahead(self) -> None:
        """A replacement can visit a problem after the next step has. That step must not record the older memory."""
        for visit in self._ahead:
            last = self._last_visits[visit.problem.id]
            if last.context.step < visit.context.step:
                visit.context.memory = last.memory_as_stored()

    def _draw(self, count: int) -> list[Problem]:
        problems = order.take(self.problems, self.seed, self._drawn, count)
        self._drawn += count
        return problems

    def _start(
        self, progress: Progress, step: int, problems: Sequence[Problem], earlier: Sequence[Visit] = ()
    ) -> list[Visit]:
        seen = Counter(visit.problem.id for visit in earlier)  # a step that spans two epochs may hold one twice
        visits = []
        for problem in problems:
            seen[problem.id] += 1
            visit = self._visit(problem, progress, step, seen[problem.id])
            visit.follows = self._last_visits.get(problem.id)
            self._last_visits[problem.id] = visit
            visits.append(visit)
        self._scheduler.start(self.method, visits)
        return visits

    def _visit(self, problem: Problem, progress: Progress, step: int, number: int) -> Visit:
        return self.runner.visit(
            problem,
            [self.seed, step, number],
            step=step,
            total_steps=max(self.budget.total_steps(progress.step, progress.totals), step),
            problems=self.problems,
            options=SimpleNamespace(**self.options),
            memory=copy.deepcopy(progress.memory.get(problem.id, {})),
        )


def record_step(progress: Progress, collected: Collected, tokens_sampled: int) -> None:
    # First, since it raises for a memory that cannot be stored. Of a problem's visits, the last one counts.
    memories = {visit.problem.id: visit.memory_as_stored() for visit in collected.visits}
    for name, memory in memories.items():
        if memory:
            progress.memory[name] = memory
        else:
            progress.memory.pop(name, None)
    for visit in collected.visits:
        if visit.sampled:
            was_solved = progress.solved.get(visit.problem.id, False)
            progress.solved[visit.problem.id] = was_solved or any(group.accuracy for group in visit.sampled)
    progress.problems_drawn = collected.problems_drawn
    progress.drawn_ahead_at = collected.drawn_ahead_at
    progress.step += 1
    progress.tokens_sampled += tokens_sampled
