"""Brings an evaluation's stored verdicts up to date with its rows and its grader, or refuses where it cannot."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from hintrl.data.order import fingerprint
from hintrl.errors import HintRLError, Outdated
from hintrl.evaluation.store import Store, response_of, with_verdict
from hintrl.evaluation.tasks import Task
from hintrl.grading.grader import Grader
from hintrl.grading.kinds import kind_of
from hintrl.records import Outcome, Problem
from hintrl.rollouts.judge import grade_stored
from hintrl.support.logs import log
from hintrl.support.seeding import derive_seed
from hintrl.workdir import migrations
from hintrl.workdir.identity import CODE, JUDGES, columns_read, identity_of, problem_digest, rows_digest


def update_verdicts(task: Task, store: Store, grader: Grader, config: Mapping[str, Any], always: bool) -> None:
    """Grades again the stored generations whose verdicts are out of date.

    `grader` and `config` are those of the task's own source. The store is changed in memory only.
    """
    planned = store.plan["tasks"].get(task.name)
    if not planned:
        raise HintRLError(f"{store.folder} holds no generations of {task.name}.")
    grading = _grading_of(task, grader, config)
    _forget_misread(task, store, planned.get("grading", {}).get("answers", grading["answers"]) != grading["answers"])
    before = planned.get("digests", {})
    if not always and migrations.lacks_record_of_code(planned, grader.has_environment):
        store.retire(task.name)

    stored = [problem for problem in task.problems if (task.name, problem.id) in store.done]
    wanted = {problem.id: problem for problem in [*stored, *task.problems[: planned["limit"] or None]]}
    now = _digests(wanted.values(), config, grading)

    for problem in stored:
        if before.get(problem.id, now[problem.id])["asked"] != now[problem.id]["asked"]:
            raise _another_problem(problem.id, task)
    outdated = {problem.id for problem in stored if always or before.get(problem.id) != now[problem.id]}
    unjudged = {problem.id for problem in stored if _has_checker_error(store.done[task.name, problem.id])}
    if not grader.has_environment:
        _grade_again(task.name, [p for p in stored if p.id in outdated or p.id in unjudged], store, grader)
    elif outdated:
        raise Outdated(
            f"The episodes of {task.name} cannot be graded again, since their environments are gone.",
            "Use a new --out.",
        )
    else:
        for name in unjudged:
            del store.done[task.name, name]  # it is played again
    planned.update(grading=grading, digests={**before, **now})


def scored_rows(task: Task, problems: Sequence[Problem], config: Mapping[str, Any]) -> str:
    """A digest of the problems with their ids, by which two evaluations are paired."""
    columns = columns_read(config, "", JUDGES)
    # Some of reasoning-gym's entries differ from one process to the next.
    digests = (task.generated if p.scorer and task.generated else problem_digest(p, columns) for p in problems)
    return rows_digest(f"{problem.id}:{digest}" for problem, digest in zip(problems, digests, strict=True))


def _digests(
    problems: Iterable[Problem], config: Mapping[str, Any], grading: Mapping[str, Any]
) -> dict[str, dict[str, str]]:
    """Two digests for each problem: of what its generations depend on, and of what their verdicts do."""
    asking = columns_read(config, "", ["task.environment"])
    judging = columns_read(config, "", JUDGES)
    grader = str(sorted(item for item in grading.items() if item[0] != "answers"))
    return {
        problem.id: {
            "asked": problem_digest(problem, asking, with_gold=False),
            "judged": f"{derive_seed(grader, kind_of(problem), problem_digest(problem, judging)):016x}",
        }
        for problem in problems
    }


def _has_checker_error(rows: Sequence[Mapping[str, Any]]) -> bool:
    return any(row["outcome"] == Outcome.CHECKER_ERROR for row in rows)


def _grade_again(task: str, problems: Sequence[Problem], store: Store, grader: Grader) -> None:
    if not problems:
        return
    log.info("%s: grading the stored generations of %d problems again.", task, len(problems))
    graded = grade_stored(grader, [(p, list(map(response_of, store.done[task, p.id]))) for p in problems])
    for problem, verdicts in zip(problems, graded, strict=True):
        pairs = zip(store.done[task, problem.id], verdicts, strict=True)
        store.done[task, problem.id] = [with_verdict(row, problem, verdict) for row, verdict in pairs]


def _grading_of(task: Task, grader: Grader, config: Mapping[str, Any]) -> dict[str, Any]:
    """The grader's settings and code, and the answers' fingerprint, as they are stored."""
    grading = asdict(replace(grader.settings, workers=0))
    del grading["wait_tokens"]  # it is the scheduler's
    grading["answers"] = task.generated or fingerprint(task.problems)
    if grader.judge:
        grading.update(grader.judge.terms)
    else:
        del grading["judge"], grading["rubric"]  # so that the verdicts of an evaluation without one stay current
    functions = {key: config[key] for key in ("reward.function", "reward.judge")}
    code = {key: x for key, x in identity_of(functions).items() if key.startswith(CODE)}
    return json.loads(json.dumps({**grading, **code}))


def _forget_misread(task: Task, store: Store, reading_differs: bool) -> None:
    """Drops the generations for questions that are now read better. Any other change of a question is refused."""
    asked = {name: rows[0]["question"] for (owner, name), rows in store.done.items() if owner == task.name}
    changed = {p.id: asked[p.id] for p in task.problems if asked.get(p.id, p.question) != p.question}
    if not (changed or reading_differs):
        return
    stored_fingerprint = store.plan["tasks"][task.name].get("grading", {}).get("answers", "")
    misread = migrations.misread_questions(changed, task.source, task.readings(), stored_fingerprint)
    for name in changed:
        if name not in misread:
            raise _another_problem(name, task)
        del store.done[task.name, name]


def _another_problem(name: str, task: Task) -> Outdated:
    return Outdated(f"Problem {name} of {task.source} is not the one that was sampled.", "Use a new --out.")
