"""Code rows, in the layouts of HumanEval, MBPP, BigCodeBench and LiveCodeBench."""

import ast
import base64
import pickletools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hintrl.data import limits
from hintrl.data.columns import Fields, Unusable, as_text, as_texts, as_written, structured
from hintrl.errors import first_line
from hintrl.grading.suites import parse_python
from hintrl.records import CodeTests

# A column called `language` may also name the question's, such as en.
OTHER_LANGUAGES = {
    *("java", "c", "c++", "cpp", "c#", "csharp", "go", "rust", "javascript", "js", "typescript", "kotlin"),
    *("ruby", "php", "scala", "swift", "perl", "lua", "julia", "haskell", "bash", "shell", "sql"),
}
_TEST_CODE = re.compile(r"^\s*(?:assert\b|def |class )", re.MULTILINE)
_CHECKED = re.compile(r"^check\((\w+)\)", re.MULTILINE)
_BESIDE_SET_UP = ("query", "problem_description", "instruction", "description")  # then these hold the question
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}


class CodeTask(NamedTuple):
    question: str
    solution: str | None
    tests: CodeTests


def read_code_task(fields: Fields, question: str, where: str) -> CodeTask | None:
    if "test_list" in fields:
        task = _with_assertions(fields, question)
    elif "public_test_cases" in fields or "private_test_cases" in fields:
        task = _with_cases(fields, question, where)
    elif "test" in fields and ("entry_point" in fields or _has_only_tests(fields)):
        task = _with_test_code(fields, question)
    else:
        return None
    _check_python(fields, task.tests.source)
    return task


def _has_only_tests(fields: Fields) -> bool:
    """A column called `test` may as well say which exam a question is from."""
    return not fields.has_column("answer") and bool(_TEST_CODE.search(_code(fields, "test")))


def _check_python(fields: Fields, tests: str) -> None:
    language = as_text(fields["language"] or fields["lang"]).casefold()
    if language in OTHER_LANGUAGES:
        raise Unusable(f"its language is {language}, and only Python is run")
    try:
        parse_python(tests)
    except _NOT_PYTHON as error:
        raise Unusable(f"its tests are not Python, and only Python is run ({first_line(error)})") from error


def _fenced(code: str) -> str:
    return f"```python\n{code.strip(chr(10))}\n```"


def _code(fields: Fields, *names: str) -> str:
    """A value as source code. It is not stripped, since a function's body starts with its indentation."""
    return next((_as_code(fields[name]) for name in names if fields[name] is not None), "")


def _as_code(value: Any) -> str:
    """A list of texts is its lines."""
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    return as_written("\n".join(value) if is_lines else value)


def _with_assertions(fields: Fields, question: str) -> CodeTask:
    if not (assertions := as_texts(fields["test_list"])):
        raise Unusable("it has no tests")
    imports, solution = "\n".join(as_texts(fields["test_imports"])), _code(fields, "code", "solution")
    tests = CodeTests("script", "\n".join([imports, _code(fields, "test_setup_code"), *assertions]), preamble=imports)
    # Only the tests say what the function must be called.
    shown = f"{question}\n\nIt must pass these tests:\n{_fenced(chr(10).join(assertions))}"
    return CodeTask(shown, _fenced(solution) if solution else None, tests)


def _with_test_code(fields: Fields, question: str) -> CodeTask:
    source = _code(fields, "test")
    name = _code(fields, "entry_point").strip() or next(iter(_CHECKED.findall(source)), "")
    if not source.strip():
        raise Unusable("it has no tests")
    if not name:
        raise Unusable("it has tests, but no entry_point to name the function that they call")
    start, body = _code(fields, "complete_prompt", "prompt"), _code(fields, "canonical_solution", "solution")
    defines_it = re.search(rf"^( *)def {re.escape(name.rpartition('.')[2])}\b", start, re.MULTILINE)
    is_set_up = not defines_it and _is_set_up(start)
    start = start.rstrip() + "\n" if is_set_up or (defines_it and not defines_it[1]) else ""
    if is_set_up and question == start.strip():
        beside = (as_text(fields[name]) for name in _BESIDE_SET_UP if fields[name] is not None)
        question = next(beside, question if re.search(r"#|\"{3}", question) else "")  # a comment may ask something
    elif start and question == start.strip():
        question = f"Complete this function.\n\n{_fenced(start)}"
    if re.search(r"^def check\(", source, re.MULTILINE) and not re.search(r"^check\(", source, re.MULTILINE):
        source += f"\ncheck({name})\n"
    kind = "unittest" if re.search(r"^class \w+\(.*TestCase\)", source, re.MULTILINE) else "script"
    solution = _fenced(body if is_set_up else start + body) if body else None
    return CodeTask(question, solution, CodeTests(kind, source, start, name))


def _is_set_up(prompt: str) -> bool:
    """Whether a prompt is code that imports what a solution may use, as LeetCodeDataset's is, and asks nothing."""
    try:
        statements = parse_python(prompt).body
    except _NOT_PYTHON:
        return False
    return any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in statements)


def _with_cases(fields: Fields, question: str, where: str) -> CodeTask:
    cases = [*_cases(fields["public_test_cases"], where), *_cases(fields["private_test_cases"], where)]
    if not cases:
        raise Unusable("it has no tests")
    pairs = tuple((_as_code(case["input"]), _as_code(case["output"])) for case in cases)
    solution = _fenced(_code(fields, "solution")) if fields["solution"] else None
    if cases[0].get("testtype", "stdin") == "stdin":
        shown = f"{question}\n\nRead from standard input, and write to standard output."
        return CodeTask(shown, solution, CodeTests("stdin", cases=pairs))
    if not (name := fields["metadata.func_name"]):
        raise Unusable("its tests call a function, and metadata has no func_name")
    shown = f"{question}\n\nStart from this code:\n{_fenced(_code(fields, 'starter_code'))}"
    return CodeTask(shown, solution, CodeTests("call", entry_point=name, cases=pairs))


def _cases(value: Any, where: str) -> list[Mapping[str, Any]]:
    if isinstance(value, str) and not value.lstrip().startswith("["):
        value = _unpack(value, where)
    cases = structured(value) or []
    if not isinstance(cases, list) or not all(isinstance(c, Mapping) and {"input", "output"} <= set(c) for c in cases):
        raise Unusable("its test cases are not a list of inputs and outputs")
    return cases


def _unpack(packed: str, where: str) -> str:
    """The text inside base64(zlib(pickle(text))). The pickle is listed, never loaded: loading one can run any code."""
    try:
        operations = pickletools.genops(limits.inflate(base64.b64decode(packed), where))
        content = [(op.name, argument) for op, argument, _ in operations if op.name not in _PICKLE_FRAMING]
    except ValueError as error:
        raise Unusable(f"its packed tests cannot be read ({error})") from error
    if len(content) != 1 or "UNICODE" not in content[0][0]:
        raise Unusable("its packed tests hold more than text")
    return str(content[0][1])
