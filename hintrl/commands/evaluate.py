"""`hintrl eval`"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Annotated, Any

from ml_collections import ConfigDict

from hintrl.builder import open_grader
from hintrl.checks import check_config
from hintrl.commands.flags import RECIPE, TASK_NAMES, DataRoot, Flag, KeyFlags, TaskConfig, TaskLimit
from hintrl.config import all_sources, flatten, resolve_config, with_overrides
from hintrl.data.benchmarks import named_sets
from hintrl.errors import HintRLError
from hintrl.evaluation.evaluator import Evaluator
from hintrl.evaluation.regrading import scored_rows, update_verdicts
from hintrl.evaluation.scores import Results, averages, lenient_scores, score_task
from hintrl.evaluation.store import Store, generations
from hintrl.evaluation.tasks import Task, load_tasks
from hintrl.grading import text
from hintrl.grading.grader import Grader, warn_of_checker_errors
from hintrl.grading.kinds import kind_of
from hintrl.grading.pool import CheckerError
from hintrl.grading.self_test import why_unanswerable
from hintrl.keys import has_role, outside_mix, with_role
from hintrl.parallel import hosts
from hintrl.records import Outcome, Problem
from hintrl.rollouts.actor import unanswered
from hintrl.rollouts.tasks import evaluation_readings
from hintrl.support import storage
from hintrl.support.credentials import hidden_in_config
from hintrl.support.logs import log, show_logs
from hintrl.support.options import Role
from hintrl.workdir.models import workdir_settings

_KEY_FLAGS = KeyFlags(
    repeats="eval.repeats",
    temperature="eval.temperature",
    max_new_tokens="eval.max_new_tokens",
    extract="reward.extract",
    unsafe_code="reward.unsafe_code",
)
_TRAINING_ONLY = {"rollout.temperature": "eval.temperature", "rollout.group_size": "eval.repeats"}


@hosts.command
def evaluate(
    model: Annotated[storage.Name | None, Flag("a hub id, a folder, or a workdir as DIR[@STEP|@best]", default=None)],
    tasks: Annotated[Sequence[storage.Name] | str, TASK_NAMES],
    out: Annotated[storage.Name, Flag("for results.json and generations.jsonl", "DIR")],
    data_root: DataRoot = "",
    limit: TaskLimit = 0,
    task_config: TaskConfig = None,
    config: Annotated[str | ConfigDict | None, RECIPE] = None,
    overrides: Annotated[Mapping[str, Any] | None, _KEY_FLAGS] = None,
    regrade: Annotated[bool, Flag("grade the stored generations again, with no model")] = False,
) -> Results:
    """Evaluates without hints, or resumes the evaluation that `out` holds.

    Settings come from `config`, then from what the model was trained with, then from `overrides`.
    """
    show_logs()
    overrides = dict(overrides or {})
    store = Store(out)
    entries = [tasks] if isinstance(tasks, str) else [os.fspath(task) for task in tasks]
    if regrade and not store.done:
        raise HintRLError(f"{store.folder} holds no generations to grade again.")
    _check_arguments(model, limit, overrides, regrade)
    store.check_results_unedited()
    overrides = {**store.kept_settings, **overrides}
    if regrade:
        entries = entries or [f"{name}={task['source']}" for name, task in store.plan["tasks"].items()]
        resolved = resolve_config(config or "base", {**store.settings_of(named_sets(entries)), **overrides})
        check_config(resolved, required="")
    else:
        resolved = resolve_config(config or "base", overrides)
    # Tasks come before the model, so that a misspelt one is refused before a long download.
    inherited = workdir_settings(os.fspath(model)) if model else {}
    readings = evaluation_readings(with_overrides(resolved, {**inherited, **overrides}), len(entries) == 1)
    loaded = load_tasks(entries, os.fspath(data_root) or resolved.data.root, task_config, readings, limit)

    evaluator = None
    if not regrade:
        evaluator = Evaluator(os.fspath(model or ""), resolved, overrides, choose_dtype=config is None)
        resolved = evaluator.config

    sources = all_sources(resolved)
    configs = {task.name: flatten(sources[task.problems[0].source]) for task in loaded}
    with open_grader(resolved) as grader, closing(evaluator.builder) if evaluator else nullcontext():
        for judge in grader.judges.values():
            judge.keep_replies(store.folder, "judge")
        grader.check(problem for task in loaded for problem in task.problems)
        for task in loaded:
            task.set_aside_if(functools.partial(why_unanswerable, grader))
        if evaluator:
            for task in loaded:
                evaluator.plan(task, store, limit)
        for task in loaded:
            if regrade:
                _set_aside_as_before(task, store)
            update_verdicts(task, store, grader.of(task.problems[0]), configs[task.name], always=regrade)
            if regrade:
                _check_sampled(task, store, limit)
        settings = with_role(flatten(resolved), Role.GRADING)
        store.keep_settings([task.name for task in loaded], hidden_in_config(settings))
        with store.save() as journal:
            if evaluator:
                evaluator.sample(store, journal, grader)
        scored = {task.name: _scores(task, store, grader, configs[task.name], limit) for task in loaded}

    every = {**store.read_results(), **scored}
    store.write_results({"tasks": every, "averages": averages(every)})
    log.info("results.json and generations.jsonl are in %s.", store.folder)
    return Results(scored, averages(scored), store.plan["step"])


def _check_arguments(model: storage.Name | None, limit: int, overrides: Mapping[str, Any], regrade: bool) -> None:
    if not model and not regrade:
        raise HintRLError("Name the model with --model, or pass --regrade to grade stored generations again.")
    if limit < 0:
        raise HintRLError(f"The limit must be 0 (all problems) or more, not {limit}.")
    resolve_config("base", {key: value for key, value in overrides.items() if not key.startswith("method.")})
    for key in overrides:
        is_read = outside_mix(key).startswith(("reward.", "judge.", "data.")) if regrade else has_role(key, Role.EVAL)
        if key in _TRAINING_ONLY or not is_read:
            instead = f" Set {_TRAINING_ONLY[key]}." if key in _TRAINING_ONLY and not regrade else ""
            raise HintRLError(f"{key} has no effect on {'grading' if regrade else 'an evaluation'}.{instead}")


def _chosen(task: Task, store: Store, limit: int) -> list[Problem]:
    return task.problems[: limit or store.plan["tasks"][task.name]["limit"] or None]


def _set_aside_as_before(task: Task, store: Store) -> None:
    """Without the model, only the stored plan says which problems its chat template refused."""
    planned = store.plan["tasks"].get(task.name, {})
    refused = planned.get("refused", {})
    task.set_aside_if(lambda problem: refused.get(problem.id, ""))
    planned["set_aside"] = task.set_aside


def _check_sampled(task: Task, store: Store, limit: int) -> None:
    """Short responses finish first, so the score of an unfinished evaluation would be biased."""
    problems = _chosen(task, store, limit)
    too_long = set(store.plan["tasks"][task.name].get("too_long", ()))
    sampled = sum((task.name, problem.id) in store.done or problem.id in too_long for problem in problems)
    if sampled < len(problems):
        raise HintRLError(
            f"Only {sampled} of the {len(problems)} problems of {task.name} were sampled, so it has no score. Finish "
            "it with --model in place of --regrade, which samples only the rest."
        )


def _scores(task: Task, store: Store, grader: Grader, config: Mapping[str, Any], limit: int) -> dict[str, Any]:
    """Its entry in `results.json`."""
    for_resuming = ("digests", "settings", "refused")
    planned = {key: x for key, x in store.plan["tasks"][task.name].items() if key not in for_resuming}
    problems = _chosen(task, store, limit)
    repeats = planned["sampling"]["repeats"]
    groups = [
        store.done.get((task.name, p.id)) or generations(task.name, p, unanswered(p, repeats).rollouts)
        for p in problems
    ]
    failed = [row["detail"] for group in groups for row in group if row["outcome"] == Outcome.CHECKER_ERROR]
    if failed:
        warn_of_checker_errors(task.name, failed, repeats * len(groups))
    own = grader.of(problems[0])
    extracts = own.is_built_in and not any(p.tests or p.scorer for p in problems)
    scores = score_task(problems, groups, _voting(own) if extracts else None)
    if extracts and scores["scores"]:
        scores.update(lenient_scores(problems, groups, own))

    planned["too_long"] = [problem.id for problem in problems if (task.name, problem.id) not in store.done]
    if planned.get("trained_on"):
        seen = set(planned["trained_on"])
        planned["trained_on"] = [problem.id for problem in problems if problem.id in seen]
    return {**planned, "rows": scored_rows(task, problems, config), **scores}


def _voting(grader: Grader) -> Callable[[Problem, str], str]:
    """A function that gives equal answers one key."""

    @functools.cache
    def canonical(answer: str) -> str:
        try:
            return str(grader.ask_checker("canonical", answer))
        except (TimeoutError, CheckerError) as error:
            log.warning("The vote takes %.60r as it is spelt: the checker failed on it (%r).", answer, error)
            return answer

    def vote(problem: Problem, answer: str) -> str:
        if problem.choices or grader.settings.grader == "exact":
            return answer
        return text.canonical(answer) if kind_of(problem) == "text" else canonical(answer)

    return vote
