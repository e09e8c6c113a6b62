"""Grades a multiple-choice response."""

import re

from hintrl.grading.text import plain_punctuation
from hintrl.records import Outcome, Problem, Verdict
from hintrl.text.answers import after_thinking, response_answers

_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[()]|[{}$*]")
_STATED = re.compile(
    r"(?i:answer(?:\**(?: is\b:?|:))[\s*]{0,8}(?:(?:option|choice) )?)"
    r"(?:\$|\\\(|\\text(?:bf)?\{){0,2}(\(?(?:[A-Z1-9]\b|[a-z](?=[\s).*$}]*(?:\n|$)|[).,]| or ))[^\n]{0,200})"
)
_STATED_TEXT = re.compile(r"(?i:answer(?:\**(?: is\b:?|:))[\s*]{0,8})(?=([^\n]{1,200}))")
_GOES_ON = r"or|and|because|since|as(?! well)|which|given|due"
_LEADING = re.compile(rf"(?:(?i:option|choice) )?(?:\((\w)\)|(\w)(?=$|[):,/\n]|\.(?![\da-z])|\s+(?:{_GOES_ON})\b))")
_ANOTHER = re.compile(r"[\s).]*(?:[,/]|or\b|and\b|as well as)\s*(?:or |and )?\(?([A-Za-z1-9])\b(?! [a-z]|\.[a-z])")


def grade_choice(problem: Problem, text: str) -> Verdict:
    """The answer is marked as any is, follows "the answer is", or is the whole response. Naming two is wrong."""
    text, options = after_thinking(text).strip(), dict(problem.choices)
    marked = response_answers(text, problem.asked)
    if marked and not any(
        _picks(answer, options) for answer in marked
    ):  # a box in the working, with the choice after it
        marked = _STATED.findall(text[text.rfind(marked[-1]) :])[-1:] or marked
    picks = [_picks(answer, options) for answer in marked or _stated(text, options) or [text[:200]]]
    if not all(picks):
        return Verdict(Outcome.WRONG, ", ".join(marked)) if marked else Verdict(Outcome.NO_ANSWER)
    picked = ", ".join(sorted({label for labels in picks for label in labels}))
    return Verdict(Outcome.CORRECT if picked == problem.answer else Outcome.WRONG, picked)


def _stated(text: str, options: dict[str, str]) -> list[str]:
    """What follows the last "the answer is" that names an option, by its label or by its text."""
    found = {match.start(): match[1] for match in _STATED.finditer(text)}
    for match in _STATED_TEXT.finditer(text):
        sentence = re.split(r"(?<=\S)[.!] ", match[1])[0]
        if _plain(sentence) in map(_plain, options.values()) and _plain(sentence).upper() not in options:
            found[match.start()] = sentence
    return [found[max(found)]] if found else []


def _picks(answer: str, options: dict[str, str]) -> list[str]:
    answer = _MARKUP.sub("", answer.replace("\\ ", " ")).strip()
    spelt = [label for label, text in options.items() if _plain(text) == _plain(answer) != ""][:1]
    # A label with an option's text after it names both.
    if (
        not spelt
        and (labelled := re.fullmatch(r"\(?(\w)(?:[).:]\s*|\s+[-–—]\s+|\s+)(.+)", answer))
        and labelled[1] in options
    ):
        named = [label for label, text in options.items() if _plain(text) == _plain(labelled[2])]
        if named:
            return [labelled[1]] if labelled[1] in named else [labelled[1], named[0]]
    if (lead := _LEADING.match(answer)) and (label := (lead[1] or lead[2]).upper()) in options:
        other = _ANOTHER.match(answer, lead.end())
        return [label, other[1].upper()] if other and other[1].upper() in options else [label]
    return spelt


def _plain(text: str) -> str:
    return "".join(_MARKUP.sub("", plain_punctuation(text)).casefold().split()).rstrip(".")
