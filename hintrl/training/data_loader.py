"""The endless order of a run's problems. A position in it is all the state there is."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from hintrl.data import order
from hintrl.data.columns import Unusable
from hintrl.data.generated import SEEDS, Generator
from hintrl.errors import HintRLError
from hintrl.records import Problem
from hintrl.support.run_state import RunState
from hintrl.support.seeding import derive_seed
from hintrl.support.tally import Tally

MOST_TRIES = 300  # for one usable problem that is not held out


class Drawn(NamedTuple):
    problem: Problem
    run_state: RunState  # with whatever its generator changed
    tally: Tally


@dataclass(frozen=True)
class ProblemStream:
    """One source's problems: those of a file, in shuffled epochs, or a generator's."""

    problems: Sequence[Problem]  # of a generator, a sample
    name: str = ""  # in the mix
    weight: float = 1.0
    generator: Generator | None = None
    is_repeatable: bool = True  # every process gets the same problems
    is_held_out: Callable[[Problem], bool] = lambda problem: False  # such a problem of a generator is passed over
    fault_of: Callable[[Problem], str] = lambda problem: ""  # why one is set aside

    @functools.cached_property
    def _epochs(self) -> order.Epochs:
        return order.Epochs(len(self.problems))

    def draw(self, seed: int, index: int, snapshot: Mapping[str, Any]) -> Drawn:
        if not self.generator:
            problem = self.problems[self._epochs.index_at(seed, index)]
            return Drawn(problem, RunState(snapshot), Tally())

        tally = Tally()
        for attempt in range(MOST_TRIES):
            run_state = RunState(snapshot)
            found = self.generator.problem(derive_seed(seed, "problem", self.name, index, attempt) % SEEDS, run_state)
            found = found if isinstance(found, Unusable) else self._admitted(found, index)
            if isinstance(found, Unusable):
                tally.add("problems/set_aside")
            elif not self.is_held_out(found):
                return Drawn(found, run_state, tally)
        cause = found if isinstance(found, Unusable) else "it is evaluated"
        raise HintRLError(f"{self.generator.source} gave no usable problem in {MOST_TRIES} tries ({cause}).")

    def _admitted(self, generated: Problem, index: int) -> Problem | Unusable:
        """A row with an id of its own may come again, and then finds its memory."""
        problem = replace(generated, id=generated.id or f"fresh-{index + 1}", is_fresh=not generated.id)
        problem = in_source(problem, self.name)
        fault = self.fault_of(problem)
        return Unusable(fault) if fault else problem


class DataLoader:
    """Sources take turns by weight, so that any stretch of the order has each in its share, to a problem or two."""

    def __init__(self, streams: Sequence[ProblemStream], seed: int) -> None:
        self.streams = {stream.name: stream for stream in streams}
        self._seed = seed
        weights = [Fraction(stream.weight) for stream in streams]
        self._shares = [weight / sum(weights) for weight in weights]

    def take(self, start: int, count: int, snapshot: Mapping[str, Any]) -> list[Drawn]:
        """The problems from position `start` on. `snapshot` is the run's state, as generators read it."""
        streams = list(self.streams.values())
        given = self._given_before(start)
        drawn = []
        for _ in range(count):
            turn = self._whose_turn(given)
            drawn.append(streams[turn].draw(self._seed, given[turn], snapshot))
            given[turn] += 1
        return drawn

    def stored_before(self, position: int) -> list[Problem]:
        """The problems of files that come before that position, each once."""
        found = []
        for stream, given in zip(self.streams.values(), self._given_before(position), strict=True):
            count = 0 if stream.generator else min(given, len(stream.problems))
            found += [stream.draw(self._seed, index, {}).problem for index in range(count)]
        return found

    def _whose_turn(self, given: Sequence[int]) -> int:
        """A source's next problem falls due at (those that it has given + 1/2) / its share."""
        return min(range(len(given)), key=lambda source: (given[source] + Fraction(1, 2)) / self._shares[source])

    def _given_before(self, position: int) -> list[int]:
        """How many problems each source has given. Those due by a time just before follow from the shares."""
        time = max(position - len(self._shares), 0)
        given = [math.floor(time * share + Fraction(1, 2)) for share in self._shares]
        while sum(given) < position:
            given[self._whose_turn(given)] += 1
        return given


def in_source(problem: Problem, name: str) -> Problem:
    """The problem as a part of a mix, in which two sources may use the same ids."""
    return replace(problem, id=f"{name}/{problem.id}", source=name) if name else problem
