"""What is kept of each run of the study: a line of JSON, from which every table and the figure can be made again."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hintrl.reporting import costs, runs
from hintrl.reporting.runs import UNTRAINED, StoredScore
from hintrl.support import storage

PUBLISHED = Path(__file__).with_name("results")
TOTALS = ("flops/total", "tokens/sampled", "groups/problems", "groups/collapsed", "groups/rescued")


class Result(NamedTuple):
    arm: str
    seed: int
    repeats: int  # responses to each problem
    correct: dict[str, str]  # by test, a digit for each problem: how many of those were right
    lenient: dict[str, float]  # by test
    totals: dict[str, float]
    curve: list[list[float]]  # FLOPs and held-out accuracy

    def counts(self, test: str) -> np.ndarray:
        return np.array(list(self.correct[test]), int)


def collect(experiment: Path) -> list[Result]:
    """The untrained model's result, and that of each run that has been evaluated."""
    folder = storage.locate(experiment)
    found = [Result(UNTRAINED, 0, *_scores(runs.read_benchmarks(folder / UNTRAINED)), {}, [])]
    for run in runs.find_runs([runs.Folder(folder)]):
        if run.benchmarks:
            totals = {name: run.spent(name) for name in TOTALS}
            curve = costs.learning_curve(run, costs.FLOPS).tolist()
            found.append(Result(run.given_name, run.config["seed"], *_scores(run.benchmarks), totals, curve))
    return found


def read(file: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in file.read_text().splitlines()]


def merge_into(file: Path, results: list[Result]) -> list[Result]:
    """All that the file holds, once these have been added. Each replaces the result of the same arm and seed."""
    earlier = read(file) if file.exists() else []
    merged = sorted({(result.arm, result.seed): result for result in [*earlier, *results]}.values())
    file.write_text("".join(json.dumps(result._asdict()) + "\n" for result in merged))
    return merged


def _scores(tests: dict[str, StoredScore]) -> tuple[int, dict[str, str], dict[str, float]]:
    repeats = max(tests["test"].pass_at)
    correct = {}
    lenient = {}
    for name, scored in tests.items():
        correct[name] = "".join(str(round(repeats * scored.by_problem[key])) for key in sorted(scored.by_problem))
        lenient[name] = round(float(np.mean(list(scored.lenient.values()))), 4)
    return repeats, correct, lenient
