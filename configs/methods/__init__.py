"""Method presets, one a file. A preset sets control flow and loss only, so that methods compare on equal terms."""

import importlib
import pkgutil

from ml_collections import ConfigDict

from hintrl.errors import HintRLError, suggest
from hintrl.interface.method import declaration_of
from hintrl.support.plugins import is_reference, load_function


def presets() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def apply_method(config: ConfigDict, name: str) -> None:
    """`name` is a preset, or a `module:function`, which gets GRPO's loss unless it declares its own."""
    config.method_name = name
    if is_reference(name):
        use_function(config, name)
    elif name in presets():
        importlib.import_module(f"{__name__}.{name}").apply(config)
    else:
        raise HintRLError(
            f"There is no method {name!r}. {suggest(name, presets())} Your own is written module:function."
        )


def use_function(config: ConfigDict, reference: str) -> None:
    """Sets the control flow, and what it declares: its options, its loss settings, and whether it reveals answers."""
    config.method_function = reference
    declared = declaration_of(load_function(reference, "The method"))
    config.method = ConfigDict(dict(declared.options))
    config.leaks.drop = not declared.reveals
    with config.ignore_type():  # keys and types are checked with the overrides
        for key, value in declared.loss.items():
            config.loss[key] = ConfigDict(value) if key == "options" else value
