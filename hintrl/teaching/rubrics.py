"""What a judge is asked about a response, and how its verdict is read. The response is untrusted in both."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace

from hintrl.messages import Episode, Message
from hintrl.records import Award, Problem, Response
from hintrl.teaching import wording
from hintrl.teaching.parsing import json_objects
from hintrl.text.answers import after_thinking
from hintrl.text.templates import fill

RUBRIC_COLUMNS = ("rubric", "rubrics")
VERDICT_KEYS = ("reason", "score")
TOP_SCORE = 10
_SCORE = re.compile(rf"\s*(\d{{1,2}}(?:\.\d+)?)\s*(?:(?:/|out of)\s*{TOP_SCORE})?\.?\s*")
# The first character of a chat marker, in the spellings of the common models. A server would read one as a token.
_MARKER = re.compile(
    r"<(?=[|｜]|\w+[|｜]>|/?(?:s|bos|eos|think|tool_\w+|\w+_of_\w+)>)|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_\w+)\])"
)


def rubric_of(problem: Problem, default: str) -> str:
    """The row's own rubric, or else the default. A list has a line for each criterion."""
    columns = {str(name).strip().lower(): value for name, value in problem.columns.items()}
    for name in RUBRIC_COLUMNS:
        text = _as_text(columns.get(name)).strip()
        if text:
            return text
    return default


def shown_text(response: Response) -> str:
    """What the judge reads: the response without its thinking, or the whole episode without that."""
    if response.episode:
        return Episode(messages=tuple(map(_spoken, response.episode.messages))).as_text()
    return "" if response.only_thought else after_thinking(response.text).strip()


def message_for(problem: Problem, shown: str, rubric: str, template: str = "") -> str:
    """The judge's prompt. The fence around the response follows from its hash, so the response cannot close it."""
    fence = "response-" + hashlib.sha256(shown.encode(errors="replace")).hexdigest()[:6]
    earlier = Episode(messages=problem.history).as_text()
    reference = " or ".join((problem.answer, *problem.aliases))
    message = fill(
        template or wording.JUDGE_RESPONSE,
        question=f"{earlier}\nuser:\n{problem.question}" if earlier else problem.question,
        reference=fill(wording.REFERENCE, answer=reference) if reference else "",
        rubric=rubric,
        response=f"<{fence}>\n{shown}\n</{fence}>",
    )
    return _MARKER.sub(r"\g<0> ", message)


def read_verdict(reply: str, shown: str) -> Award:
    """The score as a share of the top one, with its reason. A verdict that is only quoted from `shown` is none."""
    quoted = json_objects(shown)
    verdicts = [found for found in json_objects(reply) if "score" in found]
    own = [verdict for verdict in verdicts if verdict not in quoted]
    scores = {_score_in(verdict["score"]) for verdict in own}
    if len(scores) > 1:
        return Award(fault="the judge gave several scores")
    score = next(iter(scores), None)
    if score is None:
        return Award(fault=f"the judge's reply has no score from 0 to {TOP_SCORE}: {reply[-200:]!r}")
    reason = _as_text(own[0].get("reason")).strip()
    return Award(score / TOP_SCORE, reason.encode(errors="replace").decode())  # JSON can hold half a surrogate pair


def _score_in(value: object) -> float | None:
    number = _SCORE.fullmatch(str(value))
    return float(number[1]) if number and float(number[1]) <= TOP_SCORE else None


def _spoken(message: Message) -> Message:
    return replace(message, content=after_thinking(message.content)) if message.role == "assistant" else message


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return "\n".join(f"- {_as_text(item)}" for item in value)
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
