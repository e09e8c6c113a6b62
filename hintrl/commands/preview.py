"""What a dry run and the launcher share: the checks of some runs before any is trained, and their hours and cost."""

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ml_collections import ConfigDict
from tabulate import tabulate

from hintrl.builder import open_grader
from hintrl.commands.plan import THIS_CPU, Plan, plan
from hintrl.config import all_sources, flatten, method_of
from hintrl.data.benchmarks import BENCHMARKS, GENERATED, named_sets, needs_network
from hintrl.errors import HintRLError
from hintrl.evaluation.tasks import check_repeats, load_tasks, settings_by_task
from hintrl.methods.grpo import grpo
from hintrl.planning.absent import is_at_hand, models_in, spec_of
from hintrl.planning.duration import Range, as_text
from hintrl.planning.run_spec import check_lengths, model_overrides
from hintrl.records import Problem
from hintrl.rollouts.hint_service import teacher_of
from hintrl.rollouts.judge import judges_of
from hintrl.rollouts.tasks import evaluation_readings
from hintrl.support import storage
from hintrl.training.problems import COLUMNS, check_needs, load_problems
from hintrl.training.recorder import check_trackers
from hintrl.workdir.checkpoints import last_step
from hintrl.workdir.files import Workdir

_SAME_COST = ("seed", "optim.learning_rate")
_DECIDING_DATA = ("data.", "reward.", "task.", "mix.")


class Benchmarking(NamedTuple):
    """What each run is evaluated on, as `evaluate` takes it."""

    tasks: Sequence[str] = ()
    data_root: storage.Name = ""
    limit: int = 0
    task_config: storage.Name | Mapping[str, Any] | None = None


class PlannedRun(NamedTuple):
    name: str
    step: int | None  # that it has saved; None if that could not be read
    hours: Range | None  # from its start, with its benchmarks; None if its model is not known


@dataclass(frozen=True)
class Preview:
    """What a dry run finds. Printed, it is the runs, their total, and what could not be checked."""

    runs: list[PlannedRun]
    hardware: str
    hours: Range | None
    cost: Range | None
    unchecked: list[str]
    plans: list[Plan] = field(repr=False)  # one for each kind of run

    def __str__(self) -> str:
        rows = [
            [name, "?" if step is None else step, as_text(hours) if hours else "?"] for name, step, hours in self.runs
        ]
        lines = [tabulate(rows, ["run", "at step", "hours"], disable_numparse=True)]
        if self.hours:
            cost = f", which cost {as_text(self.cost)}" if self.cost else ""
            lines.append(
                f"From their start, they take an estimated {as_text(self.hours)} hours on {self.hardware}{cost}."
            )
            lines.append(
                "A benchmark's responses are taken to be as long as training's. hintrl plan says what else is assumed."
            )
        if self.unchecked:
            lines += ["Not checked:", *(f"- {what}" for what in self.unchecked)]
        return "\n".join(lines)


@dataclass
class Inspector:
    """Refuses what would fail later. With `is_offline`, what would need the network is listed in its place."""

    is_offline: bool = False
    runs_here: bool = True  # so that this machine's packages and sandbox are the ones that count
    unchecked: list[str] = field(default_factory=list)
    trained: list[Problem] = field(default_factory=list)  # these three hold the problems that were read
    held_out: list[Problem] = field(default_factory=list)
    benchmarked: list[Problem] = field(default_factory=list)

    def skips(self, needs_network: bool, what: str) -> bool:
        if self.is_offline and needs_network:
            self.note(what)
        return self.is_offline and needs_network

    def note(self, what: str) -> None:
        if what not in self.unchecked:
            self.unchecked.append(what)

    def check_training(self, configs: Iterable[ConfigDict], coming: Collection[str] = ()) -> None:
        """Checks the data and what each method needs. `coming` are the kinds of hints that will be written first."""
        read: dict[str, list[Problem] | None] = {}
        for config in _distinct(configs):
            check_trackers(config.trackers.names, installed=self.runs_here)
            data = str([x for key, x in flatten(config).items() if key.startswith(_DECIDING_DATA)])
            if data not in read:
                read[data] = self._read(config)
            problems = read[data]
            every_kind = [kind for _, kind in COLUMNS.values()]
            check_needs(config, method_of(config), problems or [], coming if problems else every_kind)
            for called in (teacher_of(config), *judges_of(config).values()):
                if called.url:
                    self.note(f"the server at {called.url}")

    def check_benchmarks(self, configs: Sequence[ConfigDict], benchmarking: Benchmarking) -> int:
        """Checks each run's lengths and its evaluation. Gives the number of responses in one evaluation."""
        entries, data_root, limit, task_config = benchmarking
        sets = named_sets(entries)
        settings = settings_by_task(task_config, sets)
        for config in _distinct(configs):
            self._check_lengths(config, settings)
        if not sets:
            return 0

        first = configs[0]
        root = os.fspath(data_root) or first.data.root
        remote = [name for name, x in sets.items() if self.is_offline and needs_network(x, root)]
        if remote:
            self.note(f"the benchmarks {', '.join(remote)}, which hintrl download can save under a local --data_root")
        counts = {name: BENCHMARKS[sets[name]].problems if sets[name] in BENCHMARKS else GENERATED for name in remote}
        local = [f"{name}={source}" for name, source in sets.items() if name not in remote]
        for task in load_tasks(local, root, None, evaluation_readings(first, False), limit) if local else ():
            counts[task.name] = len(task.problems)
            self.benchmarked += task.problems
        self._check_grading(first, self.benchmarked)
        repeats = {name: settings[name].get("repeats", first.eval.repeats) for name in sets}
        return sum(min(count, limit or count) * repeats[name] for name, count in counts.items())

    def preview(
        self,
        folder: storage.Name | None,
        configs: Mapping[str, ConfigDict],
        responses: Mapping[str, int],
        hardware: str,
        price: float | None,
    ) -> Preview:
        """The runs' hours, or an error if one does not fit.

        `responses` are those of each one's evaluation. A name that has no config is only evaluated.
        `folder` holds their workdirs, if their steps are wanted.
        """
        plans: dict[str, Plan] = {}
        for config in _distinct(configs.values()):
            unknown = [name for name in models_in(config) if self._skips_model(name)]
            if not unknown:
                plans[_kind(config)] = found = plan(config, hardware, price=price)
                if not found.duration:
                    raise HintRLError(f"{config.method_name} is too large for {hardware}.\n{found}")
        self.note("the tokenizer, and the weights")
        if folder and self.skips(storage.is_url(folder), f"the runs that {folder} holds already"):
            folder = None

        runs = []
        first = next(iter(configs.values()))
        for name in dict.fromkeys([*configs, *responses]):
            its_plan = plans.get(_kind(configs.get(name, first)))
            hours = _hours(its_plan, name in configs, responses.get(name, 0)) if its_plan else None
            step = last_step(Workdir(storage.locate(folder) / name).checkpoints) if folder else None
            runs.append(PlannedRun(name, step, hours))
        known = [run.hours for run in runs if run.hours]
        if len(known) < len(runs):
            return Preview(runs, hardware, None, None, self.unchecked, list(plans.values()))
        low, high = (sum(ends) for ends in zip(*known, strict=True))
        chips = math.prod(next(iter(plans.values())).mesh.values())
        cost = None if price is None else (low * chips * price, high * chips * price)
        return Preview(runs, hardware, (low, high), cost, self.unchecked, list(plans.values()))

    def _read(self, config: ConfigDict) -> list[Problem] | None:
        """The problems that it trains on, or None if they need the network."""
        for source in all_sources(config).values():
            names = [source.data.train, *named_sets([source.data.eval]).values()]
            remote = [name for name in names if self.skips(needs_network(name, source.data.root), f"the data {name}")]
            if remote:
                return None
        found = load_problems(config, grpo)
        trained = [problem for stream in found.streams for problem in stream.problems]
        self.trained += trained
        self.held_out += [problem for one in found.sets.values() for problem in one.problems]
        self._check_grading(config, found.all)
        return trained

    def _check_grading(self, config: ConfigDict, problems: Sequence[Problem]) -> None:
        if judges_of(config):
            self.note("the judge, and its rubrics")
            return
        if not self.runs_here and any(problem.tests or problem.scorer for problem in problems):
            self.note("the sandbox, and the packages that code problems import")
            problems = [problem for problem in problems if not (problem.tests or problem.scorer)]
        with open_grader(config) as grader:
            grader.check(problems)

    def _check_lengths(self, config: ConfigDict, settings: Mapping[str, Mapping[str, Any]]) -> None:
        for name, own in settings.items():
            check_repeats(
                name, own.get("repeats", config.eval.repeats), own.get("temperature", config.eval.temperature)
            )
        if self._skips_model(config.model.path):
            return
        spec = spec_of(config.model.path, *model_overrides(config))
        check_lengths(config, spec)
        for name, own in settings.items():
            if own.get("max_new_tokens", 0) >= spec.context:
                raise HintRLError(
                    f"{name} is to be evaluated with {own['max_new_tokens']:,} new tokens, and the context of "
                    f"{config.model.path} is {spec.context:,}. In the task config, set its max_new_tokens to "
                    f"{spec.context - config.prompt.max_tokens} or less."
                )

    def _skips_model(self, name: str) -> bool:
        return self.skips(not is_at_hand(name), f"the context, the memory and the hours of {name}")


def inspector_for(config: ConfigDict, dry_run: bool, hardware: str, price: float | None) -> tuple[Inspector, str]:
    """The inspector of a command's runs, and the hardware that they are planned for."""
    if not dry_run and (hardware or price is not None):
        raise HintRLError("--hardware and --price are for the estimate of a --dry_run.")
    hardware = hardware or config.tpu or THIS_CPU
    return Inspector(is_offline=dry_run, runs_here=not dry_run or hardware == THIS_CPU), hardware


def _hours(found: Plan, trains: bool, responses: int) -> Range:
    assert found.duration
    pairs = zip(found.duration.hours, found.duration.response_seconds, strict=True)
    low, high = (trains * hours + responses * seconds / 3600 for hours, seconds in pairs)
    return low, high


def _kind(config: ConfigDict) -> str:
    """Equal for runs that cost the same."""
    return str([item for item in flatten(config).items() if item[0] not in _SAME_COST])


def _distinct(configs: Iterable[ConfigDict]) -> list[ConfigDict]:
    return list({_kind(config): config for config in configs}.values())
