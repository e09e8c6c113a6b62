"""Warnings about a run that goes on, but not as its owner would want, and the faults that end one."""

from collections.abc import Iterator, Sequence

from hintrl.errors import HintRLError
from hintrl.interface.visit import Visit
from hintrl.run.diagnosis import only_under_hints, unused_retries
from hintrl.run.metrics import Metrics
from hintrl.support.logs import log

REPEAT_STEPS = 50
NEARLY_ALL = 0.9
ILLUSION_STEPS = 100  # hints take some time to show in the unhinted reward
RECENT_STEPS = 10


class Alerts:
    """Each kind of warning is repeated at most once in REPEAT_STEPS. The metrics count every case."""

    def __init__(self) -> None:
        self._last_said: dict[str, int] = {}

    def review(self, history: Sequence[Metrics], total_steps: int, failure: str = "") -> None:
        """`failure` is why the step's last failed call failed."""
        row = history[-1]
        step = int(row["step"])
        findings = [*_findings(row, failure), *_findings_of_the_task(row), *_findings_over_time(history, total_steps)]
        for kind, message in findings:
            if step - self._last_said.get(kind, -REPEAT_STEPS) >= REPEAT_STEPS:
                self._last_said[kind] = step
                log.warning("step %d: %s", step, message)


def refuse_if_never_judged(visits: Sequence[Visit]) -> None:
    """A checker that fails on a whole step is broken, and the run would learn nothing."""
    rollouts = [rollout for visit in visits for group in visit.sampled for rollout in group.rollouts]
    if rollouts and not any(rollout.judged for rollout in rollouts):
        raise HintRLError(f"The checker failed on every rollout of a step: {rollouts[0].verdict.detail}")


def _findings(row: Metrics, failure: str) -> Iterator[tuple[str, str]]:
    if (share := row.get("outcome/cut_off", 0)) >= NEARLY_ALL:
        yield "cut off", f"{share:.0%} of the rollouts were cut off, and count as wrong. Raise rollout.max_new_tokens."
    if (share := row.get("outcome/no_answer", 0)) >= NEARLY_ALL:
        yield "no answer", f"{share:.0%} of the rollouts gave no answer. Check prompt.instruction and reward.extract."
    if share := row.get("outcome/checker_error", 0):
        yield "checker", f"the checker failed on {share:.1%} of the rollouts, which were left out. Transcripts say why."
    if share := row.get("outcome/timed_out", 0):
        yield "timeout", f"the checker timed out on {share:.1%} of the rollouts, which count as wrong."
    if count := row.get("hints/too_long", 0):
        yield "long hints", f"{count:.0f} hint(s) were skipped, because the prompt would pass prompt.max_tokens."
    if count := row.get("hints/dropped", 0):
        yield "leaks", f"{count:.0f} hint(s) were dropped as leaks. Transcripts say why; leaks.drop=False keeps them."
    if count := row.get("hints/leak_check_failed", 0):
        yield "leak check", f"the leak check did not finish on {count:.0f} hint(s), which count as leaks."
    for source, name in (("teacher", "the teacher"), ("ask", "the policy")):
        if count := row.get(f"{source}/failures", 0):
            yield source, f"{count:.0f} of {row[f'{source}/calls']:.0f} calls to {name} failed ({failure})."
    if count := row.get("writer/too_long", 0):
        yield "writer", f"{count:.0f} Write request(s) got no replies: the message passes teacher.max_prompt_tokens."
    if 0 in (row.get("method/parse_rate"), row.get("method/usable_rate")):
        yield "parse", "no hint could be used: none parsed, or all leaked or were too long. Transcripts show them."
    if count := row.get("optim/skipped_updates", 0):
        yield "gradient", f"{count:.0f} update(s) were skipped, because the gradient was not finite."
    problems = row.get("groups/problems")
    if problems == row["groups/collapsed"] and not row["groups/rescued"] and not row.get("groups/trained"):
        yield "collapse", f"every group collapsed ({problems:.0f} problems), so there was nothing to train on."


def _findings_of_the_task(row: Metrics) -> Iterator[tuple[str, str]]:
    calls = row.get("tools/calls", 0)
    unanswered = row.get("tools/failed", 0) + row.get("tools/malformed", 0)
    if calls and unanswered >= NEARLY_ALL * calls:
        yield "tools", f"{unanswered:.0f} of {calls:.0f} tool calls failed or were malformed. Transcripts show them."
    if count := row.get("tools/timed_out", 0):
        yield "slow tools", f"{count:.0f} of {calls:.0f} tool calls took longer than task.tool_seconds."
    if count := row.get("problems/set_aside", 0):
        yield "generated", f"{count:.0f} generated problem(s) were unusable or too long, and others were drawn."


def _findings_over_time(history: Sequence[Metrics], total_steps: int) -> Iterator[tuple[str, str]]:
    recent = [row for row in history[-RECENT_STEPS:] if row["step"]]
    for finding in unused_retries(recent):
        yield "all right", f"in the last {len(recent)} step(s), {finding}"
    patience = min(ILLUSION_STEPS, max(total_steps // 2, 10))
    if len(history) > patience and "eval/accuracy" in history[-1]:
        for finding in only_under_hints(history):
            yield "illusion", finding
