"""The training loop. `Trainer.step` is one step, end to end."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from hintrl.data import order
from hintrl.errors import HintRLError
from hintrl.learning.learner import Learner
from hintrl.logs import log, progress_bar
from hintrl.methods.interface import Method
from hintrl.records import Problem
from hintrl.rl.optimizer import learning_rate_at
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.episode import Episode
from hintrl.rollouts.statistics import record_episodes, record_evaluation
from hintrl.run.alerts import Alerts, refuse_if_never_judged
from hintrl.run.checkpoints import CheckpointSettings, CheckpointWriter, Progress
from hintrl.run.signals import Stopped, StopRequest, stop_on_signal
from hintrl.run.summary import Summary
from hintrl.run.transcripts import TranscriptSettings, write_transcripts
from hintrl.run.workdir import Workdir
from hintrl.tally import Tally

ALWAYS_LOGGED = (
    "loss",
    "reward/unhinted",
    "reward/trained",
    "groups/collapsed",
    "groups/rescued",
    "aapo/affinity",
    "tokens/sampled",
    "time/step",
)


@dataclass(frozen=True)
class Schedule:
    seed: int
    steps: int
    problems_per_step: int
    updates_per_batch: int
    learning_rate: float
    warmup_fraction: float
    max_skipped_updates: int
    eval_every_steps: int
    checkpoint: CheckpointSettings
    transcripts: TranscriptSettings


@dataclass
class Trainer:
    schedule: Schedule
    method: Method
    options: Mapping[str, Any]
    problems: Sequence[Problem]
    held_out: Mapping[str, Sequence[Problem]]
    actor: Actor
    examiner: Actor  # the same sampler, with evaluation's settings
    learner: Learner
    workdir: Workdir
    progress: Progress

    def run(self) -> Summary:
        schedule, progress = self.schedule, self.progress
        with stop_on_signal() as stop, CheckpointWriter(self.workdir.checkpoints, schedule.checkpoint) as writer:
            if progress.step == 0:
                self._log_step(self.evaluate())
            try:
                self._take_steps(stop, writer)
            except Stopped:
                log.info("Asked to stop: saving step %d.", progress.step)
            writer.save(self.learner.state, progress)
        stopped_by = stop.signal_number if progress.step < schedule.steps else None
        metrics = self.workdir.read_metrics()
        return Summary(self.workdir.path, progress.step, schedule.steps, progress.best_step, metrics, stopped_by)

    def step(self, stop: StopRequest) -> dict[str, float]:
        """Sample, learn, and only then record progress: a step abandoned while sampling has changed nothing."""
        schedule, progress, tally = self.schedule, self.progress, Tally()
        step, started = progress.step + 1, time.perf_counter()

        problems = order.take(self.problems, schedule.seed, progress.problems_drawn, schedule.problems_per_step)
        episodes = self._episodes(problems, step)
        self.actor.use(self.learner.state.params)
        self.actor.run(self.method, episodes, on_chunk=stop.check)
        self.actor.release()
        record_episodes(episodes, tally)
        refuse_if_never_judged(episodes)
        sampled = time.perf_counter()

        groups = [group for episode in episodes for group in episode.groups if group.rollouts]
        learning_rate = learning_rate_at(step, schedule.steps, schedule.learning_rate, schedule.warmup_fraction)
        self.learner.learn(groups, learning_rate, schedule.updates_per_batch, tally)
        learnt = time.perf_counter()

        progress.step, progress.problems_drawn = step, progress.problems_drawn + len(episodes)
        progress.skipped_in_a_row = self.learner.skipped_in_a_row
        self._remember(episodes)
        if _due(step, schedule.transcripts.every_steps):
            prompter = self.actor.services.prompter
            write_transcripts(self.workdir.transcripts, step, episodes, prompter, schedule.transcripts.problems)
        times = {
            "time/sample": sampled - started,
            "time/update": learnt - sampled,
            "time/step": time.perf_counter() - started,
        }
        return {**tally.values(), "optim/learning_rate": learning_rate, **times}

    def evaluate(self) -> dict[str, float]:
        started, tally = time.perf_counter(), Tally()
        self.examiner.use(self.learner.state.params)
        for name, problems in self.held_out.items():
            groups = self.examiner.attempt(problems, self.schedule.seed)
            record_evaluation(groups, tally, name if len(self.held_out) > 1 else "")
        self.examiner.release()
        return {**tally.values(), "time/eval": time.perf_counter() - started}

    def _take_steps(self, stop: StopRequest, writer: CheckpointWriter) -> None:
        schedule, progress, alerts = self.schedule, self.progress, Alerts()
        with progress_bar("train", schedule.steps, "step", progress.step) as bar:
            while progress.step < schedule.steps:
                stop.check()
                metrics = self.step(stop)
                if _due(progress.step, schedule.eval_every_steps) or progress.step == schedule.steps:
                    metrics.update(self.evaluate())
                row = self._log_step(metrics)
                alerts.review(row)
                if progress.skipped_in_a_row >= schedule.max_skipped_updates:
                    writer.wait()
                    raise HintRLError(
                        f"The gradient was not finite in {progress.skipped_in_a_row} updates in a row, up to step "
                        f"{progress.step}. None of them was applied. {writer.describe_last()}"
                    )
                if self._wants_checkpoint(row):
                    writer.save(self.learner.state, progress)
                shown = {"reward": f"{row['reward/unhinted']:.2f}", "collapsed": row["groups/collapsed"]}
                bar.set_postfix({**shown, "rescued": row["groups/rescued"]}, refresh=False)
                bar.update()

    def _episodes(self, problems: Sequence[Problem], step: int) -> list[Episode]:
        episodes, seen = [], Counter[str]()
        for problem in problems:
            seen[problem.id] += 1  # a step that spans two epochs may hold a problem twice
            episode = self.actor.episode(problem, self.schedule.seed, step, seen[problem.id])
            context = episode.context
            context.step, context.total_steps, context.problems = step, self.schedule.steps, self.problems
            context.options = SimpleNamespace(**self.options)
            context.memory = json.loads(json.dumps(self.progress.memory.get(problem.id, {})))
            episodes.append(episode)
        return episodes

    def _remember(self, episodes: Sequence[Episode]) -> None:
        """Memory always passes through JSON, so that a resumed run sees just what an unbroken one does."""
        for episode in episodes:
            try:
                memory = json.loads(json.dumps(episode.context.memory))
            except (TypeError, ValueError) as error:
                raise HintRLError(f"context.memory is checkpointed as JSON, but {error}.") from error
            self.progress.memory.pop(episode.problem.id, None)
            if memory:
                self.progress.memory[episode.problem.id] = memory

    def _log_step(self, metrics: Mapping[str, float]) -> dict[str, float]:
        row = {"step": self.progress.step, **dict(sorted({**dict.fromkeys(ALWAYS_LOGGED, 0), **metrics}.items()))}
        self.workdir.add_metrics(row)
        if "eval/accuracy" in row:
            log.info(
                "step %d: hint-free accuracy %.3f on %d problems",
                row["step"],
                row["eval/accuracy"],
                row["eval/problems"],
            )
        return row

    def _wants_checkpoint(self, row: Mapping[str, float]) -> bool:
        settings, progress = self.schedule.checkpoint, self.progress
        if settings.keep_best and row.get("eval/accuracy", -1) > progress.best_accuracy:
            progress.best_step, progress.best_accuracy = progress.step, row["eval/accuracy"]
            return True
        return _due(progress.step, settings.every_steps) or _due(progress.step, settings.keep_every_steps)


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
