"""`hintrl data`"""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from hintrl.commands.flags import AnswerKind, ColumnNames, DataFile, DataRoot, Encoding, Flag
from hintrl.data import audit
from hintrl.data.benchmarks import read_named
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
) -> list[Problem]:
    """The problems of a file, a data set or a benchmark, as training would read them.

    Rows set aside, and overlap with the evaluation sets in `against`, are logged in full. Repeats are summarised.
    """
    show_logs()
    data_root = os.fspath(data_root)
    dataset = _read(os.fspath(source), data_root, columns=columns, encoding=encoding, answer_kind=answer_kind)
    problems = dataset.problems
    audit.report(dataset, limit=None)
    for other in against:
        shared = audit.overlap(problems, read_named(other, data_root, columns=columns, strict_columns=False).problems)
        audit.warn_listing(f"problem(s) of {other} are also in {dataset.source}", shared, limit=None)
        if not shared:
            log.info("No problem of %s is in %s.", other, dataset.source)
    by_kind = Counter(map(kind_of, problems))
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
    if check:
        _check_grader(problems, dataset.source)
    return problems


def problem_as_json(problem: Problem) -> dict[str, Any]:
    """The line that `hintrl data` prints for a problem."""
    shown = {name: getattr(problem, name) for name in ("id", "question", "answer", "solution", "hints")}
    for name in ("history", "replies"):
        if getattr(problem, name):
            shown[name] = [message.as_dict() for message in getattr(problem, name)]
    return {**shown, "kind": kind_of(problem)}


def _read(source: str, root: str, **options: Any) -> Dataset:
    """Data with no answers is shown as `sft` would read it, or, with no replies either, as a reward function would."""
    try:
        return read_named(source, root, **options)
    except NothingUsable:
        if source == "-":  # it cannot be read twice
            raise
        dataset = read_named(source, root, supervised=True, needs_answer=False, **options)
        dataset.notes.append("no row has an answer, so it suits only sft, a reward function or an environment")
        return dataset


def _check_grader(problems: Sequence[Problem], source: str) -> None:
    with Grader(RewardSettings()) as grader:
        faults = self_test.faults_of(grader, problems)
    audit.warn_listing(f"answer(s) of {source} fail the grader's test. {self_test.ADVICE}", faults, limit=None)
    if not faults:
        log.info("Every answer accepts itself, and rejects its changed forms. Code was not run.")
