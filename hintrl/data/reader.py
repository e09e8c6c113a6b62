"""Reads problems from HINT's JSONL and from GSM8K's."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hintrl.errors import HintRLError
from hintrl.plugins import is_reference, load_function
from hintrl.records import Problem


@dataclass
class Dataset:
    source: str
    problems: list[Problem] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)  # where each such row is, and why


def read_dataset(source: str) -> Dataset:
    """`source` is a file, or a `module:function` that returns rows."""
    rows = (
        enumerate(load_function(source, "data")(), 1)
        if is_reference(source)
        else _json_lines(Path(source).expanduser())
    )
    dataset = Dataset(source)
    for line, row in rows:
        if not isinstance(row, Mapping) or "question" not in row or "answer" not in row:
            raise HintRLError(f"{source}, line {line}: a row needs the columns question and answer.")
        problem = _problem(str(line), row)
        if problem.question and problem.answer:
            dataset.problems.append(problem)
        else:
            dataset.set_aside.append(f"line {line}: the {'answer' if problem.question else 'question'} is empty")
    if not dataset.problems:
        raise HintRLError(f"{source} holds no problem with a question and an answer.")
    return dataset


def _json_lines(path: Path) -> Iterable[tuple[int, Any]]:
    if not path.is_file():
        raise HintRLError(f"There is no data file {path}.")
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except ValueError as error:
                raise HintRLError(f"{path}, line {number}: this is not JSON ({error}).") from error


def _problem(name: str, row: Mapping[str, Any]) -> Problem:
    question, answer, hint, solution = (
        "" if row.get(key) is None else str(row[key]).strip()
        for key in ("question", "answer", "abstract_hint", "solution")
    )
    if "####" in answer:
        solution, answer = answer, answer.rpartition("####")[2].strip()
    return Problem(name, question, answer, solution or None, (hint,) if hint else (), row)
