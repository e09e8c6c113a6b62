"""From one row, in any of the common layouts, to a `Problem`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hintrl.data import choices
from hintrl.data.chats import Chat, asking_columns, read_chat
from hintrl.data.code_tasks import read_code_task
from hintrl.data.columns import (
    LEVELS,
    Ambiguous,
    Fields,
    Unusable,
    as_messages,
    as_text,
    as_texts,
    is_typed_parts,
    normal_name,
    structured,
)
from hintrl.errors import HintRLError
from hintrl.keys import KEYS
from hintrl.records import TIER_COLUMNS, Problem
from hintrl.text.answers import final_answers

ANSWER_KINDS = KEYS["data.answer_kind"].choices
CONTEXT = ("context", "passage", "body")
_FIX = "Choose one with --columns or data.columns, as in"


@dataclass(frozen=True)
class Reading:
    """How the rows of one source are understood."""

    answer_kind: str = "auto"
    needs_answer: bool = True
    needs_question: bool = True  # not where an environment adds to it
    chats: bool = True  # data.chats
    supervised: bool = False  # data.supervised
    indices: bool = True  # a multiple-choice answer that is a number counts the options from 0


def to_problem(fields: Fields, name: str, where: str, reading: Reading) -> Problem:
    chat = read_chat(fields, reading.supervised) if reading.chats else Chat()
    question = read_question(fields) if chat.question is None else _in_context(fields, chat.question)
    help_ = _help(fields)
    if task := read_code_task(fields, question, where):
        problem = Problem(name, task.question, "", task.solution, columns=fields.row, tests=task.tests, **help_)
        return replace(problem, history=chat.history) if chat.history else problem

    answer, solution = _answer_and_solution(fields, chat, reading)
    can_be_imitated = reading.supervised and (solution or chat.replies)
    if not answer and reading.needs_answer and not can_be_imitated:
        raise Unusable("it has neither a reply nor an answer" if reading.supervised else "the answer is empty")
    kind = _kind(fields, reading.answer_kind)
    options: choices.Choices = ()
    if "incorrect_answer_1" in fields:
        options, answer = choices.shuffled_options(fields, question)
        question = choices.with_options(question, options)
    elif answer and (options := choices.listed_options(fields)):
        question = choices.with_options(question, options)
        answer = choices.answer_label(options, answer, reading.indices)
    elif kind in ("auto", "choice"):
        options, answer = choices.options_in_question(question, answer, by_text=kind == "choice")
    if kind == "choice" and not options:
        raise Unusable("its answer is to be a choice, but names no option of its question")
    if kind == "auto" and _is_written_list(fields):
        kind = "text"
    return Problem(
        id=name,
        question=question,
        answer=answer,
        solution=solution or None,
        columns=fields.row,
        choices=options,
        kind=kind if kind in ("maths", "text") else "",
        history=chat.history,
        replies=chat.replies,
        tools=chat.tools,
        **help_,
    )


def _answer_and_solution(fields: Fields, chat: Chat, reading: Reading) -> tuple[str, str]:
    """A chat's last reply is its solution. Without a column of answers, it holds the answer too."""
    answer, solution = read_answer(fields, reading.supervised)
    if not chat.reply:
        return answer, solution
    if any(message.role == "user" for message in chat.replies):
        return "", chat.reply  # any answer is to a later question
    if not fields.has_column("answer"):
        answer = ", ".join(dict.fromkeys(final_answers(chat.reply)))
        if not answer and _is_short(chat.reply) and not reading.supervised:
            answer = chat.reply
    return answer, chat.reply


def _is_short(solution: str) -> bool:
    return len(solution) < 100 and len(solution.split()) < 4


def check_answer_kind(kind: str) -> None:
    if kind not in ANSWER_KINDS:
        raise HintRLError(f"The answer's kind must be one of {', '.join(ANSWER_KINDS)}, not {kind!r}.")


def _kind(fields: Fields, of_file: str) -> str:
    """The row's own, if it has one."""
    kind = as_text(fields["answer_kind"]).casefold() or of_file
    if kind not in ANSWER_KINDS:
        raise Ambiguous(f"answer_kind must be one of {', '.join(ANSWER_KINDS)}, not {kind!r}")
    return kind


def _is_written_list(fields: Fields) -> bool:
    """Whether an answer is a list whose order counts, such as `['1.5', '2.5']`.

    OlympiadBench's lists hold the answers to one question.
    """
    name, value = fields.find("answer")
    if name == "final_answer" or not (isinstance(value, str) and value.lstrip().startswith(("['", '["'))):
        return False
    items = structured(value)
    return isinstance(items, list) and len(items) > 1 and not re.search(r"[\\$]", value)


def read_question(fields: Fields) -> str:
    name, value = fields.find("question")
    if messages := as_messages(value):
        asked = [message["content"] for message in messages if message.get("role", "user") == "user"]
        if len(asked) > 1:
            raise Unusable("the prompt has several user turns")
        value = asked[0] if asked else None
    if is_typed_parts(value):
        if any(part["type"] not in ("text", "input_text") for part in value):
            raise Unusable("the question has a part that is not text, such as an image")
    elif isinstance(value, list | Mapping):
        raise Unusable("the question is not text")
    question = as_text(value)
    if name == "question" and "question" not in fields.mapping and (other := as_text(fields["problem"])):
        first, second = (" ".join(text.split()) for text in (question, other))
        if first not in second and second not in first:
            raise Ambiguous(f"the columns question and problem differ. {_FIX} question=problem")
    return _in_context(fields, question)


def _in_context(fields: Fields, question: str) -> str:
    return "\n\n".join([*(as_text(fields[name]) for name in _context_columns(fields, question)), question])


def question_columns(fields: Fields) -> list[str]:
    """The columns that the question is made of, as the row spells them."""
    value = fields.find("question")[1]
    spelt = {normal_name(column): str(column) for column in fields.row}
    names = *_context_columns(fields, as_text(value)), *asking_columns(fields), fields.find("choices")[0]
    return [spelt.get(x, x) for x in names if x]


def _context_columns(fields: Fields, question: str) -> list[str]:
    """The columns that go before the question."""
    texts = {name: fields[name] for name in CONTEXT if question and name not in fields.mapping.values()}
    return [name for name, text in texts.items() if isinstance(text, str) and as_text(text) not in question]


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
            raise Ambiguous(
                f"the columns answer ({answer[:40]}) and target ({other[:40]}) differ. {_FIX} answer=target"
            )
    if value is None and (name or not fields.has_column("answer")):  # MATH has only the box in the solution
        answer = ", ".join(dict.fromkeys(final_answers(solution)))
        if not answer and _is_short(solution):  # TRL's sets call the answer `solution`
            return solution, solution if supervised else ""
    if solution == answer and "reward_model" in fields:  # DAPO-Math's `solution` is only the answer again
        return answer, ""
    return answer, solution or worked


def _answer_text(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith(("['", '["')):
        value = structured(value)
    if isinstance(value, Mapping):
        raise Unusable("the answer is neither text, a number nor a list")
    if isinstance(value, list | tuple) and not any(isinstance(item, list | tuple | Mapping) for item in value):
        return ", ".join(map(as_text, value))
    return as_text(value)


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
        replies = [m["content"] for m in messages if m.get("role") not in ("user", "system", "tool")]
        return as_text(replies[-1]) if replies else ""
    return next(iter(as_texts(value)), "")


def _help(fields: Fields) -> dict[str, Any]:
    tiers = tuple((tier, parts) for tier, column in TIER_COLUMNS.items() if (parts := as_texts(fields[column])))
    levels = tuple(filter(None, (as_text(fields[name]) for name in LEVELS)))
    stored = as_texts(fields.find("hints")[1])
    hints = stored or levels or tuple(part for _, parts in tiers for part in parts)
    return {"hints": hints, "levels": levels or (stored if len(stored) > 1 else ()), "tiers": tiers}
