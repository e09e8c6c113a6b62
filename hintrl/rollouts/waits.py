"""What a service can wait for. A bare Future is a grader's, and is taken up on the scheduler's clock."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from hintrl.grading.grader import Grader
from hintrl.methods.requests import Context
from hintrl.records import Outcome, Passage, Problem, Response, Verdict
from hintrl.sampling.sampler import Sampler
from hintrl.support.tally import Tally

T = TypeVar("T")


class JobQueue(Protocol):
    """Work for the devices, which the scheduler advances once in each tick of its clock. A `Sampler` is one."""

    @property
    def busy(self) -> bool: ...

    def submit(self, job: Any) -> None: ...

    def advance(self) -> Sequence[tuple[Any, Any]]:
        """The jobs that have ended, each with its result."""

    def clear(self) -> None: ...

    def count_flops(self, job: Any, result: Any, tally: Tally) -> None: ...


class OnDevices(NamedTuple):
    """A job to decode, or to score."""

    queue: JobQueue
    job: Any
    is_graded: bool = False  # its completions go to a grader, so nothing follows from them until the verdict is due


class TeacherCall(NamedTuple):
    """A teacher's reply, which may take any time."""

    future: Future


class OnMainThread(NamedTuple):
    """A verdict that must be made on the scheduler's thread. One call of `function` answers every waiting `item`."""

    function: Callable[[Sequence[Any]], Sequence[Any]]
    item: Any


class ToolWork(NamedTuple):
    """The work of a tool or an environment. Like a verdict it is taken up on the scheduler's clock, but sooner."""

    work: OnMainThread | Future


class Together(NamedTuple):
    """Services that run side by side. It is answered with the list of what they return."""

    services: Sequence["Service[Any]"]


Service = Generator[OnDevices | TeacherCall | OnMainThread | ToolWork | Together | Future, Any, T]


def grading(
    grader: Grader, problem: Problem, responses: Sequence[Response], context: Context
) -> Service[list[Verdict]]:
    """The responses' verdicts. A user's function runs on the scheduler's thread, and the built-in graders beside it."""
    grader = grader.of(problem)
    if not problem.is_graded:
        return [Verdict(Outcome.UNGRADED)] * len(responses)
    if grader.judge:
        responses = yield from grader.judge.read(problem, responses, grader.settings.rubric, context)
    if grader.settings.function:
        return (yield OnMainThread(grader.grade_all, (problem, responses)))
    return (yield grader.submit(problem, responses))


@dataclass(frozen=True, eq=False)
class ScoringJob:
    passage: Passage
    step: int  # of training, which waits for it


class ScoringQueue:
    """Serves `Score`. Rollouts wait here until their step's decoding is idle, and are then scored in one go.

    Whoever gives the sampler its weights sets `score`, which gives each passage's log-probs under the same ones.
    """

    score: Callable[[Sequence[Passage]], Sequence[np.ndarray]]

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._waiting: list[ScoringJob] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, job: ScoringJob) -> None:
        self._waiting.append(job)

    def clear(self) -> None:
        self._waiting = []

    def count_flops(self, job: ScoringJob, log_probs: np.ndarray, tally: Tally) -> None:
        tally.add("flops/scoring", self._sampler.engine.model.spec.forward_flops(job.passage.tokens))

    def advance(self) -> list[tuple[ScoringJob, np.ndarray]]:
        """Every job with its log-probs, or none while others of the same step may still join them."""
        if self._sampler.has_jobs_up_to(min(job.step for job in self._waiting)):
            return []
        self._sampler.free_pool()  # a scoring pass needs the KV cache's memory, as the update does
        jobs = self._waiting
        self._waiting = []
        return list(zip(jobs, self.score([job.passage for job in jobs]), strict=True))
