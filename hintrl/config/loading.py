"""From `RECIPE[:METHOD]` and overrides to a locked config."""

import ast
import importlib
import inspect
import os
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from hintrl import configs
from hintrl.configs import base
from hintrl.configs.methods import apply_method
from hintrl.errors import HintRLError, first_line, suggest
from hintrl.plugins import load_function

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def recipes() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(configs.__path__) if not module.ispkg)


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """`name` is `RECIPE[:METHOD]`. `overrides` maps dotted keys to values, or to their text."""
    recipe, _, method = name.partition(":")
    if recipe.endswith(".py"):
        config = _from_file(recipe, method)
    elif recipe in recipes():
        config = importlib.import_module(f"hintrl.configs.{recipe}").get_config(*filter(None, [method]))
    else:
        raise HintRLError(f"There is no recipe {recipe!r}. {suggest(recipe, recipes())} Your own is a .py file.")
    return with_overrides(config, overrides or {})


def resolve_config(config: str | ConfigDict, overrides: Mapping[str, Any] | None) -> ConfigDict:
    return (
        with_overrides(config, overrides or {})
        if isinstance(config, ConfigDict)
        else load_config(str(config), overrides)
    )


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A locked copy. A key that hintrl does not read is an error, whether a recipe or an override set it."""
    values, defaults = flatten(config), flatten(base.get_config())
    defaults.update({key: value for key, value in values.items() if key.startswith("method.")})
    for key in ("method_name", "method_function"):
        if key in overrides:
            raise HintRLError(f"{key} cannot be overridden. Choose the method with --config=RECIPE:METHOD.")

    merged = ConfigDict({"method": {}})
    for key, value in {**defaults, **values, **overrides}.items():
        if key not in defaults:
            raise HintRLError(f"There is no config key {key}. {_suggest_key(key, defaults)}")
        *sections, leaf = key.split(".")
        section = merged
        for name in sections:
            if name not in section:
                section[name] = ConfigDict()
            section = section[name]
        section[leaf] = _as_type_of(defaults[key], value, key)
    return merged.lock()


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update({f"{key}.{inner}": x for inner, x in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def _from_file(path: str, method: str) -> ConfigDict:
    if not Path(path).is_file():
        raise HintRLError(f"There is no recipe file {path}.")
    get_config = load_function(f"{path}:get_config", "The recipe")
    takes_method = bool(method and inspect.signature(get_config).parameters)
    try:
        config = get_config(method) if takes_method else get_config()
    except (AttributeError, KeyError, TypeError) as error:  # how a ConfigDict refuses a key or a value
        raise HintRLError(f"The recipe {path} failed: {first_line(error)}") from error
    if not isinstance(config, ConfigDict):
        raise HintRLError(
            f"get_config in {path} must return a ConfigDict. Start from hintrl.configs.base.get_config()."
        )
    if method and not takes_method:
        if config.get("method_name", "grpo") not in ("grpo", method):
            raise HintRLError(f"{path} fixes the method {config.method_name}. Give its get_config a `method` argument.")
        with config.unlocked():
            apply_method(config, method)
    return config


def _suggest_key(key: str, known: Mapping[str, Any]) -> str:
    if key.startswith("method."):
        options = [name for name in known if name.startswith("method.")]
        return suggest(key, options) if options else "This method declares no options."
    return suggest(key, [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")] or known)


def _as_type_of(default: Any, value: Any, key: str) -> Any:
    kind = tuple if isinstance(default, list) else type(default)
    if key == "data.eval" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if key in ("data.eval", "data.columns") and isinstance(value, Mapping):
        value = ",".join(f"{name}={x}" for name, x in value.items())
    if key == "trackers.names" and isinstance(value, str):
        value = re.findall(r"\w+", value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and kind is not str:
        value = _TRUTH.get(value.lower(), value) if kind is bool else _parse(value, kind)
    if kind is tuple:
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if default is not None and (not isinstance(value, kind) or isinstance(value, bool) != (kind is bool)):
        expected = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}.get(
            kind, kind.__name__
        )
        raise HintRLError(f"{key} must be {expected}, not {value!r}.")
    return value


def _parse(text: str, kind: type) -> Any:
    """Text that is no Python literal stays text, so one stop string needs no quotes."""
    try:
        return float(text) if kind is float else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return () if kind is tuple and not text else text
