"""The study's sets, arms, seeds and budget. They were fixed, and the favourite was named, before the final runs."""

from typing import NamedTuple

FAVOURITE = "hint_joined"
CONTROLS = ("grpo", "reroll")


class Course(NamedTuple):
    """One pass of `sft` over fresh lessons."""

    steps: int
    learning_rate: float
    lengths: tuple[int, ...]  # of its chains, each as likely
    shares: dict[str, int]  # of each kind of lesson, in %


LESSONS_PER_STEP = 8
# After the first course the model takes either hint as a cue, and after the second it loses its place in long chains.
COURSES = (
    Course(200, 1.5e-3, (2, 3, 4, 4), {"bare": 24, "hint": 34, "wrong hint": 12, "stronger hint": 22, "writing": 8}),
    Course(200, 1e-3, (2, 3, 4, 4), {"bare": 12, "hint": 42, "wrong hint": 28, "stronger hint": 15, "writing": 3}),
    Course(100, 6e-4, (4, 5, 6, 6), {"bare": 14, "hint": 40, "wrong hint": 20, "stronger hint": 22, "writing": 4}),
)
PLANTING = {
    "rollout.problems_per_step": LESSONS_PER_STEP,
    "lora.rank": 32,
    "optim.updates_per_batch": 1,
    "optim.warmup_fraction": 0.05,
    "optim.decay": "linear",
}


class ProblemSet(NamedTuple):
    length: int  # of each chain
    size: int


SETS = {
    "train": ProblemSet(length=4, size=1_000),  # no run sees one twice
    "validation": ProblemSet(length=4, size=32),
    "test": ProblemSet(length=4, size=200),
    "longer": ProblemSet(length=6, size=100),
}
TESTS = ("test", "longer")

SAMPLED_TOKENS = 8_000
SUPERVISED_STEPS = 36  # as many as `grpo` takes to sample those
SEEDS = {
    "hint_joined": 5,
    "hint": 5,
    "grpo": 5,
    "reroll": 5,
    "hint_distil": 3,
    "wrong_hint": 3,
    "sage": 3,
    "sft": 3,
}
