"""A *heat* is one run of the testbed: an entrant on a task, with a seed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.loading import load_config
from hintrl.interface.method import needs_of
from hintrl.ranking.design import ENTRANTS, Entrant, TinyTask
from hintrl.support import storage
from hintrl.support.plugins import load_function

ENDLESS = 1_000_000  # steps, so that the budget of tokens ends the run
# These change no result, and the last step is saved all the same.
LESS_WRITING = {"checkpoint.every_steps": 0, "checkpoint.keep_best": False, "transcripts.every_steps": 25}


@dataclass(frozen=True)
class Heat:
    entrant: Entrant
    task: TinyTask
    seed: int

    def __str__(self) -> str:
        return f"{self.entrant.name} on {self.task.name}, seed {self.seed}"

    def workdir(self, out: storage.Path) -> storage.Path:
        return out / self.task.name / f"{storage.folder_name(self.entrant.name)}-seed{self.seed}"

    @cached_property
    def _recipe(self) -> ConfigDict:
        """The task's recipe with this method, before the testbed's own keys."""
        return load_config(self.task.recipe, self.entrant.keys, self.entrant.method)

    @property
    def applies(self) -> bool:
        """Whether the task has what the method needs. A task's variant is only for the methods that it changes."""
        config = self._recipe
        needs = needs_of(load_function(config.method_function, "The method"), config.method.to_dict())
        if self.task.name not in self.entrant.tasks or (self.task.varies and "hints" not in needs):
            return False
        if config.method_name == "wrong_hint" and self.task.has_one_hint:
            return False
        wanted = [*needs, "solution"] if config.loss.teacher == "model" else needs
        return set(wanted) <= set(self.task.offers)

    @property
    def second_model(self) -> "Heat | None":
        """The heat whose model this one distils, if it learns from a second model: `sft` on the same task."""
        return Heat(ENTRANTS["sft"], self.task, 0) if self._recipe.loss.teacher == "model" else None

    def config(self, out: storage.Path, overrides: Mapping[str, Any]) -> ConfigDict:
        task = self.task
        keys: dict[str, Any] = {**LESS_WRITING, "seed": self.seed, "steps": ENDLESS, "max_sampled_tokens": task.tokens}
        if self.entrant.method == "sft":
            keys["steps"] = task.supervised_steps
        data_options = {**task.data_options, **self.entrant.data_options}
        if data_options:
            keys["data.options"] = data_options
        if self.second_model:
            keys["loss.teacher_model"] = str(self.second_model.workdir(out))
        return load_config(task.recipe, {**keys, **self.entrant.keys, **overrides}, self.entrant.method)
