"""What a service can wait for. A bare Future is a grader's, and is taken up on the scheduler's clock."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from hintrl.grading.grader import Grader
    from hintrl.records import Problem, Response
    from hintrl.sampling.jobs import Job
    from hintrl.sampling.sampler import Sampler

T = TypeVar("T")


class Decode(NamedTuple):
    sampler: Sampler
    job: Job


class Call(NamedTuple):
    """A teacher's reply, which may take any time."""

    future: Future


class Together(NamedTuple):
    """One call of `function` answers every `item` that is waiting for it."""

    function: Callable[[Sequence[Any]], Sequence[Any]]
    item: Any


Service = Generator[Decode | Call | Together | Future, Any, T]


def grading(grader: Grader, problem: Problem, responses: Sequence[Response]) -> Together | Future:
    """A user's function runs on the scheduler's thread, and the built-in graders beside it."""
    return (
        Together(grader.grade_all, (problem, responses))
        if grader.settings.function
        else grader.submit(problem, responses)
    )
