"""What runs methods on problems. `Actor` does so with a real policy, and `hintrl plan` with one that only counts."""

import abc
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hintrl.interface.method import Context, Grade, Request, Sample, Steps
from hintrl.interface.visit import Visit
from hintrl.interface.waits import Service
from hintrl.records import Ending, Group, Outcome, Problem, Prompt, Rollout, Verdict
from hintrl.rollouts.scheduler import Delays, Scheduler
from hintrl.rollouts.scoring_queue import ScoringQueue
from hintrl.sampling.sampler import Sampler
from hintrl.support.seeding import derive_rng, derive_seed

OnDone = Callable[[Visit], object]


@dataclass(frozen=True)
class RolloutSettings:
    """The config's `rollout` section describes each field but the last two."""

    group_size: int
    max_new_tokens: int
    temperature: float
    spare_cut_off_groups: bool
    max_requests: int
    drops_leaks: bool  # leaks.drop
    delays: Delays  # the wait_tokens of reward, teacher and task


@dataclass(frozen=True)
class Runner(abc.ABC):
    sampler: Sampler
    settings: RolloutSettings
    message_chars: int
    scoring: ScoringQueue

    @abc.abstractmethod
    def serve(self, request: Request, visit: Visit, seed: int) -> Service[Any]:
        """A generator that yields what the request waits for, and returns its reply."""

    @abc.abstractmethod
    def fits(self, prompt: Prompt) -> bool:
        """Whether the prompt's hint and prefix have room."""

    def room_for(self, problem: Problem) -> int:
        """How many tokens a response to its bare prompt may have."""
        return self.settings.max_new_tokens

    def visit(self, problem: Problem, names: Sequence[int | str], **known: Any) -> Visit:
        """A visit whose randomness `names` and the problem fix. `known` are further fields of its `Context`."""
        seed = derive_seed(*names, problem.id)
        context = Context(
            group_size=self.settings.group_size,
            max_new_tokens=self.settings.max_new_tokens,
            rng=derive_rng(seed),
            fits=self.fits,
            message_chars=self.message_chars,
            drops_leaks=self.settings.drops_leaks,
            **known,
        )
        return Visit(problem, context, seed)

    def scheduler(self, on_done: OnDone = lambda visit: None) -> Scheduler:
        return Scheduler(self.serve, self.settings.max_requests, self.settings.delays, on_done)

    def serve_each(
        self,
        requests: Sequence[Sample | Grade],
        names: Sequence[int | str],
        on_done: OnDone = lambda visit: None,
        on_chunk: Callable[[], None] = lambda: None,
    ) -> list[Visit]:
        """A visit for each request, which holds its reply. A problem that comes again gets a new seed."""
        scheduler = self.scheduler(on_done)
        visits = []
        seen = Counter[str]()
        for request in requests:
            problem = request.prompt.problem
            repeat = [seen[problem.id]] if seen[problem.id] else []
            seen[problem.id] += 1
            visit = self.visit(problem, [*names, *repeat])
            scheduler.start(functools.partial(_ask_once, request), [visit])
            visits.append(visit)
        scheduler.finish(visits, on_chunk)
        return visits

    def attempt(
        self,
        problems: Sequence[Problem],
        seed: int,
        on_done: OnDone = lambda visit: None,
        on_chunk: Callable[[], None] = lambda: None,
    ) -> list[Group]:
        """Evaluation's groups: it never has hints. `on_chunk` is called between chunks, and may raise to stop.

        A response gets the room that its prompt leaves in the model's context. With none, the problem has failed.
        """
        rooms = [self.room_for(problem) for problem in problems]
        requests = [
            Sample(Prompt(problem), max_new_tokens=room if room < self.settings.max_new_tokens else None)
            for problem, room in zip(problems, rooms, strict=True)
            if room > 0
        ]
        visits = iter(self.serve_each(requests, [seed, "eval"], on_done, on_chunk))
        return [
            next(visits).sampled[0] if room > 0 else unanswered(problem, self.settings.group_size)
            for problem, room in zip(problems, rooms, strict=True)
        ]


def unanswered(problem: Problem, count: int) -> Group:
    """The group of a problem whose prompt leaves no room: responses that were cut off before their first token."""
    bare = Prompt(problem)
    verdict = Verdict(Outcome.CUT_OFF, detail="the prompt leaves no room for a response")
    return Group((Rollout(bare, bare, "", (), (), verdict, 0.0, ended_by=Ending.LENGTH),) * count)


def _ask_once(request: Request, problem: Problem, context: Context) -> Steps:
    yield request
    return []
