"""Why a run is not learning, as far as its metrics tell. Each finding cites only what was measured."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from hintrl.run.metrics import Metrics, measured

LEAST_GAIN = 0.02  # in accuracy, or as a share of the held-out loss
CLIMB = 0.1  # in reward
FEW_PROBLEMS = 0.05  # the share with a gradient, below which that is the cause
LITTLE_CHANGE = 0.003  # of the weights' norm, over a whole run
FEWEST_COLLAPSED = 16  # groups, to judge their retries by
CURES = "hint_joined and hint_distil learn from such hints"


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
    """Not where too little was evaluated to tell, or where the start left nothing to gain."""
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
    # Earlier releases did not count groups/learnt_from.
    learnt_from = sum(row.get("groups/learnt_from", row.get("groups/trained", 0)) for row in steps)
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
    """From the first tenth of the steps to the last, or None unless both measured it."""
    early = _values(name, steps[: _span(steps)])
    late = _values(name, steps[-_span(steps) :])
    return fmean(late) - fmean(early) if early and late else None
