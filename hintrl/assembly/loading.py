"""From `RECIPE[:METHOD]` and overrides to a locked config."""

import ast
import importlib
import inspect
import json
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
from hintrl.errors import HintRLError, suggest
from hintrl.interface.loss import loss_declaration_of
from hintrl.interface.method import Method
from hintrl.support.keys import SEVERAL, outside_mix
from hintrl.support.plugins import as_reference, current_name, describe, is_reference, load_function

FUNCTION_KEYS = (
    *("reward.function", "teacher.model", "optim.function", "task.tools", "task.environment"),
    *("loss.function", "loss.advantage", "loss.token_loss", "loss.gate"),
)
# The keys that a source of a mix may set for itself, beside its weight.
SOURCE_KEYS = (
    *("data.train", "data.eval", "data.eval_limit", "data.hold_out_cap", "data.options"),
    *("data.columns", "data.encoding", "data.answer_kind", "prompt.system", "prompt.instruction"),
    *("task.tools", "task.environment", "task.max_turns", "task.tool_seconds", "task.concurrency"),
    *("reward.grader", "reward.extract", "reward.function", "reward.weights", "reward.correct_by", "reward.correct_at"),
)
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def recipes() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(configs.__path__) if not module.ispkg)


def is_recipe(name: str) -> bool:
    """Or a misspelt one: a model or a workdir has a slash in its name, or is a folder here."""
    recipe = name.partition(":")[0]
    return recipe in recipes() or recipe.endswith(".py") or not ("/" in name or Path(name.partition("@")[0]).exists())


def load_config(name: str, overrides: Mapping[str, Any] | None = None, method: str | Method = "") -> ConfigDict:
    """`name` is `RECIPE[:METHOD]`, or `method` is a preset or a function.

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


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A locked copy. A key that hintrl does not read is an error, whether a recipe or an override set it."""
    values = flatten(config)
    defaults = flatten(base.get_config())
    defaults.update({key: value for key, value in values.items() if key.startswith("method.")})
    for key in ("method_name", "method_function"):
        if key in overrides:
            raise HintRLError(f"{key} cannot be overridden. Choose the method with --config=RECIPE:METHOD.")
    if loss := as_reference(overrides.get("loss.function", values.get("loss.function"))):
        options = loss_declaration_of(load_function(loss, "loss.function")).options
        defaults.update({f"loss.options.{name}": value for name, value in options.items()})
    if "loss.function" in overrides:  # the options of the loss that it replaces go with that
        values = {key: x for key, x in values.items() if key in defaults or not key.startswith("loss.options.")}

    merged = {**defaults, **values, **overrides}
    defaults.update({key: _default_in_mix(key, defaults) for key in merged if key.partition(".")[0] == "mix"})
    if unknown := [key for key in merged if key not in defaults]:
        raise HintRLError(f"There is no config key {unknown[0]}. {_suggest_key(unknown[0], defaults)}")
    return unflatten({key: _as_type_of(defaults[key], value, key) for key, value in merged.items()}).lock()


def unflatten(keys: Mapping[str, Any]) -> ConfigDict:
    config = ConfigDict({"method": {}, "mix": {}, "loss": {"options": {}}})
    for key, value in keys.items():
        *sections, leaf = key.split(".")
        section = config
        for name in sections:
            if name not in section:
                section[name] = ConfigDict()
            section = section[name]
        section[leaf] = base.function_key(value) if outside_mix(key) in FUNCTION_KEYS else value
    return config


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


def _default_in_mix(key: str, defaults: Mapping[str, Any]) -> Any:
    own = outside_mix(key)
    if own == "weight":
        return 1.0
    if own == key:
        raise HintRLError(f"There is no config key {key}. A source is set as in mix.NAME.data.train=FILE.")
    if own not in SOURCE_KEYS:
        raise HintRLError(f"{key}: a source cannot set {own} for itself. {suggest(own, ['weight', *SOURCE_KEYS])}")
    return defaults[own]


def _suggest_key(key: str, known: Mapping[str, Any]) -> str:
    for prefix, owner in (("method.", "method"), ("loss.options.", "loss")):
        if key.startswith(prefix):
            options = [name for name in known if name.startswith(prefix)]
            return suggest(key, options) if options else f"This {owner} declares no options."
    return suggest(key, [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")] or known)


def _as_type_of(default: Any, value: Any, whole_key: str) -> Any:
    key = outside_mix(whole_key)
    kind = tuple if isinstance(default, list) else type(default)
    if key == "reward.correct_at":  # a number, unless it is unset
        if value in (None, "None", ""):
            return None
        default, kind = 1.0, float
    if key in SEVERAL:
        return _functions(value, whole_key)
    if key == "data.options" and isinstance(value, Mapping):
        value = json.dumps(dict(value))
    if key == "data.eval" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if key in ("data.eval", "data.columns") and isinstance(value, Mapping):
        value = ",".join(f"{name}={x}" for name, x in value.items())
    if key == "trackers.names" and isinstance(value, str):
        value = re.findall(r"\w+", value)
    takes_a_function = key in (*FUNCTION_KEYS, "data.train", "data.eval", "reward.correct_by")
    if takes_a_function or (kind is str and key.startswith("method.")):
        value = as_reference(value)
    if isinstance(value, str):
        value = current_name(value)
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
        raise HintRLError(f"{whole_key} must be {expected}, not {value!r}.")
    return value


def _functions(given: Any, key: str) -> str | tuple[str, ...]:
    """One reference, or a tuple of several. They come as a list, or as text with commas between them."""
    if type(given) is str and "," in given:
        parts = [part.strip("[]()'\" ") for part in given.split(",")]
        given = parts if all(is_reference(part) or part.isidentifier() for part in filter(None, parts)) else given
    references = [as_reference(one) for one in (given if isinstance(given, list | tuple) else [given]) if one != ""]
    if not all(isinstance(reference, str) for reference in references):
        raise HintRLError(f"{key} must be a function, its name as module:function, or a list, not {given!r}.")
    references = [current_name(reference) for reference in references]
    return tuple(references) if len(references) > 1 else next(iter(references), "")


def _parse(text: str, kind: type) -> Any:
    """Text that is no Python literal stays text, so one stop string needs no quotes."""
    try:
        return float(text) if kind is float else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return () if kind is tuple and not text else text
