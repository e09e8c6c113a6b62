"""Makes a command's flags out of its function's parameters, so that each argument is stated once.

A parameter is a flag if its type is `Annotated` with a `Flag`. Its name, type and default are the function's.
"""

import argparse
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Union

from ml_collections import ConfigDict

from hintrl.errors import HintRLError
from hintrl.keys import KEYS
from hintrl.support import storage

OVERRIDE = "--config."


class Flag:
    """A flag's help. `settings` are further keywords of argparse's `add_argument`, where a flag is unusual."""

    def __init__(self, help: str, metavar: str | None = None, positional: bool = False, **settings: Any) -> None:
        self.help = help
        self.positional = positional
        self.settings = {"metavar": metavar, **settings} if metavar else settings

    def __repr__(self) -> str:
        return repr(self.help)


class KeyFlags(dict[str, str]):
    """Marks the parameter that takes `--config.KEY=VALUE`. Its entries are flags that are short for a key."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class GridAction(argparse.Action):
    """Reads `KEY=VALUE,VALUE` into a dict of lists."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        grid = dict(getattr(namespace, self.dest) or {})
        for text in values:
            key, equals, listed = text.partition("=")
            if not equals:
                raise HintRLError(f"{option_string} takes KEY=VALUE,VALUE, not {text!r}.")
            grid[key] = listed.split(",")
        setattr(namespace, self.dest, grid)


RECIPE = Flag("such as demo:hint or my.py:grpo", "RECIPE[:METHOD]")
TASK_NAMES = Flag("benchmark names or files", "TASK", nargs="+", default=[])

Recipe = Annotated[str | ConfigDict, RECIPE]
Overrides = Annotated[Mapping[str, Any] | None, KeyFlags()]
DataFile = Annotated[
    storage.Name, Flag("a file, hf:ID[:CONFIG][@SPLIT] or a benchmark's name", "FILE", positional=True)
]
ColumnNames = Annotated[str, Flag("maps unrecognised columns", "question=NAME,...")]
Encoding = Annotated[str, Flag("such as cp1251; by default it is detected")]
AnswerKind = Annotated[str, Flag("maths, text or choice; by default each answer decides", "KIND")]
AnswerLists = Annotated[str, Flag("any or all: which items of a list of answers are needed", "RULE")]
DataRoot = Annotated[storage.Name, Flag("holds the benchmarks; by default $HINT_DATA_ROOT", "DIR")]
TaskLimit = Annotated[int, Flag("only the first N problems of each task", "N")]
TaskConfig = Annotated[storage.Name | Mapping[str, Any] | None, Flag("sampling and repeats by task", "FILE.json")]
Baseline = Annotated[str, Flag("the method that differences are taken from; by default grpo", "METHOD")]
Share = Annotated[str, Flag("only the Ith of every N runs, for one of N slices", "I/N")]
DryRun = Annotated[bool, Flag("only check the runs, and list them with their hours; it needs no network")]
Hardware = Annotated[str, Flag("such as v5e-16, h100-8 or cpu; by default the recipe's", "NAME")]
Price = Annotated[float | None, Flag("of one chip-hour")]
Seeds = Annotated[Sequence[int], Flag("one run for each", "SEED", nargs="+", type=int)]


def add_flags(parser: argparse.ArgumentParser, function: Callable[..., Any]) -> None:
    for name, parameter in inspect.signature(function).parameters.items():
        if typing.get_origin(parameter.annotation) is not Annotated:
            continue
        kind, flag = typing.get_args(parameter.annotation)
        if isinstance(flag, KeyFlags):
            _add_key_flags(parser, flag)
        elif flag.positional:
            parser.add_argument(name, help=flag.help, **flag.settings)
        else:
            settings = _reading_of(kind)
            if parameter.default is not parameter.empty:
                settings["default"] = parameter.default
            settings.update(flag.settings)
            parser.add_argument(f"--{name}", help=flag.help, required="default" not in settings, **settings)


def _add_key_flags(parser: argparse.ArgumentParser, short: Mapping[str, str]) -> None:
    """Adds the flags that are short for a config key.

    Each short flag is stored under its key's name, and only if it is given.
    """
    parser.epilog = f"Override a config key with {OVERRIDE}KEY=VALUE."
    parser.set_defaults(overrides={})
    for name, key in short.items():
        declared = KEYS[key]
        settings = _reading_of(type(declared.default))
        if settings.get("action") is None:
            settings["metavar"] = "|".join(declared.choices) or name.upper()
        parser.add_argument(f"--{name}", dest=key, default=argparse.SUPPRESS, help=declared.meaning, **settings)


def _reading_of(kind: Any) -> dict[str, Any]:
    """How argparse is to read a value of that type."""
    if typing.get_origin(kind) in (Union, UnionType):
        kind, *others = [one for one in typing.get_args(kind) if one is not NoneType]
        kind = str if others else kind
    if kind is bool:
        return {"action": "store_true"}
    return {"type": kind} if kind in (int, float) else {}
