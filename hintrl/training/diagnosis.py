"""Why a run is not learning: warnings while it trains, and likely causes at its end. Each cites a measurement."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.rl.spec import LossSpec
from hintrl.rollouts.visit import Fate, Visit
from hintrl.support.logs import log
from hintrl.support.tally import Tally
from hintrl.training.rows import Row, TrainedRows
from hintrl.workdir import migrations
from hintrl.workdir.metrics import Metrics, measured

REPEAT_STEPS = 50
NEARLY_ALL = 0.9
ILLUSION_STEPS = 100  # hints take some time to show in the unhinted reward
RECENT_STEPS = 10
LEAST_GAIN = 0.02  # in accuracy, or as a share of the held-out loss
CLIMB = 0.1  # in reward
FEW_PROBLEMS = 0.05  # the share with a gradient, below which that is the cause
LITTLE_CHANGE = 0.003  # of the weights' norm, over a whole run
FEWEST_COLLAPSED = 16  # groups, to judge their retries by
CURES = "hint_joined and hint_distil learn from such hints"


class Alerts:
    """Warns of a run that goes on, but not as its owner would want.

    Each kind of warning is repeated at most once in REPEAT_STEPS. The metrics count every case.
    """

    def __init__(self) -> None:
        self._last_said: dict[str, int] = {}

    def review(self, history: Sequence[Metrics], total_steps: int, failure: str = "") -> None:
        """Warns of what the newest row shows. `failure` is why the step's last failed call failed."""
        row = history[-1]
        step = int(row["step"])
        findings = [*_findings(row, failure), *_findings_of_the_task(row), *_findings_over_time(history, total_steps)]
        for kind, message in findings:
            if step - self._last_said.get(kind, -REPEAT_STEPS) >= REPEAT_STEPS:
                self._last_said[kind] = step
                log.warning("step %d: %s", step, message)


def refuse_if_never_judged(visits: Sequence[Visit], grader: Grader) -> None:
    """A checker that fails on a whole step is broken, and the run would learn nothing."""
    rollouts = [rollout for visit in visits for group in visit.sampled for rollout in group.rollouts]
    if rollouts and not any(rollout.judged for rollout in rollouts):
        for judge in grader.judges.values():
            if judge.stored:
                judge.stored.forget()  # or a resume would be given the same failures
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
    if count := row.get("branches/dropped", 0):
        yield "branches", f"{count:.0f} branch(es) were dropped: a replay from the same seed gave other results."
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


def diagnose(history: Sequence[Metrics]) -> list[str]:
    """The likely causes if the held-out score has not improved, and otherwise nothing."""
    steps = [row for row in history if row["step"]]
    if not steps or not _has_stalled(history):
        return []
    findings = [*_no_gradient(steps), *unused_retries(steps), *_small_change(steps), *only_under_hints(history)]
    findings += _cut_off(history)
    return findings or ["none of the usual causes was measured, so the run may just be too short. Read a transcript."]


def unused_retries(steps: Sequence[Metrics]) -> Iterator[str]:
    """HINT's blind spot: where a hint always works, its rollouts all have one reward, and so no advantage."""
    collapsed = _total("groups/collapsed", steps)
    unused = _total("collapsed/all_right_unused", steps)
    problems = _total("groups/problems", steps)
    if collapsed >= FEWEST_COLLAPSED and collapsed > problems / 2 and unused > collapsed / 2:
        yield (
            f"{collapsed:,.0f} of {problems:,.0f} groups collapsed, and the retries of {unused:,.0f} were all correct. "
            f"Those count as rescued, but no rollout in them has an advantage, so they teach nothing. {CURES}."
        )


def only_under_hints(history: Sequence[Metrics]) -> Iterator[str]:
    """The illusion of high rewards (HINT, arXiv 2510.09388). It compares the first and last tenth of the steps."""
    steps = [row for row in history if row["step"]]
    scores = _values("eval/accuracy", history)
    climb = _rise("reward/trained", steps)
    shares_hinted = _values("hints/share", steps)
    had_no_hints = bool(shares_hinted) and not any(shares_hinted)
    if len(scores) < 2 or climb is None or climb < CLIMB or had_no_hints or scores[-1] - scores[0] >= LEAST_GAIN:
        return
    advice = "The model may be learning to use hints, not to do without them."
    unhinted_rise = _rise("reward/unhinted", steps)
    if unhinted_rise is None:
        yield f"reward/trained rose by {climb:.2f} under hints, while eval/accuracy did not rise. {advice}"
    elif unhinted_rise < LEAST_GAIN:
        yield (
            f"the illusion of high rewards: reward/trained rose by {climb:.2f}, while neither reward/unhinted nor "
            f"eval/accuracy did. {advice}"
        )


def _has_stalled(history: Sequence[Metrics]) -> bool:
    """Whether the held-out score has not improved.

    False where too little was evaluated, or nothing was left to gain.
    """
    losses = _values("eval/loss", history)
    scores = _values("eval/accuracy", history)
    if len(losses) > 1 and losses[-1] < (1 - LEAST_GAIN) * losses[0]:
        return False
    if len(scores) < 2:
        return len(losses) > 1
    one_problem = 1 / max(_values("eval/problems", history), default=1 / LEAST_GAIN)
    noise = max(LEAST_GAIN, one_problem)
    return scores[-1] <= scores[0] + noise and min(scores[0], scores[-1]) < 1 - LEAST_GAIN


def _no_gradient(steps: Sequence[Metrics]) -> Iterator[str]:
    problems = _total("groups/problems", steps)
    learnt_from = sum(map(migrations.problems_learnt_from, steps))
    if learnt_from >= FEW_PROBLEMS * problems:
        return
    finding = f"only {learnt_from:,.0f} of {problems:,.0f} problems gave a gradient."
    if not learnt_from:
        finding = f"no gradient, so nothing was learnt: none of {problems:,.0f} problems gave one."
    all_wrong = _total("collapsed/all_wrong", steps)
    if all_wrong > problems / 2:
        finding += f" {all_wrong:,.0f} had no correct rollout. `hintrl probe` says whether hints would help."
    yield finding


def _small_change(steps: Sequence[Metrics]) -> Iterator[str]:
    """The sum of the updates' sizes is the furthest that the weights can have moved."""
    changes = _values("optim/weight_change", steps)
    had_gradient = any(_values("optim/grad_norm", steps))
    if had_gradient and len(changes) == len(steps) and sum(changes) < LITTLE_CHANGE:
        yield (
            f"the weights hardly moved: the middle layer's by at most {sum(changes):.1e} of their norm. "
            "Raise optim.learning_rate, or take more steps."
        )


def _cut_off(history: Sequence[Metrics]) -> Iterator[str]:
    in_training = _values("outcome/cut_off", history[-_span(history) :])
    in_evaluation = _values("eval/cut_off", history)[-1:]
    if in_training and fmean(in_training) >= 0.5:
        share = fmean(in_training)
        yield f"{share:.0%} of the last steps' rollouts were cut off, and count as wrong. Raise rollout.max_new_tokens."
    elif in_evaluation and in_evaluation[0] >= 0.5:
        yield f"{in_evaluation[0]:.0%} of the last evaluation's responses were cut off. Raise eval.max_new_tokens."


def _values(name: str, rows: Sequence[Metrics]) -> list[float]:
    return [row[name] for row in map(measured, rows) if name in row]


def _total(name: str, rows: Sequence[Metrics]) -> float:
    return sum(row.get(name, 0) for row in rows)


def _span(rows: Sequence[Metrics]) -> int:
    return max(len(rows) // 10, 3)


def _rise(name: str, steps: Sequence[Metrics]) -> float | None:
    """A metric's rise from the first tenth of the steps to the last, or None unless both measured it."""
    early = _values(name, steps[: _span(steps)])
    late = _values(name, steps[-_span(steps) :])
    return fmean(late) - fmean(early) if early and late else None


def record_gradients(visits: Sequence[Visit], trained: TrainedRows, loss: LossSpec, tally: Tally) -> None:
    """Counts the problems that gave a gradient, and those whose retry was all correct and gave none."""
    for visit in visits:
        rows = [trained[id(rollout)] for rollout in visit.attempts if id(rollout) in trained]
        was_learnt_from = any(_teaches(row, loss) for row in rows)
        tally.add("groups/learnt_from", was_learnt_from)
        tally.add("collapsed/all_right_unused", visit.fate is Fate.ALL_RIGHT and not was_learnt_from)


def _teaches(row: Row, loss: LossSpec) -> bool:
    """A KL or entropy term alone says nothing of the problem. A user's loss may, unless it declares otherwise."""
    may_need_no_advantage = bool(loss.function) and not loss.zero_without_advantage
    return bool(row.advantages.any() or row.rollout.supervised or row.guide_prompt or may_need_no_advantage)
