"""Reads a data set, and accounts for every row of it."""

import hashlib
import marshal
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hintrl.data import choices, hub_sets, limits
from hintrl.data.columns import (
    NAMES,
    Ambiguous,
    Fields,
    Unusable,
    as_text,
    is_empty,
    names_question,
    parse_mapping,
)
from hintrl.data.doubts import at_places, doubts_about, unused_prose
from hintrl.data.formats import Located, file_rows, numbered, numbered_and_checked
from hintrl.data.golds import listed_answers, lists_aliases, read_answer
from hintrl.data.layouts import Reading, fault_of, question_columns, to_problem
from hintrl.errors import HintRLError
from hintrl.grading.kinds import usual_kind
from hintrl.records import Problem
from hintrl.support import storage
from hintrl.support.logs import progress
from hintrl.support.plugins import is_reference, load_function, users_code

SAMPLED_ROWS = 200  # for what is said of the columns
SAMPLED_GOLDS = 2000
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DAMAGE = re.compile(rf"\d\d?-{_MONTH}(-\d+)?|{_MONTH}-\d\d|#(NAME\?|VALUE!|REF!|DIV/0!|N/A)")
RowReader = Callable[[Fields, str, Reading], Problem | Unusable]


@dataclass
class Dataset:
    source: str
    problems: list[Problem] = field(default_factory=list, repr=False)
    rows: list[Mapping[str, Any]] = field(default_factory=list, repr=False)  # all but the blank ones
    set_aside: list[str] = field(default_factory=list)  # where each such row is, and why
    notes: list[str] = field(default_factory=list)  # what was assumed, or looks wrong
    question_columns: list[str] = field(default_factory=list)
    mapping: Mapping[str, str] = field(default_factory=dict)  # the user's, for the columns that it has
    generated: str = ""  # the fingerprint of its generator, if it has one


class NothingUsable(HintRLError):
    pass


def read_dataset(
    source: str,
    columns: str = "",
    encoding: str = "",
    strict_columns: bool = True,
    read_row: RowReader | None = None,
    **how: Any,
) -> Dataset:
    """The problems of a file, a Hugging Face data set, or a `module:function` that returns rows.

    Without `strict_columns`, a mapped column that the data lacks is looked for under its usual names. `how` are fields
    of a `Reading`. `read_row` takes the place of `understand`.
    """
    reading = Reading(**how)
    read_row = read_row or understand
    mapping = parse_mapping(columns)
    notes: list[str] = []
    rows = list(_sharing_repeats(read_rows(source, mapping, encoding, notes), mapping))
    if not rows:
        raise HintRLError(f"{source} holds no rows.")
    dataset = Dataset(source, rows=[row for _, row, _ in rows], notes=notes)
    distinct = [(place, row) for place, row, first in rows if row is first]
    mapping = _checked_mapping(source, distinct, mapping, strict_columns)
    dataset.mapping = mapping
    reading = replace(reading, indices=_numbers_are_indices(source, distinct, mapping))
    reading = informed_by(distinct, mapping, reading)
    taken = Counter[str]()
    has_ids = any(Fields(row, mapping).has_column("id") for _, row in distinct)
    understood: dict[int, Problem | Unusable] = {}  # by the id() of the first row that says the same
    doubts: dict[str, list[str]] = {}

    for number, (place, row, first) in enumerate(progress(rows, "understanding", "row"), 1):
        if has_ids or id(first) not in understood:
            with located(source, place):
                fields = Fields(row, mapping)
                name = as_text(fields.find("id")[1]) or str(number)
                taken[name] += 1
                name = name if taken[name] == 1 else f"{name}#{taken[name]}"
                if id(first) not in understood:
                    found = read_row(fields, f"{source}, {place}", reading)
                    understood[id(first)] = found
                    for doubt in doubts_about(found, fields, reading.chats) if isinstance(found, Problem) else ():
                        doubts.setdefault(doubt, []).append(place)
        else:
            name = str(number)
        if isinstance(found := understood[id(first)], Unusable):
            dataset.set_aside.append(f"{place}: {found}")
        else:
            dataset.problems.append(Problem(**{**vars(found), "id": name, "columns": row}))

    if not dataset.problems:
        raise NothingUsable(
            f"{source} holds no usable problem ({dataset.set_aside[0]}). Its columns are "
            f"{', '.join(map(str, rows[0][1]))}. Map them with --columns or data.columns: question=NAME,answer=NAME."
        )
    sample = dataset.problems[:: -(-len(dataset.problems) // SAMPLED_ROWS)]
    dataset.notes.extend(at_places(places, doubt) for doubt, places in doubts.items())
    dataset.question_columns.extend(
        dict.fromkeys(x for p in sample for x in question_columns(Fields(p.columns, mapping)))
    )
    if reading.needs_answer and (
        unused := [name for name in unused_prose(sample) if name not in dataset.question_columns]
    ):  # else a reward function may read them
        dataset.notes.append(
            f"the prose in {', '.join(map(str, unused))} is not used. --columns (data.columns) maps a column"
        )
    return dataset


def understand(fields: Fields, where: str, reading: Reading) -> Problem | Unusable:
    """The row's problem, without an id, or why it is set aside."""
    found = whole_problem(fields, where, reading)
    fault = fault_of(found, fields, reading) if isinstance(found, Problem) else ""
    return Unusable(fault) if fault else found


def informed_by(rows: Sequence[Located], mapping: Mapping[str, str], reading: Reading) -> Reading:
    """The reading, with what a file's golds together say about each of them."""
    golds = {}
    for _, row in rows[:: len(rows) // SAMPLED_GOLDS + 1]:
        with suppress(Unusable, Ambiguous):  # such a row is reported when it is read
            fields = Fields(row, mapping)
            golds[read_answer(fields)[0]] = listed_answers(fields)
    firsts = {items[0] if items else gold for gold, items in golds.items()} - {""}
    return replace(reading, has_aliases=lists_aliases(golds.values()), usual_kind=usual_kind(firsts))


def whole_problem(fields: Fields, where: str, reading: Reading) -> Problem | Unusable:
    """The row's problem, unless a part of it is missing or damaged."""
    try:
        problem = to_problem(fields, "", where, reading)
    except Unusable as reason:
        return reason
    if not problem.question and reading.needs_question:
        return Unusable("the question is empty")
    if problem.question.casefold().rstrip(":") in ("total", "grand total", "sum"):
        return Unusable("it is a spreadsheet's total")
    if _SPREADSHEET_DAMAGE.fullmatch(problem.answer):
        return Unusable(f"the answer {problem.answer} looks like one that a spreadsheet rewrote")
    return problem


def _sharing_repeats(rows: Iterable[Located], mapping: Mapping[str, str]) -> Iterator[tuple[str, Any, Any]]:
    """Each row, with the first that says the same. A repeat holds that one's values, so it costs little memory."""
    mapped = {column.partition(".")[0] for role, column in mapping.items() if role != "id"}
    labels, firsts = {*NAMES["id"], "index", "extra_info"} - mapped, dict[bytes, Any]()
    for place, row in progress(rows, "reading", "row"):
        own = {name: value for name, value in row.items() if name in labels}
        try:  # version 2 gives equal values equal bytes
            said = marshal.dumps([item for item in row.items() if item[0] not in own], 2)
            first = firsts.setdefault(hashlib.blake2b(said, digest_size=16).digest(), row)
        except ValueError:  # it holds a date, or another object
            first = row
        yield place, row if first is row else {name: own[name] if name in own else first[name] for name in row}, first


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
                    return numbered_and_checked(_all_rows(source, function()), source)
            hub = f" For a hub data set, write hf:{source}." if re.fullmatch(r"[\w-]+/[\w-]+", source) else ""
            raise HintRLError(f"There is no data file {path}.{hub}")
        if path.is_dir():
            return numbered(hub_sets.load_rows(os.fspath(path)))
        limits.check_unpacked(path.stat().length, limits.MAX_UNPACKED_BYTES, source)
        data = path.read_bytes()
    return file_rows(data, source, encoding, lambda cells: names_question(cells, mapping), notes)


def _all_rows(source: str, returned: Any) -> list[Any]:
    if isinstance(returned, Mapping):
        raise HintRLError(f"{source} returned one row. To generate problems, it takes `seed` with no default.")
    return list(returned)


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
