"""What happened to a step's problems, with the numbers of each token. docs/workdir.md describes the format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hintrl.keys import TranscriptSettings
from hintrl.methods.requests import Ask, FindLeak, Grade, Request, Sample, Score, Write
from hintrl.records import Problem, Prompt, Rollout
from hintrl.rl.spec import LossSpec
from hintrl.rollouts.visit import Visit
from hintrl.support import storage
from hintrl.support.seeding import derive_seed
from hintrl.text.prompts import Prompter
from hintrl.training.rows import Row, TrainedRows
from hintrl.training.transcript_text import as_text

DECIMALS = 3
Tracks = dict[str, Any]  # by name, a number for each token
Record = dict[str, Any]


def _returned_parts(rollout: Rollout, visit: Visit) -> list[Rollout]:
    """What the method returned of the rollout: a copy, which shares its tuple of tokens, or some of its turns."""
    returned = (one for group in visit.groups for one in group.rollouts)
    return [one for one in returned if (one.origin or one).tokens is rollout.tokens]


def _enter_part(tracks: Tracks, part: Tracks, offset: int, length: int) -> None:
    """Adds the tracks of a part, whose first token lies at `offset` in a rollout of that length."""
    for name, values in part.items():
        inside = np.asarray(values)[max(-offset, 0) :]
        track = tracks.setdefault(name, np.full(length, np.nan))
        track[max(offset, 0) :][: len(inside)] = inside


def as_stored(values: ArrayLike) -> list[float | None]:
    """Rounded, and with None for what is not finite, which JSON cannot hold."""
    rounded = np.round(np.asarray(values, float), DECIMALS)
    return np.where(np.isfinite(rounded), rounded, np.array(None)).tolist()


def _track_of(prompt: Prompt) -> str:
    return "with_hint" if prompt.hints else "without_hint"


def _hint_to_compare(visit: Visit) -> str:
    """The hint to score an unhinted rollout under: the last that its visit used, or else the stored one."""
    prompts = [group.rollouts[0].sampled_under for group in visit.sampled]
    prompts += [rollout.guide_prompt for rollout in visit.attempts if rollout.guide_prompt]
    hints = [*visit.problem.hints[:1], *(hint for prompt in prompts for hint in prompt.hints)]
    return hints[-1] if hints else ""


def transcribed(visits: Sequence[Visit], settings: TranscriptSettings) -> list[Visit]:
    """The visits that get a transcript: those in which a hint did most, a success without one, and those followed.

    The followed ones are the first in a fixed order of all problems, so the same few come up in every epoch.
    """
    telling = sorted(visits, key=lambda visit: (not visit.rescued, not visit.collapsed))[: settings.problems]
    solved = [visit for visit in visits if visit.sampled and visit.sampled[0].accuracy]
    if solved and len(telling) > 1 and not set(solved) & set(telling):  # else a run would seem never to succeed
        telling[-1] = solved[0]
    recurring = [visit for visit in visits if not visit.problem.is_fresh]
    followed = sorted(recurring, key=lambda visit: derive_seed("followed", visit.problem.id))[: settings.followed]
    return list(dict.fromkeys([*telling, *followed])) if settings.problems else []


@dataclass(frozen=True)
class Transcriber:
    """Writes a step's transcripts. Every number in them was computed by the step itself.

    Only `by_token` needs the loss and the trained rows.
    """

    prompter: Prompter
    loss: LossSpec | None = None
    rows: TrainedRows = field(default_factory=dict)
    by_token: bool = False

    def write(self, folder: storage.Path, step: int, visits: Sequence[Visit]) -> None:
        records = [{"step": step, **self.record(visit), "trained": _trained_of(visit)} for visit in visits]
        lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in records]
        folder.mkdir(exist_ok=True)
        (folder / f"{step:06}.jsonl").write_bytes("".join(lines).encode())
        (folder / f"{step:06}.txt").write_bytes("\n".join(map(as_text, records)).encode(errors="replace"))

    def record(self, visit: Visit) -> Record:
        """The problem, and each request with its reply."""
        problem = _first_problem(visit)
        exchanges = [(request, reply) for request, reply in visit.exchanges if not isinstance(request, Score)]
        return {
            "id": visit.problem.id,
            "question": problem.question,
            "answer": problem.answer,
            "collapsed": visit.collapsed,
            "rescued": visit.rescued,
            "fate": visit.fate,
            "leaked": any(visit.leaks.values()),
            "events": [self._event(request, reply, visit) for request, reply in exchanges],
        }

    def _event(self, request: Request, reply: Any, visit: Visit) -> Record:
        if isinstance(request, Ask):
            failed = visit.failures.get(id(request))
            said = {"reply": failed.text, "failure": failed.failure} if failed else {"reply": reply, "failure": ""}
            return {"kind": "ask", "label": request.label, "message": request.message, **said}
        if isinstance(request, FindLeak):
            return {"kind": "leak_check", "hint": request.hint, "leak": reply}
        if isinstance(request, Write):
            asked = {"kind": "write", "label": request.label, "message": request.message}
            return {**asked, **self._rollouts(reply.rollouts, visit)}
        assert isinstance(request, Sample | Grade)
        return self._attempt(request, [reply] if isinstance(request, Grade) else reply.rollouts, visit)

    def _attempt(self, request: Sample | Grade, rollouts: Sequence[Rollout], visit: Visit) -> Record:
        first = rollouts[0]
        event: Record = {
            "kind": "grade" if isinstance(request, Grade) else "sample",
            "prompt": self.prompter.text(first.as_read(first.sampled_under)),
            "label": getattr(request, "label", ""),
            "hint": request.prompt.help or request.prompt.hint,
            "hint_skipped": request.prompt != first.sampled_under,
            "leak": visit.leaks.get((request.prompt.help, request.prompt.problem.answer), ""),
        }
        if request.prompt.start.tokens:
            event["branch"] = {"tokens": len(request.prompt.start.tokens), "turns": request.prompt.start.turns}
        problem = _as_sampled(first)
        if problem != _first_problem(visit):
            event["problem"] = {"id": problem.id, "question": problem.question, "answer": problem.answer}
        return {**event, **self._rollouts(rollouts, visit)}

    def _rollouts(self, rollouts: Sequence[Rollout], visit: Visit) -> Record:
        records = [_rollout(rollout, visit) for rollout in rollouts]
        if not (self.by_token and rollouts):
            return {"rollouts": records}
        for record, rollout in zip(records, rollouts, strict=True):
            record["by_token"] = self._by_token(rollout, visit)
        return {"rollouts": records, "prompt_ids": self._prompt_ids(rollouts[0], visit)}

    def _prompt_ids(self, rollout: Rollout, visit: Visit) -> dict[str, Any]:
        """The ids of a rollout's prompt without a hint and with one, from which `report --score` computes the rest."""
        sampled = rollout.as_read(rollout.sampled_under)
        found: dict[str, Any] = {"without_hint": self.prompter.tokens(sampled.without_hints())}
        hinted = sampled if sampled.hints else sampled.with_hint(_hint_to_compare(visit))
        if hinted.hints and not rollout.is_written and self.prompter.fits(hinted):
            found["hint"] = "\n".join(hinted.hints)
            found["with_hint"] = self.prompter.tokens(hinted)
        return found

    def _by_token(self, rollout: Rollout, visit: Visit) -> dict[str, Any]:
        """A rollout's tokens, and their tracks. `rollout` is as it was sampled or supplied."""
        tracks: Tracks = {}
        for part in _returned_parts(rollout, visit):
            skipped = {"advantage": np.zeros(len(part.tokens))}
            of_part = self._of_update(self.rows[id(part)]) if id(part) in self.rows else skipped
            _enter_part(tracks, of_part, part.origin.offset if part.origin else 0, len(rollout.tokens))
        for request, log_probs in visit.exchanges:
            if isinstance(request, Score) and request.rollout.tokens is rollout.tokens:
                tracks[_track_of(request.prompt)] = log_probs
        if rollout.log_probs is not None:
            tracks[_track_of(rollout.sampled_under)] = rollout.log_probs
            tracks["entropy"] = rollout.entropies

        record: dict[str, Any] = {"ids": rollout.tokens, "texts": self.prompter.tokenizer.pieces(rollout.tokens)}
        if rollout.loss_mask:
            record["loss_mask"] = [int(takes_loss) for takes_loss in rollout.loss_mask]
        if rollout.temperature:
            record["temperature"] = rollout.temperature
        return {**record, "tracks": {name: as_stored(values) for name, values in tracks.items() if len(values)}}

    def _of_update(self, row: Row) -> Tracks:
        rollout = row.rollout
        assert row.scores
        assert self.loss
        # Old log-probs are those of the weights that sampled. The update's own may be from an update later.
        is_rescored = rollout.takes_ratio and self.loss.hinted_old_log_probs == "rescored"
        tracks = {
            "advantage": row.advantages,
            _track_of(rollout.trained_under): row.old_log_probs if is_rescored else row.scores.log_probs,
        }
        if row.guide_prompt:
            tracks["teacher"] = row.scores.guide_log_probs
        if row.guide_prompt and self.loss.distils:
            tracks["divergence"] = row.scores.divergence
        return tracks


def _first_problem(visit: Visit) -> Problem:
    """The one that the method sampled first, which it may have made out of the one that it was given."""
    return _as_sampled(visit.sampled[0].rollouts[0]) if visit.sampled else visit.problem


def _as_sampled(rollout: Rollout) -> Problem:
    return rollout.as_read(rollout.sampled_under).problem


def _rollout(rollout: Rollout, visit: Visit) -> Record:
    verdict = rollout.verdict
    record: Record = {
        "text": rollout.text,
        "tokens": rollout.length,
        "reward": rollout.reward,
        "outcome": verdict.outcome,
        "extracted": verdict.extracted,
        "detail": verdict.detail,
        "ended_by": rollout.ended_by,
    }
    if rollout.feedback:
        record["feedback"] = rollout.feedback
    if rollout.is_written:  # its reward is the method's
        record["reward"] = [*_returned_parts(rollout, visit), rollout][0].reward
    if rollout.episode:
        record["text"] = rollout.episode.as_text()
        record["episode"] = rollout.episode.as_dict()
    return record


def _trained_of(visit: Visit) -> list[Record]:
    return [_trained(rollout) for group in visit.groups for rollout in group.rollouts]


def _trained(rollout: Rollout) -> Record:
    return {
        "reward": rollout.reward,
        "sampled_with_hint": rollout.sampled_under.hinted,
        "trained_with_hint": rollout.trained_under.hinted,
        "supervised": rollout.supervised,
        "taught_under": rollout.guide_prompt and rollout.guide_prompt.help,
        "written": rollout.is_written,
    }
