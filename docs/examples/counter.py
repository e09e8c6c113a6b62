"""An environment and a reward in TRL's form. The same file runs under TRL's GRPOTrainer.

hintrl train --config=cpu:grpo --workdir=runs/counter --config.data.train=docs/examples/counter.py:rows \
  --config.task.environment=docs/examples/counter.py:Counter --config.reward.function=docs/examples/counter.py:reached
"""

from typing import Any

# A small model needs to be shown a call before it makes one. Shown the result too, SmolLM2-135M copies that instead.
SHOWN: list[dict[str, Any]] = [
    {"role": "user", "content": "Raise the counter by 12."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "increase", "arguments": {"amount": 12}}}],
    },
]


def rows() -> list[dict[str, Any]]:
    return [
        {"prompt": [*SHOWN, {"role": "user", "content": f"Raise the counter by {goal}."}], "goal": goal}
        for goal in range(20, 60)
    ]


class Counter:
    def reset(self, **row: Any) -> None:
        self.value = 0

    def increase(self, amount: int) -> int:
        """Raises the counter, and returns its new value.

        Args:
            amount: How much to add.
        """
        self.value += amount
        return self.value


def reached(environments: list[Counter], goal: list[int], **_: Any) -> list[float]:
    return [float(counter.value == wanted) for counter, wanted in zip(environments, goal, strict=True)]
