"""The testbed's tasks, budgets and methods. A run is a method, a task and a seed. docs/testbed.md has the reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ml_collections import ConfigDict

from hintrl.config import load_config, method_of
from hintrl.methods.declarations import NEEDS, needs_of, presets
from hintrl.methods.requests import Method
from hintrl.support import storage

ENDLESS = 1_000_000  # steps, so that the budget of tokens ends the run
# These change no result, and the last step is saved all the same.
LESS_WRITING = {"checkpoint.every_steps": 0, "checkpoint.keep_best": False, "transcripts.every_steps": 25}


@dataclass(frozen=True)
class TinyTask:
    """A task with its budget. It is a column of the table."""

    name: str
    recipe: str
    tokens: int  # that every method may sample, its retries and the policy's own hints included
    supervised_steps: int  # for `sft`, which samples none: as many as `grpo` takes at the start's length
    offers: Sequence[str] = NEEDS
    has_one_hint: bool = False  # for all problems, so that there is no wrong one
    data_options: Mapping[str, str] = field(default_factory=dict)
    varies: str = ""  # the task that it equals, but for its stored hints
    is_harder: bool = False  # only ON_HARDER_TASKS are published on it, with three seeds


_FOR_EPISODES = ("hints", "levels", "teacher")
_ALL_BUT_TIERS = tuple(need for need in NEEDS if need != "tiers")
_CHAIN = TinyTask("demo_chain", "demo_chain", 50_000, 195, has_one_hint=True)
TASKS = {
    task.name: task
    for task in (
        TinyTask("demo", "demo", 600_000, 213),
        TinyTask("demo_tool", "demo_tool", 100_000, 0, offers=_FOR_EPISODES, has_one_hint=True),
        _CHAIN,
        replace(_CHAIN, name="demo_chain_strong", data_options={"hints": "strong"}, varies="demo_chain"),
        TinyTask("demo_habit", "demo_habit", 100_000, 120),
        TinyTask("demo_long_habit", "demo_long_habit", 300_000, 188, offers=_ALL_BUT_TIERS, is_harder=True),
        TinyTask("demo_quest", "demo_quest", 50_000, 0, offers=_FOR_EPISODES, is_harder=True),
    )
}


@dataclass(frozen=True)
class Variant:
    """A method, with any keys that it changes. It is a row of the table."""

    name: str
    method: str | Method
    seeds: int = 3  # in the published table
    keys: Mapping[str, Any] = field(default_factory=dict)
    data_options: Mapping[str, str] = field(default_factory=dict)
    tasks: Sequence[str] = tuple(TASKS)


MAIN = ("hint", "sage", "mentor", "grpo", "reroll")
IGNORE_COLLAPSE = ("dr_grpo", "gspo", "cispo", "maxrl", "srpo", "dapo", "rft", "rlsd", "sdpo")
FADING = ("mfc", "prefix_rl", "prefix_rl_on_solutions", "prefix_joined", "hint_sd")
ON_HARDER_TASKS = (*FADING, *MAIN, "hint_joined", "hint_distil", "wrong_hint", "answer_hint")
SEEDS = {**dict.fromkeys(MAIN, 5), **dict.fromkeys(IGNORE_COLLAPSE, 1)}

_CHAINS = ("demo_chain", "demo_habit")
_MANY_UPDATES = {"optim.updates_per_batch": 8}  # so that the weights drift far enough for AAPO's gate to act
ABLATIONS = (
    Variant("hint_8_updates", "hint", keys=_MANY_UPDATES, tasks=_CHAINS),
    Variant("hint_8_updates_no_aapo", "hint", keys={**_MANY_UPDATES, "loss.affinity_lambda": 0.0}, tasks=_CHAINS),
    Variant("mentor_no_attribution", "mentor", keys={"method.attribution": False}, tasks=["demo_habit"]),
    Variant("mentor_no_generation", "mentor", keys={"method.generation": False}, tasks=["demo_habit"]),
    Variant("mentor_no_judgment", "mentor", keys={"method.judgment": False}, tasks=["demo_habit"]),
)
VARIANTS = {
    variant.name: variant
    for variant in (
        *(Variant(name, name, SEEDS.get(name, 3)) for name in presets()),
        Variant("sft_on_answers", "sft", data_options={"solutions": "answers"}, tasks=_CHAINS),
        Variant("prefix_rl_on_solutions", "prefix_rl", keys={"method.source": "solution"}),
        *ABLATIONS,
    )
}


@dataclass(frozen=True)
class TinyRun:
    """One run of the testbed: a method, a task and a seed."""

    variant: Variant
    task: TinyTask
    seed: int

    def __str__(self) -> str:
        return f"{self.variant.name} on {self.task.name}, seed {self.seed}"

    def workdir(self, out: storage.Path) -> storage.Path:
        return out / self.task.name / f"{storage.folder_name(self.variant.name)}-seed{self.seed}"

    @cached_property
    def _recipe(self) -> ConfigDict:
        """The task's recipe with this method, before the testbed's own keys."""
        return load_config(self.task.recipe, self.variant.keys, self.variant.method)

    @property
    def applies(self) -> bool:
        """Whether the task has what the method needs. A task's variant is only for the methods that it changes."""
        config = self._recipe
        needs = needs_of(method_of(config), config.method.to_dict())
        if self.task.name not in self.variant.tasks or (self.task.varies and "hints" not in needs):
            return False
        if config.method_name == "wrong_hint" and self.task.has_one_hint:
            return False
        wanted = [*needs, "solution"] if config.loss.teacher == "model" else needs
        return set(wanted) <= set(self.task.offers)

    @property
    def is_published(self) -> bool:
        if self.task.is_harder:
            return self.variant.name in ON_HARDER_TASKS and self.seed < 3
        return self.seed < self.variant.seeds

    @property
    def second_model(self) -> "TinyRun | None":
        """The run whose model this one distils, if it learns from a second model: `sft` on the same task."""
        return TinyRun(VARIANTS["sft"], self.task, 0) if self._recipe.loss.teacher == "model" else None

    def config(self, out: storage.Path, overrides: Mapping[str, Any]) -> ConfigDict:
        task = self.task
        keys: dict[str, Any] = {**LESS_WRITING, "seed": self.seed, "steps": ENDLESS, "max_sampled_tokens": task.tokens}
        if self.variant.method == "sft":
            keys["steps"] = task.supervised_steps
        data_options = {**task.data_options, **self.variant.data_options}
        if data_options:
            keys["data.options"] = data_options
        if self.second_model:
            keys["loss.teacher_model"] = str(self.second_model.workdir(out))
        return load_config(task.recipe, {**keys, **self.variant.keys, **overrides}, self.variant.method)
