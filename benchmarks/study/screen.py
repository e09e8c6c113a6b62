"""Which tasks does an untouched SmolLM2 fail, and yet solve with help? Appends a line to FILE for each task and size.

    python -m benchmarks.study.screen --out runs/screen.jsonl [--models 135M 360M]

The same command resumes. It needs the `gym` extra.
"""

import argparse
import collections
import json
import math
import random
import time
from pathlib import Path
from typing import Any

from reasoning_gym.arithmetic.leg_counting import ANIMALS

import hintrl
from hintrl import Problem, Prompt
from hintrl.demo import everyday
from hintrl.demo.everyday import EverydayTask, Worked, gym_row, in_order
from hintrl.library import Model
from hintrl.training.state import TrainState

PROBLEMS = 16
RETRIES = 4  # half a group, as `prefix_joined` takes
FORCED = "forced_step"
KEYS = {"lora.rank": 0, "rollout.max_new_tokens": 96, "prompt.max_tokens": 384}


def products(rng: random.Random, size: int) -> Worked:
    """`size` factors of one digit."""
    row = gym_row("products", rng, min_terms=size, max_terms=size, min_digits=1, max_digits=1)
    factors = [int(factor) for factor in row["metadata"]["expression"].split("*")]
    steps = [f"{math.prod(factors[:n])} * {factors[n]} = {math.prod(factors[: n + 1])}" for n in range(1, size)]
    return Worked(row["question"], in_order(steps), int(row["answer"]))


def leg_counting(rng: random.Random, size: int) -> Worked:
    """`size` kinds of animal."""
    row = gym_row("leg_counting", rng, min_animals=size, max_animals=size, max_instances=9)
    legs = {kind: count * ANIMALS[kind] for kind, count in row["metadata"]["animals"].items()}
    steps = [
        f"the {kind}s have {n} * {ANIMALS[kind]} = {legs[kind]} legs" for kind, n in row["metadata"]["animals"].items()
    ]
    steps.append(f"the total is {' + '.join(map(str, legs.values()))} = {row['answer']}")
    return Worked(row["question"].strip(), in_order(steps), int(row["answer"]))


TASKS = everyday.TASKS | {
    "products": EverydayTask(
        products, "Work step by step. First multiply the first two numbers, then that product by the next."
    ),
    "leg_counting": EverydayTask(
        leg_counting, "Work step by step. First find the legs of each kind of animal, then add them."
    ),
}
SIZES = {
    "add_up": (2, 3),
    "stock": (2, 3),
    "count_words": (12, 20),
    "minutes": (9, 24),
    "bill": (2, 3),
    "chain_sum": (3, 4),
    "products": (3, 4),
    "leg_counting": (2, 3),
}


def prompts_for(task: EverydayTask, size: int, seed: int) -> dict[str, Prompt]:
    """One problem's prompt, bare and with each kind of help."""
    rng = random.Random(seed)
    worked = task.draw(rng, size)
    other = task.draw(rng, size)
    bare = Prompt(Problem(str(seed), worked.question, str(worked.answer)))
    hinted = {kind: bare.with_hint(task.hint(kind, worked, other)) for kind in everyday.HINTS}
    return {"bare": bare, **hinted, FORCED: bare.with_prefix(worked.steps[0])}


def best_guess(task: EverydayTask, size: int) -> float:
    """The share of problems that have the commonest answer."""
    answers = collections.Counter(task.draw(random.Random(seed), size).answer for seed in range(1000))
    return max(answers.values()) / answers.total()


def screen(model: Model, state: TrainState, task: EverydayTask, size: int) -> dict[str, Any]:
    """How many bare groups collapse, and how many of those each kind of help rescues."""
    problems = [prompts_for(task, size, seed) for seed in range(PROBLEMS)]
    bare = model.sample(state, [prompts["bare"] for prompts in problems], seed=0)
    collapsed = [prompts for prompts, group in zip(problems, bare, strict=True) if group.collapsed]
    tries = [(kind, prompts[kind]) for prompts in collapsed for kind in (*everyday.HINTS, FORCED)]
    helped = model.sample(state, [prompt for _, prompt in tries], count=RETRIES, seed=1)
    rescued = dict.fromkeys((*everyday.HINTS, FORCED), 0)
    for (kind, _), group in zip(tries, helped, strict=True):
        rescued[kind] += not group.collapsed
    return {"best_guess": best_guess(task, size), "collapsed": len(collapsed), "rescued": rescued}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument("--models", nargs="+", default=["135M", "360M"])
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.touch()
    for name in arguments.models:
        keys = {**KEYS, "leaks.drop": False, "model.path": f"HuggingFaceTB/SmolLM2-{name}-Instruct"}
        model, state = hintrl.load_model("everyday", keys, trainable=False)
        for task, size in ((task, size) for task, sizes in SIZES.items() for size in sizes):
            cell = {"model": name, "task": task, "size": size}
            if any(cell.items() <= json.loads(line).items() for line in arguments.out.read_text().splitlines()):
                continue
            start = time.monotonic()
            row = {**cell, **screen(model, state, TASKS[task], size), "seconds": round(time.monotonic() - start)}
            with arguments.out.open("a") as file:
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
