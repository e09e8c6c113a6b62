"""Probes HINT, MENTOR and SAGE on the GSM8K problems that SmolLM2-1.7B fails, with SmolLM3-3B as the teacher.

    python -m benchmarks.teacher.run DATA/gsm8k/test.jsonl --out runs/teacher

This is the experiment of `hintrl probe`, in stages, so that the three methods share their collapsed groups and their
control. Each stage loads one model, and keeps all that it wrote in OUT/STAGE.jsonl. The same command resumes.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import hintrl
from hintrl import Ask, Context, Grade, Group, Problem, Prompt, Sample
from hintrl.builder import builder_for, open_grader
from hintrl.commands import hint_writers
from hintrl.data.benchmarks import read_named
from hintrl.methods import mentor, sage
from hintrl.methods.requests import Asking, Steps, admitted
from hintrl.parallel import hosts
from hintrl.rollouts.hint_service import leak_check_alone
from hintrl.rollouts.visit import Visit
from hintrl.support import storage
from hintrl.support.logs import progress_bar, show_logs
from hintrl.support.seeding import derive_seed

Row = dict[str, Any]
Work = Callable[[Problem, Context, list[str]], Asking[list[str]]]  # from an earlier stage's texts to its own

STUDENT = {
    "model.path": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "prompt.instruction": "Write one short line for each calculation, and then the final number.",
    "prompt.max_tokens": 512,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": 256,
    "rollout.temperature": 0.7,
}
# A stage's model answers its own `Ask`s, so the teacher is loaded as the policy.
TEACHER = {
    "model.path": "HuggingFaceTB/SmolLM3-3B",
    "prompt.thinking": False,
    "rollout.max_new_tokens": 384,
    "teacher.max_tokens": 320,
    "teacher.max_prompt_tokens": 3072,
}
# Wide batches keep a CPU busy. The teacher's pool keeps each diagnosis's prompt for its draft to read again.
SIZES = {
    STUDENT["model.path"]: {"rollout.slots": 64, "rollout.pool_tokens": 14336},
    TEACHER["model.path"]: {"rollout.slots": 32, "rollout.pool_tokens": 16384},
}
AT_ONCE = {"mentor_hints": 16}  # problems in flight, where more would push each other out of that pool


def fail(problem: Problem, context: Context, _: list[str]) -> Asking[list[str]]:
    """The responses of a bare group, if it collapsed."""
    group = yield Sample(Prompt(problem))
    return [rollout.text for rollout in group.rollouts] if group.collapsed else []


def write_meta_hint(problem: Problem, context: Context, _: list[str]) -> Asking[list[str]]:
    yield from hint_writers.meta(problem, context)
    return list(context.memory.get("columns", {}).values())


def write_mentor_hint(problem: Problem, context: Context, failures: list[str]) -> Asking[list[str]]:
    rollouts = yield [Grade(Prompt(problem), text) for text in failures]
    hint = yield from mentor.write_hint(problem, Group(rollouts), context)
    context.log("fallback", not hint)
    return [hint or context.options.safe_hint]


def write_levels(problem: Problem, context: Context, _: list[str]) -> Asking[list[str]]:
    return list((yield from sage.get_levels(problem, context)))


def retry(problem: Problem, context: Context, hints: list[str]) -> Asking[list[str]]:
    """The hints that pass the leak check and fit. They are tried in turn, until one gives a correct rollout."""
    shown = []
    for hint in hints:
        if not hint or (yield from admitted(Prompt(problem, hint), context)):
            shown.append(hint)
    for hint in shown:
        group = yield Sample(Prompt(problem, hint))
        if not group.collapsed:
            break
    return shown


def retry_blank(problem: Problem, context: Context, _: list[str]) -> Asking[list[str]]:
    return (yield from retry(problem, context, [""] * sage.TOP_LEVEL))


class Stage(NamedTuple):
    work: Work
    method: str  # whose options and prompt it has
    keys: dict[str, Any]
    reads: str = "failures"


STAGES = {
    "failures": Stage(fail, "grpo", STUDENT, reads=""),
    "blank": Stage(retry_blank, "grpo", STUDENT),
    "hint_hints": Stage(write_meta_hint, "hintrl.commands.hint_writers:meta", TEACHER),
    "hint": Stage(retry, "grpo", STUDENT, reads="hint_hints"),
    "mentor_hints": Stage(write_mentor_hint, "mentor", TEACHER),
    "mentor": Stage(retry, "grpo", {**STUDENT, "prompt.hint_position": "before"}, reads="mentor_hints"),
    "sage_hints": Stage(write_levels, "sage", {**STUDENT, "method.max_hint_tokens": 288}),
    "sage": Stage(retry, "grpo", STUDENT, reads="sage_hints"),
}


def read_stage(out: Path, name: str) -> dict[str, Row]:
    """A stage's rows, by their problems' ids."""
    return {row["id"]: row for row in storage.read_journal(storage.locate(out / f"{name}.jsonl"), "id")}


def row_of(visit: Visit) -> Row:
    """All that a stage asked and sampled for a problem, and the texts that it hands on."""
    asks = [(request, reply) for request, reply in visit.exchanges if isinstance(request, Ask)]
    return {
        "id": visit.problem.id,
        **{name: visit.context.memory[name] for name in ("origin", "texts")},
        "counts": visit.context.tally.values(),
        "asks": [{"label": request.label, "message": request.message, "reply": reply} for request, reply in asks],
        "leaks": {hint: reason for (hint, _), reason in visit.leaks.items() if reason},
        "groups": [[{"text": r.text, "outcome": r.outcome} for r in group.rollouts] for group in visit.sampled],
    }


@hosts.command
def run_stage(name: str, file: str, count: int, out: Path) -> None:
    """Works on the problems that the stage lacks, or has from other settings or other inputs."""
    show_logs()
    stage = STAGES[name]
    keys = {**stage.keys, **SIZES[stage.keys["model.path"]], "reward.wait_tokens": 8}
    config = hintrl.load_config(f"cpu:{stage.method}", keys)
    options = config.method.to_dict()
    problems = read_named(file).problems[:count]
    given: dict[str, list[str]] = {problem.id: [] for problem in problems}
    if stage.reads:
        given = {key: row["texts"] for key, row in read_stage(out, stage.reads).items() if row["texts"]}
    settings = json.dumps([stage.keys, options])
    origins = {p.id: derive_seed(settings, p.question, *given[p.id]) for p in problems if p.id in given}
    done = {key: row for key, row in read_stage(out, name).items() if row["origin"] == origins.get(key)}
    waiting = [problem for problem in problems if problem.id in origins and problem.id not in done]
    journal = storage.Journal(storage.locate(out / f"{name}.jsonl"), done.values())
    if not waiting:
        return

    def method(problem: Problem, context: Context) -> Steps:
        texts = yield from stage.work(problem, context, given[problem.id])
        context.memory.update(texts=texts, origin=origins[problem.id])
        return []

    def keep(visit: Visit) -> None:
        journal.add(row_of(visit))
        bar.update()

    with open_grader(config) as grader, progress_bar(name, len(origins), "problem", len(done)) as bar:
        builder = builder_for(config, training=False)
        actor = builder.actor(grader, leak_check_alone(config, grader))
        actor.sampler.use(builder.load_weights())
        visits = [actor.visit(problem, [config.seed, name], options=SimpleNamespace(**options)) for problem in waiting]
        for visit, earlier in zip(visits[AT_ONCE.get(name, len(visits)) :], visits, strict=False):
            visit.waits_for = earlier
        actor.scheduler(keep).run(method, visits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="problems, with their solutions")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--problems", type=int, default=80, help="how many, from the start of the file")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    # A process for each stage, so that one model's memory is free before the next is loaded.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.stages:
            pool.submit(run_stage, name, arguments.file, arguments.problems, arguments.out).result()


if __name__ == "__main__":
    main()
