"""Serves `Score`: rollouts wait here until their step's decoding is idle, and are then scored in one go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hintrl.records import Passage
from hintrl.sampling.sampler import Sampler


@dataclass(frozen=True, eq=False)
class ScoringJob:
    passage: Passage
    step: int  # of training, which waits for it


class ScoringQueue:
    """Whoever gives the sampler its weights sets `score`, which gives each passage's log-probs under the same ones."""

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

    def advance(self) -> list[tuple[ScoringJob, np.ndarray]]:
        """Every job with its log-probs, or none while others of the same step may still join them."""
        if self._sampler.has_jobs_up_to(min(job.step for job in self._waiting)):
            return []
        self._sampler.free_pool()  # a scoring pass needs the KV cache's memory, as the update does
        jobs = self._waiting
        self._waiting = []
        return list(zip(jobs, self.score([job.passage for job in jobs]), strict=True))
