"""The testbed's results, and its tables: a row for each method, best first, and a column for each task."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import resources
from statistics import fmean
from typing import NamedTuple

from hintrl.demo.testbed import TASKS, TinyRun, TinyTask
from hintrl.support.estimates import ONE_SEED, Accuracies, Estimate, unpaired_difference
from hintrl.training.summary import Summary

FORMAT = 1
LEARNT = 0.9
PUBLISHED = "published.jsonl"
Table = list[list[str]]  # its header first
CONTROL = "reroll"
WIDE_RANGE = 0.1  # from which the seeds' lowest and highest accuracy are shown


class RunResult(NamedTuple):
    variant: str
    task: str
    seed: int
    accuracy: float  # hint-free, at the end
    problems: int  # that it is measured on
    tokens: int  # sampled
    tokens_to_learn: int | None  # by the first evaluation at LEARNT or more
    teacher_tokens: int
    gate: float | None  # AAPO's, as a mean over the steps that had one

    def as_line(self) -> str:
        return json.dumps({"format": FORMAT, **self._asdict()}) + "\n"


def result_of(run: TinyRun, summary: Summary) -> RunResult:
    assert summary.accuracy is not None
    evaluated = [row for row in summary.metrics if "eval/accuracy" in row]
    learnt_at = (row["tokens/sampled_so_far"] for row in evaluated if row["eval/accuracy"] >= LEARNT)
    gates = [row["aapo/gate"] for row in summary.metrics if "aapo/gate" in row]
    return RunResult(
        variant=run.variant.name,
        task=run.task.name,
        seed=run.seed,
        accuracy=round(summary.accuracy, 4),
        problems=int(evaluated[-1]["eval/problems"]),
        tokens=int(summary.totals["tokens/sampled"]),
        tokens_to_learn=next(learnt_at, None),
        teacher_tokens=int(summary.totals["teacher/tokens"]),
        gate=round(fmean(gates), 3) if gates else None,
    )


def published() -> list[RunResult]:
    lines = resources.files(__package__).joinpath(PUBLISHED).read_text("utf-8").splitlines()
    return [RunResult(*(row[name] for name in RunResult._fields)) for row in map(json.loads, lines)]


class Leaderboard:
    def __init__(self, results: Iterable[RunResult]) -> None:
        self._cells: dict[tuple[str, str], list[RunResult]] = defaultdict(list)
        for result in results:
            self._cells[result.variant, result.task].append(result)
        self.variants = sorted({variant for variant, _ in self._cells}, key=self._rank)

    def of(self, variant: str, task: str) -> list[RunResult]:
        """One for each seed."""
        return self._cells.get((variant, task), [])

    def standing_for(self, variant: str, task: TinyTask) -> list[RunResult]:
        """Its runs on the task. If the task is a variant that changes nothing for it, those on the original."""
        return self.of(variant, task.name) or self.of(variant, task.varies)

    def accuracy(self, variants: Sequence[str], tasks: Collection[str] = TASKS) -> Table:
        """The table of final accuracies in percent, as the mean over seeds."""
        return self._table(variants, self.accuracy_of, tasks)

    def tokens_to_learn(self, variants: Sequence[str]) -> Table:
        """The table of tokens until a task was learnt, in thousands, as the median over seeds.

        A method that learns no task, or samples nothing, is left out.
        """
        learners = [name for name in variants if any(0 < _tokens_to_learn(self.of(name, x)) < math.inf for x in TASKS)]
        return self._table(learners, self.speed_of)

    def gains(self, variants: Sequence[str], tasks: Collection[str] = TASKS) -> Table:
        """The table of gains over the control, in points, with 95% intervals."""

        def cell(variant: str, task: str) -> str:
            gain = self.gain(variant, task)
            if not gain:
                return ""
            mark = ONE_SEED if len(self.of(variant, task)) == 1 else ""
            return "{:+z.0f} [{:+z.0f}, {:+z.0f}]".format(*(100 * x for x in gain)) + mark

        return self._table(variants, cell, tasks)

    def accuracy_of(self, variant: str, task: str) -> str:
        scores = [result.accuracy for result in self.of(variant, task)]
        if not scores:
            return ""
        mean = f"{100 * statistics.fmean(scores):.0f}"
        is_wide = max(scores) - min(scores) >= WIDE_RANGE
        return f"{mean} ({100 * min(scores):.0f} to {100 * max(scores):.0f})" if is_wide else mean

    def speed_of(self, variant: str, task: str) -> str:
        results = self.of(variant, task)
        if not results:
            return ""
        tokens = _tokens_to_learn(results)
        return "never" if tokens == math.inf else f"{tokens / 1000:.0f}"

    def gain(self, variant: str, task: str) -> Estimate | None:
        own = self.of(variant, task)
        control = self.of(CONTROL, TASKS[task].varies or task)  # it reads no hint
        return unpaired_difference(_accuracies(own), _accuracies(control)) if own and control else None

    def _table(self, variants: Sequence[str], cell: Callable[[str, str], str], tasks: Collection[str] = TASKS) -> Table:
        rows = [["method", "seeds", *tasks]]
        for variant in sorted(set(variants) & set(self.variants), key=lambda name: self._rank(name, tasks)):
            seeds = max(len(self.of(variant, task)) for task in tasks)
            rows.append([variant, str(seeds), *(cell(variant, task) for task in tasks)])
        return rows

    def _rank(self, variant: str, tasks: Collection[str] = TASKS) -> tuple[float, float, str]:
        """A sort key: its mean accuracy on those tasks, to 2 points, and then the share of the budget that it needed.

        Few methods have run on the harder tasks, so those count only where it has run on no other.
        """
        ran = [TASKS[name] for name in tasks if self.standing_for(variant, TASKS[name])]
        accuracies = []
        shares = []
        for task in [task for task in ran if not task.is_harder] or ran:
            results = self.standing_for(variant, task)
            accuracies.append(statistics.fmean(result.accuracy for result in results))
            shares.append(min(_tokens_to_learn(results) / task.tokens, 1))
        return -round(50 * fmean(accuracies or [0])), fmean(shares or [1]), variant


def _accuracies(results: Sequence[RunResult]) -> Accuracies:
    return Accuracies([result.accuracy for result in results], results[0].problems)


def _tokens_to_learn(results: Sequence[RunResult]) -> float:
    tokens = [math.inf if result.tokens_to_learn is None else result.tokens_to_learn for result in results]
    return statistics.median(tokens) if tokens else math.inf
