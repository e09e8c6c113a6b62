"""Method presets, one a file. A preset sets control flow and loss only, so that methods compare on equal terms."""

import importlib
import pkgutil

from ml_collections import ConfigDict

from hintrl.errors import HintRLError, suggest
from hintrl.methods.interface import declaration_of
from hintrl.plugins import is_reference, load_function


def presets() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def apply_method(config: ConfigDict, name: str) -> None:
    """`name` is a preset, or a `module:function`, which gets GRPO's loss."""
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
    """Sets the control flow, and adds the options that it declares under `config.method`."""
    config.method_function = reference
    config.method = ConfigDict(dict(declaration_of(load_function(reference, "The method")).options))
