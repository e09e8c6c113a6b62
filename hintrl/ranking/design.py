"""The testbed's tasks and budgets, and the rows of its table. docs/testbed.md gives the reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hintrl.configs.methods import presets
from hintrl.interface.method import NEEDS, Method


@dataclass(frozen=True)
class TinyTask:
    """A column of the table."""

    name: str
    recipe: str
    tokens: int  # that every method may sample, its retries and the policy's own hints included
    supervised_steps: int  # for `sft`, which samples none: as many as `grpo` takes at the start's length
    offers: Sequence[str] = NEEDS
    has_one_hint: bool = False  # for all problems, so that there is no wrong one
    data_options: Mapping[str, str] = field(default_factory=dict)
    varies: str = ""  # the task that it equals, but for its stored hints


_CHAIN = TinyTask("demo_chain", "demo_chain", 50_000, 195, has_one_hint=True)
TASKS = {
    task.name: task
    for task in (
        TinyTask("demo", "demo", 600_000, 213),
        TinyTask("demo_tool", "demo_tool", 100_000, 0, offers=("hints", "levels", "teacher"), has_one_hint=True),
        _CHAIN,
        replace(_CHAIN, name="demo_chain_strong", data_options={"hints": "strong"}, varies="demo_chain"),
        TinyTask("demo_habit", "demo_habit", 100_000, 120),
    )
}


@dataclass(frozen=True)
class Entrant:
    """A row of the table."""

    name: str
    method: str | Method
    seeds: int = 3  # in the published table
    keys: Mapping[str, Any] = field(default_factory=dict)
    data_options: Mapping[str, str] = field(default_factory=dict)
    tasks: Sequence[str] = tuple(TASKS)


MAIN = ("hint", "sage", "mentor", "grpo", "reroll")
IGNORE_COLLAPSE = ("dr_grpo", "gspo", "cispo", "maxrl", "srpo", "dapo", "rft", "rlsd", "sdpo")
SEEDS = {**dict.fromkeys(MAIN, 5), **dict.fromkeys(IGNORE_COLLAPSE, 1)}

_CHAINS = ("demo_chain", "demo_habit")
_MANY_UPDATES = {"optim.updates_per_batch": 8}  # so that the weights drift far enough for AAPO's gate to act
ABLATIONS = (
    Entrant("hint_8_updates", "hint", keys=_MANY_UPDATES, tasks=_CHAINS),
    Entrant("hint_8_updates_no_aapo", "hint", keys={**_MANY_UPDATES, "loss.affinity_lambda": 0.0}, tasks=_CHAINS),
    Entrant("mentor_no_attribution", "mentor", keys={"method.attribution": False}, tasks=["demo_habit"]),
    Entrant("mentor_no_generation", "mentor", keys={"method.generation": False}, tasks=["demo_habit"]),
    Entrant("mentor_no_judgment", "mentor", keys={"method.judgment": False}, tasks=["demo_habit"]),
)
ENTRANTS = {
    entrant.name: entrant
    for entrant in (
        *(Entrant(name, name, SEEDS.get(name, 3)) for name in presets()),
        Entrant("sft_on_answers", "sft", data_options={"solutions": "answers"}, tasks=_CHAINS),
        *ABLATIONS,
    )
}
