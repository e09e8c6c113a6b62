"""What a code problem's tests need: the packages that they import, the program's names, and perhaps its process."""

import ast
import builtins
import functools
import re
import sys
import warnings
from typing import NamedTuple

from hintrl.records import CodeTests

OWN_MODULE = "solution"  # tests may import the program under this name
# Tests that import only these compare plain values, and change nothing that the program reads.
_PLAIN_MODULES = {
    *("abc", "array", "bisect", "cmath", "collections", "copy", "dataclasses", "datetime", "decimal", "enum"),
    *("fractions", "functools", "hashlib", "heapq", "itertools", "json", "math", "numpy", "operator", "pytest"),
    *("random", "re", "sortedcontainers", "statistics", "string", "sys", "time", "typing", "unittest", "__future__"),
    *("base64", "zlib", OWN_MODULE),
}
_SHARES_STATE = re.compile(
    r"\bmock\b|(?<!Random)\bseed\(|\bsys\.std|\bassert(?:Logs|Warns)|\bglobals\(|\beval\(|\bexec\("
)


class Suite(NamedTuple):
    packages: tuple[str, ...]  # that the tests or the preamble cannot do without
    modules: tuple[str, ...]  # of the standard library, that the tests use and leave to the program to import
    wanted: tuple[str, ...]  # the names that the tests take from the program
    is_apart: bool  # the tests can run in a process of their own


@functools.lru_cache(maxsize=1024)
def suite_of(source: str, preamble: str, entry_point: str) -> Suite:
    tests = _parsed(source)
    given = _parsed(preamble)
    nodes = list(ast.walk(tests))
    imported = _imports(tests) | _imports(given)
    attempts = [node for node in (*nodes, *ast.walk(given)) if isinstance(node, ast.Try)]
    optional = {name for attempt in attempts for name in _imports(attempt)}

    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    undefined = used - _bound(tests) - _bound(given)
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = undefined & owners & sys.stdlib_module_names
    own_imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == OWN_MODULE]
    wanted = (undefined - modules - set(vars(builtins))) | set(re.findall(r"^\w+", entry_point))
    wanted |= {alias.name for node in own_imports for alias in node.names} - {"*"}
    wanted |= {x.attr for x in nodes if isinstance(x, ast.Attribute) and getattr(x.value, "id", "") == OWN_MODULE}

    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    has_helper_class = not all(any("TestCase" in ast.unparse(base) for base in one.bases) for one in classes)
    is_apart = imported | modules <= _PLAIN_MODULES and not has_helper_class and not _SHARES_STATE.search(source)
    return Suite(
        packages=tuple(sorted(imported - optional - {OWN_MODULE})),
        modules=tuple(sorted(modules)),
        wanted=tuple(sorted(wanted or undefined - modules)),  # one of MBPP's functions is called sum
        is_apart=is_apart,
    )


def suite_for(tests: CodeTests) -> Suite:
    return suite_of(tests.source, runnable(tests.preamble), tests.entry_point)


def parse_python(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of escapes in its strings
        return ast.parse(source)


def _parsed(source: str) -> ast.Module:
    """The code's tree. Code that is not Python has an empty one, and fails when it is run."""
    try:
        return parse_python(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _imports(tree: ast.AST) -> set[str]:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _bound(tree: ast.AST) -> set[str]:
    """The names that the code defines, in any scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            names.add(node.name or "")
    return names


def runnable(preamble: str) -> str:
    """A prompt without a docstring ends in a function's head, which needs a body."""
    code = [line for line in preamble.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    return (
        f"{preamble}    pass\n"
        if code and re.search(r":\s*(#.*)?$", code[-1]) and not re.search(r"[\"']{3}\s*$", code[-1])
        else preamble
    )
