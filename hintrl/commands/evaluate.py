"""`hintrl eval`"""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.checks import check_config
from hintrl.assembly.examiner import Examiner
from hintrl.assembly.loading import flatten, resolve_config, with_overrides
from hintrl.assembly.tasks import evaluation_readings, open_grader
from hintrl.data.earlier import warn_of_better_reading
from hintrl.data.order import fingerprint
from hintrl.errors import HintRLError
from hintrl.evaluation.scores import Results, averages, score_task
from hintrl.evaluation.store import FORMAT, Store, response_of, with_verdict
from hintrl.evaluation.tasks import Task, load_tasks
from hintrl.grading import text
from hintrl.grading.grader import Grader, warn_of_checker_errors
from hintrl.grading.kinds import kind_of
from hintrl.grading.pool import CheckerError
from hintrl.parallel import hosts
from hintrl.records import Outcome, Problem
from hintrl.run.sources import workdir_settings
from hintrl.support import storage
from hintrl.support.keys import outside_mix
from hintrl.support.logs import log, show_logs
from hintrl.support.plugins import each_reference, load_function, source_of
from hintrl.support.seeding import derive_seed

_READ_KEYS = (
    "seed",
    "model.",
    "mesh.",
    "prompt.",
    "rollout.",
    "reward.",
    "eval.",
    "data.columns",
    "data.encoding",
    "data.answer_kind",
    "data.root",
    "data.options",
    "data.chats",
    "task.",
)
_STORED_KEYS = ("reward.", "data.", "task.", "mix.")  # all that grading again needs
_TRAINING_ONLY = {"rollout.temperature": "eval.temperature", "rollout.group_size": "eval.repeats"}


@hosts.command
def evaluate(
    model: storage.Name | None,
    tasks: Sequence[storage.Name] | str,
    out: storage.Name,
    data_root: storage.Name = "",
    limit: int = 0,
    task_config: storage.Name | Mapping[str, Any] | None = None,
    config: str | ConfigDict | None = None,
    overrides: Mapping[str, Any] | None = None,
    regrade: bool = False,
) -> Results:
    """Evaluates without hints, or resumes the evaluation that `out` holds.

    Settings come from `config`, then from what the model was trained with, then from `overrides`. With
    `regrade`, the stored generations are graded again, and no model is needed.
    """
    show_logs()
    overrides = dict(overrides or {})
    store = Store(out)
    entries = [tasks] if isinstance(tasks, str) else [os.fspath(task) for task in tasks]
    if regrade and not store.done:
        raise HintRLError(f"{store.folder} holds no generations to grade again.")
    _check_arguments(model, limit, overrides, regrade)
    overrides = {**store.kept_settings, **overrides}
    if regrade:
        entries = entries or [f"{name}={task['source']}" for name, task in store.plan["tasks"].items()]
        resolved = resolve_config(config or "base", {**store.plan["settings"], **overrides})
        check_config(resolved, required="")
    else:
        resolved = resolve_config(config or "base", overrides)
    # Tasks come before the model, so that a misspelt one is refused before a long download.
    inherited = workdir_settings(os.fspath(model)) if model else {}
    readings = evaluation_readings(with_overrides(resolved, {**inherited, **overrides}), len(entries) == 1)
    loaded = load_tasks(entries, os.fspath(data_root) or resolved.data.root, task_config, readings, limit)

    sampler = None
    if not regrade:
        sampler = Examiner(os.fspath(model or ""), resolved, overrides, choose_dtype=config is None)
        resolved = sampler.config

    with open_grader(resolved) as grader:
        grader.check(problem for task in loaded for problem in task.problems)
        plans = [sampler.plan(task, store, limit) for task in loaded] if sampler else []
        for task in loaded:
            _regrade(task, store, grader.of(task.problems[0]), always=regrade)
        store.plan["settings"] = {key: x for key, x in flatten(resolved).items() if key.startswith(_STORED_KEYS)}
        with store.save() as journal:
            if sampler:
                sampler.sample(plans, store, journal, grader)
        return _write_results(loaded, store, grader, limit)


def _check_arguments(model: storage.Name | None, limit: int, overrides: Mapping[str, Any], regrade: bool) -> None:
    if not model and not regrade:
        raise HintRLError("Name the model with --model, or pass --regrade to grade stored generations again.")
    if limit < 0:
        raise HintRLError(f"The limit must be 0 (all problems) or more, not {limit}.")
    resolve_config("base", {key: value for key, value in overrides.items() if not key.startswith("method.")})
    for key in overrides:
        if key in _TRAINING_ONLY or not outside_mix(key).startswith(("reward.", "data.") if regrade else _READ_KEYS):
            instead = f" Set {_TRAINING_ONLY[key]}." if key in _TRAINING_ONLY and not regrade else ""
            raise HintRLError(f"{key} has no effect on {'grading' if regrade else 'an evaluation'}.{instead}")


def _regrade(task: Task, store: Store, grader: Grader, always: bool) -> None:
    """Stored verdicts are kept only while the grader's settings and the answers are the same."""
    if not (planned := store.plan["tasks"].get(task.name)):
        raise HintRLError(f"{store.folder} holds no generations of {task.name}.")
    grading = _grading_of(task, grader)
    _forget_misread(task, store, planned.get("grading", {}).get("answers", grading["answers"]) != grading["answers"])
    stored = [(p, store.done[task.name, p.id]) for p in task.problems if (task.name, p.id) in store.done]
    unjudged = [problem for problem, rows in stored if any(row["outcome"] == Outcome.CHECKER_ERROR for row in rows)]
    is_outdated = bool(stored) and (always or planned.get("grading") != grading)
    if grader.has_environment and is_outdated:
        raise HintRLError(
            f"The episodes of {task.name} cannot be graded again, since their environments are gone. Use a new --out."
        )
    if grader.has_environment:
        for problem in unjudged:
            del store.done[task.name, problem.id]  # it is played again
    elif is_outdated or unjudged:
        log.info("%s: grading the stored generations of %d problems again.", task.name, len(stored))
        graded = grader.grade_all([(problem, list(map(response_of, rows))) for problem, rows in stored])
        for (problem, rows), verdicts in zip(stored, graded, strict=True):
            pairs = zip(rows, verdicts, strict=True)
            store.done[task.name, problem.id] = [with_verdict(row, problem, verdict) for row, verdict in pairs]
    planned["grading"] = grading


def _grading_of(task: Task, grader: Grader) -> dict[str, Any]:
    """All that its verdicts depend on, as it is stored."""
    grading = asdict(replace(grader.settings, workers=0))
    grading["answers"] = task.generated or fingerprint(task.problems)
    if not task.generated:  # a generator gives as many problems as the limit asks for
        grading["kinds"] = derive_seed(*map(kind_of, task.problems))
    references = each_reference(grader.settings.function)
    sources = [source_of(load_function(reference, "reward.function")) for reference in references]
    if any(sources):
        grading["source"] = derive_seed(*(source.whole for source in sources if source))
    return json.loads(json.dumps(grading))


def _forget_misread(task: Task, store: Store, reading_differs: bool) -> None:
    """Drops the generations for questions that an earlier release misread. Any other change of one is refused."""
    asked = {name: rows[0]["question"] for (owner, name), rows in store.done.items() if owner == task.name}
    changed = [problem.id for problem in task.problems if asked.get(problem.id, problem.question) != problem.question]
    if not (changed or reading_differs):
        return
    readings = task.earlier_readings()
    once_asked = {(problem.id, problem.question) for reading in readings for problem in reading}
    for name in changed:
        if (name, asked[name]) not in once_asked:
            raise HintRLError(f"Problem {name} of {task.source} is not the one that was sampled. Use a new --out.")
        del store.done[task.name, name]
    if changed or store.plan["tasks"][task.name]["grading"]["answers"] in map(fingerprint, readings):
        warn_of_better_reading(task.source, "this evaluation")


def _write_results(tasks: Sequence[Task], store: Store, grader: Grader, limit: int) -> Results:
    @functools.cache
    def canonical(answer: str) -> str:
        try:
            return str(grader.ask_checker("canonical", answer))
        except (TimeoutError, CheckerError) as error:
            log.warning("The vote takes %.60r as it is spelt: the checker failed on it (%r).", answer, error)
            return answer

    def vote(problem: Problem, answer: str) -> str:
        if problem.choices or grader.of(problem).settings.grader == "exact":
            return answer
        return text.canonical(answer) if kind_of(problem) == "text" else canonical(answer)

    scored = {}
    for task in tasks:
        planned = store.plan["tasks"][task.name]
        problems = [p for p in task.problems[: limit or planned["limit"] or None] if (task.name, p.id) in store.done]
        if not problems:
            raise HintRLError(f"{store.folder} holds no generations of {task.name}.")
        if len(problems) < planned["problems"] and not limit:
            log.warning("Only %d of the %d problems of %s were sampled.", len(problems), planned["problems"], task.name)
        rows = [row for problem in problems for row in store.done[task.name, problem.id]]
        if failed := [row["detail"] for row in rows if row["outcome"] == Outcome.CHECKER_ERROR]:
            warn_of_checker_errors(task.name, failed, len(rows))
        own = grader.of(problems[0])
        votes = not (own.settings.function or own.has_environment or any(p.tests or p.scorer for p in problems))
        scores = score_task(problems, [store.done[task.name, p.id] for p in problems], vote if votes else None)
        scored[task.name] = {**planned, **scores}
    results = Results(scored, averages(scored))
    stored = {"format": FORMAT, "model": store.plan["model"], **asdict(results)}
    storage.write_whole(store.results_file, json.dumps(stored, indent=2) + "\n")
    log.info("results.json and generations.jsonl are in %s.", store.folder)
    return results
