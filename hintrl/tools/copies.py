"""Copies a user's functions and values between the training process and a worker."""

import functools
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from hintrl.support.plugins import is_users_file, run_file

_CACHED = type(functools.cache(print))
_REGISTRY_LOCK = threading.Lock()  # cloudpickle has one registry for the process


def users_modules() -> list[ModuleType]:
    """The modules that are neither hintrl's nor an installed library's."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    files = {module: str(vars(module).get("__file__")) for module in modules if module.__name__ in sys.modules}
    return [module for module, file in files.items() if file.endswith(".py") and is_users_file(file)]


def libraries_of(functions: Iterable[Any]) -> list[str]:
    """The installed modules that the files of these functions import."""
    modules = [sys.modules.get(getattr(function, "__module__", "")) for function in functions]
    values = [value for module in modules if module for value in vars(module).values()]
    names = {x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None) for x in values}
    own = {"__main__", *(module.__name__ for module in users_modules())}
    return sorted(name for name in names - own if name in sys.modules)


def copy_for_worker(value: Any, by_value: Sequence[ModuleType]) -> bytes:
    """A pickle that holds the code of the modules in `by_value`, with the globals that it reads, as they are now."""
    written = io.BytesIO()
    with _REGISTRY_LOCK:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [module for module in by_value if module.__name__ not in registered]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            _ForWorker(written).dump(value)
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
    return written.getvalue()


def load_in_worker(copied: bytes, files: Mapping[str, tuple[Path, bytes]]) -> Any:
    """The value. `files` has the source of each module that was loaded from a path, in case the pickle names one."""
    unpickler = _InWorker(io.BytesIO(copied))
    unpickler.files = files
    return unpickler.load()


def copy_for_trainer(value: Any) -> bytes:
    """A pickle whose classes are the training process's own. It is empty for what cannot be copied, as a client."""
    written = io.BytesIO()
    try:
        _ForTrainer(written).dump(value)
    except Exception:  # any class may refuse in its own way
        return b""
    return written.getvalue()


class _ForWorker(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which an error should show
            return marshal.loads, (marshal.dumps(value),)
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        if isinstance(value, ModuleType) and value.__name__ in by_value:
            raise pickle.PicklingError(f"a copy of the module {value.__name__} would not share its functions' state")
        if type(value).__module__.startswith("jaxlib."):
            raise pickle.PicklingError("JAX's arrays do not work in a forked process")
        if isinstance(value, _CACHED) and value.__module__ in by_value:  # pickle would only name it
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class _InWorker(pickle.Unpickler):
    files: Mapping[str, tuple[Path, bytes]]

    def find_class(self, module: str, name: str) -> Any:
        if module in self.files:
            run_file(module, *self.files[module])
        return super().find_class(module, name)


class _ForTrainer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type):
            return NotImplemented
        is_copy = value.__module__ == "__main__" or value.__module__ not in sys.modules
        if is_copy and "<" not in value.__qualname__:
            return _class_named, (value.__module__, value.__qualname__)
        return NotImplemented


def _cached(function: Any, parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _class_named(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules[module])
