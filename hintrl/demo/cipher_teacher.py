"""The demo's teacher, and the formats in which the demo's methods talk. It knows only what a message tells it."""

import random
import re

from hintrl.demo.cipher import LEVEL_ENTRIES, entries

# Replacements for the methods' options, since the demo's model knows no English.
_SAGE = {"write_template": "?{solution}", "parser": "hintrl.demo.cipher_teacher:parse_levels", "max_hint_tokens": 24}
OPTIONS = {
    "sage": _SAGE,
    "sage_light": _SAGE,
    "hatch": {
        "write_template": "?{solution}",
        "parser": "hintrl.demo.cipher_teacher:parse_last_level",
        "max_hint_tokens": 24,
        "hint_temperature": 2.0,  # below that, this model's replies are all equal, and so have no advantages
    },
    "mentor": {
        "failure_template": "{text}",
        "diagnose_template": "diagnose {answer}\n{failures}",
        "draft_template": "draft {answer}\n{diagnosis}",
        "judge_template": "judge {answer}\n{hint}",
        "repair_template": "draft {answer}\n{diagnosis}",
        "safe_hint": "",
    },
    "scaf_grpo": {"separator": ""},
    "critique_grpo": {
        "verdict_template": "",
        "answer_template": "{answer}",
        "teacher_template": "draft {answer}\n{attempt}",
        "refine_template": "{critique}",
    },
    "opsd": {"solution_template": "{solution}"},
    "sdpo": {"solution_template": "{solution}"},
    "rlsd": {"answer_template": "{answer}"},
    "rft": {"answer_template": "{answer}"},
    "pope": {"prefix_template": "{prefix}"},
    "mfc": {"step_pattern": "..", "steps_template": "{steps}"},
    "prefix_joined": {"step_pattern": ".."},
    "hint_sd": {"correct_template": "draft {answer}\n{text}"},
    "srpo": {"instruction": ""},
}


def parse_levels(reply: str) -> list[str] | None:
    levels = reply.split("|")
    return levels if len(levels) == len(LEVEL_ENTRIES) and all(re.fullmatch(r"([a-z]\d)+", x) for x in levels) else None


def parse_last_level(reply: str) -> str:
    hint = reply.rpartition("|")[2]
    return hint if re.fullmatch(r"([a-z]\d)+", hint) else ""


def teacher(message: str, seed: int) -> str:
    task, _, body = message.partition("\n")
    verb, answer = task.split()
    table = dict(zip(answer[::2], answer[1::2], strict=True))
    if verb == "diagnose":
        failures = body.split("\n\n")
        return ", ".join(f"{x} missed {sum(x + digit not in text for text in failures)}" for x, digit in table.items())
    if verb == "draft":
        # Leave the student one entry to find, more often one that it got wrong. Always the worst would lock it in.
        misses = dict(re.findall(r"(\w) missed (\d+)", body))
        (withheld,) = random.Random(seed).choices(list(table), [int(misses.get(x, 0)) + 1 for x in table])
        return entries([x for x in table if x != withheld], table)
    shown = sum(x + digit in body for x, digit in table.items())
    return "HIGH" if 0 < shown < len(table) else f"LOW: it shows {shown} of the {len(table)} entries"
