"""The study's arms, seeds and budgets. They were fixed before the final runs."""

from dataclasses import dataclass, field
from typing import Any

START = {"steps": 64, "rollout.problems_per_step": 8, "optim.learning_rate": 1e-3, "optim.decay": "linear"}
LEARNING_RATES = (2e-4, 6e-4)
TUNING_SEED = 101
TUNING_SHARE = 0.5  # of an arm's budget, for each trial


@dataclass(frozen=True)
class Treatment:
    method: str
    seeds: int = 3
    tokens: int = 8_000  # sampled. At 0, it is trained on as many as `hint` was
    keys: dict[str, Any] = field(default_factory=dict)


ARMS = {
    "hint": Treatment("hint", seeds=5),
    "grpo": Treatment("grpo", seeds=5),
    "reroll": Treatment("reroll", seeds=5),
    "hint_distil": Treatment("hint_distil", seeds=5),
    "hint_no_aapo": Treatment("hint", keys={"loss.affinity_lambda": 0.0}),
    "wrong_hint": Treatment("wrong_hint"),
    "sage": Treatment("sage"),
    "mentor": Treatment("mentor", tokens=3_000, keys={"teacher.model": "HuggingFaceTB/SmolLM2-360M-Instruct"}),
    "sft": Treatment("sft", tokens=0),
}
