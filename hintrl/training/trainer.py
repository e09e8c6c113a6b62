"""The training loop. `Trainer.step` is one step, end to end."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
from ml_collections import ConfigDict

from hintrl.errors import HintRLError
from hintrl.keys import CheckpointSettings, settings_from
from hintrl.parallel.compiler_flags import flags_as_suspects
from hintrl.records import Group, Problem
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.statistics import record_visits
from hintrl.rollouts.visit import Visit
from hintrl.support.deadline import Stopped
from hintrl.support.logs import activity, log, progress_bar
from hintrl.support.tally import Mean, Tally
from hintrl.training.batches import Batcher
from hintrl.training.collector import Collected, Collector, record_step
from hintrl.training.diagnosis import Alerts, record_gradients, refuse_if_never_judged
from hintrl.training.optimizer import learning_rate_at
from hintrl.training.recorder import Recorder, throughput
from hintrl.training.rows import TrainedRows
from hintrl.training.scoring import score
from hintrl.training.signals import StopRequest, stop_on_signal
from hintrl.training.state import TrainState
from hintrl.training.summary import Summary
from hintrl.training.transcripts import Transcriber, transcribed
from hintrl.training.update import update_and_scores
from hintrl.training.validation import held_out_loss, held_out_scores
from hintrl.workdir.checkpoints import CheckpointWriter, Progress
from hintrl.workdir.files import Workdir
from hintrl.workdir.metrics import Budget, Metrics, counts_flops, measured, totals_after, with_total_flops
from hintrl.workdir.split import SplitJournal


@dataclass
class Trainer:
    """Runs the steps of one run, with their evaluations and checkpoints."""

    config: ConfigDict
    actor: Actor
    collector: Collector
    held_out: Mapping[str, Sequence[Problem]]
    evaluation_actor: Actor  # the actor's engine, with evaluation's settings
    batcher: Batcher
    state: TrainState
    workdir: Workdir
    check_lock: Callable[[], None]  # raises if another run has taken the workdir over
    recorder: Recorder
    split_journal: SplitJournal
    progress: Progress
    saved_at: float = field(default_factory=time.monotonic)
    last_failure: str = ""  # of a call to the teacher or the policy
    failed_teacher_steps: int = 0
    is_sampling: bool = False  # nothing has changed since the last step, so a failure may still save that
    has_learnt: bool = False  # whether an update since this start had rows, and a finite gradient

    @property
    def budget(self) -> Budget:
        return self.collector.budget

    def finished(self, *unrecorded: Mapping[str, float]) -> bool:
        totals = totals_after(self.progress.totals, unrecorded)
        return self.budget.share(self.progress.step, totals) >= 1

    def run(self) -> Summary:
        settings = settings_from(CheckpointSettings, self.config.checkpoint)
        with stop_on_signal() as stop, CheckpointWriter(self.workdir.checkpoints, settings) as writer:
            try:
                if self.progress.step == 0:
                    self._record({}, stop, evaluate=True)
                elif self._owes_evaluation():
                    self._evaluate_saved_step(stop)
                self._take_steps(stop, writer)
            except Stopped:
                log.info("Asked to stop: saving step %d.", self.progress.step)
            except Exception as error:
                if self.is_sampling and not isinstance(error, jax.errors.JaxRuntimeError):
                    self._save(writer)  # a method or a checker failed, and the last step is still whole
                raise
            self._save(writer)
        return Summary(
            workdir=self.workdir.path,
            step=self.progress.step,
            total_steps=self.budget.steps,
            best_step=self.progress.best_step,
            metrics=self.recorder.history,
            stopped_by=None if self.finished() and not self._owes_evaluation() else stop.signal_number,
            totals=self.progress.totals,
            signal=stop.signal_number,
        )

    def step(self, stop: StopRequest) -> Metrics:
        """The step's metrics. It samples, learns, and only then records progress, so sampling can be abandoned."""
        tally = Tally()
        started = time.perf_counter()
        with activity(f"Sampling step {self.progress.step + 1}"):
            collected = self.sample(stop, tally)
        sampled = time.perf_counter()

        learning_rate = self._learning_rate({**with_total_flops(tally.values()), "time/step": sampled - started})
        with activity(f"Learning from step {self.progress.step + 1}"):
            rows = self.learn(collected.groups, learning_rate, tally)
        learnt = time.perf_counter()

        record_gradients(collected.visits, rows, self.state.rule.loss, tally)
        self._note_progress(collected, tally)
        self._transcribe(collected, rows)
        metrics = {
            **with_total_flops(tally.values()),
            "optim/learning_rate": learning_rate,
            "time/sample": sampled - started,
            "time/update": learnt - sampled,
            "time/step": time.perf_counter() - started,
        }
        return {**metrics, **throughput(self.state.decoder, metrics)}

    def sample(self, stop: StopRequest, tally: Tally) -> Collected:
        teacher = self.actor.hint_service.called
        if teacher:
            teacher.keep_in(self.workdir.replies / f"{self.progress.step + 1:06}.jsonl")
        self._keep_verdicts(f"{self.progress.step + 1:06}")
        self.actor.sampler.use(self.state.weights, self.progress.step, tally)
        policy = self.state.rule.policy
        self.actor.scoring.score = functools.partial(score, policy, self.batcher.packer, self.state.weights)
        self.is_sampling = True
        collected = self.collector.collect(self.progress, on_chunk=stop.check)
        self.actor.sampler.release()
        record_visits(collected.visits, tally)
        refuse_if_never_judged(collected.visits, self.actor.grader)
        self._stop_if_teacher_fails(collected.visits, tally.values())
        self.is_sampling = False
        return collected

    def learn(self, groups: Sequence[Group], learning_rate: float, tally: Tally) -> TrainedRows:
        """Makes the step's updates, and returns the rows that went through them."""
        for name in ("tokens/trained", "groups/trained", "optim/skipped_updates", "optim/weight_change"):
            tally.add(name, 0)
        step = self.progress.step
        transcripts = self.config.transcripts
        keeps_scores = transcripts.by_token and _due(step + 1, transcripts.every_steps)
        updates = self.config.optim.updates_per_batch
        batches = self.batcher.prepare(self.state, groups, updates, learning_rate, tally, step)

        trained = {}
        # A batch whose groups were all skipped still steps: the optimiser's momentum moves the weights.
        for batch, rows in batches:
            self.state, metrics, table = update_and_scores(self.state, batch)
            self._note_update(jax.device_get(metrics), bool(batch.passes), tally)
            scores = jax.device_get(table) if keeps_scores else None
            for row in rows:
                row.scores = scores.at((row.group, row.place, slice(len(row.tokens)))) if scores else None
                trained[id(row.rollout)] = row
        return trained

    def _note_update(self, metrics: dict[str, Mean], had_passes: bool, tally: Tally) -> None:
        if not math.isfinite(metrics["optim/grad_norm"].total):
            self._refuse_first_update()
            self.progress.skipped_in_a_row += 1
            tally.add("optim/skipped_updates")
        elif had_passes:
            self.progress.skipped_in_a_row = 0
            self.has_learnt = True
        change = float(metrics.pop("optim/weight_change"))  # a step's is the sum of its updates'
        if math.isfinite(change):
            tally.add("optim/weight_change", change)
        else:
            tally.add("metrics/not_finite")
        for name, mean in metrics.items():
            tally.pool(name, mean)

    def _refuse_first_update(self) -> None:
        """On an accelerator, a first gradient that is not finite points to the compiler, and not to one odd batch."""
        suspects = flags_as_suspects(self.state.decoder.layout.platform)
        if suspects and not (self.has_learnt or self.progress.totals.get("tokens/trained")):
            raise HintRLError(f"The gradient of the run's first update is not finite, and was not applied. {suspects}")

    @activity("Evaluating")
    def evaluate(self, stop: StopRequest) -> Metrics:
        started = time.perf_counter()
        self.is_sampling = True
        self._keep_verdicts(f"{self.progress.step:06}-eval")
        metrics = held_out_scores(self.state, self.evaluation_actor, self.held_out, self.config.seed, stop.check)
        if self.config.data.supervised:
            metrics.update(held_out_loss(self.state, self.batcher.packer, self.actor, self.held_out))
            metrics.setdefault("eval/problems", sum(map(len, self.held_out.values())))
        self.is_sampling = False
        return {**metrics, "time/eval": time.perf_counter() - started}

    def _keep_verdicts(self, name: str) -> None:
        for judge in self.actor.grader.judges.values():
            judge.keep_replies(self.workdir.verdicts, name)

    def _learning_rate(self, spent_in_step: Metrics) -> float:
        step = self.progress.step + 1
        spent = totals_after(self.progress.totals, [spent_in_step])
        return learning_rate_at(self.config.optim, step, self.budget.total_steps(step, spent))

    def _note_progress(self, collected: Collected, tally: Tally) -> None:
        progress = self.progress
        visits = collected.visits
        record_step(progress, collected, int(tally.values().get("tokens/sampled", 0)))
        self.split_journal.add(progress.step, (visit.problem for visit in visits if visit.attempts))
        if progress.solved:
            tally.average("problems/never_solved", 1 - sum(progress.solved.values()) / len(progress.solved))
        failures = [reply.failure for visit in visits for reply in visit.failures.values()]
        self.last_failure = failures[0] if failures else ""

    def _transcribe(self, collected: Collected, rows: TrainedRows) -> None:
        settings = self.config.transcripts
        if not _due(self.progress.step, settings.every_steps):
            return
        transcriber = Transcriber(self.actor.prompter, self.state.rule.loss, rows, settings.by_token)
        transcriber.write(self.workdir.transcripts, self.progress.step, transcribed(collected.visits, settings))

    def _record(self, metrics: Metrics, stop: StopRequest, evaluate: bool) -> Metrics:
        """The step's row. It is written even if its evaluation is abandoned, since the step itself will be saved."""
        metrics = {**metrics, "tokens/sampled_so_far": self.progress.tokens_sampled}
        try:
            if evaluate:
                metrics.update(self.evaluate(stop))
        finally:
            self.progress.totals = totals_after(self.progress.totals, [metrics])
            if counts_flops(self.recorder.history[:2]):
                metrics["flops/so_far"] = self.progress.totals["flops/total"]
            row = self.recorder.add(self.progress.step, metrics)
        return row

    def _owes_evaluation(self) -> bool:
        """Whether the last step was recorded without an evaluation that was due."""
        row = self.recorder.history[-1] if self.recorder.history else {}
        is_due = _due(self.progress.step, self.config.eval.every_steps) or self.finished()
        return is_due and row.get("step") == self.progress.step and "eval/problems" not in row

    def _evaluate_saved_step(self, stop: StopRequest) -> None:
        metrics = self.evaluate(stop)
        self.progress.totals = totals_after(self.progress.totals, [metrics])
        self.recorder.add_to_last(metrics)

    def _take_steps(self, stop: StopRequest, writer: CheckpointWriter) -> None:
        progress = self.progress
        alerts = Alerts()
        if self.recorder.history and self.recorder.history[-1]["step"] == progress.step:
            self._note_if_best(self.recorder.history[-1])  # its checkpoint may have been saved before its evaluation
        with progress_bar("train", self.budget.steps, "step", progress.step) as bar:
            while not self.finished():
                stop.check()
                self.check_lock()
                with self._profiler():
                    metrics = self.step(stop)
                evaluate = _due(progress.step, self.config.eval.every_steps) or self.finished(metrics)
                row = self._record(metrics, stop, evaluate)

                bar.total = self.budget.total_steps(progress.step, progress.totals)
                alerts.review(self.recorder.history, bar.total, self.last_failure)
                self._stop_if_gradients_fail(writer)
                is_best = self._note_if_best(row)
                if is_best or self._checkpoint_is_due():
                    self._save(writer)
                bar.set_postfix(_headline(row), refresh=False)
                bar.update()

    def _profiler(self) -> AbstractContextManager[Any]:
        if self.progress.step + 1 == self.config.profile_step:
            return jax.profiler.trace(str(self.workdir.path / "profile"))
        return nullcontext()

    def _stop_if_gradients_fail(self, writer: CheckpointWriter) -> None:
        count = self.progress.skipped_in_a_row
        if count >= self.config.optim.max_skipped_updates:
            writer.wait()
            suspects = flags_as_suspects(self.state.decoder.layout.platform)
            raise HintRLError(
                f"The gradient was not finite in {count} updates in a row, up to step {self.progress.step}. "
                f"None of them was applied. {writer.describe_last()} {suspects}".strip()
            )

    def _stop_if_teacher_fails(self, visits: Sequence[Visit], counts: Mapping[str, float]) -> None:
        """Refuses a step in which every call failed, since its update would learn from the method's fallback alone."""
        calls = counts.get("teacher/calls", 0)
        if not calls:
            return
        self.failed_teacher_steps = self.failed_teacher_steps + 1 if counts["teacher/failures"] == calls else 0
        failures = [reply for visit in visits for reply in visit.failures.values()]
        is_down = any(reply.unreachable for reply in failures)
        allowed = 0 if is_down else self.config.teacher.max_failed_steps - 1
        if self.failed_teacher_steps <= allowed:
            return
        if self.actor.hint_service.called:
            self.actor.hint_service.called.forget()  # or a resume would be given the same failures
        by_chance = "" if is_down else " If its replies failed by chance, raise teacher.max_failed_steps to go on."
        raise HintRLError(
            f"Every call to the teacher failed in step {self.progress.step + 1} ({calls:.0f} calls; "
            f"{failures[0].failure}). That step was not trained, and the same command resumes before it.{by_chance}"
        )

    @activity("Saving a checkpoint")
    def _save(self, writer: CheckpointWriter) -> None:
        self.check_lock()
        self.recorder.journal.flush()  # a checkpoint must never be ahead of its metrics
        self.split_journal.flush()
        writer.save(self.state.checkpoint_items(), self.progress)
        self.saved_at = time.monotonic()

    def _note_if_best(self, row: Mapping[str, float]) -> bool:
        """Whether this step is to be kept as the best so far."""
        accuracy = row.get("eval/accuracy", -1)
        if not self.config.checkpoint.keep_best or accuracy <= self.progress.best_accuracy:
            return False
        self.progress.best_step = self.progress.step
        self.progress.best_accuracy = accuracy
        return True

    def _checkpoint_is_due(self) -> bool:
        settings = self.config.checkpoint
        minutes_unsaved = (time.monotonic() - self.saved_at) / 60
        if 0 < settings.every_minutes <= minutes_unsaved:
            return True
        return _due(self.progress.step, settings.every_steps) or _due(self.progress.step, settings.keep_every_steps)


def _headline(row: Mapping[str, float]) -> dict[str, Any]:
    counts = {"collapsed": row["groups/collapsed"], "rescued": row["groups/rescued"]}
    reward = measured(row).get("reward/unhinted")
    return counts if reward is None else {"reward": f"{reward:.2f}", **counts}


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
