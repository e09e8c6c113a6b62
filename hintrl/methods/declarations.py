"""`@method` and `@loss`, by which a function declares its options and settings, and the presets that they make."""

import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

from hintrl.errors import HintRLError
from hintrl.keys import SECTIONS
from hintrl.support.options import Option, declared_options

F = TypeVar("F", bound=Callable[..., Any])
NEEDS = ("hints", "solution", "whole_solution", "correct_solution", "levels", "tiers", "teacher", "single_turn")
Needs = Sequence[str] | Callable[[SimpleNamespace], Sequence[str]]


@dataclass(frozen=True)
class Declaration:
    """What a method or a loss says of itself. `method` and `loss` describe the fields."""

    options: Mapping[str, Option] = field(default_factory=dict)
    needs: Needs = ()
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the config keys that a method sets
    reveals: bool = False
    zero_without_advantage: bool = False
    rowwise: bool = False

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: option.default for name, option in self.options.items()}

    def __call__(self, function: F) -> F:
        function.declaration = self  # type: ignore[attr-defined]
        return function


def method(*, needs: Needs = (), reveals: bool = False, **options: Any) -> Declaration:
    """A decorator that declares a method's whole preset: its needs, its options, and the config keys that it sets.

    `needs` lists what must be there at the start, out of NEEDS. It may be a function of the options.
    `reveals` says that its hints give the answer or the solution on purpose, so that they are not withheld.
    A dict under the name of a config section sets that section's keys, as in `loss={"clip_high": 0.28}`.
    Any other keyword is an option, with its default or as an `option`. It becomes `--config.method.NAME`, and reaches
    the method as `context.options.NAME`.
    """
    if not callable(needs) and (isinstance(needs, str) or set(needs) - set(NEEDS)):
        raise HintRLError(f"Write @method(needs=[...], option=default), with needs out of {', '.join(NEEDS)}.")
    sections = {name: keys for name, keys in options.items() if name in SECTIONS and isinstance(keys, Mapping)}
    own = {name: default for name, default in options.items() if name not in sections}
    return Declaration(declared_options(own), needs, sections, reveals)


def loss(*, zero_without_advantage: bool = False, rowwise: bool = False, **options: Any) -> Declaration:
    """A decorator that declares a loss's options, each with its default or as an `option`.

    Each becomes `--config.loss.options.NAME`, and reaches the loss as `group.options.NAME`. With
    `zero_without_advantage`, groups whose advantages are all 0 are skipped, as under the built-in loss.
    `rowwise` promises that no rollout's loss reads another's log-probs, which saves some scoring.
    """
    return Declaration(declared_options(options), zero_without_advantage=zero_without_advantage, rowwise=rowwise)


def declaration_of(function: Callable[..., Any]) -> Declaration:
    return getattr(function, "declaration", Declaration())


def needs_of(function: Callable[..., Any], options: Mapping[str, Any]) -> Sequence[str]:
    needs = declaration_of(function).needs
    return needs(SimpleNamespace(**options)) if callable(needs) else needs


@functools.cache
def presets() -> dict[str, str]:
    """Each preset's `module:function`, by name. A preset is a function in `hintrl/methods/` that has `@method`."""
    found = {}
    for file in pkgutil.iter_modules([os.path.dirname(__file__)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for name, value in vars(module).items():
            if hasattr(value, "declaration") and value.__module__ == module.__name__:
                found[name] = f"{module.__name__}:{name}"
    return dict(sorted(found.items()))
