"""What happened to a step's problems, as JSON for programs and as text for people."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hintrl.methods.interface import Ask, Grade, Request
from hintrl.records import Rollout
from hintrl.rollouts.episode import Episode
from hintrl.text.prompts import Prompter


@dataclass(frozen=True)
class TranscriptSettings:
    every_steps: int
    problems: int


def write_transcripts(folder: Path, step: int, episodes: Sequence[Episode], prompter: Prompter, limit: int) -> None:
    chosen = sorted(episodes, key=lambda episode: (not episode.rescued, not episode.collapsed))[:limit]
    records = [_record(step, episode, prompter) for episode in chosen]
    folder.mkdir(exist_ok=True)
    (folder / f"{step:06}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / f"{step:06}.txt").write_text("\n".join(map(_as_text, records)), encoding="utf-8", errors="replace")


def _record(step: int, episode: Episode, prompter: Prompter) -> dict[str, Any]:
    trained = [rollout for group in episode.groups for rollout in group.rollouts]
    return {
        "step": step,
        "id": episode.problem.id,
        "question": episode.problem.question,
        "answer": episode.problem.answer,
        "collapsed": episode.collapsed,
        "rescued": episode.rescued,
        "events": [_event(request, reply, prompter) for request, reply in episode.exchanges],
        "trained": [
            {
                "reward": r.reward,
                "sampled_with_hint": r.sampled_under.hinted,
                "trained_with_hint": r.trained_under.hinted,
            }
            for r in trained
        ],
    }


def _event(request: Request, reply: Any, prompter: Prompter) -> dict[str, Any]:
    if isinstance(request, Ask):
        return {"kind": "ask", "message": request.message, "reply": reply}
    rollouts = [reply] if isinstance(request, Grade) else reply.rollouts
    return {
        "kind": "grade" if isinstance(request, Grade) else "sample",
        "prompt": prompter.text(rollouts[0].sampled_under),
        "hint": request.prompt.hint,
        "hint_skipped": request.prompt.hint != rollouts[0].sampled_under.hint,
        "rollouts": [_rollout(rollout) for rollout in rollouts],
    }


def _rollout(rollout: Rollout) -> dict[str, Any]:
    verdict = rollout.verdict
    fields = {"outcome": verdict.outcome, "extracted": verdict.extracted, "detail": verdict.detail}
    return {"text": rollout.text, "tokens": len(rollout.tokens), "reward": rollout.reward, **fields}


def _as_text(record: dict[str, Any]) -> str:
    state = "rescued" if record["rescued"] else "collapsed" if record["collapsed"] else "not collapsed"
    lines = [f"===== step {record['step']}, problem {record['id']}: {state}", f"answer: {record['answer']}"]
    for event in record["events"]:
        if event["kind"] == "ask":
            lines += ["", "--- asked", _indent(event["message"]), "--- reply", _indent(event["reply"] or "(none)")]
            continue
        lines += ["", "--- prompt", _indent(event["prompt"])]
        if event["hint"]:
            lines += ["--- hint (skipped)" if event["hint_skipped"] else "--- hint", _indent(event["hint"])]
        for number, rollout in enumerate(event["rollouts"], 1):
            notes = [rollout["outcome"], rollout["extracted"] and f"answer {rollout['extracted']}", rollout["detail"]]
            label = "supplied" if event["kind"] == "grade" else f"rollout {number}"
            lines += [f"--- {label}: {', '.join(filter(None, notes))}", _indent(rollout["text"])]
    trained = record["trained"]
    under_hint = sum(row["trained_with_hint"] for row in trained)
    return "\n".join([*lines, "", f"trained: {len(trained)} rollouts, {under_hint} of them under a hint", ""])


def _indent(text: str) -> str:
    return textwrap.indent(text, "    ")
