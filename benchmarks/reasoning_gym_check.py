"""Changed gold answers that hintrl accepts and reasoning-gym's scorers reject. It needs `pip install reasoning-gym`.

python -m benchmarks.reasoning_gym_check [GENERATOR ...]

On twenty rows of each generator it reorders the gold, drops an item and alters a character. It also lists the golds
that do not accept themselves.
"""

import sys
from collections import Counter

import reasoning_gym
from reasoning_gym.factory import DATASETS

from hintrl.data.columns import Fields, Unusable
from hintrl.data.layouts import Reading, to_problem
from hintrl.grading.grader import Grader
from hintrl.grading.kinds import kind_of
from hintrl.grading.self_test import altered, reordered, shortened
from hintrl.keys import RewardSettings
from hintrl.records import Problem, Response

ROWS = 20


def check(name: str, grader: Grader, counts: Counter[str]) -> None:
    def accepts(problem: Problem, answer: str) -> bool:
        return grader.grade(problem, Response(f"\\boxed{{{answer}}}")).correct

    dataset = reasoning_gym.create_dataset(name, size=ROWS, seed=0)
    for entry in dataset:
        gold = entry["answer"]
        try:
            problem = to_problem(Fields({"question": entry["question"], "answer": gold}, {}), name, name, Reading())
        except Unusable:
            counts["rows without a gold answer"] += 1
            continue
        counts[f"{kind_of(problem)} answers"] += 1
        if not accepts(problem, gold):
            counts["golds that reject themselves"] += 1
            print(f"{name}: {gold[:70]!r} rejects itself")
        for change in (reordered, shortened, altered):
            changed = change(gold)
            counts["changed forms"] += changed != gold
            if changed != gold and accepts(problem, changed) and dataset.score_answer(changed, entry) < 1:
                counts["accepted, but rejected by the scorer"] += 1
                print(f"{name}: {gold[:70]!r} accepts {changed[:70]!r} ({change.__name__})")


def main() -> None:
    counts = Counter[str]()
    with Grader(RewardSettings()) as grader:
        for name in sys.argv[1:] or sorted(set(DATASETS) - {"composite"}):
            check(name, grader, counts)
            counts["generators"] += 1
    for what, count in counts.items():
        print(f"{count:,} {what}")


if __name__ == "__main__":
    main()
