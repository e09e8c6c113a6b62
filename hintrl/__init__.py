"""Hint-guided reinforcement learning for language models.

The names below are the public interface, with `hintrl.rl`, the command line and the config keys. Each is
imported when it is first used, so that importing `hintrl` does not start JAX.
"""

import importlib
from typing import Any

from hintrl.version import __version__ as __version__

_PUBLIC = {
    "hintrl.commands.train": ["train"],
    "hintrl.commands.evaluate": ["evaluate"],
    "hintrl.commands.chat": ["chat"],
    "hintrl.commands.data": ["read_data"],
    "hintrl.commands.grade": ["grade"],
    "hintrl.commands.hints": ["write_hints"],
    "hintrl.commands.probe": ["probe"],
    "hintrl.commands.check": ["check"],
    "hintrl.commands.plan": ["plan"],
    "hintrl.commands.report": ["report"],
    "hintrl.commands.sweep": ["sweep"],
    "hintrl.commands.experiment": ["experiment"],
    "hintrl.commands.download": ["download"],
    "hintrl.commands.testbed": ["testbed"],
    "hintrl.commands.export": ["export"],
    "hintrl.config": ["load_config"],
    "hintrl.library": ["Model", "load_model"],
    "hintrl.training.state": ["TrainState"],
    "hintrl.training.update": ["update"],
    "hintrl.methods.declarations": ["loss", "method"],
    "hintrl.support.options": ["option"],
    "hintrl.errors": ["HintRLError"],
    "hintrl.methods.requests": ["Ask", "Context", "FindLeak", "Grade", "Sample", "Score", "Write"],
    "hintrl.records": ["Ending", "Group", "Outcome", "Problem", "Prompt", "Rollout"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted([*_MODULE_OF, "rl"])


def __getattr__(name: str) -> Any:
    if name == "rl":
        return importlib.import_module("hintrl.rl")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'hintrl' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
