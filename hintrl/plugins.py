"""Loads the functions that a config names as `module:function` or `file.py:function`."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hintrl.errors import HintRLError, first_line, suggest
from hintrl.seeding import derive_seed

_REFERENCE = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<function>[A-Za-z_]\w*)")
_loaded: dict[int, tuple[str, Callable[..., Any]]] = {}


def reference_of(function: object) -> str | None:
    """What `load_function` was given for it, so that another host can load it too."""
    return _loaded.get(id(function), (None,))[0]


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def load_function(reference: str, role: str) -> Callable[..., Any]:
    """`role` is the setting that holds the reference; errors name it."""
    match = _REFERENCE.fullmatch(reference)
    if not match:
        raise HintRLError(f"{role} must have the form module:function or file.py:function, not {reference!r}.")
    module = load_module(match["module"], role)
    function = getattr(module, match["function"], None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise HintRLError(
            f"{role}: {match['module']} has no function {match['function']}. {suggest(match['function'], known)}"
        )
    _loaded[id(function)] = reference, function
    return function


def load_module(name: str, role: str) -> ModuleType:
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
    except Exception as error:
        raise HintRLError(f"{role}: cannot import {name}: {first_line(error)}") from error


def _load_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # The content is part of the name, so a notebook sees edits to the file.
    name = f"hintrl_user_{derive_seed(str(path.resolve()), source.hex()):x}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
