"""What happened to a step's problems, as JSON for programs and as text for people."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hintrl.interface.method import Ask, FindLeak, Grade, Request
from hintrl.interface.visit import Visit
from hintrl.records import Ending, Rollout
from hintrl.support import storage
from hintrl.text.prompts import Prompter


@dataclass(frozen=True)
class TranscriptSettings:
    every_steps: int
    problems: int


def write_transcripts(folder: storage.Path, step: int, visits: Sequence[Visit], prompter: Prompter, limit: int) -> None:
    chosen = sorted(visits, key=lambda visit: (not visit.rescued, not visit.collapsed))[:limit]
    records = [_record(step, visit, prompter) for visit in chosen]
    folder.mkdir(exist_ok=True)
    (folder / f"{step:06}.jsonl").write_bytes("".join(json.dumps(record) + "\n" for record in records).encode())
    (folder / f"{step:06}.txt").write_bytes("\n".join(map(_as_text, records)).encode(errors="replace"))


def _record(step: int, visit: Visit, prompter: Prompter) -> dict[str, Any]:
    trained = [rollout for group in visit.groups for rollout in group.rollouts]
    return {
        "step": step,
        "id": visit.problem.id,
        "question": visit.problem.question,
        "answer": visit.problem.answer,
        "collapsed": visit.collapsed,
        "rescued": visit.rescued,
        "events": [_event(request, reply, visit, prompter) for request, reply in visit.exchanges],
        "trained": [
            {
                "reward": r.reward,
                "sampled_with_hint": r.sampled_under.hinted,
                "trained_with_hint": r.trained_under.hinted,
                "supervised": r.supervised,
                "taught_under": r.guide_prompt and r.guide_prompt.help,
            }
            for r in trained
        ],
    }


def _event(request: Request, reply: Any, visit: Visit, prompter: Prompter) -> dict[str, Any]:
    if isinstance(request, Ask):
        failed = visit.failures.get(id(request))
        said = {"reply": failed.text, "failure": failed.failure} if failed else {"reply": reply, "failure": ""}
        return {"kind": "ask", "label": request.label, "message": request.message, **said}
    if isinstance(request, FindLeak):
        return {"kind": "leak_check", "hint": request.hint, "leak": reply}
    rollouts = [reply] if isinstance(request, Grade) else reply.rollouts
    return {
        "kind": "grade" if isinstance(request, Grade) else "sample",
        "prompt": prompter.text(rollouts[0].as_read(rollouts[0].sampled_under)),
        "label": getattr(request, "label", ""),
        "hint": request.prompt.help or request.prompt.hint,
        "hint_skipped": request.prompt != rollouts[0].sampled_under,
        "leak": visit.leaks.get(request.prompt.help, ""),
        "rollouts": [_rollout(rollout) for rollout in rollouts],
    }


def _rollout(rollout: Rollout) -> dict[str, Any]:
    verdict = rollout.verdict
    record = {
        "text": rollout.text,
        "tokens": rollout.length,
        "reward": rollout.reward,
        "outcome": verdict.outcome,
        "extracted": verdict.extracted,
        "detail": verdict.detail,
        "ended_by": rollout.ended_by,
    }
    if rollout.episode:
        record["text"] = rollout.episode.as_text()
        record["episode"] = rollout.episode.as_dict()
    return record


def _as_text(record: dict[str, Any]) -> str:
    state = "collapsed" if record["collapsed"] else "not collapsed"
    if record["rescued"]:
        state = "rescued"
    lines = [f"===== step {record['step']}, problem {record['id']}: {state}", f"answer: {record['answer']}"]
    for event in record["events"]:
        if event["kind"] == "ask":
            lines += _ask_lines(event)
        elif event["kind"] == "leak_check":
            lines += ["", f"--- leak check: {event['leak'] or 'clean'}"]
        else:
            lines += _prompt_lines(event)
            repeats_first_group = event["hint_skipped"] and event["rollouts"] == record["events"][0].get("rollouts")
            if not repeats_first_group:
                lines += _rollout_lines(event)

    trained = record["trained"]
    for hint in dict.fromkeys(row["taught_under"] for row in trained if row["taught_under"]):
        lines += ["", "--- taught under", _indent(hint)]
    under_hint = sum(row["trained_with_hint"] for row in trained)
    return "\n".join([*lines, "", f"trained: {len(trained)} rollouts, {under_hint} of them under a hint", ""])


def _ask_lines(event: dict[str, Any]) -> list[str]:
    heading = f"--- {event['label'] or 'reply'}"
    if event["failure"]:
        heading += f" (failed: {event['failure']})"
    return ["", "--- asked", _indent(event["message"]), heading, _indent(event["reply"])]


def _prompt_lines(event: dict[str, Any]) -> list[str]:
    lines = ["", "--- prompt", _indent(event["prompt"])]
    if not event["hint"]:
        return lines
    heading = f"--- hint {event['label']}".rstrip()
    if event["hint_skipped"]:
        heading += " (skipped)"
    if event["leak"]:
        heading += f" leaks: {event['leak']}"
    return [*lines, heading, _indent(event["hint"])]


def _rollout_lines(event: dict[str, Any]) -> list[str]:
    lines = []
    for number, rollout in enumerate(event["rollouts"], 1):
        label = "supplied" if event["kind"] == "grade" else f"rollout {number}"
        answer = f"answer {rollout['extracted']}" if rollout["extracted"] else ""
        ending = "out of turns" if rollout["ended_by"] is Ending.TURNS else ""
        notes = ", ".join(filter(None, [rollout["outcome"], answer, ending, rollout["detail"]]))
        lines += [f"--- {label}: {notes}", _indent(rollout["text"])]
    return lines


def _indent(text: str) -> str:
    return textwrap.indent(text, "    ")
