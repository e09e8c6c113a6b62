"""Do hints teach a real model? Teaches a starting model, then tunes and trains each arm through `hintrl.sweep`.

    python -m benchmarks.study.run --out runs/study [ARM ...]

Each run leaves a small file in OUT/results, from which `benchmarks.study.summary` works, and its metrics and
transcripts in OUT/runs. Its frozen weights are deleted. The same command resumes.
Once OUT/start exists, processes that are given different arms can run side by side.
"""

import argparse
import json
import shutil
import statistics
from pathlib import Path
from typing import Any

import hintrl
from benchmarks.study import design, facts

RECIPE = str(Path(__file__).with_name("recipe.py"))
TOKENS_IN_A_SUPERVISED_STEP = 4 * 8  # problems, and the tokens of "58+3=61" with its stop
TOTALS = """tokens/sampled tokens/trained teacher/tokens teacher/prompt_tokens teacher/calls teacher/failures time/step
groups/problems groups/collapsed groups/rescued hints/checked hints/leaked"""
Result = dict[str, Any]


def write_sets(out: Path, sets: dict[str, list[facts.Row]]) -> str:
    """As a value for `data.eval`."""
    for name, rows in sets.items():
        if not (file := out / "data" / f"{name}.jsonl").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ",".join(f"{name}={out / 'data' / name}.jsonl" for name in sets)


def teach_the_start(out: Path) -> None:
    data = {"data.train": out / "data/start.jsonl", "data.eval": out / "data/known.jsonl", "eval.every_steps": 0}
    if hintrl.train(f"{RECIPE}:sft", out / "start-run", {**design.START, **data}).stopped_by:
        raise SystemExit("Stopped. The same command resumes.")
    hintrl.export(out / "start-run", out / "start")


def result_of(workdir: Path, learning_rate: float) -> Result:
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    curve = [
        {
            "step": row["step"],
            "sampled": row.get("tokens/sampled_so_far", 0),
            **{key.split("/")[-2]: round(x, 4) for key, x in row.items() if key.endswith("/accuracy")},
        }
        for row in rows
        if "eval/accuracy" in row
    ]
    totals = {name: round(sum(row.get(name, 0) for row in rows)) for name in TOTALS.split()}
    gates = [row["aapo/gate"] for row in rows if "aapo/gate" in row]
    gate = {"gate": round(statistics.fmean(gates), 3)} if gates else {}
    return {"learning_rate": learning_rate, **totals, **gate, "curve": curve}


def train(
    out: Path, arm: str, name: str, seed: int, learning_rate: float, share: float, keys: dict[str, Any]
) -> Result:
    if not (file := out / "results" / f"{arm}-{name}.json").exists():
        treatment, folder = design.ARMS[arm], out / "runs" / file.stem
        budget = {"max_sampled_tokens": int(share * treatment.tokens)}
        if not treatment.tokens:
            trained = statistics.fmean(result["tokens/trained"] for result in run_arm(out, "hint"))
            budget = {"steps": round(share * trained / TOKENS_IN_A_SUPERVISED_STEP)}
        shared = {"model.path": out / "start", "data.train": out / "data/train.jsonl"}
        keys = {**shared, **treatment.keys, **budget, "optim.learning_rate": learning_rate, **keys}
        swept = hintrl.sweep(RECIPE, folder, [treatment.method], [seed], overrides=keys)
        if swept.failed or swept.stopped_by:
            raise SystemExit(str(swept))
        workdir = folder / f"{treatment.method}-seed{seed}"
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(result_of(workdir, learning_rate)) + "\n")
        shutil.rmtree(workdir / "frozen")  # half a GiB a run, and a copy of OUT/start
    return json.loads(file.read_text())


def run_arm(out: Path, arm: str) -> list[Result]:
    def validation_accuracy(rate: float) -> float:
        keys = {"data.eval": out / "data/validation.jsonl", "eval.every_steps": 0}
        return train(out, arm, f"trial{rate}", design.TUNING_SEED, rate, design.TUNING_SHARE, keys)["curve"][-1]["eval"]

    rate = max(design.LEARNING_RATES, key=validation_accuracy)  # a tie goes to the lower
    splits = facts.problems()
    # A set for each fact, so that the metrics hold each one's score.
    by_fact = {name: [row for row in splits["test"] if row["element"] == name] for name in facts.new_elements()}
    keys = {"data.eval": write_sets(out, {**by_fact, "known": splits["known"]})}
    return [train(out, arm, f"seed{seed}", seed, rate, 1.0, keys) for seed in range(design.ARMS[arm].seeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("arms", nargs="*", metavar="ARM", help=f"by default all: {', '.join(design.ARMS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.arms) - set(design.ARMS):
        parser.error(f"{unknown.pop()} is not an arm")
    write_sets(out := arguments.out.absolute(), facts.problems())
    if not (out / "start").exists():
        teach_the_start(out)
    for arm in arguments.arms or design.ARMS:
        run_arm(out, arm)


if __name__ == "__main__":
    main()
