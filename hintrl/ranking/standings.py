"""The testbed's tables. Each has a row for each entrant, best first, and a column for each task."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from hintrl.evaluation.statistics import Accuracies, Estimate, unpaired_difference
from hintrl.ranking.design import TASKS, TinyTask
from hintrl.ranking.finishes import Finish

Table = list[list[str]]  # its header first
CONTROL = "reroll"
WIDE_RANGE = 0.1  # from which the seeds' lowest and highest accuracy are shown


class Standings:
    def __init__(self, finishes: Iterable[Finish]) -> None:
        self._cells: dict[tuple[str, str], list[Finish]] = defaultdict(list)
        for finish in finishes:
            self._cells[finish.entrant, finish.task].append(finish)
        self.entrants = sorted({entrant for entrant, _ in self._cells}, key=self._rank)

    def of(self, entrant: str, task: str) -> list[Finish]:
        """One for each seed."""
        return self._cells.get((entrant, task), [])

    def standing_for(self, entrant: str, task: TinyTask) -> list[Finish]:
        """Its runs on the task. If the task is a variant that changes nothing for it, those on the original."""
        return self.of(entrant, task.name) or self.of(entrant, task.varies)

    def accuracy(self, entrants: Sequence[str]) -> Table:
        """In percent, as the mean over seeds."""
        return self._table(entrants, self.accuracy_of)

    def tokens_to_learn(self, entrants: Sequence[str]) -> Table:
        """In thousands, as the median over seeds. Those that learn no task, or sample nothing, are left out."""
        learners = [name for name in entrants if any(0 < _tokens_to_learn(self.of(name, x)) < math.inf for x in TASKS)]
        return self._table(learners, self.speed_of)

    def gains(self, entrants: Sequence[str]) -> Table:
        """In points over the control, with 95% intervals."""

        def cell(entrant: str, task: str) -> str:
            gain = self.gain(entrant, task)
            return "{:+z.0f} [{:+z.0f}, {:+z.0f}]".format(*(100 * x for x in gain)) if gain else ""

        return self._table(entrants, cell)

    def accuracy_of(self, entrant: str, task: str) -> str:
        scores = [finish.accuracy for finish in self.of(entrant, task)]
        if not scores:
            return ""
        mean = f"{100 * statistics.fmean(scores):.0f}"
        is_wide = max(scores) - min(scores) >= WIDE_RANGE
        return f"{mean} ({100 * min(scores):.0f} to {100 * max(scores):.0f})" if is_wide else mean

    def speed_of(self, entrant: str, task: str) -> str:
        finishes = self.of(entrant, task)
        if not finishes:
            return ""
        tokens = _tokens_to_learn(finishes)
        return "never" if tokens == math.inf else f"{tokens / 1000:.0f}"

    def gain(self, entrant: str, task: str) -> Estimate | None:
        own = self.of(entrant, task)
        control = self.of(CONTROL, TASKS[task].varies or task)  # it reads no hint
        return unpaired_difference(_accuracies(own), _accuracies(control)) if own and control else None

    def _table(self, entrants: Sequence[str], cell: Callable[[str, str], str]) -> Table:
        rows = [["method", "seeds", *TASKS]]
        for entrant in sorted(set(entrants) & set(self.entrants), key=self._rank):
            seeds = max(len(self.of(entrant, task)) for task in TASKS)
            rows.append([entrant, str(seeds), *(cell(entrant, task) for task in TASKS)])
        return rows

    def _rank(self, entrant: str) -> tuple[float, float, str]:
        """By its mean accuracy on the tasks that it ran, to 2 points, and then by the share of budget it needed."""
        accuracies = []
        shares = []
        for task in TASKS.values():
            finishes = self.standing_for(entrant, task)
            if finishes:
                accuracies.append(statistics.fmean(finish.accuracy for finish in finishes))
                shares.append(min(_tokens_to_learn(finishes) / task.tokens, 1))
        return -round(50 * statistics.fmean(accuracies)), statistics.fmean(shares), entrant


def _accuracies(finishes: Sequence[Finish]) -> Accuracies:
    return Accuracies([finish.accuracy for finish in finishes], finishes[0].problems)


def _tokens_to_learn(finishes: Sequence[Finish]) -> float:
    tokens = [math.inf if finish.tokens_to_learn is None else finish.tokens_to_learn for finish in finishes]
    return statistics.median(tokens) if tokens else math.inf
