"""Loads a locked ConfigDict from `RECIPE[:METHOD]` and overrides, and gives the config of each source of its mix."""

import ast
import importlib
import inspect
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from ml_collections import ConfigDict, FieldReference

from hintrl import configs
from hintrl.errors import HintRLError, suggest
from hintrl.keys import DEFAULTS, KEYS, MIX_WEIGHT, has_role, outside_mix, with_role
from hintrl.methods.declarations import declaration_of, presets
from hintrl.methods.requests import Method
from hintrl.support.options import Role
from hintrl.support.plugins import as_reference, as_references, describe, is_reference, load_function

_KINDS = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def recipes() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(configs.__path__) if not module.ispkg)


def is_recipe(name: str) -> bool:
    """True if `name` looks like a recipe. A model or a workdir has a slash in its name, or is a folder here."""
    recipe = name.partition(":")[0]
    return recipe in recipes() or recipe.endswith(".py") or not ("/" in name or Path(name.partition("@")[0]).exists())


def load_config(name: str, overrides: Mapping[str, Any] | None = None, method: str | Method = "") -> ConfigDict:
    """The locked config of `name`, which is `RECIPE[:METHOD]`. The method may instead be given as `method`.

    `overrides` maps dotted keys to values, or to their text. A key that names a function also takes the function.
    """
    recipe, _, named = name.partition(":")
    if named and method:
        raise HintRLError(f"{name} names a method already. Give it once: as RECIPE:METHOD, or as `method`.")
    chosen = as_reference(method) or named
    if recipe.endswith(".py"):
        config = _from_file(recipe, chosen)
    elif recipe in recipes():
        config = importlib.import_module(f"hintrl.configs.{recipe}").get_config(*filter(None, [chosen]))
    else:
        raise HintRLError(f"There is no recipe {recipe!r}. {suggest(recipe, recipes())} Your own is a .py file.")
    return with_overrides(config, overrides or {})


def resolve_config(
    config: str | ConfigDict, overrides: Mapping[str, Any] | None, method: str | Method = ""
) -> ConfigDict:
    if not isinstance(config, ConfigDict):
        return load_config(str(config), overrides, method)
    if method:
        raise HintRLError("A loaded config has its method already. Pass `method` to load_config.")
    return with_overrides(config, overrides or {})


def apply_method(config: ConfigDict, name: str) -> None:
    """Sets a method's function and all that it declares. `name` is a preset or a `module:function`."""
    if not is_reference(name) and name not in presets():
        raise HintRLError(
            f"There is no method {name!r}. {suggest(name, presets())} Your own is written module:function."
        )
    config.method_name = name
    config.method_function = presets().get(name, name)
    declared = declaration_of(method_of(config))
    config.method = ConfigDict(declared.defaults)
    config.leaks.drop = not declared.reveals
    with config.ignore_type():  # keys and types are checked with the overrides
        config.update(declared.sections)


def method_of(config: ConfigDict) -> Method:
    return load_function(config.method_function, "The method")


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A locked copy. A key that hintrl does not read is an error, whether a recipe or an override set it."""
    values = flatten(config)
    defaults = {**DEFAULTS, "method_name": "grpo", "method_function": presets()["grpo"]}
    defaults.update({key: value for key, value in values.items() if key.startswith("method.")})
    for key in ("method_name", "method_function"):
        if key in overrides:
            raise HintRLError(f"{key} cannot be overridden. Choose the method with --config=RECIPE:METHOD.")
    if loss := as_reference(overrides.get("loss.function", values.get("loss.function"))):
        options = declaration_of(load_function(loss, "loss.function")).defaults
        defaults.update({f"loss.options.{name}": value for name, value in options.items()})
    if "loss.function" in overrides:  # the options of the loss that it replaces go with that
        values = {key: x for key, x in values.items() if key in defaults or not key.startswith("loss.options.")}

    merged = {**defaults, **values, **overrides}
    defaults.update({key: _default_in_mix(key) for key in merged if key.partition(".")[0] == "mix"})
    if unknown := [key for key in merged if key not in defaults]:
        raise HintRLError(f"There is no config key {unknown[0]}. {_suggest_key(unknown[0], defaults)}")
    return unflatten({key: _value_for(defaults[key], value, key) for key, value in merged.items()}).lock()


def unflatten(keys: Mapping[str, Any]) -> ConfigDict:
    config = ConfigDict({"method": {}, "mix": {}, "loss": {"options": {}}})
    for key, value in keys.items():
        *sections, leaf = key.split(".")
        section = config
        for name in sections:
            if name not in section:
                section[name] = ConfigDict()
            section = section[name]
        section[leaf] = FieldReference(value, field_type=object) if has_role(key, Role.CODE) else value
    return config


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update({f"{key}.{inner}": x for inner, x in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def mixed_sources(config: ConfigDict) -> dict[str, ConfigDict]:
    """The config of each source of the mix, by name. None has the run's own evaluation sets."""
    if not config.mix:
        return {}
    shared = {key: value for key, value in flatten(config).items() if not key.startswith("mix.")}
    sources = {}
    for name in sorted(config.mix):
        own = {key: value for key, value in flatten(config.mix[name]).items() if key != "weight"}
        sources[name] = unflatten({**shared, "data.eval": "", **own}).lock()
    return sources


def all_sources(config: ConfigDict) -> dict[str, ConfigDict]:
    """The config of each source, and under "" the config itself, which judges the sets that belong to no source."""
    return {"": config, **mixed_sources(config)}


def trained_sources(config: ConfigDict) -> dict[str, ConfigDict]:
    return mixed_sources(config) or {"": config}


def weight_of(config: ConfigDict, source: str) -> float:
    return config.mix[source].get("weight", MIX_WEIGHT.default) if source else MIX_WEIGHT.default


def plays_episodes(config: ConfigDict) -> bool:
    return bool(config.task.tools or config.task.environment)


def _from_file(path: str, method: str) -> ConfigDict:
    if not Path(path).is_file():
        raise HintRLError(f"There is no recipe file {path}.")
    get_config = load_function(f"{path}:get_config", "The recipe")
    takes_method = bool(method and inspect.signature(get_config).parameters)
    try:
        config = get_config(method) if takes_method else get_config()
    except HintRLError:
        raise
    except Exception as error:
        raise HintRLError(f"The recipe {path} failed: {describe(error)}") from error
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


def _default_in_mix(key: str) -> Any:
    own = outside_mix(key)
    if own == "weight":
        return MIX_WEIGHT.default
    if own == key:
        raise HintRLError(f"There is no config key {key}. A source is set as in mix.NAME.data.train=FILE.")
    allowed = with_role(DEFAULTS, Role.PER_SOURCE)
    if own not in allowed:
        raise HintRLError(f"{key}: a source cannot set {own} for itself. {suggest(own, ['weight', *allowed])}")
    return allowed[own]


def _suggest_key(key: str, known: Mapping[str, Any]) -> str:
    for prefix, owner in (("method.", "method"), ("loss.options.", "loss")):
        if key.startswith(prefix):
            options = [name for name in known if name.startswith(prefix)]
            return suggest(key, options) if options else f"This {owner} declares no options."
    return suggest(key, [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")] or known)


def _value_for(default: Any, value: Any, key: str) -> Any:
    """The value, which may be given as text, with the type of the key's default."""
    declared = KEYS.get(outside_mix(key))
    if declared and declared.convert:
        value = declared.convert(value)
    if declared and declared.convert is as_references:
        return _checked_references(value, key)
    if declared and default is None:  # a number, unless it is unset
        return None if value in (None, "None", "") else _as_kind(float, value, key)
    if isinstance(default, str) and key.startswith("method."):
        value = as_reference(value)
    return _as_kind(tuple if isinstance(default, list) else type(default), value, key)


def _checked_references(given: Any, key: str) -> str | tuple[str, ...]:
    if not all(isinstance(reference, str) for reference in (given if isinstance(given, tuple) else [given])):
        raise HintRLError(f"{key} must be a function, its name as module:function, or a list, not {given!r}.")
    return given


def _as_kind(kind: type, value: Any, key: str) -> Any:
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
    if kind is not NoneType and (not isinstance(value, kind) or isinstance(value, bool) != (kind is bool)):
        raise HintRLError(f"{key} must be {_KINDS.get(kind, kind.__name__)}, not {value!r}.")
    return value


def _parse(text: str, kind: type) -> Any:
    """Text that is no Python literal stays text, so one stop string needs no quotes."""
    try:
        return float(text) if kind is float else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return () if kind is tuple and not text else text
