"""`hintrl data`"""

import functools
import json
import os
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from hintrl.commands.flags import AnswerKind, AnswerLists, ColumnNames, DataFile, DataRoot, Encoding, Flag
from hintrl.config import load_config
from hintrl.data import audit
from hintrl.data.benchmarks import read_named
from hintrl.data.layouts import ONLY_FOR_SFT
from hintrl.data.reader import Dataset, NothingUsable
from hintrl.grading import self_test
from hintrl.grading.grader import Grader
from hintrl.grading.kinds import kind_of
from hintrl.keys import RewardSettings
from hintrl.records import Problem
from hintrl.support.logs import log, show_logs


def read_data(
    source: DataFile,
    columns: ColumnNames = "",
    encoding: Encoding = "",
    against: Annotated[Sequence[str], Flag("report overlap with these sets", "TASK", nargs="+")] = (),
    data_root: DataRoot = "",
    answer_kind: AnswerKind = "auto",
    check: Annotated[bool, Flag("have the grader test itself on every answer")] = False,
    answer_lists: AnswerLists = "auto",
    method: Annotated[str, Flag("read it as this method would, such as sft", "METHOD")] = "",
) -> list[Problem]:
    """The problems of a file, a data set or a benchmark, as training would read them.

    Rows set aside, and overlap with the evaluation sets in `against`, are logged in full. Repeats are summarised.
    """
    show_logs()
    data_root = os.fspath(data_root)
    how = {"columns": columns, "encoding": encoding, "answer_kind": answer_kind, "answer_lists": answer_lists}
    is_supervised = bool(method) and load_config("base", method=method).data.supervised
    dataset = _read(os.fspath(source), data_root, method, supervised=is_supervised, **how)
    audit.report(dataset, limit=None)
    problems = dataset.problems
    if not is_supervised:
        with Grader(RewardSettings()) as grader:
            fault_of = functools.partial(self_test.why_unanswerable, grader)
            problems, reasons = audit.without_faults(problems, fault_of, dataset.source, limit=None)
        dataset.set_aside += reasons
    for other in against:
        shared = audit.overlap(problems, read_named(other, data_root, columns=columns, strict_columns=False).problems)
        audit.warn_listing(f"problem(s) of {other} are also in {dataset.source}", shared, limit=None)
        if not shared:
            log.info("No problem of %s is in %s.", other, dataset.source)
    by_kind = Counter(kind_of(problem) for problem in problems if problem.has_gold)
    counts = {
        "with a solution": sum(bool(problem.solution) for problem in problems),
        "with hints": sum(bool(problem.hints) for problem in problems),
        "maths": by_kind["maths"],
        "text": by_kind["text"],
        "multiple choice": by_kind["choice"],
        "code": by_kind["code"],
    }
    kinds = "".join(f", {count:,} {kind}" for kind, count in counts.items() if count)
    log.info("%s: %s problems%s. %d row(s) set aside.", source, f"{len(problems):,}", kinds, len(dataset.set_aside))
    log.info("The question is made of: %s.", ", ".join(dataset.question_columns))
    for_sft = sum(reason.endswith(ONLY_FOR_SFT) for reason in dataset.set_aside)
    if for_sft:
        log.info("sft also reads %s of the rows that are set aside. --method sft shows them.", f"{for_sft:,}")
    if check:
        _check_grader(problems, dataset.source)
    return problems


def problem_as_json(problem: Problem) -> dict[str, Any]:
    """The line that `hintrl data` prints for a problem."""
    shown = {name: getattr(problem, name) for name in ("id", "question", "answer", "solution", "hints")}
    for name in ("history", "replies"):
        if getattr(problem, name):
            shown[name] = [message.as_dict() for message in getattr(problem, name)]
    if problem.aliases:
        shown["aliases"] = problem.aliases
    if problem.tools:
        shown["tools"] = list(map(json.loads, problem.tools))
    return {**shown, "kind": kind_of(problem) if problem.has_gold else None}


def _read(source: str, root: str, method: str, **options: Any) -> Dataset:
    """The data set. With no method and no answers, it is read as `sft` or a reward function would read it."""
    try:
        return read_named(source, root, **options)
    except NothingUsable:
        if method or source == "-":  # that cannot be read twice
            raise
        dataset = read_named(source, root, **{**options, "supervised": True, "needs_answer": False})
        dataset.notes.append("no row has an answer, so it suits only sft, a reward function or an environment")
        return dataset


def _check_grader(problems: Sequence[Problem], source: str) -> None:
    with Grader(RewardSettings()) as grader:
        faults = self_test.faults_of(grader, problems)
    audit.warn_listing(f"answer(s) of {source} fail the grader's test. {self_test.ADVICE}", faults, limit=None)
    if not faults:
        log.info("Every answer accepts itself, and rejects its changed forms. Code was not run.")
