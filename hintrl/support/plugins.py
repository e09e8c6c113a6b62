"""The user's functions: those that a config names as `module:function` or `file.py:function`, or holds itself."""

import importlib
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from hintrl.errors import HintRLError, first_line, suggest
from hintrl.support.credentials import hidden_in_text, without_keys
from hintrl.support.seeding import derive_seed

_REFERENCE = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<function>[A-Za-z_]\w*)")
_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen", "<string>")
_loaded: dict[int, tuple[str, Callable[..., Any]]] = {}
files_run: dict[str, tuple[Path, bytes]] = {}  # by their module's name
_passed: dict[str, Callable[..., Any]] = {}  # those that cannot be imported, for whoever has only their name


class Passed(str):
    """A function that was passed in Python. It is stored and compared as its name."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> Self:
        named = getattr(function, "func", function)  # of a partial
        name = getattr(named, "__qualname__", type(named).__qualname__)
        module = getattr(named, "__module__", None) or "__main__"
        self = super().__new__(cls, module + ":" + re.sub(r"\W+", "_", name).strip("_"))
        self.function = _passed[self] = function
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def each_reference(given: str | Sequence[str]) -> list[str]:
    """The references of a key that names no function, one or several."""
    return [reference for reference in ([given] if isinstance(given, str) else given) if reference]


def as_reference(given: Any) -> Any:
    return Passed(given) if callable(given) else given


def as_references(given: Any) -> Any:
    """One function's reference, or a tuple of several. They come as a list, or as text with commas between them."""
    if type(given) is str and "," in given:
        parts = [part.strip("[]()'\" ") for part in given.split(",")]
        given = parts if all(is_reference(part) or part.isidentifier() for part in filter(None, parts)) else given
    references = [as_reference(one) for one in (given if isinstance(given, list | tuple) else [given]) if one != ""]
    return tuple(references) if len(references) > 1 else next(iter(references), "")


def reference_of(function: object) -> str | None:
    """What `load_function` was given for it, so that another host can load it too."""
    return _loaded.get(id(function), (None,))[0]


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def load_function(reference: str, role: str) -> Callable[..., Any]:
    """The function that a reference names. `role` is the setting that holds the reference; errors name it."""
    function = reference.function if isinstance(reference, Passed) else _find(reference, role)
    _loaded[id(function)] = str(reference), function
    return function


def accepted_by(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that the function takes, out of those given."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_all or name in parameters}


def is_users_file(file: str) -> bool:
    """Whether it is neither hintrl's nor an installed library's."""
    return not (file.startswith((_OURS, *_LIBRARIES)) or "site-packages" in file or "dist-packages" in file)


class Source(NamedTuple):
    own: str
    whole: str  # its file, where it has one, since it may call others there


def source_of(function: Callable[..., Any]) -> Source | None:
    """A user's function's source. None for a library's, and where Python has none, as after `python -c`."""
    defined = inspect.unwrap(getattr(function, "func", function))
    defined = defined if inspect.isroutine(defined) or inspect.isclass(defined) else type(defined).__call__
    try:
        file = inspect.getfile(defined)
        own = inspect.getsource(defined)
    except (OSError, TypeError):
        return None
    if not is_users_file(file):
        return None
    return Source(own, "".join(linecache.getlines(file)) if os.path.exists(file) else own)


def describe(error: BaseException) -> str:
    """An error in a user's function, with the last of their own lines that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)][-1:] or frames[:1]
    cause = str(error) if isinstance(error, HintRLError) else first_line(error)
    if not own:
        return cause
    return f"{without_keys(cause)} (at {own[0].filename}, line {own[0].lineno}: {hidden_in_text(own[0].line or '')})"


@contextmanager
def users_code(role: str) -> Iterator[None]:
    """Turns a mistake into one message. $HINTRL_DEBUG keeps the traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, HintRLError) and describe(error) == str(error):
            raise
        cause = error if os.environ.get("HINTRL_DEBUG") else None
        raise HintRLError(f"{role} failed: {describe(error)}") from cause


def _find(reference: str, role: str) -> Callable[..., Any]:
    if not (match := _REFERENCE.fullmatch(reference)):
        raise HintRLError(f"{role} must be a function, module:function or file.py:function, not {reference!r}.")
    module = _load_module(match["module"], role)
    name = match["function"]
    function = getattr(module, name, None)
    if reference in _passed and (function is None or isinstance(function, type)):
        return _passed[reference]
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise HintRLError(f"{role}: {match['module']} has no function {name}. {suggest(name, known)}")
    return function


def _load_module(name: str, role: str) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    # `python -m hintrl` finds modules in the current folder, so `hintrl` does too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        return _load_file(Path(name)) if name.endswith(".py") else importlib.import_module(name)
    except HintRLError:
        raise
    except (Exception, SystemExit) as error:
        raise HintRLError(f"{role}: cannot import {name}: {describe(error)}") from error


def _load_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # The content is part of the name, so a notebook sees edits to the file.
    return run_file(f"hintrl_user_{derive_seed(str(path.resolve()), source.hex()):x}", path, source)


def run_file(name: str, path: Path, source: bytes) -> ModuleType:
    """The module of that name, which is made from the source unless it is there already."""
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        files_run[name] = path, source
    return sys.modules[name]
