"""Do hints teach a real model to use a skill? Plants the skill in a starting model, then trains and tests each arm.

    python -m benchmarks.study.run --out runs/study [ARM ...]

Each run leaves a small file in OUT/results, from which `benchmarks.study.summary` works, and its metrics, transcripts
and test responses in OUT/runs. The same command resumes. The arm `start` only plants and tests the starting model.
After that, processes that are given different arms can run side by side.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import hintrl
from benchmarks.study import design
from benchmarks.study.files import write_files
from benchmarks.study.puzzles import OPENING
from hintrl.training.summary import Summary

RECIPE = str(Path(__file__).with_name("recipe.py"))
START = "start"
START_WHEN_TOLD = "start_when_told"
TOTALS = ("tokens/sampled", "tokens/trained", "time/step", "groups/problems", "groups/collapsed", "groups/rescued")
Result = dict[str, Any]


class Study:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.start = self._model_after(len(design.COURSES) - 1)
        write_files(out / "data")

    def plant(self) -> None:
        """Trains the starting model, and tests it bare and when it is told to show its steps."""
        for number in range(len(design.COURSES)):
            if not self._model_after(number).exists():
                self._teach(number)
        for name, suffix in {START: "", START_WHEN_TOLD: "_when_told"}.items():
            if not self._result_file(name).exists():
                self._save(name, self._test(self.start, self.out / "runs" / name, suffix))

    def run(self, arm: str, seed: int) -> None:
        name = f"{arm}-seed{seed}"
        if self._result_file(name).exists():
            return
        workdir = self.out / "runs" / name
        summary = _train(arm, workdir, self.keys(arm, seed))
        self._save(name, {**record_of_training(summary), **self._test(workdir, workdir / "test")})
        shutil.rmtree(workdir / "frozen")  # half a GiB a run, and a copy of the starting model

    def keys(self, arm: str, seed: int) -> dict[str, Any]:
        shared = {"seed": seed, "model.path": str(self.start), "data.eval": self._data("validation")}
        if arm == "sft":
            return {**shared, "data.train": self._data("train_on_answers"), "steps": design.SUPERVISED_STEPS}
        return {**shared, "data.train": self._data("train"), "max_sampled_tokens": design.SAMPLED_TOKENS}

    def _teach(self, number: int) -> None:
        course = design.COURSES[number]
        keys = {
            **design.PLANTING,
            "steps": course.steps,
            "optim.learning_rate": course.learning_rate,
            "data.train": self._data(f"course{number}"),
            "data.eval": self._data("held_out_lessons"),
        }
        if number:
            keys["model.path"] = str(self._model_after(number - 1))
        workdir = self.out / "runs" / f"course{number}"
        _train("sft", workdir, keys)
        hintrl.export(workdir, self._model_after(number))

    def _model_after(self, course: int) -> Path:
        return self.out / "models" / f"course{course}"

    def _test(self, model: Path, out: Path, suffix: str = "") -> Result:
        tasks = [f"{name}={self._data(name + suffix)}" for name in design.TESTS]
        hintrl.evaluate(model, tasks, out, config=RECIPE)
        return record_of_tests(out / "generations.jsonl")

    def _data(self, name: str) -> str:
        return str(self.out / "data" / f"{name}.jsonl")

    def _result_file(self, name: str) -> Path:
        return self.out / "results" / f"{name}.json"

    def _save(self, name: str, result: Result) -> None:
        file = self._result_file(name)
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(result) + "\n")


def record_of_training(summary: Summary) -> Result:
    """The totals, and for each step the tokens sampled so far and the share of its bare rollouts that were correct."""
    steps = [row for row in summary.metrics if row["step"]]
    return {
        "totals": {name: round(summary.totals.get(name, 0)) for name in TOTALS},
        "curve": [[row["tokens/sampled_so_far"], round(row["reward/unhinted"], 3)] for row in steps],
    }


def record_of_tests(generations: Path) -> Result:
    """For each test, a digit a problem that is 1 if it was solved, and how many responses wrote their steps."""
    responses = [json.loads(line) for line in generations.read_text().splitlines()]
    record = {}
    for name in design.TESTS:
        own = sorted((row for row in responses if row["task"] == name), key=lambda row: row["question"])
        record[name] = {
            "correct": "".join(str(int(row["correct"])) for row in own),
            "worked": sum(row["completion"].startswith(OPENING) for row in own),
        }
    return record


def _train(method: str, workdir: Path, keys: dict[str, Any]) -> Summary:
    summary = hintrl.train(f"{RECIPE}:{method}", workdir, keys)
    if summary.stopped_by:
        raise SystemExit("Stopped. The same command resumes.")
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("arms", nargs="*", metavar="ARM", help=f"by default all: {', '.join(design.SEEDS)}")
    arguments = parser.parse_args()
    unknown = set(arguments.arms) - {START, *design.SEEDS}
    if unknown:
        parser.error(f"{unknown.pop()} is not an arm")

    study = Study(arguments.out.absolute())
    study.plant()
    for arm in arguments.arms or design.SEEDS:
        for seed in range(design.SEEDS.get(arm, 0)):
            study.run(arm, seed)


if __name__ == "__main__":
    main()
