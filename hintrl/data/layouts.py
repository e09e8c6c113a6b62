"""From one row, in any of the common layouts, to a `Problem`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hintrl.data import choices
from hintrl.data.chats import Chat, asking_columns, ends_in_result, read_chat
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
from hintrl.data.golds import FIX, are_aliases, is_short, listed_answers, lost_backslash, read_answer
from hintrl.grading.kinds import could_be
from hintrl.keys import KEYS
from hintrl.records import TIER_COLUMNS, Problem
from hintrl.text.answers import final_answers

ANSWER_KINDS = KEYS["data.answer_kind"].choices
ONLY_FOR_SFT = "the answer is empty, so only sft can use its reply"
CONTEXT = ("context", "passage", "body")


@dataclass(frozen=True)
class Reading:
    """How the rows of one source are understood."""

    answer_kind: str = "auto"
    answer_lists: str = "auto"
    needs_answer: bool = True
    needs_question: bool = True  # not where an environment adds to it
    chats: bool = True  # data.chats
    supervised: bool = False  # data.supervised
    # What the file's other rows show.
    indices: bool = True  # a multiple-choice answer that is a number counts the options from 0
    has_aliases: bool = False  # a list of answers holds aliases
    usual_kind: str = ""  # that of most of its golds, which a doubtful one takes

    def __post_init__(self) -> None:
        KEYS["data.answer_kind"].check("The answer's kind", self.answer_kind)
        KEYS["data.answer_lists"].check("answer_lists", self.answer_lists)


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
        if reading.supervised:
            raise Unusable("it has neither a reply nor an answer")
        raise Unusable(ONLY_FOR_SFT if solution or chat.has_reply else "the answer is empty")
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
    aliases = () if options else _aliases(fields, question, reading)
    if aliases:
        answer = aliases[0]
    elif kind == "auto" and _is_written_list(fields):
        kind = "text"
    if kind == "auto" and not options and reading.usual_kind and could_be(reading.usual_kind, answer, question):
        kind = reading.usual_kind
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
        aliases=aliases[1:],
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
        if not answer and is_short(chat.reply) and not reading.supervised:
            answer = chat.reply
    return answer, chat.reply


def _aliases(fields: Fields, question: str, reading: Reading) -> tuple[str, ...]:
    """The answers, if the row lists several of which any is right."""
    items = listed_answers(fields)
    if len(items) < 2 or reading.answer_lists == "all":
        return ()
    is_any = reading.answer_lists == "any" or are_aliases(items, fields, question, reading.has_aliases)
    return tuple(dict.fromkeys(filter(None, items))) if is_any else ()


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
            raise Ambiguous(f"the columns question and problem differ. {FIX} question=problem")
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


def _help(fields: Fields) -> dict[str, Any]:
    tiers = tuple((tier, parts) for tier, column in TIER_COLUMNS.items() if (parts := as_texts(fields[column])))
    levels = tuple(filter(None, (as_text(fields[name]) for name in LEVELS)))
    stored = as_texts(fields.find("hints")[1])
    hints = stored or levels or tuple(part for _, parts in tiers for part in parts)
    return {"hints": hints, "levels": levels or (stored if len(stored) > 1 else ()), "tiers": tiers}


def fault_of(problem: Problem, fields: Fields, reading: Reading) -> str:
    """Why a problem that could be read is not what its row meant, or "" if it is."""
    if reading.needs_answer and lost_backslash(fields, problem.answer):
        return f"the answer {problem.answer[:40]!r} has lost a backslash of LaTeX. In JSON, write each twice"
    if problem.choices and problem.question == choices.with_options("", problem.choices):
        return "the question is empty"
    if reading.chats and not problem.replies and ends_in_result(fields):
        return "its prompt ends in a tool's result, and a response can only follow the user's turn"
    return ""
