"""What a run learnt, and where it is saved."""

from dataclasses import dataclass, field
from typing import Any

from hintrl.run.metrics import last_accuracy
from hintrl.support.storage import Path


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

    @property
    def accuracy(self) -> float | None:
        """The latest hint-free, held-out accuracy."""
        return last_accuracy(self.metrics)

    def __str__(self) -> str:
        if not self.step:
            return "Stopped before the first step, so there is nothing to save."
        scores = {row["step"]: row["eval/accuracy"] for row in self.metrics if "eval/accuracy" in row}
        problems, collapsed, rescued, tokens, seconds = (
            self.totals.get(key, 0)
            for key in ("groups/problems", "groups/collapsed", "groups/rescued", "tokens/sampled", "time/step")
        )
        state = (
            "Stopped at" if self.stopped_by else "Finished at" if self.step == self.total_steps else "Budget spent at"
        )
        lines = [f"{state} step {self.step} of {self.total_steps}: {seconds:,.0f} s, {tokens:,} tokens sampled."]
        if self.accuracy is None:
            lines.append("The last evaluation has no score.")
        else:
            best = f" (best {scores[self.best_step]:.3f}, at step {self.best_step})" if self.best_step in scores else ""
            lines.append(f"Hint-free, held-out accuracy: {scores[min(scores)]:.3f} -> {self.accuracy:.3f}{best}.")
        lines.append(f"{collapsed:,} of {problems:,} groups collapsed, and {rescued:,} of those were rescued.")
        trained, taught, calls, checked, leaked = (
            self.totals.get(key, 0)
            for key in ("tokens/trained", "teacher/tokens", "teacher/calls", "hints/checked", "hints/leaked")
        )
        lines.append(
            f"{trained:,} tokens were trained on."
            + (f" The teacher wrote {taught:,} in {calls:,} calls." if calls else "")
        )
        if leaked:
            lines.append(f"{leaked:,} of {checked:,} hints leaked the answer or the solution.")
        if not self.totals.get("groups/trained"):
            lines.append("No group had a better and a worse rollout, so there was no gradient and nothing was learnt.")
        lines.append(f"Checkpoints, metrics.jsonl and transcripts are in {self.workdir}.")
        if self.stopped_by:
            lines.append("The same command resumes the run.")
        else:
            lines.append(f"For a Hugging Face model: hintrl export --workdir {self.workdir} --out DIR")
        return "\n".join(lines)
