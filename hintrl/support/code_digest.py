"""A digest of a user's function and of all their code that it uses, which tells whether it was edited.

It follows names through the function's file and the user's modules that it imports. Comments, layout and unused
definitions do not count. Libraries are not followed, and nor are files that the code opens.
"""

import ast
import functools
import hashlib
import importlib.util
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from hintrl.support.plugins import is_users_file

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_PLAIN = str | bytes | int | float | tuple | list | dict | None
_MUTATORS = {name for kind in (dict, list, set) for name in dir(kind)}
_trees: weakref.WeakKeyDictionary[ModuleType, tuple[object, ast.Module]] = weakref.WeakKeyDictionary()
_first_seen: dict[tuple[int, str], tuple[object, object]] = {}


def code_digest(function: Callable[..., Any]) -> str:
    """A digest of a function and of the user's code that it uses. It is empty for hintrl's and libraries' functions."""
    walk = _Walk()
    walk.add_value(function)
    return hashlib.sha256("\n".join(walk.pieces).encode(errors="replace")).hexdigest()[:16] if walk.pieces else ""


class _Walk:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._seen: dict[int, object] = {}

    def add_value(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self.pieces.append(re.sub(r" at 0x\w+", "", ascii(value)))
        elif not self._is_new(value):
            return
        elif isinstance(value, functools.partial):
            self._add_values([value.func, *value.args, *(x for item in value.keywords.items() for x in item)])
        elif inspect.ismethod(value):
            self._add_values([value.__func__, value.__self__])
        elif inspect.isfunction(value):
            self._add_function(value)
        elif inspect.isclass(value):
            self._add_class(value)
        elif inspect.ismodule(value):
            self._add_names(value, None)
        elif hasattr(value, "__wrapped__"):  # as by functools.cache or jax.jit
            self.add_value(value.__wrapped__)
        elif _is_users_class(type(value)):
            self.add_value(type(value))
            self._add_values(_as_first_seen(value, name, x) for name, x in getattr(value, "__dict__", {}).items())

    def _add_values(self, values: Iterable[Any]) -> None:
        for value in list(values):
            self.add_value(value)

    def _is_new(self, thing: object) -> bool:
        is_new = id(thing) not in self._seen
        self._seen[id(thing)] = thing
        return is_new

    def _add_function(self, function: Any) -> None:
        code = function.__code__
        if hasattr(function, "__wrapped__"):
            self.add_value(function.__wrapped__)
        if not is_users_file(code.co_filename) and code.co_filename != "<string>":
            return
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        nodes = [node for node in ast.walk(_tree_of(module)) if _first_line(node) == code.co_firstlineno]
        if module and nodes and Path(code.co_filename).name == Path(module.__file__ or "").name:
            self._add_nodes(module, nodes)
        else:
            self._add_without_source(function)
        for name, value in inspect.getclosurevars(function).nonlocals.items():
            self.add_value(_as_first_seen(function, name, value))
        self._add_values(_as_first_seen(function, "defaults", x) for x in [function.__defaults__] if x)

    def _add_without_source(self, function: Any) -> None:
        """Adds a function from its compiled code and its globals' values, which in a notebook are all there is."""
        for code in _codes_in(function.__code__):
            constants = [x for x in code.co_consts if isinstance(x, _PLAIN)]
            self.pieces.append(ascii((code.co_code, code.co_names, constants)))
            used = [function.__globals__[name] for name in code.co_names if name in function.__globals__]
            self._add_values(_as_first_seen(value, "", value) for value in used)

    def _add_class(self, kind: type) -> None:
        if not _is_users_class(kind):
            return
        module = sys.modules[kind.__module__]
        nodes = [x for x in ast.walk(_tree_of(module)) if isinstance(x, ast.ClassDef) and x.name == kind.__name__]
        if nodes:
            self._add_nodes(module, nodes)
        else:
            members = {name: x for name, x in vars(kind).items() if callable(x) or not name.startswith("__")}
            self._add_values(_as_first_seen(kind, name, getattr(x, "fget", x)) for name, x in members.items())
        self._add_values(kind.__bases__)

    def _add_nodes(self, module: ModuleType, nodes: Iterable[ast.AST]) -> None:
        for node in filter(self._is_new, nodes):
            self.pieces.append(ast.unparse(node))
            inside = list(ast.walk(node))
            for statement in inside:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    self._add_import(module, statement)
            self._add_names(module, {x.id for x in inside if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)})

    def _add_names(self, module: ModuleType, names: set[str] | None) -> None:
        """The statements at the top of the module that give those names their values. None stands for all."""
        for statement in _tree_of(module).body:
            bound = set(_bound_by(statement))
            is_needed = bool(bound) if names is None else bool(bound & {*names, "*"})
            if is_needed and isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(module, statement, names)
            elif is_needed:
                self._add_nodes(module, [statement])

    def _add_import(
        self, module: ModuleType, statement: ast.Import | ast.ImportFrom, names: set[str] | None = None
    ) -> None:
        for alias in statement.names:
            if names is not None and alias.name != "*" and _name_of(alias) not in names:
                continue
            if isinstance(statement, ast.Import):
                self._add_values(_users_module(alias.name))
                continue
            name = "." * statement.level + (statement.module or "")
            for imported in _users_module(name, module.__package__):
                self._add_names(imported, names if alias.name == "*" else {alias.name})
                if hasattr(imported, "__path__"):
                    self._add_values(_users_module(f"{imported.__name__}.{alias.name}"))


def _tree_of(module: ModuleType | None) -> ast.Module:
    """A module's syntax tree, which is empty unless the module is the user's.

    A file is read once a load, so an edit counts only once Python runs it.
    """
    file = getattr(module, "__file__", None)
    if not (module and file and file.endswith(".py") and is_users_file(file)):
        return ast.Module([], [])
    spec = module.__spec__
    if module not in _trees or _trees[module][0] is not spec:
        _trees[module] = spec, ast.parse(Path(file).read_bytes() if Path(file).exists() else "")
    return _trees[module][1]


def _users_module(name: str, package: str | None = None) -> list[ModuleType]:
    """The module, imported now if a function would do so later. Empty if it is a library's, or is not there."""
    try:
        name = importlib.util.resolve_name(name, package)
        top = sys.modules.get(name.partition(".")[0]) or importlib.util.find_spec(name.partition(".")[0])
        spec = getattr(top, "__spec__", top)
        places = [spec.origin] if spec and spec.has_location else getattr(spec, "submodule_search_locations", None)
        return [importlib.import_module(name)] if any(is_users_file(str(x)) for x in places or ()) else []
    except ImportError:  # the code may do without it, and says so itself if it cannot
        return []


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users_file(file) if file else kind.__module__ == "__main__"


def _as_first_seen(owner: object, name: str, value: Any) -> Any:
    """A value as it was before the code ran, since a counter or a cache is no edit."""
    kept = ascii(value) if isinstance(value, list | dict) else value
    return _first_seen.setdefault((id(owner), name), (owner, kept))[1]


def _first_line(node: ast.AST) -> int | None:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return None
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound_by(node: ast.AST) -> Iterator[str]:
    """The names that a statement defines, assigns or may change, as in `TABLE[key] = 1` or `TABLE.update(...)`."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield _name_of(node)
    elif isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple | ast.List):
        yield from _root_of(node)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        if isinstance(node.value.func, ast.Attribute) and node.value.func.attr in _MUTATORS:
            yield from _root_of(node.value.func)
    elif not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.comprehension):
                yield from _bound_by(child)


def _root_of(node: ast.AST) -> Iterator[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id
