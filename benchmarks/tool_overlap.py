"""How long a step of 64 episodes takes when each tool call takes 0.2 s: python -m benchmarks.tool_overlap

SmolLM2-135M plays docs/examples/counter.py, with one seed, so the two runs differ only in the tool's time.
"""

import statistics
import tempfile
import time

from tabulate import tabulate

import hintrl
from docs.examples import counter

TOOL_SECONDS = 0.2
KEYS = {
    "data.train": counter.rows,
    "reward.function": counter.reached,
    "steps": 3,
    "rollout.problems_per_step": 8,
    "rollout.group_size": 8,
    "rollout.slots": 64,
    "rollout.temperature": 0.5,
    "rollout.max_new_tokens": 64,
    "task.max_turns": 2,
    "data.eval_limit": 1,
}


class SlowCounter(counter.Counter):
    def increase(self, amount: int) -> int:
        """Raises the counter, and returns its new value.

        Args:
            amount: How much to add.
        """
        time.sleep(TOOL_SECONDS)
        return super().increase(amount)


def measured(environment: type) -> list[float]:
    """The calls, the seconds of sampling and the seconds in all of a step, once the first has compiled."""
    with tempfile.TemporaryDirectory() as workdir:
        steps = hintrl.train("cpu:grpo", workdir, {**KEYS, "task.environment": environment}).metrics[2:]
    return [statistics.mean(row[name] for row in steps) for name in ("tools/calls", "time/sample", "time/step")]


if __name__ == "__main__":
    slow = measured(SlowCounter)  # first, so that any compiling that is left counts against it
    rows = [["no time", *measured(counter.Counter)], [f"{TOOL_SECONDS} s", *slow]]
    print(tabulate(rows, ["a call takes", "calls", "sampling, s", "step, s"], "github", floatfmt=".1f"))
