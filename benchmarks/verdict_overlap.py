"""How long sampling takes when each verdict takes half a second: python -m benchmarks.verdict_overlap

Sixteen groups of the demo end one after another, since the slots hold one at a time. A chunk is slowed to a tenth of a
second, which stands for a real model.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from tabulate import tabulate

import hintrl
from hintrl.grading.grader import Grader
from hintrl.sampling.engine import Engine

GROUPS = 16
CHUNK_SECONDS = 0.1
VERDICT_SECONDS = 0.5
KEYS = {"rollout.slots": 8, "reward.workers": GROUPS}


def slowed(function: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    def slow(*arguments: Any) -> Any:
        time.sleep(seconds)
        return function(*arguments)

    return slow


def slow_reward(completions: list[str]) -> list[float]:
    time.sleep(VERDICT_SECONDS)
    return [0.0] * len(completions)


async def slow_async_reward(completions: list[str]) -> list[float]:
    await asyncio.sleep(VERDICT_SECONDS)
    return [0.0] * len(completions)


def sampling_seconds(keys: dict[str, Any], grader_seconds: float = 0.0) -> float:
    model, state = hintrl.load_model("demo:grpo", {**KEYS, **keys}, trainable=False)
    problems = hintrl.read_data(model.config.data.train)[:GROUPS]
    model.sample(state, problems[:1])  # it compiles
    with (
        mock.patch.object(Engine, "decode", slowed(Engine.decode, CHUNK_SECONDS)),
        mock.patch.object(Grader, "grade", slowed(Grader.grade, grader_seconds / model.config.rollout.group_size)),
    ):
        started = time.perf_counter()
        model.sample(state, problems)
        return time.perf_counter() - started


if __name__ == "__main__":
    rows = [
        ["the grader, at once", sampling_seconds({})],
        ["the grader, slowly", sampling_seconds({}, VERDICT_SECONDS)],
        ["an async reward function, slowly", sampling_seconds({"reward.function": slow_async_reward})],
        ["a plain reward function, slowly", sampling_seconds({"reward.function": slow_reward})],
    ]
    print(tabulate(rows, ["verdicts come from", "seconds"], "github", floatfmt=".1f"))
