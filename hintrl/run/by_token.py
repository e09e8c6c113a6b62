"""A transcript's numbers for each token. All were computed by the step itself; docs/workdir.md lists them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hintrl.interface.method import Score
from hintrl.interface.visit import Visit
from hintrl.records import Prompt, Rollout
from hintrl.rl.settings import LossSettings
from hintrl.run.lessons import Lesson, Lessons
from hintrl.text.prompts import Prompter

DECIMALS = 3
Tracks = dict[str, Any]  # by name, a number for each token


class TokenRecorder:
    def __init__(self, prompter: Prompter, loss: LossSettings, lessons: Lessons) -> None:
        self._prompter = prompter
        self._loss = loss
        self._lessons = lessons

    def prompts(self, rollout: Rollout, visit: Visit) -> dict[str, Any]:
        """The ids of its prompt without a hint and with one, from which `report --score` computes the rest."""
        sampled = rollout.as_read(rollout.sampled_under)
        found: dict[str, Any] = {"without_hint": self._prompter.tokens(replace(sampled, hint=None))}
        hint = sampled.hint or _hint_to_compare(visit)
        if hint and not rollout.is_written and self._prompter.fits(sampled.with_hint(hint)):
            found["hint"] = hint
            found["with_hint"] = self._prompter.tokens(sampled.with_hint(hint))
        return found

    def record(self, rollout: Rollout, visit: Visit) -> dict[str, Any]:
        """Its tokens, and their tracks. `rollout` is as it was sampled or supplied."""
        tracks: Tracks = {}
        returned = returned_copy(rollout, visit)
        if returned:
            tracks["advantage"] = np.zeros(len(rollout.tokens))  # that of a group which was skipped
        if id(returned) in self._lessons:
            tracks.update(self._of_update(self._lessons[id(returned)]))
        for request, log_probs in visit.exchanges:
            if isinstance(request, Score) and request.rollout.tokens is rollout.tokens:
                tracks[_track_of(request.prompt)] = log_probs
        if rollout.log_probs is not None:
            tracks[_track_of(rollout.sampled_under)] = rollout.log_probs
            tracks["entropy"] = rollout.entropies

        record: dict[str, Any] = {"ids": rollout.tokens, "texts": self._prompter.tokenizer.pieces(rollout.tokens)}
        if rollout.loss_mask:
            record["loss_mask"] = [int(takes_loss) for takes_loss in rollout.loss_mask]
        if rollout.temperature:
            record["temperature"] = rollout.temperature
        return {**record, "tracks": {name: as_stored(values) for name, values in tracks.items() if len(values)}}

    def _of_update(self, lesson: Lesson) -> Tracks:
        row = lesson.row
        rollout = row.rollout
        assert lesson.scores
        # Old log-probs are those of the weights that sampled. The update's own may be from an update later.
        is_rescored = rollout.takes_ratio and self._loss.hinted_old_log_probs == "rescored"
        tracks = {
            "advantage": row.advantages,
            _track_of(rollout.trained_under): row.old_log_probs if is_rescored else lesson.scores.log_probs,
        }
        if row.guide_prompt:
            tracks["teacher"] = lesson.scores.guide_log_probs
        if row.guide_prompt and self._loss.distils:
            tracks["divergence"] = lesson.scores.divergence
        return tracks


def returned_copy(rollout: Rollout, visit: Visit) -> Rollout | None:
    """The rollout as the method returned it, if it did. Every copy of a rollout shares its tuple of tokens."""
    returned = (one for group in visit.groups for one in group.rollouts)
    return next((one for one in returned if one.tokens is rollout.tokens), None)


def as_stored(values: ArrayLike) -> list[float | None]:
    """Rounded, and with None for what is not finite, which JSON cannot hold."""
    rounded = np.round(np.asarray(values, float), DECIMALS)
    return np.where(np.isfinite(rounded), rounded, np.array(None)).tolist()


def _track_of(prompt: Prompt) -> str:
    return "with_hint" if prompt.hint else "without_hint"


def _hint_to_compare(visit: Visit) -> str:
    """For a rollout that had none: the last that the visit showed or taught under, or else the stored one."""
    prompts = [group.rollouts[0].sampled_under for group in visit.sampled]
    prompts += [rollout.guide_prompt for rollout in visit.attempts if rollout.guide_prompt]
    hints = [*visit.problem.hints[:1], *(prompt.hint for prompt in prompts if prompt.hint)]
    return hints[-1] if hints else ""
