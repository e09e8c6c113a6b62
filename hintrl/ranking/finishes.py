"""What is kept of a heat, and the published ones."""

import json
from importlib import resources
from statistics import fmean
from typing import NamedTuple

from hintrl.ranking.heats import Heat
from hintrl.run.summary import Summary

FORMAT = 1
LEARNT = 0.9
PUBLISHED = "published.jsonl"


class Finish(NamedTuple):
    entrant: str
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


def finish_of(heat: Heat, run: Summary) -> Finish:
    assert run.accuracy is not None
    evaluated = [row for row in run.metrics if "eval/accuracy" in row]
    learnt_at = (row["tokens/sampled_so_far"] for row in evaluated if row["eval/accuracy"] >= LEARNT)
    gates = [row["aapo/gate"] for row in run.metrics if "aapo/gate" in row]
    return Finish(
        entrant=heat.entrant.name,
        task=heat.task.name,
        seed=heat.seed,
        accuracy=round(run.accuracy, 4),
        problems=int(evaluated[-1]["eval/problems"]),
        tokens=int(run.totals["tokens/sampled"]),
        tokens_to_learn=next(learnt_at, None),
        teacher_tokens=int(run.totals["teacher/tokens"]),
        gate=round(fmean(gates), 3) if gates else None,
    )


def published() -> list[Finish]:
    lines = resources.files(__package__).joinpath(PUBLISHED).read_text("utf-8").splitlines()
    return [Finish(*(row[name] for name in Finish._fields)) for row in map(json.loads, lines)]
