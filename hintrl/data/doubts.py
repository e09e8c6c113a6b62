"""What is read as it stands, but may not be what its author meant."""

import re
from collections.abc import Iterator, Sequence

from hintrl.data.columns import Fields, as_messages, as_text
from hintrl.records import Problem

PROSE_WORDS = 5
_CHAT_MARKER = re.compile(r"<\|\w+\|>|<｜\w+｜>|<start_of_turn>|\[/?INST\]")
_DATE = re.compile(r"(19|20)\d\d-[01]\d-[0-3]\d([ T]00:00:00)?|[0-3]?\d([/.])[0-3]?\d\3(19|20)\d\d")
_MISSING = {"nan", "n/a", "na", "null", "<na>", "nat", "tbd", "?", "-"}


def doubts_about(problem: Problem, fields: Fields, reads_chats: bool) -> Iterator[str]:
    if _CHAT_MARKER.search(problem.question):
        yield "the question holds chat markers, and would get a second template. Remove them"
    roles = [message.get("role") for message in as_messages(fields.find("question")[1]) or ()]
    if "system" in roles and not reads_chats:
        yield "the row's own system message is not used, since data.chats is off; prompt.system sets one"
    ends_in_unused_reply = roles[-1:] == ["assistant"] and not problem.solution
    if ends_in_unused_reply or ("assistant" in roles and not reads_chats):
        yield "the row's assistant message is not used; a method can force a start with Prompt.with_prefix"
    if fields["tools"] is not None and reads_chats and not problem.tools:
        yield "its tools are not shown to the model, since they are not a list of JSON schemas"
    if _DATE.fullmatch(problem.answer):
        yield "the answer is a date. A spreadsheet turns 1/2 and 1-2 into dates"
    if problem.answer.casefold() in _MISSING:
        yield "the answer, such as NaN or N/A, looks like a missing one"


def unused_prose(problems: Sequence[Problem]) -> list[str]:
    """The columns that mostly hold sentences which are nowhere in their problem."""
    unused: dict[str, int] = {}
    for problem in problems:
        parts = [problem.question, problem.answer, problem.solution or "", *problem.hints, *problem.levels]
        parts += [message.content for message in (*problem.history, *problem.replies)]
        used = " ".join(" ".join([*parts, *(x for _, chunks in problem.tiers for x in chunks)]).split())
        for name, value in problem.columns.items():
            words = (
                as_text(value).split() if isinstance(value, str) and not value.lstrip().startswith(("[", "{")) else []
            )
            if len(words) >= PROSE_WORDS and not problem.tests and " ".join(words) not in used:
                unused[name] = unused.get(name, 0) + 1
    return [name for name, count in unused.items() if count > len(problems) / 2]


def at_places(places: Sequence[str], doubt: str) -> str:
    more = f" and {len(places) - 3:,} more" if len(places) > 3 else ""
    return f"{', '.join(places[:3])}{more}: {doubt}"
