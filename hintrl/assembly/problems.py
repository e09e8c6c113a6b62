"""Loads the problems that a config names, and checks them against its method and its limits."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.loading import flatten
from hintrl.assembly.teachers import require_teacher
from hintrl.data import audit
from hintrl.data.benchmarks import named_sets, read_named
from hintrl.data.earlier import earlier_readings
from hintrl.data.order import fingerprint, hold_out
from hintrl.errors import HintRLError
from hintrl.grading import self_test
from hintrl.grading.grader import Grader
from hintrl.interface.method import Method, needs_of
from hintrl.records import Problem, Prompt
from hintrl.support import ladder
from hintrl.support.logs import log, progress
from hintrl.support.plugins import load_function
from hintrl.text.prompts import Prompter

HELD_OUT = "held_out"
TESTED_ANSWERS = 64
TEST_SECONDS = 5
# What a method may need: the column that holds it, and the kind of `hintrl hints` that writes it.
_COLUMNS = {
    "hints": ("abstract_hint", "meta"),
    "solution": ("solution", "solution"),
    "levels": ("level_1 (with level_2 and level_3)", "levels"),
    "tiers": ("knowledge_components_parts (with the planning and solution tiers)", "scaffold"),
}


def read_problems(config: ConfigDict, source: str, strict_columns: bool = True) -> list[Problem]:
    dataset = read_named(source, config.data.root, **_reading(config, strict_columns))
    audit.report(dataset)
    return dataset.problems


def _reading(config: ConfigDict, strict_columns: bool) -> dict[str, Any]:
    keys = {name: config.data[name] for name in ("columns", "encoding", "answer_kind")}
    return {**keys, "strict_columns": strict_columns, "needs_answer": not config.reward.function}


def load_problems(config: ConfigDict, method: Method) -> tuple[list[Problem], dict[str, list[Problem]]]:
    """The training problems, and the evaluation sets by name."""
    problems = read_problems(config, config.data.train)
    check_needs(config, method, problems)
    sets = {name: read_problems(config, x, strict_columns=False) for name, x in named_sets([config.data.eval]).items()}
    for name, evaluated in sets.items():
        audit.warn_listing(f"problem(s) of {name} are also trained on", audit.overlap(problems, evaluated))
    if not sets:
        problems, sets[HELD_OUT] = hold_out(problems, config.data.hold_out_cap, config.seed)
        if not problems:
            raise HintRLError(f"{config.data.train} has one question, which leaves none to hold out. Set data.eval.")
    return problems, {name: evaluated[: config.data.eval_limit or None] for name, evaluated in sets.items()}


def earlier_fingerprints(config: ConfigDict) -> Iterator[dict[str, str]]:
    """Those that the training and the evaluation problems had, under each way in which they were once read."""
    data = config.data
    readings = [earlier_readings(data.train, data.root, **_reading(config, strict_columns=True))]
    for source in named_sets([data.eval]).values():
        readings.append(earlier_readings(source, data.root, **_reading(config, strict_columns=False)))
    for problems, *sets in itertools.product(*readings):
        if not sets:
            problems, *sets = hold_out(problems, data.hold_out_cap, config.seed)
        evaluated = [problem for some in sets for problem in some[: data.eval_limit or None]]
        yield {"data.train": fingerprint(problems), "data.eval": fingerprint(evaluated)}


def warn_of_wrong_verdicts(grader: Grader, problems: Sequence[Problem]) -> None:
    """The grader's test of itself, on a sample. A user's reward is never called."""
    if not grader.settings.function:
        sample = problems[:: ladder.parts(len(problems), TESTED_ANSWERS)]
        heading = f"of {len(sample)} sampled answers fail the grader's test; `hintrl data --check` tests all"
        audit.warn_listing(f"{heading}. {self_test.ADVICE}", self_test.faults_of(grader, sample, TEST_SECONDS))


def load_all_problems(configs: Sequence[ConfigDict]) -> list[Problem]:
    """Reads and checks what these runs will, once for those that agree."""
    deciding = ("data.", "method", "teacher.", "reward.function")
    problems: list[Problem] = []
    for config in {str([x for key, x in flatten(c).items() if key.startswith(deciding)]): c for c in configs}.values():
        trained, held_out = load_problems(config, load_function(config.method_function, "The method"))
        problems += [*trained, *(problem for some in held_out.values() for problem in some)]
    return problems


def within_limit(problems: Sequence[Problem], prompter: Prompter, source: str) -> list[Problem]:
    """Sets aside the questions that are too long. Cutting one would change the problem."""
    limit = prompter.settings.max_tokens
    distinct = {(problem.question, bool(problem.choices), bool(problem.tests)): problem for problem in problems}
    measured = {key: prompter.fits(Prompt(p)) for key, p in progress(distinct.items(), "measuring prompts", "prompt")}
    fits = [measured[problem.question, bool(problem.choices), bool(problem.tests)] for problem in problems]
    if not any(fits):
        raise HintRLError(f"Every prompt from {source} is longer than prompt.max_tokens ({limit}).")
    too_long = [problem.id for problem, ok in zip(problems, fits, strict=True) if not ok]
    reasons = [f"problem {name}: longer than prompt.max_tokens ({limit})" for name in too_long]
    audit.warn_listing(f"row(s) of {source} are set aside", reasons)
    return [problem for problem, ok in zip(problems, fits, strict=True) if ok]


def check_needs(config: ConfigDict, method: Method, problems: Sequence[Problem]) -> None:
    for need in needs_of(method, config.method.to_dict()):
        if need == "teacher":
            require_teacher(config)
            continue
        column, kind = _COLUMNS[need]
        lacking = sum(not getattr(problem, need) for problem in problems)
        if lacking == len(problems):
            raise HintRLError(
                f"The method {config.method_name} needs the column {column}, and no row of {config.data.train} has "
                f"it. This writes it: hintrl hints {config.data.train} --kind {kind} --teacher TEACHER --out FILE"
            )
        if lacking:
            log.warning("%d of %d problems have no %s, so they are trained without.", lacking, len(problems), column)
