"""The study of docs/study.md: which methods teach an untouched SmolLM2 a task on which nearly all its groups collapse?

hintrl experiment everyday:add_up --out runs/add_up
"""

from typing import Any, NamedTuple

from ml_collections import ConfigDict

from hintrl.demo.everyday import rows_to_test
from hintrl.errors import HintRLError, suggest

FAVOURITE = "prefix_joined"
TARGET = 0.5


class Design(NamedTuple):
    options: str  # the size that the screen picked, and the kind of hint that rescued the most
    max_flops: float
    repeats: int  # responses to each problem of a test


TASKS = {
    "add_up": Design('{"task": "add_up", "size": 2, "hint": "first_step"}', 3e13, repeats=4),
    "stock": Design('{"task": "stock", "size": 2, "hint": "first_step"}', 1.5e13, repeats=2),
}


def add_up_test() -> list[dict[str, Any]]:
    return rows_to_test("add_up", size=2, count=200)


def add_up_longer() -> list[dict[str, Any]]:
    return rows_to_test("add_up", size=3, count=50)


def stock_test() -> list[dict[str, Any]]:
    return rows_to_test("stock", size=2, count=200)


def stock_longer() -> list[dict[str, Any]]:
    return rows_to_test("stock", size=3, count=20)


def get_config(task: str = "add_up") -> ConfigDict:
    if task not in TASKS:
        raise HintRLError(f"The study has no task {task}. {suggest(task, TASKS)}")
    design = TASKS[task]
    config = ConfigDict(convert_dict=False)
    config.title = f"Hints against their baselines, on {task} with an untouched model"
    config.recipe = "everyday"
    config.overrides = {"data.options": design.options, "max_flops": design.max_flops}

    config.arms = {method: method for method in (FAVOURITE, "grpo", "reroll", "mfc", "hint", "hint_distil")}
    config.arms["sft_then_grpo"] = [{"method": "sft", "share": 0.1}, "grpo"]
    config.extra_seeds = {FAVOURITE: [3, 4], "grpo": [3, 4]}
    config.target = TARGET

    config.tasks = [f"{name}={__name__}:{task}_{name}" for name in ("test", "longer")]
    sampling = {"temperature": 0.7, "repeats": design.repeats}
    config.task_config = {"default": sampling, "longer": {"max_new_tokens": 96}}
    return config
