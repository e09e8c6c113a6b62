"""The sampling half of a step: draws problems, runs the method on each, and replaces those that return nothing."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from hintrl.methods.requests import Method
from hintrl.records import Group
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.visit import Visit
from hintrl.support.run_state import merged, snapshot_of
from hintrl.training.data_loader import DataLoader, Drawn
from hintrl.workdir.checkpoints import Progress
from hintrl.workdir.metrics import Budget


class Collected(NamedTuple):
    visits: list[Visit]
    problems_drawn: int
    drawn_ahead_at: int | None
    run_state: dict[str, Any]  # with the step's changes

    @property
    def groups(self) -> list[Group]:
        """The groups to train on."""
        return [group for visit in self.visits for group in visit.groups if group.rollouts]


@dataclass
class Collector:
    """Runs the method on each step's problems."""

    method: Method
    options: Mapping[str, Any]
    loader: DataLoader
    actor: Actor
    seed: int
    budget: Budget

    def __post_init__(self) -> None:
        self._settings = self.actor.settings
        self._scheduler = self.actor.scheduler()
        self._ahead: list[Visit] = []  # the next step's, in flight. A restart samples them afresh
        self._drawn = 0  # how far into the endless order of problems the run has come
        self._snapshot: Mapping[str, Any] = {}  # of the run's state

    def collect(self, progress: Progress, on_chunk: Callable[[], None]) -> Collected:
        """The visits of the next step. `progress` is only read, so a step that is abandoned has changed nothing."""
        step = progress.step + 1
        self._drawn = progress.problems_drawn
        self._snapshot = snapshot_of(progress.run_state)
        visits = self._ahead or self._start(progress, step, self._first_problems(progress))
        drawn_ahead_at = self._look_ahead(progress, visits)

        self._scheduler.finish(visits, on_chunk)
        first_round = visits
        for _ in range(self._settings.max_rounds - 1):
            missing = self._settings.problems_per_step - sum(bool(visit.groups) for visit in visits)
            visits = visits + self._start(progress, step, self._draw(missing), earlier=visits)
            self._scheduler.finish(visits, on_chunk)
        if drawn_ahead_at is not None and len(visits) > len(first_round):
            self._restart_outdated(progress, drawn_ahead_at, first_round, visits)
        run_state = merged(progress.run_state, (visit.context.run_state for visit in visits))
        return Collected(visits, self._drawn, drawn_ahead_at, run_state)

    def _first_problems(self, progress: Progress) -> list[Drawn]:
        """A run that resumes takes those that it had drawn ahead, under the state that they read then."""
        if progress.drawn_ahead_at is None:
            return self._draw(self._settings.problems_per_step)
        state = progress.run_state if progress.drawn_ahead_under is None else progress.drawn_ahead_under
        return self.loader.take(progress.drawn_ahead_at, self._settings.problems_per_step, snapshot_of(state))

    def _look_ahead(self, progress: Progress, current: Sequence[Visit]) -> int | None:
        """Starts the step after the next, if the run looks ahead. Returns where in the order its problems are."""
        step = progress.step + 2
        self._ahead = []
        if not self._settings.look_ahead or step > self.budget.steps:
            return None
        drawn_at = self._drawn
        self._ahead = self._start(progress, step, self._draw(self._settings.problems_per_step), earlier=current)
        return drawn_at

    def _restart_outdated(
        self, progress: Progress, drawn_at: int, first_round: Sequence[Visit], visits: Sequence[Visit]
    ) -> None:
        """Starts the next step's visits again where a replacement has changed the memory that they began with.

        So a problem's memory is written in the order of the steps, and a checkpoint holds none of a later one's.
        """
        began_with = {**progress.memory, **_memories(first_round)}
        changed = {name for name, memory in _memories(visits).items() if memory != began_with.get(name, {})}
        places = [place for place, visit in enumerate(self._ahead) if visit.problem.id in changed]
        drawn = [self.loader.take(drawn_at + place, 1, self._snapshot)[0] for place in places]
        for place, visit in zip(places, self._start(progress, progress.step + 2, drawn, earlier=visits), strict=True):
            self._ahead[place] = visit

    def _draw(self, count: int) -> list[Drawn]:
        drawn = self.loader.take(self._drawn, count, self._snapshot)
        self._drawn += count
        return drawn

    def _start(
        self, progress: Progress, step: int, problems: Sequence[Drawn], earlier: Sequence[Visit] = ()
    ) -> list[Visit]:
        """Starts a visit for each problem.

        It follows that problem's last, among `earlier` ones that `progress` lacks.
        """
        last = {visit.problem.id: visit for visit in earlier}
        # A step that spans two epochs may hold a problem twice.
        seen = Counter(visit.problem.id for visit in earlier if visit.context.step == step)
        visits = []
        for drawn in problems:
            name = drawn.problem.id
            seen[name] += 1
            visit = self._visit(drawn, progress, step, seen[name])
            visit.follows = last.get(name)
            last[name] = visit
            visits.append(visit)
        self._scheduler.start(self.method, visits)
        return visits

    def _visit(self, drawn: Drawn, progress: Progress, step: int, number: int) -> Visit:
        problem = drawn.problem
        return self.actor.visit(
            problem,
            [self.seed, step, number],
            step=step,
            total_steps=max(self.budget.total_steps(progress.step, progress.totals), step),
            problems=self.loader.streams[problem.source].problems,
            options=SimpleNamespace(**self.options),
            memory=copy.deepcopy(progress.memory.get(problem.id, {})),
            run_state=drawn.run_state,
            tally=drawn.tally,
        )


def _memories(visits: Sequence[Visit]) -> dict[str, dict[str, Any]]:
    """What they leave, by problem. Of a problem's visits, the last one counts."""
    return {visit.problem.id: visit.memory_as_stored() for visit in visits}


def record_step(progress: Progress, collected: Collected, tokens_sampled: int) -> None:
    """Nothing is kept of a problem that will not come again, or checkpoints would grow with every step."""
    recurring = [visit for visit in collected.visits if not visit.problem.is_fresh]
    # First, since it raises for a memory that cannot be stored.
    for name, memory in _memories(recurring).items():
        if memory:
            progress.memory[name] = memory
        else:
            progress.memory.pop(name, None)
    for visit in recurring:
        if visit.sampled:
            was_solved = progress.solved.get(visit.problem.id, False)
            progress.solved[visit.problem.id] = was_solved or any(group.accuracy for group in visit.sampled)
    progress.drawn_ahead_under = None if collected.drawn_ahead_at is None else progress.run_state
    progress.run_state = collected.run_state
    progress.problems_drawn = collected.problems_drawn
    progress.drawn_ahead_at = collected.drawn_ahead_at
    progress.step += 1
    progress.tokens_sampled += tokens_sampled
