"""Loads the problems that a config names, and checks them against its method and its limits."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from hintrl.data.order import hold_out
from hintrl.data.reader import read_dataset
from hintrl.errors import HintRLError
from hintrl.logs import log
from hintrl.methods.interface import Method, declaration_of
from hintrl.records import Problem, Prompt
from hintrl.text.prompts import Prompter

LISTED = 10
_COLUMNS = {"hints": "abstract_hint", "solution": "solution"}


def load_problems(config: ConfigDict, method: Method) -> tuple[list[Problem], list[Problem]]:
    """(train, held out)"""
    problems = _read(config.data.train)
    _check_needs(config, method, problems)
    if config.data.eval:
        return problems, _read(config.data.eval)
    problems, held_out = hold_out(problems, config.data.hold_out_cap, config.seed)
    if not problems:
        raise HintRLError(f"{config.data.train} has one question, which leaves none to hold out. Set data.eval.")
    return problems, held_out


def within_limit(problems: Sequence[Problem], prompter: Prompter, source: str) -> list[Problem]:
    """Sets aside the questions that are too long. Cutting one would change the problem."""
    limit = prompter.settings.max_tokens
    fits = [prompter.fits(Prompt(problem)) for problem in problems]
    if not any(fits):
        raise HintRLError(f"Every prompt from {source} is longer than prompt.max_tokens ({limit}).")
    too_long = [problem.id for problem, ok in zip(problems, fits, strict=True) if not ok]
    report_set_aside(source, [f"problem {name}: longer than prompt.max_tokens ({limit})" for name in too_long])
    return [problem for problem, ok in zip(problems, fits, strict=True) if ok]


def report_set_aside(source: str, reasons: Sequence[str]) -> None:
    if reasons:
        more = [f"and {len(reasons) - LISTED} more"] if len(reasons) > LISTED else []
        log.warning(
            "%d row(s) of %s are set aside:\n  %s", len(reasons), source, "\n  ".join([*reasons[:LISTED], *more])
        )


def _read(source: str) -> list[Problem]:
    dataset = read_dataset(source)
    report_set_aside(source, dataset.set_aside)
    return dataset.problems


def _check_needs(config: ConfigDict, method: Method, problems: Sequence[Problem]) -> None:
    for need in declaration_of(method).needs:
        lacking = sum(not getattr(problem, need) for problem in problems)
        if lacking == len(problems):
            raise HintRLError(
                f"The method {config.method_name} needs the column {_COLUMNS[need]}, "
                f"and no row of {config.data.train} has it."
            )
        if lacking:
            log.warning(
                "%d of %d problems have no %s, so they are trained without.", lacking, len(problems), _COLUMNS[need]
            )
