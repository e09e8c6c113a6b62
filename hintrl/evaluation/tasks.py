"""The tasks of one evaluation: their problems, and how each is sampled."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hintrl.data import audit
from hintrl.data.benchmarks import BENCHMARKS, GENERATED, named_sets, read_named
from hintrl.errors import HintRLError, suggest
from hintrl.records import Problem
from hintrl.support import storage
from hintrl.workdir.earlier_readings import earlier_readings

_SETTINGS = {
    "repeats": ("a whole number above 0", lambda x: type(x) is int and x > 0),
    "max_new_tokens": ("a whole number above 0", lambda x: type(x) is int and x > 0),
    "temperature": ("a number, at least 0", lambda x: type(x) in (int, float) and 0 <= x < float("inf")),
    "top_p": ("above 0 and at most 1", lambda x: type(x) in (int, float) and 0 < x <= 1),
    "top_k": ("a whole number", lambda x: type(x) is int and x >= 0),
    "distribution": ('"in" or "out"', lambda x: x in ("in", "out")),
}


@dataclass
class Task:
    name: str
    source: str  # where it was read from
    problems: list[Problem]  # all that the source holds, whatever the limit
    set_aside: list[str]
    settings: dict[str, Any]  # from the task file
    readings: Callable[[], list[list[Problem]]] = list  # its problems, in each way that stored results may have them
    generated: str = ""  # the fingerprint of its generator, if it has one

    def set_aside_if(self, fault_of: Callable[[Problem], str]) -> None:
        """Sets aside, and lists, the problems that have a fault."""
        self.problems, reasons = audit.without_faults(self.problems, fault_of, self.source)
        self.set_aside += reasons


def load_tasks(
    entries: Sequence[str],
    root: str,
    task_file: storage.Name | Mapping[str, Any] | None,
    readings: Mapping[str, Mapping[str, Any]],
    limit: int = 0,
) -> list[Task]:
    """The tasks that `entries` name, with their problems and settings.

    `readings` has the keywords of `read_named`, by source. A task with the name of a mix's source belongs to it.
    """
    sets = named_sets(entries)
    if not sets:
        raise HintRLError(f"Name at least one task: a file, or one of {', '.join(BENCHMARKS)}.")
    given = settings_by_task(task_file, sets)
    tasks = []
    for name, source in sets.items():
        in_mix = name if name in readings else ""
        reading = readings[in_mix]
        dataset = read_named(source, root, generated=limit or GENERATED, **reading)
        audit.report(dataset, has_environment=not reading.get("needs_question", True))
        problems = [replace(problem, source=in_mix) for problem in dataset.problems] if in_mix else dataset.problems
        settings = given[name]
        if benchmark := BENCHMARKS.get(source) or BENCHMARKS.get(name):
            settings.setdefault("distribution", "in" if benchmark.in_distribution else "out")
        found = os.path.abspath(dataset.source) if os.path.exists(dataset.source) else dataset.source
        readings_of_task = functools.partial(earlier_readings, source, root, **reading)
        tasks.append(Task(name, found, problems, dataset.set_aside, settings, readings_of_task, dataset.generated))
    return tasks


def settings_by_task(task_file: storage.Name | Mapping[str, Any] | None, names: Collection[str]) -> dict[str, Any]:
    given = _read_task_file(task_file, [*names, *BENCHMARKS, "default"])
    return {name: {**given.get("default", {}), **given.get(name, {})} for name in names}


def check_repeats(task: str, repeats: int, temperature: float) -> None:
    if repeats > 1 and not temperature:
        raise HintRLError(f"{task} has {repeats} repeats at temperature 0, which would all be equal.")


def _read_task_file(file: storage.Name | Mapping[str, Any] | None, names: Sequence[str]) -> Mapping[str, Any]:
    if not file:
        return {}
    where, given = (
        ("task_config", file) if isinstance(file, Mapping) else (file, storage.read_json(storage.locate(file)))
    )
    if not isinstance(given, Mapping) or not all(isinstance(settings, Mapping) for settings in given.values()):
        raise HintRLError(f'{where} must map tasks to their settings, as in {{"aime24": {{"repeats": 32}}}}.')
    for name, settings in given.items():
        if name not in names:
            raise HintRLError(f"{where}: there is no task {name}. {suggest(name, names)}")
        for key, value in settings.items():
            if key not in _SETTINGS:
                raise HintRLError(f"{where}: {name} has no setting {key}. {suggest(key, _SETTINGS)}")
            if not _SETTINGS[key][1](value):
                raise HintRLError(f"{where}: {key} of {name} must be {_SETTINGS[key][0]}, not {value!r}.")
    return given
