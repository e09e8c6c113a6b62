"""The policy as methods and evaluation use it: a sampler, and the services around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace

from hintrl.methods.grpo import grpo
from hintrl.methods.interface import Context, Method
from hintrl.model.decoder import Params
from hintrl.records import Group, Problem
from hintrl.rollouts.episode import Episode
from hintrl.rollouts.scheduler import Scheduler
from hintrl.rollouts.services import Services
from hintrl.sampling.sampler import Sampler
from hintrl.seeding import derive_rng, derive_seed


@dataclass(frozen=True)
class Actor:
    services: Services

    @property
    def sampler(self) -> Sampler:
        return self.services.sampler

    def use(self, params: Params, step: int = 0) -> None:
        self.sampler.use(params, step)

    def with_sampling(self, count: int, temperature: float, max_new_tokens: int) -> "Actor":
        """It has a queue of its own, so that rows which are sampled ahead wait while it runs."""
        settings = replace(
            self.services.settings, group_size=count, temperature=temperature, max_new_tokens=max_new_tokens
        )
        sampler = Sampler(self.sampler.engine, self.sampler.paging, self.sampler.stop_strings)
        return Actor(replace(self.services, sampler=sampler, settings=settings))

    def scheduler(self, on_done: Callable[[Episode], object] = lambda episode: None) -> Scheduler:
        return Scheduler(self.services.serve, self.services.settings.drift_chunks, on_done)

    def run(
        self, method: Method, episodes: Sequence[Episode], on_done: Callable[[Episode], object] = lambda episode: None
    ) -> None:
        self.scheduler(on_done).run(method, episodes)

    def episode(self, problem: Problem, *names: int | str) -> Episode:
        """An episode outside any training step. `names` and the problem fix its randomness."""
        seed, settings = derive_seed(*names, problem.id), self.services.settings
        context = Context(
            1, 1, settings.group_size, settings.max_new_tokens, SimpleNamespace(), derive_rng(seed), {}, ()
        )
        context.fits, context.message_chars = self.services.fits, self.services.tutoring.message_chars
        return Episode(problem, context, seed)

    def attempt(
        self, problems: Sequence[Problem], seed: int, on_done: Callable[[Episode], None] = lambda episode: None
    ) -> list[Group]:
        """One graded group for each problem, with no hint."""
        episodes = [self.episode(problem, seed, "eval") for problem in problems]
        self.run(grpo, episodes, on_done=on_done)
        return [episode.groups[0] for episode in episodes]
