"""Runs the real method, scheduler, sampler and batcher on a workload, with counters in place of the devices."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hintrl.assembly.phases import RunShapes
from hintrl.interface.method import Method
from hintrl.learning.packing import Entry, Pass, entries_of
from hintrl.planning.counters import CountingEngine, Work
from hintrl.planning.stand_ins import StandIns, stand_in_problems
from hintrl.planning.workload import Workload
from hintrl.records import Group, Passage
from hintrl.rl.settings import LossSettings
from hintrl.rollouts.runner import RolloutSettings
from hintrl.rollouts.scoring_queue import ScoringQueue
from hintrl.run.budget import Budget
from hintrl.run.checkpoints import Progress
from hintrl.run.collector import Collector, record_step
from hintrl.run.supply import Stream, Supply

RUN_STEPS = 1000  # the steps that are counted lie in the middle of so many, where a method's schedules are under way
MESSAGE_CHARS = 16_000


class Simulation:
    def __init__(
        self, run: RunShapes, workload: Workload, settings: RolloutSettings, asks_policy: bool, reply_tokens: int
    ) -> None:
        self.policy = CountingEngine(run.sampler)
        self.teacher = CountingEngine(run.teacher) if run.teacher else None
        scoring = ScoringQueue(self.policy.sampler)
        scoring.score = self._count_scoring
        self._stand_ins = StandIns(
            sampler=self.policy.sampler,
            settings=settings,
            message_chars=MESSAGE_CHARS,
            scoring=scoring,
            workload=workload,
            teacher=self.teacher.sampler if self.teacher else None,
            asks_policy=asks_policy,
            reply_tokens=reply_tokens,
        )
        self._rule = run.rule
        self._batcher = dataclasses.replace(run.batcher, tokens_of=self._stand_ins.tokens)

    def train(
        self, method: Method, options: Mapping[str, Any], rollout: Any, updates: int, steps: int, seed: int = 0
    ) -> None:
        """Counts `steps` steps from the middle of a run. Under look-ahead, two come before them, to settle."""
        settling = 2 * rollout.look_ahead
        problems = stand_in_problems(rollout.problems_per_step * (steps + 2 * settling))
        collector = Collector(
            method=method,
            options=options,
            supply=Supply([Stream(problems)], seed),
            runner=self._stand_ins,
            seed=seed,
            budget=Budget(RUN_STEPS),
            problems_per_step=rollout.problems_per_step,
            max_rounds=rollout.max_rounds,
            look_ahead=rollout.look_ahead,
        )
        progress = Progress(step=RUN_STEPS // 2)
        for number in range(settling + steps):
            if number == settling:
                self._forget_work()
            self.policy.sampler.use({}, progress.step)
            collected = collector.collect(progress, lambda: None)
            self._count_updates(collected.groups, updates, progress.step)
            record_step(progress, collected, 0)

    def evaluate(self, problems: int) -> None:
        self._stand_ins.attempt(stand_in_problems(problems), 0)

    def _forget_work(self) -> None:
        self.policy.work = Work()
        if self.teacher:
            self.teacher.work = Work()

    def _count_updates(self, groups: Sequence[Group], updates: int, step: int) -> None:
        work = self.policy.work
        scorer = self._count_scoring
        for packing in self._batcher.packings(self._rule, groups, updates, step, _off_the_first, scorer, scorer):
            work.trained.add(packing.passes)
            work.scored.add(packing.previews)
            work.taught.add(filter(_is_taught, packing.passes + packing.previews))
            work.updates += 1
        work.steps += 1

    def _count_scoring(self, passages: Sequence[Passage]) -> list[np.ndarray]:
        entries = [Entry(tuple(passage.prompt), passage.response, 0) for passage in passages]
        self.policy.work.scored.add(self._batcher.packer.pack(entries))
        return [np.zeros(len(passage.response), np.float32) for passage in passages]


def _off_the_first(loss: LossSettings, rewards_PG: np.ndarray, counts_PG: np.ndarray) -> np.ndarray:
    """A stand-in for advantages that needs no device. Like them, it is all 0 just where a group's rewards are equal."""
    first_P1 = np.take_along_axis(rewards_PG, counts_PG.argmax(-1, keepdims=True), axis=-1)
    return np.where(counts_PG, rewards_PG - first_P1, 0)


def _is_taught(loads: Pass) -> bool:
    return any(entry.guide_prompt for entry in entries_of(loads))
