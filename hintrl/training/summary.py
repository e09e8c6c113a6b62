"""What a run learnt, and where it is saved."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hintrl.rollouts.visit import Fate
from hintrl.support.estimates import ONE_SEED
from hintrl.support.storage import Path
from hintrl.training.diagnosis import diagnose
from hintrl.workdir.metrics import counts_flops, has_graded_rewards, last_accuracy, reward_in


@dataclass(frozen=True)
class Summary:
    """What `train` returns. Printed, it is the closing summary."""

    workdir: Path
    step: int
    total_steps: int
    best_step: int | None
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl
    stopped_by: int | None = None  # the signal that ended the run early
    totals: dict[str, float] = field(default_factory=dict, repr=False)  # true even if metrics.jsonl lost rows
    signal: int | None = field(default=None, repr=False)  # one that came, even too late to end the run early

    @property
    def accuracy(self) -> float | None:
        """The latest hint-free, held-out accuracy."""
        return last_accuracy(self.metrics)

    @property
    def diagnosis(self) -> list[str]:
        """The likely causes, if the held-out score has not improved."""
        return diagnose(self.metrics)

    def __str__(self) -> str:
        if not self.step:
            return "Stopped before the first step, so there is nothing to save."
        lines = [self._ending(), *self._losses(), *self._scores(), *self._rewards(), *self._counts()]
        if self.diagnosis and not self.stopped_by:
            lines += ["The held-out score did not improve:", *(f"- {finding}" for finding in self.diagnosis)]
        lines.append(f"Checkpoints, metrics.jsonl and transcripts are in {self.workdir}.")
        if self.stopped_by:
            lines.append("The same command resumes the run.")
        else:
            lines.append(f"For a Hugging Face model: hintrl export --workdir {self.workdir} --out DIR")
        return "\n".join(lines)

    def _ending(self) -> str:
        how = "Finished" if self.step == self.total_steps else "Budget spent"
        if self.stopped_by:
            how = "Stopped"
        seconds = self.totals.get("time/step", 0)
        tokens = self.totals.get("tokens/sampled", 0)
        flops = f", {self.totals.get('flops/total', 0):.3g} FLOPs" if counts_flops(self.metrics) else ""
        return f"{how} at step {self.step} of {self.total_steps}: {seconds:,.0f} s, {tokens:,} tokens sampled{flops}."

    def _losses(self) -> list[str]:
        losses = [row["eval/loss"] for row in self.metrics if "eval/loss" in row]
        return [f"Held-out loss: {losses[0]:.3f} -> {losses[-1]:.3f}."] if losses else []

    def _scores(self) -> list[str]:
        if self.accuracy is None:
            return [] if self._losses() else ["The last evaluation has no score."]
        scores = {row["step"]: row["eval/accuracy"] for row in self.metrics if "eval/accuracy" in row}
        best = f" (best {scores[self.best_step]:.3f}, at step {self.best_step})" if self.best_step in scores else ""
        when = "" if max(scores) == self.step else f" at step {max(scores)}"
        return [f"Hint-free, held-out accuracy: {scores[min(scores)]:.3f} -> {self.accuracy:.3f}{when}{best}."]

    def _rewards(self) -> list[str]:
        if not has_graded_rewards(self.metrics):
            return []
        means = list(filter(None, map(reward_in, self.metrics)))
        return [f"Hint-free, held-out reward: {means[0].mean:.3f} -> {means[-1].as_text()}{ONE_SEED}."]

    def _counts(self) -> Iterator[str]:
        total = defaultdict(int, self.totals)
        became = [f"{total['groups/rescued']:,} of those were rescued"]
        if total["collapsed/taught"]:
            taught = f"{total['collapsed/taught']:,} of those were taught by distillation"
            became = [taught, *became] if total["groups/rescued"] else [taught]
        collapsed = f"{total['groups/collapsed']:,} of {total['groups/problems']:,} groups collapsed"
        yield f"{collapsed}, and {' and '.join(became)}."
        fates = [total[f"collapsed/{fate}"] for fate in Fate]
        if total["groups/rescued"] and sum(fates) == total["groups/collapsed"]:  # every step counted them
            yield "Of the collapsed, {:,} stayed all wrong, {:,} became mixed and {:,} all right.".format(*fates)
        trained = f"{total['tokens/trained']:,} tokens were trained on."
        if total["teacher/calls"]:
            trained += f" The teacher wrote {total['teacher/tokens']:,} in {total['teacher/calls']:,} calls."
        yield trained
        if total["judge/calls"]:
            yield f"Of {total['judge/calls']:,} calls to the judge, {total['judge/failures']:,} gave no verdict."
        if total["tools/calls"]:
            yield (
                f"Of {total['tools/calls']:,} tool calls, {total['tools/malformed']:,} were malformed, "
                f"{total['tools/failed']:,} failed and {total['tools/timed_out']:,} timed out."
            )
        if total["hints/leaked"]:
            yield f"{total['hints/leaked']:,} of {total['hints/checked']:,} hints leaked the answer or the solution."
        if not total["groups/trained"] and (self.stopped_by or not self.diagnosis):
            yield "No group had a better and a worse rollout, so there was no gradient and nothing was learnt."
