"""Runs the real method, scheduler, sampler and batcher on a workload, with counters in place of the devices."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from hintrl.methods.requests import Method
from hintrl.planning.counters import CountingEngine, Work
from hintrl.planning.phases import RunShapes
from hintrl.planning.run_spec import actor_settings
from hintrl.planning.simulated_actor import SimulatedActor, stand_in_problems
from hintrl.planning.workload import Workload
from hintrl.records import Group, Passage
from hintrl.rl.spec import LossSpec
from hintrl.rollouts.waits import ScoringQueue
from hintrl.support.tally import Tally
from hintrl.teaching.teacher import POLICY
from hintrl.training.collector import Collector, record_step
from hintrl.training.data_loader import DataLoader, ProblemStream
from hintrl.training.packing import Pass, passages_of
from hintrl.training.rows import Scored
from hintrl.workdir.checkpoints import Progress
from hintrl.workdir.metrics import Budget

RUN_STEPS = 1000  # the steps that are counted lie in the middle of so many, where a method's schedules are under way
MESSAGE_CHARS = 16_000


class Simulation:
    def __init__(self, config: ConfigDict, run: RunShapes, workload: Workload) -> None:
        self._config = config
        self.policy = CountingEngine(run.sampler)
        self.teacher = CountingEngine(run.teacher) if run.teacher else None
        scoring = ScoringQueue(self.policy.sampler)
        scoring.score = self._count_scoring
        self._actor = SimulatedActor(
            sampler=self.policy.sampler,
            **actor_settings(config),
            message_chars=MESSAGE_CHARS,
            scoring=scoring,
            workload=workload,
            teacher=self.teacher.sampler if self.teacher else None,
            asks_policy=not config.teacher.url and config.teacher.model in ("", POLICY),
            reply_tokens=config.teacher.max_tokens,
        )
        self.tally = Tally()  # of the FLOPs
        # Its rollouts have no routes, and would all be scored again for them.
        self._rule = dataclasses.replace(run.rule, loss=dataclasses.replace(run.rule.loss, replay_routes=False))
        self._batcher = dataclasses.replace(run.batcher, tokens_of=self._actor.tokens)

    def train(self, method: Method, steps: int, seed: int = 0) -> None:
        """Counts `steps` steps from the middle of a run. Under look-ahead, two come before them, to settle."""
        rollout = self._config.rollout
        settling = 2 * rollout.look_ahead
        problems = stand_in_problems(rollout.problems_per_step * (steps + 2 * settling))
        collector = Collector(
            method=method,
            options=self._config.method.to_dict(),
            loader=DataLoader([ProblemStream(problems)], seed),
            actor=self._actor,
            seed=seed,
            budget=Budget(RUN_STEPS),
        )
        progress = Progress(step=RUN_STEPS // 2)
        for number in range(settling + steps):
            if number == settling:
                self._forget_work()
            self.policy.sampler.use({}, progress.step)
            collected = collector.collect(progress, lambda: None)
            for visit in collected.visits:
                self.tally.absorb(visit.context.tally)
            self._count_updates(collected.groups, self._config.optim.updates_per_batch, progress.step)
            record_step(progress, collected, 0)

    def evaluate(self, problems: int) -> None:
        config = self._config
        cap = config.eval.max_new_tokens or config.rollout.max_new_tokens
        settings = dataclasses.replace(self._actor.settings, group_size=config.eval.repeats, max_new_tokens=cap)
        dataclasses.replace(self._actor, settings=settings).attempt(stand_in_problems(problems), 0)

    def _forget_work(self) -> None:
        self.tally = Tally()
        self.policy.work = Work()
        if self.teacher:
            self.teacher.work = Work()

    def _count_updates(self, groups: Sequence[Group], updates: int, step: int) -> None:
        work = self.policy.work

        def scorer(passages: Sequence[Passage]) -> list[Scored]:
            return list(map(Scored, self._count_scoring(passages)))

        packings = self._batcher.packings(self._rule, groups, updates, step, _off_the_first, scorer, scorer, self.tally)
        for packing in packings:
            work.trained.add(packing.passes)
            work.scored.add(packing.previews)
            work.taught.add(filter(_is_taught, packing.passes + packing.previews))
            work.updates += 1
        work.steps += 1

    def _count_scoring(self, passages: Sequence[Passage]) -> list[np.ndarray]:
        self.policy.work.scored.add(self._batcher.packer.pack(passages))
        return [np.zeros(len(passage.response), np.float32) for passage in passages]


def _off_the_first(loss: LossSpec, rewards_PG: np.ndarray, counts_PG: np.ndarray) -> np.ndarray:
    """A stand-in for advantages that needs no device. Like them, it is all 0 just where a group's rewards are equal."""
    first_P1 = np.take_along_axis(rewards_PG, counts_PG.argmax(-1, keepdims=True), axis=-1)
    return np.where(counts_PG, rewards_PG - first_P1, 0)


def _is_taught(bins: Pass) -> bool:
    return any(passage.guide_prompt for passage in passages_of(bins))
