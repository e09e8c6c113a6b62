"""Grades a response that holds a program."""

import json
import math
import re
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hintrl.errors import HintRLError
from hintrl.grading.harness import CANNOT_RUN_APART
from hintrl.grading.sandbox import Sandbox
from hintrl.grading.suites import runnable, suite_for
from hintrl.records import CodeTests, Outcome, Problem, Verdict
from hintrl.text.answers import after_thinking
from hintrl.text.templates import cut_middle

SUITE_TIME_FACTOR = 6  # a unittest class is many tests, and BigCodeBench's are slow
FEEDBACK_CHARS = 500  # of each of a failed test's input and outputs
_FENCE = re.compile(r"^[ \t]*```[ \t]*([\w+]*)[ \t]*$", re.MULTILINE)
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


def extract_code(text: str, entry_point: str = "") -> str:
    """The last Python block, preferring one that defines the function. Without a block, the whole text."""
    text = re.sub(r"(?<=\S)( *```(?:python)?)$", r"\n\1", after_thinking(text), flags=re.MULTILINE)
    pieces = _FENCE.split(text)  # prose, language, code, "", prose, ...
    blocks = [code for language, code in zip(pieces[1::4], pieces[2::4], strict=False) if _is_python(language, code)]
    for wanted in (rf"^\s*def {re.escape(entry_point)}\b", r"^\s*(def|class) |input\(|stdin"):
        if found := [code for code in blocks if re.search(wanted, code, re.MULTILINE)]:
            return found[-1].strip("\n")
    return (blocks[-1] if blocks else pieces[0]).strip("\n")


def grade_code(sandbox: Sandbox, tests: CodeTests, text: str) -> Verdict:
    code = extract_code(text, tests.entry_point)
    if not code.strip():
        return Verdict(Outcome.NO_ANSWER)
    if tests.kind == "unittest":
        sandbox = replace(sandbox, seconds=sandbox.seconds * SUITE_TIME_FACTOR)
    suite = suite_for(tests)
    job: dict[str, Any] = {"kind": tests.kind, "entry_point": tests.entry_point, **suite._asdict()}
    preamble = runnable(tests.preamble)
    job |= {"tests": tests.source, "given": preamble}
    if tests.entry_point and code[0].isspace() and f"def {tests.entry_point}(" not in code:  # only a body
        job |= {"preamble": "", "code": tests.preamble + code}
    else:
        job |= {"preamble": preamble, "code": textwrap.dedent(code) if code[0].isspace() else code}

    for number, (given, expected) in enumerate(tests.cases or [("", "")], 1):
        run = sandbox.run(job, given)
        if tests.source and run.result == CANNOT_RUN_APART:
            run = sandbox.run({**job, "is_apart": False}, given)
        if not run.completed:
            fault, shown = run.error or "it ended before the tests did", {}
        elif tests.kind == "stdin" and not _same_output(run.stdout, expected):
            fault, shown = "wrong output", {"Expected": expected, "Got": run.stdout}
        elif tests.kind == "call" and not _same_value(run.result, json.loads(expected)):
            fault, shown = "wrong result", {"Expected": expected, "Got": json.dumps(run.result)}
        else:
            continue
        detail, shown = (f"case {number}: {fault}", {"Input": given, **shown}) if tests.cases else (fault, shown)
        feedback = [detail, *(f"{name}: {cut_middle(text.strip(), FEEDBACK_CHARS)}" for name, text in shown.items())]
        return Verdict(Outcome.WRONG, detail=detail, feedback="\n".join(feedback))
    return Verdict(Outcome.CORRECT)


def check_packages(sandbox: Sandbox, problems: Sequence[Problem]) -> None:
    """Refuses problems whose tests import a package that the sandbox lacks, since they would fail a right program."""
    needs = [(problem.id, suite_for(problem.tests).packages) for problem in problems if problem.tests]
    packages = sorted({package for _, needed in needs for package in needed} - sys.stdlib_module_names)
    if not packages:
        return
    code = f"import importlib.util as u; print(*(name for name in {packages} if not u.find_spec(name)))"
    found = replace(sandbox, seconds=60).run({"kind": "stdin", "code": code})
    missing = found.stdout.split()
    lacking = [name for name, needed in needs if set(needed) & set(missing)]
    if lacking:
        raise HintRLError(
            f"The tests of {len(lacking):,} problem(s), such as {lacking[0]}, import packages that are not installed "
            f"beside hintrl: {', '.join(missing)}. Install them, or remove those rows."
        )


def _is_python(language: str, code: str) -> bool:
    return language.lower() in ("", "py", "python", "python3") and bool(code.strip())


def _same_output(printed: str, expected: str) -> bool:
    """Line by line and word by word. An expected decimal is met within 1e-6."""
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    return [*map(len, ours)] == [*map(len, theirs)] and all(
        a == b or ("." in b and all(map(_DECIMAL.fullmatch, (a, b))) and _same_value(float(a), float(b)))
        for line, wanted in zip(ours, theirs, strict=True)
        for a, b in zip(line, wanted, strict=True)
    )


def _same_value(result: Any, expected: Any) -> bool:
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_same_value, result, expected))
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, rel_tol=1e-6, abs_tol=1e-6)
    return result == expected
