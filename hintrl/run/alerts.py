"""Warnings about a run that goes on, but not as its owner would want."""

from collections.abc import Iterator, Mapping, Sequence

from hintrl.errors import HintRLError
from hintrl.logs import log
from hintrl.rollouts.episode import Episode

REPEAT_STEPS = 50
NEARLY_ALL = 0.9


class Alerts:
    """Each kind of warning is repeated at most once in REPEAT_STEPS. The metrics count every case."""

    def __init__(self) -> None:
        self._last_said: dict[str, int] = {}

    def review(self, row: Mapping[str, float]) -> None:
        step = int(row["step"])
        for kind, message in _findings(row):
            if step - self._last_said.get(kind, -REPEAT_STEPS) >= REPEAT_STEPS:
                self._last_said[kind] = step
                log.warning("step %d: %s", step, message)


def refuse_if_never_judged(episodes: Sequence[Episode]) -> None:
    """A checker that fails on a whole step is broken, and the run would learn nothing."""
    rollouts = [rollout for episode in episodes for group in episode.sampled for rollout in group.rollouts]
    if rollouts and not any(rollout.judged for rollout in rollouts):
        raise HintRLError(f"The checker failed on every rollout of a step: {rollouts[0].verdict.detail}")


def _findings(row: Mapping[str, float]) -> Iterator[tuple[str, str]]:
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
    if count := row.get("ask/too_long", 0):
        yield "long asks", f"{count:.0f} message(s) did not fit the model's context, and got an empty reply."
    if count := row.get("optim/skipped_updates", 0):
        yield "gradient", f"{count:.0f} update(s) were skipped, because the gradient was not finite."
