"""A row's gold answer and its reference solution, and what a list of answers means."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hintrl.data.columns import Ambiguous, Fields, Unusable, as_messages, as_text, as_texts, structured
from hintrl.data.turns import parse_messages
from hintrl.grading.kinds import is_maths
from hintrl.grading.questions import asks_for_several
from hintrl.text.answers import final_answers

FIX = "Choose one with --columns or data.columns, as in"
SINGLES_SHARE = 1 / 3  # of a quiz's lists that hold one answer, from which all of its lists hold aliases
_ALIAS_FIELDS = ("value", "target", "text", "aliases", "answers")  # as in Search-R1, SQuAD and TriviaQA
# What is left of LaTeX such as \frac and \times, once JSON has read its backslash as that of an escape.
_EATEN = re.compile(
    r"[\a\b\v\f]|\t(?:imes|ext|heta|an\b|frac|riangle|au\b|ilde|o\b)|\r(?:ight[.)\]|\\a]|ho\b|angle|floor|ceil)"
    r"|\n(?:eq|abla|otin)\b| \ne "
)


def read_answer(fields: Fields, supervised: bool = False) -> tuple[str, str]:
    """The answer and the reference solution. Either column may hold both."""
    name, value = fields.find("answer")
    solution = _trace(fields.find("solution")[1])
    if "solution" not in fields.mapping and as_messages(fields["target"]):  # LUFFY's
        solution = _trace(fields["target"])
    if as_messages(value):
        solution, value = solution or _trace(value), None

    answer, worked = _split_worked(_answer_text(value))
    if name == "answer" and "answer" not in fields.mapping and not as_messages(target := fields["target"]):
        other = _split_worked(_answer_text(target))[0]
        if other and other.strip("$") != answer.strip("$"):
            raise Ambiguous(f"the columns answer ({answer[:40]}) and target ({other[:40]}) differ. {FIX} answer=target")
    if value is None and (name or not fields.has_column("answer")):  # MATH has only the box in the solution
        answer = ", ".join(dict.fromkeys(final_answers(solution)))
        if not answer and is_short(solution):  # TRL's sets call the answer `solution`
            return solution, solution if supervised else ""
    if solution == answer and "reward_model" in fields:  # DAPO-Math's `solution` is only the answer again
        return answer, ""
    return answer, solution or worked


def listed_answers(fields: Fields) -> list[str]:
    """The items of the row's answer. Empty if it is no list of plain values."""
    return _items(fields.find("answer")[1]) or []


def are_aliases(items: Sequence[str], fields: Fields, question: str, is_quiz: bool) -> bool:
    """Whether each item of a list of answers is right by itself. In doubt all are needed, which accepts less.

    `is_quiz` says that the file's other rows show its lists to be aliases.
    """
    name, value = fields.find("answer")
    is_rearranged = all(re.search(rf"(?<!\w){re.escape(item)}(?!\w)", question) for item in items)
    if name == "final_answer" or is_rearranged:  # OlympiadBench's lists hold the parts of one answer
        return False
    if is_quiz or isinstance(structured(value), Mapping):
        return True
    are_distinct = len(set(items)) == len(items)
    return are_distinct and not all(map(is_maths, items)) and not asks_for_several(question)


def lists_aliases(lists: Iterable[Sequence[str]]) -> bool:
    """Whether a file gives even a lone answer in words as a list, and does so often, as NQ-open does."""
    filled = [items for items in lists if items]
    singles = sum(len(items) == 1 and not is_maths(items[0]) for items in filled)
    return singles >= max(SINGLES_SHARE * len(filled), 2)


def lost_backslash(fields: Fields, answer: str) -> bool:
    """Whether the answer is LaTeX with a control character in place of a command's start."""
    value = fields.find("answer")[1]
    written = value if isinstance(value, list) else [value]
    is_whole_cell = [text for text in written if isinstance(text, str) and text.strip() in answer]
    return any(_EATEN.search(text) for text in (answer, *is_whole_cell))


def is_short(solution: str) -> bool:
    return len(solution) < 100 and len(solution.split()) < 4


def _items(value: Any) -> list[str] | None:
    if isinstance(value, str) and value.lstrip().startswith(("['", '["', "{'", '{"')):
        value = structured(value)
        if isinstance(value, Mapping) and not any(isinstance(value.get(name), list) for name in _ALIAS_FIELDS):
            return None  # the answer is this JSON itself
    if isinstance(value, Mapping):
        return list(dict.fromkeys(text for name in _ALIAS_FIELDS for text in as_texts(value.get(name)))) or None
    if isinstance(value, list | tuple) and not any(isinstance(item, list | tuple | Mapping) for item in value):
        return list(map(as_text, value))
    return None


def _answer_text(value: Any) -> str:
    items = _items(value)
    if items is not None:
        return ", ".join(items)
    if isinstance(value, Mapping):
        raise Unusable("the answer is neither text, a number nor a list")
    return as_text(structured(value) if isinstance(value, str) and value.lstrip().startswith(("['", '["')) else value)


def _split_worked(answer: str) -> tuple[str, str]:
    """(the answer, the working) of GSM8K's "... #### 18", or of a solution that ends in a box."""
    working, hashes, final = answer.rpartition("####")
    if hashes and "\n" not in final.strip() and "\\boxed" not in final and not re.match(r"\s*Step \d", final):
        return final.strip(), answer if working.strip() else ""
    if "\\boxed" in answer and (boxes := final_answers(answer)):
        return ", ".join(dict.fromkeys(boxes)), "" if answer.lstrip("$").startswith("\\boxed") else answer
    if hashes:
        raise Unusable("the answer is a solution under headings, with no box for its result")
    return answer, ""


def _trace(value: Any) -> str:
    if messages := as_messages(value):
        replies = [{**m, "role": "assistant"} for m in messages if m.get("role") not in ("user", "system", "tool")]
        return "".join(reply.content.strip() for reply in parse_messages(replies[-1:]) if not reply.is_masked)
    return next(iter(as_texts(value)), "")
