"""Reads a data set, and accounts for every row of it."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from hintrl.data import choices, hub_sets, limits
from hintrl.data.columns import (
    Ambiguous,
    Fields,
    Unusable,
    as_messages,
    as_text,
    is_empty,
    names_question,
    parse_mapping,
)
from hintrl.data.formats import Located, file_rows, numbered
from hintrl.data.layouts import read_answer, to_problem
from hintrl.errors import HintRLError
from hintrl.records import Problem
from hintrl.support import storage
from hintrl.support.plugins import is_reference, load_function, users_code

_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DAMAGE = re.compile(rf"\d\d?-{_MONTH}(-\d+)?|{_MONTH}-\d\d|#(NAME\?|VALUE!|REF!|DIV/0!|N/A)")


@dataclass
class Dataset:
    source: str
    problems: list[Problem] = field(default_factory=list, repr=False)
    rows: list[Mapping[str, Any]] = field(default_factory=list, repr=False)  # all but the blank ones
    set_aside: list[str] = field(default_factory=list)  # where each such row is, and why
    notes: list[str] = field(default_factory=list)  # what was assumed, or looks wrong


def read_dataset(
    source: str, columns: str = "", encoding: str = "", needs_answer: bool = True, strict_columns: bool = True
) -> Dataset:
    """`source` is a file, a Hugging Face data set, or a `module:function` that returns rows.

    Without `strict_columns`, a mapped column that the data lacks is looked for under its usual names.
    """
    mapping, notes = parse_mapping(columns), list[str]()
    rows = list(read_rows(source, mapping, encoding, notes))
    if not rows:
        raise HintRLError(f"{source} holds no rows.")
    dataset = Dataset(source, rows=[row for _, row in rows], notes=notes)
    mapping = _checked_mapping(source, rows, mapping, strict_columns)
    indices, taken = _numbers_are_indices(source, rows, mapping), Counter[str]()

    for number, (place, row) in enumerate(rows, 1):
        try:
            with located(source, place):
                fields = Fields(row, mapping)
                name = as_text(fields.find("id")[1]) or str(number)
                taken[name] += 1
                name = name if taken[name] == 1 else f"{name}#{taken[name]}"
                problem = to_problem(fields, name, f"{source}, {place}", indices, needs_answer)
            if not problem.question:
                raise Unusable("the question is empty")
            if problem.question.casefold().rstrip(":") in ("total", "grand total", "sum"):
                raise Unusable("it is a spreadsheet's total")
            if _SPREADSHEET_DAMAGE.fullmatch(problem.answer):
                raise Unusable(f"the answer {problem.answer} looks like one that a spreadsheet rewrote")
            dataset.problems.append(problem)
        except Unusable as reason:
            dataset.set_aside.append(f"{place}: {reason}")

    first = Fields(rows[0][1], mapping)
    if not dataset.problems:
        raise HintRLError(
            f"{source} holds no usable problem ({dataset.set_aside[0]}). Its columns are "
            f"{', '.join(map(str, first.row))}. Map them with --columns or data.columns: question=NAME,answer=NAME."
        )
    if any(message.get("role") == "system" for message in as_messages(first["prompt"]) or ()):
        dataset.notes.append("the rows' own system message is not used; prompt.system sets one")
    return dataset


def read_rows(source: str, mapping: Mapping[str, str], encoding: str, notes: list[str]) -> Iterator[Located]:
    """Each row that is not blank, with its place. `-` is standard input."""
    for place, row in _raw_rows(source, mapping, encoding, notes):
        if not isinstance(row, Mapping):
            raise HintRLError(f"{source}, {place}: a row must be an object with named columns, not {row!r:.60}.")
        if not all(map(is_empty, row.values())):
            yield place, row


@contextmanager
def located(source: str, place: str) -> Iterator[None]:
    try:
        yield
    except Ambiguous as cause:
        raise HintRLError(f"{source}, {place}: {cause}.") from cause


def _raw_rows(source: str, mapping: Mapping[str, str], encoding: str, notes: list[str]) -> Iterable[Located]:
    if source == "-":
        data = sys.stdin.buffer.read(limits.MAX_UNPACKED_BYTES + 1)
    elif source.startswith(hub_sets.PREFIX) and not storage.is_url(source):
        return numbered(hub_sets.load_rows(source))
    else:
        path = storage.locate(hub_sets.download_file(source) if source.startswith("hf://") else source)
        if not path.exists():
            if is_reference(source):
                function = load_function(source, "data")
                with users_code(f"The data function {source}"):
                    return numbered(list(function()))
            hub = f" For a hub data set, write hf:{source}." if re.fullmatch(r"[\w-]+/[\w-]+", source) else ""
            raise HintRLError(f"There is no data file {path}.{hub}")
        if path.is_dir():
            return numbered(hub_sets.load_rows(os.fspath(path)))
        limits.check_unpacked(path.stat().length, limits.MAX_UNPACKED_BYTES, source)
        data = path.read_bytes()
    return file_rows(data, source, encoding, lambda cells: names_question(cells, mapping), notes)


def _checked_mapping(source: str, rows: list[Located], mapping: dict[str, str], strict: bool) -> dict[str, str]:
    present = {role: name for role, name in mapping.items() if any(name in Fields(row, {}) for _, row in rows)}
    if strict and (missing := [name for role, name in mapping.items() if role not in present]):
        raise HintRLError(f"{source} has no column {missing[0]}. It has {', '.join(map(str, rows[0][1]))}.")
    return present


def _numbers_are_indices(source: str, rows: list[Located], mapping: Mapping[str, str]) -> bool:
    if not any(Fields(row, mapping).has_column("choices") for _, row in rows[:1000]):
        return True
    answered, first_place = [], ""
    for place, row in rows:
        with located(source, place), suppress(Unusable):  # such a row is set aside, and listed, later
            fields = Fields(row, mapping)
            if options := choices.listed_options(fields):
                answered.append((options, read_answer(fields)[0]))
                first_place = first_place or place
    with located(source, first_place):
        return choices.numbers_are_indices(answered)
