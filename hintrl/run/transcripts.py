"""What happened to a step's problems, as JSON for programs and as text for people."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hintrl.interface.method import Ask, FindLeak, Grade, Request, Sample, Score, Write
from hintrl.interface.visit import Visit
from hintrl.records import Problem, Rollout
from hintrl.run.by_token import TokenRecorder, returned_copy
from hintrl.run.transcript_text import as_text
from hintrl.support import storage
from hintrl.support.seeding import derive_seed
from hintrl.text.prompts import Prompter

Record = dict[str, Any]


@dataclass(frozen=True)
class TranscriptSettings:
    """The config's `transcripts` section describes each field."""

    every_steps: int
    problems: int
    followed: int
    by_token: bool

    def chosen(self, visits: Sequence[Visit]) -> list[Visit]:
        """Those in which a hint did most, and then those that are followed.

        The followed ones are the first in a fixed order of all problems, so the same few come up in every epoch.
        """
        telling = sorted(visits, key=lambda visit: (not visit.rescued, not visit.collapsed))[: self.problems]
        recurring = [visit for visit in visits if not visit.problem.is_fresh]
        followed = sorted(recurring, key=lambda visit: derive_seed("followed", visit.problem.id))[: self.followed]
        return list(dict.fromkeys([*telling, *followed])) if self.problems else []


@dataclass(frozen=True)
class Transcriber:
    prompter: Prompter
    tokens: TokenRecorder | None

    def write(self, folder: storage.Path, step: int, visits: Sequence[Visit]) -> None:
        records = [self._record(step, visit) for visit in visits]
        lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in records]
        folder.mkdir(exist_ok=True)
        (folder / f"{step:06}.jsonl").write_bytes("".join(lines).encode())
        (folder / f"{step:06}.txt").write_bytes("\n".join(map(as_text, records)).encode(errors="replace"))

    def _record(self, step: int, visit: Visit) -> Record:
        problem = _first_problem(visit)
        exchanges = [(request, reply) for request, reply in visit.exchanges if not isinstance(request, Score)]
        return {
            "step": step,
            "id": visit.problem.id,
            "question": problem.question,
            "answer": problem.answer,
            "collapsed": visit.collapsed,
            "rescued": visit.rescued,
            "fate": visit.fate,
            "events": [self._event(request, reply, visit) for request, reply in exchanges],
            "trained": [_trained(rollout) for group in visit.groups for rollout in group.rollouts],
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
        problem = _as_sampled(first)
        if problem != _first_problem(visit):
            event["problem"] = {"id": problem.id, "question": problem.question, "answer": problem.answer}
        return {**event, **self._rollouts(rollouts, visit)}

    def _rollouts(self, rollouts: Sequence[Rollout], visit: Visit) -> Record:
        records = [_rollout(rollout, visit) for rollout in rollouts]
        if not (self.tokens and rollouts):
            return {"rollouts": records}
        for record, rollout in zip(records, rollouts, strict=True):
            record["by_token"] = self.tokens.record(rollout, visit)
        return {"rollouts": records, "prompt_ids": self.tokens.prompts(rollouts[0], visit)}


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
    if rollout.is_written:  # its reward is the method's
        record["reward"] = (returned_copy(rollout, visit) or rollout).reward
    if rollout.episode:
        record["text"] = rollout.episode.as_text()
        record["episode"] = rollout.episode.as_dict()
    return record


def _trained(rollout: Rollout) -> Record:
    return {
        "reward": rollout.reward,
        "sampled_with_hint": rollout.sampled_under.hinted,
        "trained_with_hint": rollout.trained_under.hinted,
        "supervised": rollout.supervised,
        "taught_under": rollout.guide_prompt and rollout.guide_prompt.help,
        "written": rollout.is_written,
    }
