"""What a stored result came from: its models, its rows, the user's code and its settings.

An identity is a flat JSON object. Resuming, `eval`, `hints`, `sweep`, the testbed and the report each compare two.
"""

import dis
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

from hintrl.data.generated import is_generated
from hintrl.grading.rewards import deciding_reward
from hintrl.keys import has_role, outside_mix, with_role
from hintrl.records import Problem
from hintrl.support.code_digest import code_digest
from hintrl.support.credentials import hidden_in_config
from hintrl.support.options import Role
from hintrl.support.plugins import each_reference, is_reference, load_function
from hintrl.teaching.rubrics import rubric_of

Identity = dict[str, Any]
Columns = Collection[str] | None  # that the user's code reads; None is all
CODE = "the code of "
TRAINED_ROWS = "the rows of data.train"
EVALUATED_ROWS = "the rows of data.eval"
RUBRICS = "its rubric"  # among the columns, whichever of them holds it
JUDGES = ("task.environment", "reward.function", "reward.judge")  # the keys of the code that decides a verdict


def identity_of(settings: Mapping[str, Any], inputs: Mapping[str, Any] | None = None) -> Identity:
    """The identity of some config keys: their values, the digests of the code that they name, and `inputs`."""
    code = {}
    for key, reference in functions_in(settings).items():
        code[CODE + reference] = code_digest(load_function(reference, key))
    known = {
        **hidden_in_config(settings),
        **{name: digest for name, digest in code.items() if digest},
        **(inputs or {}),
    }
    return json.loads(json.dumps(known))


def checkpoint_fingerprint(step: int, run_id: str) -> str:
    return f"step {step} of run {run_id}"


def checkpoint_in(fingerprint: str) -> tuple[int, str] | None:
    """The step and the run's id that a model's fingerprint names, or None if the model is no checkpoint."""
    match = re.fullmatch(r"step (\d+) of run (\w+)", fingerprint)
    return (int(match[1]), match[2]) if match else None


def differences(stored: Identity, now: Identity) -> list[str]:
    """A line for each part that differs. A part that either lacks cannot be compared."""
    of_a_mix = {key: None for key in (*stored, *now) if key.startswith("mix.")}  # these come and go
    stored = {**of_a_mix, **stored}
    now = {**of_a_mix, **now}
    return [
        f"{key} was edited" if key.startswith(CODE) else f"{key}: was {was!r}, now {now[key]!r}"
        for key, was in stored.items()
        if now.get(key, was) != was
    ]


def scoring_of(identity: Identity) -> Identity:
    """The part that two scores must share to be compared. Rewards that only shape training are no part of it."""
    terms = with_role(identity, Role.SCORING)
    terms["eval.max_new_tokens"] = terms.get("eval.max_new_tokens") or identity.get("rollout.max_new_tokens")
    functions = each_reference(terms.get("reward.function", ""))
    deciding = deciding_reward(functions, terms.get("reward.correct_by", ""))
    if deciding is not None and not any(key.startswith("mix.") for key in terms):
        terms.update({"reward.function": [*functions, "", ""][deciding], "reward.weights": [], "reward.correct_by": ""})
    named = {
        CODE + x for value in terms.values() if isinstance(value, str | list) for x in map(str, each_reference(value))
    }
    rows = EVALUATED_ROWS, "data.eval"
    return {**terms, **{key: value for key, value in identity.items() if key in named or key in rows}}


def scoring_differences(first: Identity, second: Identity) -> list[str]:
    """Why two results of `scoring_of` may not be compared. Empty if they may."""
    if EVALUATED_ROWS in first and EVALUATED_ROWS in second:  # this other fingerprint counts the rows' hints too
        second = {key: value for key, value in second.items() if key != "data.eval"}
    return differences(first, second)


def functions_in(config: Mapping[str, Any]) -> dict[str, str]:
    """The functions that a config names, by key. Those of a list are numbered."""
    found = {}
    for key, value in config.items():
        own = outside_mix(key)
        if not isinstance(value, str | list | tuple) or (own == "teacher.model" and config.get("teacher.url")):
            continue
        is_generator = own == "data.train" and isinstance(value, str) and is_generated(value)
        if is_generator or key == "method_function" or has_role(key, Role.CODE):
            named = {key: value} if isinstance(value, str) else {f"{key}.{n}": x for n, x in enumerate(value, 1)}
            found.update({name: x for name, x in named.items() if is_reference(x)})
    return found


def columns_read(config: Mapping[str, Any], source: str, keys: Sequence[str]) -> Columns:
    """The columns of a source's rows that reach the functions under these keys."""
    columns: set[str] = set()
    for key in keys:
        if key == "reward.judge":
            columns.update([RUBRICS] if config.get(f"mix.{source}.{key}", config[key]) else ())
            continue
        for reference in each_reference(config.get(f"mix.{source}.{key}", config[key])):
            function = load_function(reference, key)
            names: Columns
            if key == "method_function":  # it is given the whole row
                names = None if code_digest(function) else ()
            elif key == "task.environment":
                names = _keywords_used(function.reset) if hasattr(function, "reset") else None
            else:
                names = _keywords_used(function)
            if names is None:
                return None
            columns.update(names)
    return columns | {"prompt"} if "prompts" in columns else columns


def problem_digest(problem: Problem, columns: Columns, with_gold: bool = True) -> str:
    """A digest of what is asked, with those columns, and of what judges the response. Hints are no part of it."""
    parts: list[Any] = [problem.question, [message.as_dict() for message in problem.history], problem.tools]
    if with_gold:
        parts += [problem.answer, problem.kind, problem.tests and astuple(problem.tests), tuple(problem.scorer or ())]
        parts += problem.aliases
    if columns is None or columns:
        parts.append(columns_as_text(problem, columns))
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def columns_as_text(problem: Problem, columns: Columns) -> str:
    """The same text for the same values, in whatever order a file has its columns."""
    row = {"solution": problem.solution, **{str(name): value for name, value in problem.columns.items()}}
    if columns and RUBRICS in columns:
        row[RUBRICS] = rubric_of(problem, "")
    read = [(name, row[name]) for name in sorted(row) if row[name] is not None and (columns is None or name in columns)]
    return json.dumps(read, default=_as_text)


def rows_digest(digests: Iterable[str]) -> str:
    """The digest of a set of problems, from the digest of each."""
    ordered = sorted(digests)
    return f"{len(ordered)} problems, {hashlib.sha256(' '.join(ordered).encode()).hexdigest()[:16]}"


def _as_text(value: object) -> str:
    text = str(sorted(map(str, value))) if isinstance(value, set | frozenset) else str(value)
    return re.sub(r" at 0x\w+", "", text)


def _keywords_used(function: Callable[..., Any]) -> Columns:
    """Its parameters, or None if it may read any keyword. Most of TRL's reward functions ignore their `**kwargs`."""
    parameters = inspect.signature(function).parameters
    rest = [name for name, parameter in parameters.items() if parameter.kind is parameter.VAR_KEYWORD]
    if not rest:
        return list(parameters)
    code = getattr(function, "__code__", None)
    if not code or hasattr(function, "__wrapped__") or {"locals", "vars"} & set(code.co_names):
        return None
    arguments = [step.argval for step in dis.get_instructions(code)]
    used = (x if isinstance(x, tuple) else (x,) for x in arguments)
    return None if any(rest[0] in names for names in used) else list(parameters)
