"""The recipe with every key at its default. Any other starts from `get_config(method)` and changes what it needs.

`hintrl/keys.py` declares the keys. Override one on the command line, as `--config.rollout.group_size=16`.
"""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from hintrl.config import apply_method, method_of, unflatten
from hintrl.keys import DEFAULTS
from hintrl.methods.declarations import declaration_of, presets
from hintrl.support.plugins import load_function


def get_config(method: str = "grpo") -> ConfigDict:
    config = unflatten(DEFAULTS)
    apply_method(config, method)
    return config


def set_options(config: ConfigDict, by_preset: Mapping[str, Mapping[str, Any]]) -> None:
    """Sets the options that a recipe has for the config's method.

    A method counts as the preset whose options it has all of, so an edited copy of a preset gets what the preset does.
    An option whose default was edited keeps that.
    """
    own = declaration_of(method_of(config)).defaults
    defaults = {name: declaration_of(load_function(presets()[name], name)).defaults for name in by_preset}
    alike = [name for name in by_preset if defaults[name].keys() <= own.keys()]
    if alike:
        preset = max(alike, key=lambda name: len(defaults[name]))
        config.method.update({key: x for key, x in by_preset[preset].items() if own[key] == defaults[preset][key]})
