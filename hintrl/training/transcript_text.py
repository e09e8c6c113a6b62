"""A transcript's record as text for people."""

import textwrap
from typing import Any

from hintrl.records import Ending
from hintrl.rollouts.probing import BLANKED


def as_text(record: dict[str, Any]) -> str:
    """A record as text. A probe's has no step, and nothing that was trained."""
    state = "collapsed" if record["collapsed"] else "not collapsed"
    if record["rescued"]:
        state = "rescued"
    if record["fate"] == "taught":
        state += ", and taught"
    if record["fate"] == "all_right":
        state += ", and the retry is all correct"
    step = f"step {record['step']}, " if "step" in record else ""
    lines = [f"===== {step}problem {record['id']}: {state}", f"answer: {record['answer']}"]
    for event in record["events"]:
        if event["kind"] == "ask":
            lines += _ask_lines(event)
        elif event["kind"] == "write":
            lines += _write_lines(event)
        elif event["kind"] == "leak_check":
            lines += ["", f"--- leak check: {event['leak'] or 'clean'}"]
        else:
            lines += _prompt_lines(event)
            repeats_first_group = event["hint_skipped"] and event["rollouts"] == record["events"][0].get("rollouts")
            if not repeats_first_group:
                lines += _rollout_lines(event)

    if "trained" not in record:
        return "\n".join([*lines, ""])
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


def _write_lines(event: dict[str, Any]) -> list[str]:
    lines = ["", "--- asked", _indent(event["message"])]
    for number, reply in enumerate(event["rollouts"], 1):
        cut_off = ", cut off" if reply["ended_by"] is Ending.LENGTH else ""
        lines += [f"--- {event['label'] or 'reply'} {number}: reward {reply['reward']:.3g}{cut_off}"]
        lines += [_indent(reply["text"])]
    return lines


def _prompt_lines(event: dict[str, Any]) -> list[str]:
    lines = ["", "--- prompt", _indent(event["prompt"])]
    if "problem" in event:
        lines.append(f"--- of problem {event['problem']['id']}, with the answer {event['problem']['answer']}")
    if "branch" in event:
        skipped = " (skipped)" if event["hint_skipped"] else ""
        lines.append(f"--- a branch, cut after {event['branch']['tokens']} tokens{skipped}")
    if event["label"] == BLANKED:
        lines.append("--- the hint is blanked, as a control")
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
        if "feedback" in rollout:
            lines += [f"--- feedback, with a reward of {rollout['reward']:.3g}", _indent(rollout["feedback"])]
    return lines


def _indent(text: str) -> str:
    return textwrap.indent(text, "    ")
