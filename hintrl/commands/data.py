"""`hintrl data`"""

import os
from collections.abc import Sequence

from hintrl.data import audit
from hintrl.data.benchmarks import read_named
from hintrl.records import Problem
from hintrl.support.logs import log, show_logs


def read_data(
    source: str | os.PathLike[str],
    columns: str = "",
    encoding: str = "",
    against: Sequence[str] = (),
    data_root: str = "",
) -> list[Problem]:
    """The problems of a file, a data set or a benchmark, as training would read them.

    Rows set aside, and overlap with the evaluation sets in `against`, are logged in full. Repeats are summarised.
    """
    show_logs()
    dataset = read_named(os.fspath(source), data_root, columns=columns, encoding=encoding)
    problems = dataset.problems
    audit.report(dataset, limit=None)
    for other in against:
        shared = audit.overlap(problems, read_named(other, data_root, columns=columns, strict_columns=False).problems)
        audit.warn_listing(f"problem(s) of {other} are also in {dataset.source}", shared, limit=None)
        if not shared:
            log.info("No problem of %s is in %s.", other, dataset.source)
    counts = {
        "with a solution": sum(bool(problem.solution) for problem in problems),
        "with hints": sum(bool(problem.hints) for problem in problems),
        "multiple choice": sum(bool(problem.choices) for problem in problems),
        "code": sum(bool(problem.tests) for problem in problems),
    }
    kinds = "".join(f", {count:,} {kind}" for kind, count in counts.items() if count)
    log.info("%s: %s problems%s. %d row(s) set aside.", source, f"{len(problems):,}", kinds, len(dataset.set_aside))
    log.info("The question is made of: %s.", ", ".join(dataset.question_columns))
    return problems
