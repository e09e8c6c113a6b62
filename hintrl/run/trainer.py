"""The training loop. `Trainer.step` is one step, end to end."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import jax

from hintrl.errors import HintRLError
from hintrl.learning.batches import Batcher
from hintrl.learning.optimizer import LearningRate
from hintrl.learning.update import TrainState, update
from hintrl.records import Group, Problem
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.statistics import evaluation_metrics, record_episodes
from hintrl.run.alerts import Alerts, refuse_if_never_judged
from hintrl.run.budget import Budget
from hintrl.run.checkpoints import CheckpointSettings, CheckpointWriter, Progress
from hintrl.run.collector import Collector, record_step
from hintrl.run.metrics import Metrics, totals_after
from hintrl.run.recorder import Recorder, throughput
from hintrl.run.signals import Stopped, StopRequest, stop_on_signal
from hintrl.run.summary import Summary
from hintrl.run.transcripts import TranscriptSettings, write_transcripts
from hintrl.run.workdir import Workdir
from hintrl.support.logs import log, progress_bar
from hintrl.support.tally import Tally


@dataclass(frozen=True)
class Schedule:
    seed: int
    budget: Budget
    profile_step: int
    updates_per_batch: int
    learning_rate: LearningRate
    max_skipped_updates: int
    max_failed_teacher_steps: int
    eval_every_steps: int
    checkpoint: CheckpointSettings
    transcripts: TranscriptSettings


@dataclass
class Trainer:
    schedule: Schedule
    actor: Actor
    collector: Collector
    held_out: Mapping[str, Sequence[Problem]]
    examiner: Actor  # the actor's engine, with evaluation's settings
    batcher: Batcher
    state: TrainState
    workdir: Workdir
    check_lock: Callable[[], None]  # raises if another run has taken the workdir over
    recorder: Recorder
    progress: Progress
    saved_at: float = field(default_factory=time.monotonic)
    last_failure: str = ""  # of a call to the teacher or the policy
    failed_teacher_steps: int = 0
    sampling: bool = False

    def finished(self, *unrecorded: Mapping[str, float]) -> bool:
        return self.schedule.budget.share(self.progress.step, totals_after(self.progress.totals, unrecorded)) >= 1

    def run(self) -> Summary:
        schedule, progress = self.schedule, self.progress
        with stop_on_signal() as stop, CheckpointWriter(self.workdir.checkpoints, schedule.checkpoint) as writer:
            try:
                if progress.step == 0:
                    self._record({}, evaluate=True)
                self._take_steps(stop, writer)
            except Stopped:
                log.info("Asked to stop: saving step %d.", progress.step)
            except Exception as error:
                if self.sampling and not isinstance(error, jax.errors.JaxRuntimeError):
                    self._save(writer)  # a method or a checker failed, and the last step is still whole
                raise
            self._save(writer)
        ending = self.recorder.history, None if self.finished() else stop.signal_number, progress.totals
        return Summary(self.workdir.path, progress.step, schedule.budget.steps, progress.best_step, *ending)

    def step(self, stop: StopRequest) -> dict[str, float]:
        """Sample, learn, and only then record progress: a step abandoned while sampling has changed nothing."""
        schedule, progress, actor, tally = self.schedule, self.progress, self.actor, Tally()
        step, started = progress.step + 1, time.perf_counter()

        if teacher := actor.tutoring.called:
            teacher.keep_in(self.workdir.replies / f"{step:06}.jsonl")
        actor.sampler.use(self.state.weights, progress.step, tally)
        self.sampling = True
        collected = self.collector.collect(progress, on_chunk=stop.check)
        actor.sampler.release()
        episodes = collected.episodes
        record_episodes(episodes, tally)
        refuse_if_never_judged(episodes)
        sampled, self.sampling = time.perf_counter(), False

        groups = [group for episode in episodes for group in episode.groups if group.rollouts]
        spent = totals_after(progress.totals, [{**tally.values(), "time/step": sampled - started}])
        learning_rate = schedule.learning_rate.at(step, schedule.budget.total_steps(step, spent))
        self.learn(groups, learning_rate, tally)
        learnt = time.perf_counter()

        record_step(progress, collected, int(tally.values().get("tokens/sampled", 0)))
        if progress.solved:
            tally.average("problems/never_solved", 1 - sum(progress.solved.values()) / len(progress.solved))
        self.last_failure = next((reply.failure for e in episodes for reply in e.failures.values()), "")
        if _due(step, schedule.transcripts.every_steps):
            prompter = actor.prompter
            write_transcripts(self.workdir.transcripts, step, episodes, prompter, schedule.transcripts.problems)
        times = {
            "time/sample": sampled - started,
            "time/update": learnt - sampled,
            "time/step": time.perf_counter() - started,
        }
        metrics = {**tally.values(), "optim/learning_rate": learning_rate, **times}
        return {**metrics, **throughput(self.state.rule.policy.model, metrics)}

    def learn(self, groups: Sequence[Group], learning_rate: float, tally: Tally) -> None:
        for name in ("tokens/trained", "groups/trained", "optim/skipped_updates"):
            tally.add(name, 0)
        updates = self.schedule.updates_per_batch
        batches = self.batcher.batches(self.state, groups, updates, learning_rate, tally, self.progress.step)
        # A batch whose groups were all skipped still steps: the optimiser's momentum moves the weights.
        for batch in batches:
            self.state, metrics = update(self.state, batch)
            metrics = jax.device_get(metrics)
            if not math.isfinite(metrics["optim/grad_norm"].total):
                self.progress.skipped_in_a_row += 1
                tally.add("optim/skipped_updates")
            elif batch.passes:
                self.progress.skipped_in_a_row = 0
            for name, (total, count) in metrics.items():
                tally.average(name, total / max(count, 1), int(count))

    def evaluate(self) -> dict[str, float]:
        started, self.sampling = time.perf_counter(), True
        self.examiner.sampler.use(self.state.weights)
        sets = {name: self.examiner.attempt(problems, self.schedule.seed) for name, problems in self.held_out.items()}
        self.examiner.sampler.release()
        self.sampling = False
        return {**evaluation_metrics(sets), "time/eval": time.perf_counter() - started}

    def _record(self, metrics: Metrics, evaluate: bool) -> Metrics:
        """The step's row is written even if its evaluation is abandoned, since the step itself will be saved."""
        try:
            metrics = {**metrics, **(self.evaluate() if evaluate else {})}
        finally:
            self.progress.totals = totals_after(self.progress.totals, [metrics])
            row = self.recorder.add(
                self.progress.step, {**metrics, "tokens/sampled_so_far": self.progress.tokens_sampled}
            )
        return row

    def _take_steps(self, stop: StopRequest, writer: CheckpointWriter) -> None:
        schedule, progress, alerts = self.schedule, self.progress, Alerts()
        with progress_bar("train", schedule.budget.steps, "step", progress.step) as bar:
            while not self.finished():
                stop.check()
                self.check_lock()
                profiled = progress.step + 1 == schedule.profile_step
                with jax.profiler.trace(str(self.workdir.path / "profile")) if profiled else nullcontext():
                    metrics = self.step(stop)
                row = self._record(metrics, _due(progress.step, schedule.eval_every_steps) or self.finished(metrics))
                bar.total = schedule.budget.total_steps(progress.step, progress.totals)
                alerts.review(self.recorder.history, bar.total, self.last_failure)
                self._stop_if_gradients_fail(writer)
                if self._wants_checkpoint(row):
                    self._save(writer)
                self._stop_if_teacher_fails(row, writer)
                shown = {"reward": f"{row['reward/unhinted']:.2f}", "collapsed": row["groups/collapsed"]}
                bar.set_postfix({**shown, "rescued": row["groups/rescued"]}, refresh=False)
                bar.update()

    def _stop_if_gradients_fail(self, writer: CheckpointWriter) -> None:
        if (count := self.progress.skipped_in_a_row) >= self.schedule.max_skipped_updates:
            writer.wait()
            raise HintRLError(
                f"The gradient was not finite in {count} updates in a row, up to step {self.progress.step}. "
                f"None of them was applied. {writer.describe_last()}"
            )

    def _stop_if_teacher_fails(self, row: Mapping[str, float], writer: CheckpointWriter) -> None:
        if calls := row.get("teacher/calls"):
            self.failed_teacher_steps = self.failed_teacher_steps + 1 if row["teacher/failures"] == calls else 0
        if self.failed_teacher_steps >= self.schedule.max_failed_teacher_steps and not self.finished():
            self._save(writer)
            raise HintRLError(
                f"Every call to the teacher failed for {self.failed_teacher_steps} steps ({self.last_failure}). "
                f"Step {self.progress.step} is saved, and the same command resumes."
            )

    def _save(self, writer: CheckpointWriter) -> None:
        self.check_lock()
        self.recorder.journal.flush()  # a checkpoint must never be ahead of its metrics
        writer.save(self.state, self.progress)
        self.saved_at = time.monotonic()

    def _wants_checkpoint(self, row: Mapping[str, float]) -> bool:
        settings, progress = self.schedule.checkpoint, self.progress
        if settings.keep_best and row.get("eval/accuracy", -1) > progress.best_accuracy:
            progress.best_step, progress.best_accuracy = progress.step, row["eval/accuracy"]
            return True
        if 0 < settings.every_minutes <= (time.monotonic() - self.saved_at) / 60:
            return True
        return _due(progress.step, settings.every_steps) or _due(progress.step, settings.keep_every_steps)


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
