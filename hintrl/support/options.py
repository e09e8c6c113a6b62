"""The declaration of one setting: a config key, or an option of a method or a loss."""

import enum
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hintrl.errors import HintRLError

Condition = tuple[str, Callable[[Any], object]]  # in words, and as a test
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


class Role(enum.Flag):
    """How the commands treat a config key. A key with no role defines the experiment, and is fixed for a run."""

    NONE = 0
    RESUMABLE = enum.auto()  # it may change when a run resumes
    NEUTRAL = enum.auto()  # it changes results by rounding at most, so it may change too, and a report ignores it
    STICKY = enum.auto()  # a resumed run keeps its stored value, unless an override asks for another
    BUDGET = enum.auto()  # it ends the run
    PER_SOURCE = enum.auto()  # a source of a mix may set its own
    EVAL = enum.auto()  # `eval` accepts an override of it
    INHERITED = enum.auto()  # `eval` takes it from a workdir
    EXPORTED = enum.auto()  # and from an export. Never with CODE: a download must not name code for us to run
    SAMPLING = enum.auto()  # an evaluation's stored generations depend on it
    GRADING = enum.auto()  # an evaluation stores it, to grade its generations again
    SCORING = enum.auto()  # two scores are compared only if they share it
    HINTS = enum.auto()  # what `hintrl hints` writes depends on it
    CODE = enum.auto()  # it names a function of the user's, which is part of a result's identity
    FILE = enum.auto()  # it may name a file, which the launcher ships


@dataclass(frozen=True)
class Option:
    default: Any
    meaning: str = ""
    role: Role = Role.NONE
    at_least: float | None = 0
    above: float | None = None
    at_most: float | None = None
    below: float | None = math.inf
    choices: Sequence[Any] = ()
    must_be: Condition | None = None  # any other test of the value
    only_if: Condition | None = None  # a test of the whole config, without which the key has no effect
    convert: Callable[[Any], Any] | None = None  # takes the other forms that a value may be given in

    def check(self, name: str, value: Any) -> None:
        """Raises HintRLError unless the value is allowed."""
        if self.choices and value not in self.choices:
            raise HintRLError(f"{name} must be one of {', '.join(map(str, self.choices))}, not {value!r}.")
        if self.must_be and not self.must_be[1](value):
            raise HintRLError(f"{name} must be {self.must_be[0]}.")  # without the value, which might hold an API key
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, int | float) and not isinstance(item, bool):
                self._check_bounds(name, item)
            elif self.above is not None and value is not None:
                raise HintRLError(f"{name} must hold only numbers. It has {item!r}.")

    def bounds(self) -> dict[str, float]:
        """The bounds that are set, by their field's name."""
        return {name: getattr(self, name) for name in _BOUNDS if getattr(self, name) is not None}

    def _check_bounds(self, name: str, number: float) -> None:
        for kind, bound in sorted(self.bounds().items()):
            if not _BOUNDS[kind](number, bound):
                wanted = f"{kind.replace('_', ' ')} {bound:,}" if abs(number) < math.inf else "finite"
                raise HintRLError(f"{name} must be {wanted}. It is {number}.")


def option(
    default: Any,
    meaning: str = "",
    *,
    at_least: float = 0,
    above: float | None = None,
    at_most: float | None = None,
    below: float = math.inf,
    choices: Sequence[Any] = (),
) -> Option:
    """An option with bounds, for `@method` or `@loss`, as in `replies=option(4, at_least=2, at_most=64)`.

    A number must be finite, and not negative unless `at_least` is. The bounds of a tuple hold for each of its numbers.
    """
    return Option(default, meaning, at_least=at_least, above=above, at_most=at_most, below=below, choices=choices)


def declared_options(given: Mapping[str, Any]) -> dict[str, Option]:
    """An `Option` for each entry. One that is a plain default takes any value of its type, except NaN."""
    return {
        name: value if isinstance(value, Option) else Option(value, at_least=-math.inf, below=None)
        for name, value in given.items()
    }
