"""A data set as earlier releases read it. What they stored has the fingerprint of that reading, and must still resume.

When the reader learns to read some rows better, add here what it made of them before.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hintrl.data import choices
from hintrl.data.benchmarks import read_named
from hintrl.data.columns import Fields, as_messages, as_text, structured
from hintrl.data.layouts import read_answer
from hintrl.data.order import fingerprint
from hintrl.errors import HintRLError
from hintrl.records import Problem
from hintrl.support.logs import log


def earlier_readings(source: str, root: str = "", **options: Any) -> list[list[Problem]]:
    """The distinct ones, today's among them. Valid UTF-8 was sometimes taken for Windows-1252."""
    readings = [read_named(source, root, **options).problems]
    datasets = []
    for encoding in [options["encoding"]] if options.get("encoding") else ["", "cp1252"]:
        with contextlib.suppress(HintRLError):  # then it was never read so
            datasets.append(read_named(source, root, **{**options, "encoding": encoding, "chats": False}))
    readings += [dataset.problems for dataset in datasets[:1]]
    for dataset in datasets:
        then = [_as_read_then(problem, Fields(problem.columns, dataset.mapping)) for problem in dataset.problems]
        readings.append([problem for problem in then if problem])
    return list({fingerprint(reading): reading for reading in readings}.values())


def warn_of_better_reading(source: str, what: str) -> None:
    log.warning(
        "%s is unchanged, but is read better than when %s began, which goes on with the new reading.", source, what
    )


def _as_read_then(problem: Problem, fields: Fields) -> Problem | None:
    """None if the row was set aside."""
    if problem.tests:
        return None if "test" in fields and "entry_point" not in fields and problem.tests.entry_point else problem
    asked = fields.find("question")[1]
    if isinstance(asked, list) and not all(isinstance(m, Mapping) and _is_plain(m.get("content", [])) for m in asked):
        return None

    answer = problem.answer
    written = read_answer(fields)[0]
    listed = choices.listed_options(fields)
    if listed and written.strip("().").upper() != answer and choices.label_in(listed, written):
        return None
    if problem.choices and not listed and "incorrect_answer_1" not in fields:
        answer = written
    stored_answer = fields.find("answer")[1]
    if isinstance(stored_answer, list) and not as_messages(stored_answer) and not all(map(_is_plain, stored_answer)):
        answer = ", ".join(map(_as_python_prints, stored_answer))

    hints = structured(fields.find("hints")[1])
    hints = hints if isinstance(hints, list) else [hints]
    if not all(map(_is_plain, hints)) and not isinstance(fields.find("hints")[1], str):
        printed = tuple(filter(None, map(_as_python_prints, hints)))
        problem = replace(problem, hints=printed, levels=problem.levels or (printed if len(printed) > 1 else ()))
    return replace(problem, answer=answer, solution=_solution_then(fields) or problem.solution)


def _solution_then(fields: Fields) -> str:
    """The last message whoever wrote it, or else the first item, as Python prints it. "" if it was plain text."""
    value = fields.find("solution")[1]
    if "solution" not in fields.mapping and as_messages(fields["target"]):
        value = fields["target"]
    if isinstance(value, str) and as_messages(value):
        if "content" not in value:
            return as_text(value)
        value = structured(value)
    if isinstance(value, list) and all(isinstance(m, Mapping) and "content" in m for m in value):
        return _as_python_prints(value[-1]["content"])
    first = value[0] if isinstance(value, list) else value
    return "" if _is_plain(first) else _as_python_prints(first)


def _is_plain(value: Any) -> bool:
    return not isinstance(value, list | tuple | Mapping)


def _as_python_prints(value: Any) -> str:
    return as_text(value) if _is_plain(value) else str(value)
