"""An experiment's file: what it may say, and the configs of the runs that it stands for."""

import dataclasses
import importlib
import math
import pkgutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from hintrl.commands.hints import KINDS
from hintrl.commands.runner import DECLARED, check_declared, config_of_run
from hintrl.config import flatten, load_config, method_of, with_overrides
from hintrl.configs import experiments
from hintrl.data.benchmarks import named_sets
from hintrl.errors import HintRLError, suggest
from hintrl.keys import has_role, with_role
from hintrl.methods.declarations import needs_of, presets
from hintrl.methods.requests import Method
from hintrl.reporting.comparisons import AVERAGES
from hintrl.reporting.runs import UNTRAINED
from hintrl.support import storage
from hintrl.support.options import Role
from hintrl.support.plugins import describe, load_function

RATE = "optim.learning_rate"
TRIAL_SEED = 1_000_000
ENDLESS_STEPS = 1_000_000  # under a budget in FLOPs, so that a method with cheap steps gets all of it too
_SHARED_KEYS = ("seed", "model.path", "data.train", "data.eval")  # and the budget


class Stage(NamedTuple):
    method: str | Method
    share: float  # of the budget
    keys: Mapping[str, Any]


class ArmRun(NamedTuple):
    """An arm with one seed and one learning rate."""

    arm: str
    seed: int
    rate: float | None = None
    is_trial: bool = False

    @property
    def name(self) -> str:
        """Its workdir, which holds its last stage."""
        arm = storage.folder_name(self.arm)
        return f"trials/{arm}-{self.rate:g}" if self.is_trial else f"{arm}-seed{self.seed}"


@dataclass(frozen=True)
class Design:
    """The fields of an experiment's file. docs/experiments.md describes each."""

    recipe: str = ""
    arms: Mapping[str, Any] = field(default_factory=dict)
    title: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    select: Mapping[str, float] = field(default_factory=dict)
    write: Sequence[str] = ()
    seeds: Sequence[int] = (0, 1, 2)
    extra_seeds: Mapping[str, Sequence[int]] = field(default_factory=dict)
    rates: Sequence[float] = ()
    trial_share: float = 0.25
    tasks: Sequence[str] = ()
    task_config: Mapping[str, Any] = field(default_factory=dict)
    baseline: str = ""
    target: float = 0.0
    published: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @property
    def shared(self) -> ConfigDict:
        """The config that prepares the data, and evaluates the untrained model."""
        keys = {key: x for key, x in self.overrides.items() if not key.startswith(DECLARED)}
        return load_config(self.recipe, keys, "grpo")

    def stages(self, arm: str) -> list[Stage]:
        given = self.arms[arm]
        parts = [dict(x) if isinstance(x, Mapping) else {"method": x} for x in _as_list(given)]
        shares = [part.pop("share", None) for part in parts]
        if not parts or any("method" not in part for part in parts):
            raise HintRLError(f'Each stage of the arm {arm} needs a method, as in {{"method": "grpo"}}.')
        if shares[-1] is None and None not in shares[:-1]:
            shares[-1] = 1 - sum(shares[:-1])
        if not all(isinstance(share, int | float) and share > 0 for share in shares) or sum(shares) > 1 + 1e-9:
            raise HintRLError(
                f"In the arm {arm}, each stage needs a share of the budget, such as 0.1, and they add up to 1 at most. "
                "The last takes the rest by default."
            )
        for key in (key for part in parts for key in part):
            if key in _SHARED_KEYS or has_role(key, Role.BUDGET):
                raise HintRLError(f"The arm {arm} sets {key}, which all arms share. Set it in the overrides.")
        return [Stage(part.pop("method"), share, part) for part, share in zip(parts, shares, strict=True)]

    def trials(self, arm: str) -> list[ArmRun]:
        """The shorter runs that choose an arm's rate. There are none if there is nothing to choose."""
        is_open = len(self.rates) > 1 and any(RATE not in stage.keys for stage in self.stages(arm))
        return [ArmRun(arm, TRIAL_SEED, rate, is_trial=True) for rate in self.rates if is_open]

    def all_trials(self) -> list[ArmRun]:
        return [trial for arm in self.arms for trial in self.trials(arm)]

    def runs(self) -> list[ArmRun]:
        """Every arm's first seed comes before any second, so that an unfinished experiment compares them all."""
        pairs = [(arm, seed) for seed in self.seeds for arm in self.arms]
        pairs += [(arm, seed) for arm in self.arms for seed in self.extra_seeds.get(arm, ())]
        return [ArmRun(arm, seed, next(iter(self.rates), None)) for arm, seed in dict.fromkeys(pairs)]

    def configs(self, attempt: ArmRun) -> dict[str, ConfigDict]:
        """The config of each stage, by its workdir. Each still names the initial model, and the data as it is given."""
        stages = self.stages(attempt.arm)
        names = [f"stages/{attempt.name}-{number}" for number in range(1, len(stages))]
        return {name: self._config(attempt, stage) for name, stage in zip([*names, attempt.name], stages, strict=True)}

    def check(self) -> None:
        if not (self.recipe and self.arms and self.seeds):
            raise HintRLError("An experiment needs a recipe, arms and seeds.")
        if ":" in self.recipe or "seed" in self.overrides:
            raise HintRLError("An experiment's methods are its arms, and its seeds are given with --seeds.")
        if self.rates and RATE in self.overrides:
            raise HintRLError(f"The experiment chooses {RATE} among its rates. To fix one, pass --rates RATE.")
        if not 0 < self.trial_share <= 1:
            raise HintRLError(f"trial_share must be above 0 and at most 1, not {self.trial_share}.")
        if not 0 <= self.target <= 1:
            raise HintRLError(f"target is an accuracy between 0 and 1, such as 0.5, and cannot be {self.target}.")
        if UNTRAINED in self.arms:
            raise HintRLError(f"No arm may be called {UNTRAINED}, which is the initial model's name.")
        _check_among("kind of hint", self.write, KINDS)
        _check_among("bound for select", self.select, ["min_pass_rate", "max_pass_rate"])
        attempts = [*self.runs(), *self.all_trials()]
        configs = [config for attempt in attempts for config in self.configs(attempt).values()]
        check_declared(list(self.overrides), configs)

    def _config(self, attempt: ArmRun, stage: Stage) -> ConfigDict:
        rate = {} if attempt.rate is None else {RATE: attempt.rate}
        keys = {**self.overrides, **rate, **stage.keys, "seed": attempt.seed}
        config = config_of_run(self.recipe, stage.method, keys)
        check_declared(list(stage.keys), [config])
        if config.method_name in presets() and "teacher" not in needs_of(method_of(config), config.method.to_dict()):
            # The teacher is for other arms, or for the hints. A local one would take this run's memory.
            untaught = {key: x for key, x in keys.items() if not key.startswith("teacher.")}
            config = config_of_run(self.recipe, stage.method, untaught)

        budget = with_role(flatten(config), Role.BUDGET)
        if budget["max_flops"] and "steps" not in keys:
            budget["steps"] = ENDLESS_STEPS
        share = stage.share * (self.trial_share if attempt.is_trial else 1)
        scaled = {key: math.ceil(share * x) if isinstance(x, int) else share * x for key, x in budget.items()}
        return with_overrides(config, scaled)


def shipped_experiments() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(experiments.__path__))


def load_design(
    name: str,
    overrides: Mapping[str, Any] | None = None,
    arms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    rates: Sequence[float] = (),
    tasks: Sequence[str] = (),
) -> Design:
    """The checked design of `NAME[:RECIPE]` or `FILE.py[:RECIPE]`. Whatever else is given replaces its own."""
    design = read_design(name)
    # One of the presets may join the file's arms.
    _check_among("arm or preset", arms, [*design.arms, *presets()])
    published = design.published
    if tasks:  # an average of other benchmarks is not the published one
        published = {row: {k: x for k, x in by.items() if k not in AVERAGES.values()} for row, by in published.items()}
    dropped = named_sets(design.tasks).keys() - named_sets(tasks or design.tasks).keys()
    design = dataclasses.replace(
        design,
        overrides={**design.overrides, **(overrides or {})},
        arms={arm: design.arms.get(arm, arm) for arm in arms or design.arms},
        seeds=list(dict.fromkeys(seeds or design.seeds)),
        extra_seeds={} if seeds else design.extra_seeds,
        rates=list(dict.fromkeys(rates or design.rates)),
        tasks=tasks or design.tasks,
        task_config={task: settings for task, settings in design.task_config.items() if task not in dropped},
        published=published,
    )
    design.check()
    return design


def read_design(name: str) -> Design:
    """The design as its file gives it."""
    file, _, argument = name.partition(":")
    if file.endswith(".py"):
        get_config = load_function(f"{file}:get_config", "The experiment")
    elif file in shipped_experiments():
        get_config = importlib.import_module(f"{experiments.__name__}.{file}").get_config
    else:
        known = suggest(file, shipped_experiments())
        raise HintRLError(f"There is no experiment {file!r}. {known} Your own is a .py file.")
    try:
        config = get_config(*filter(None, [argument]))
    except HintRLError:
        raise
    except Exception as error:
        raise HintRLError(f"The experiment {name} failed: {describe(error)}") from error
    if not isinstance(config, ConfigDict):
        raise HintRLError(f"get_config in {file} must return a ConfigDict.")

    given = config.to_dict()
    _check_among("field of an experiment", given, vars(Design()))
    if isinstance(given.get("arms"), list | tuple):
        given["arms"] = {str(method): method for method in given["arms"]}
    design = Design(**{key: _like(getattr(Design(), key), value, key) for key, value in given.items()})
    _check_among("arm for the baseline", filter(None, [design.baseline]), [*design.arms, UNTRAINED])
    _check_among("arm for extra seeds", design.extra_seeds, design.arms)
    columns = [column for figures in design.published.values() for column in figures]
    _check_among("task or average for a published figure", columns, [*named_sets(design.tasks), *AVERAGES.values()])
    extra_seeds = {arm: _as_list(seeds) for arm, seeds in design.extra_seeds.items()}
    return dataclasses.replace(design, overrides=flatten(design.overrides), extra_seeds=extra_seeds)


def _like(default: Any, value: Any, key: str) -> Any:
    """The value, which must be of the default's kind. One item stands for a list of it."""
    if isinstance(default, tuple):
        return _as_list(value)
    kind = int | float if isinstance(default, float) else type(default)
    if not isinstance(value, kind):
        raise HintRLError(f"An experiment's {key} must be a {type(default).__name__}, not {value!r}.")
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _check_among(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise HintRLError(f"{name} is no {what}. {suggest(str(name), known)}")
