"""A lenient reading of a response, which shows how much of a gain is only the answer's format."""

import re

from hintrl.grading import text
from hintrl.grading.grader import Grader
from hintrl.grading.kinds import kind_of
from hintrl.records import Outcome, Problem, Response
from hintrl.text.answers import response_answers

_THOUGHT_TAG = re.compile(r"</?think>")
_LABEL = re.compile(r"\((\w)\)|\b([B-H]|[A-Z](?! [a-z]))\b")  # "A" and "I" before a word are words
_CLOSING_CHARS = 2000


def is_leniently_correct(grader: Grader, problem: Problem, said: str) -> bool:
    """Whether a response that gave no marked answer, or was cut off, ends on the right one. Its thoughts count too."""
    said = _THOUGHT_TAG.sub(" ", said).strip()
    if grader.settings.grader == "exact":
        return any(grader.grade(problem, Response(word.rstrip("."))).correct for word in said.split()[-1:])
    verdict = grader.grade(problem, Response(said))
    if verdict.outcome is not Outcome.NO_ANSWER:
        return verdict.correct
    closing = said[-_CLOSING_CHARS:]
    if kind_of(problem) == "text":
        last_line = closing.rpartition("\n")[2]
        return any(_ends_with(last_line, one.answer) for one in problem.with_each_answer())
    return any(grader.grade(problem, Response(rf"\boxed{{{guess}}}")).correct for guess in _guesses(problem, closing))


def _guesses(problem: Problem, said: str) -> list[str]:
    """The last option that is named, or the last number, if there is one."""
    if not problem.choices:
        return response_answers(said, extract="last_number")
    named = (match[1] or match[2] for match in _LABEL.finditer(said))
    return [label.upper() for label in named if label.upper() in dict(problem.choices)][-1:]


def _ends_with(line: str, answer: str) -> bool:
    def words(some: str) -> list[str]:
        return re.findall(r"\w+", text.plain_punctuation(some).casefold())

    wanted = words(answer)
    return bool(wanted) and words(line)[-len(wanted) :] == wanted
