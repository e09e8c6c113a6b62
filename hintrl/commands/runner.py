"""Trains and evaluates the runs of a sweep or an experiment, and reports on them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ml_collections import ConfigDict

from hintrl.checks import check_config
from hintrl.commands.evaluate import evaluate
from hintrl.commands.preview import Benchmarking, Preview
from hintrl.commands.report import Report, report_without
from hintrl.commands.train import train_in
from hintrl.config import flatten, load_config
from hintrl.errors import HintRLError, Outdated, first_line
from hintrl.evaluation.store import Store
from hintrl.methods.requests import Method
from hintrl.records import Problem
from hintrl.reporting.runs import EVALUATION, UNTRAINED, workdirs_in
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.training.summary import Summary
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import check_current
from hintrl.workdir.split import ProblemKeys

T = TypeVar("T")
DECLARED = ("method.", "loss.options.")  # keys that only some runs have


@dataclass(frozen=True)
class Sweep:
    """What `sweep` and `experiment` return. Printed, it is the tables and the failures."""

    report: Report | None
    failed: dict[str, str]  # by run, why
    stopped_by: int | None = None
    preview: Preview | None = None  # of a dry run

    @property
    def has_failed(self) -> bool:
        return bool(self.failed)

    def __str__(self) -> str:
        lines = [str(self.preview or self.report or "No run started.")]
        lines += [f"{name} {'would fail' if self.preview else 'failed'}: {why}" for name, why in self.failed.items()]
        if self.stopped_by:
            lines.append("Stopped. The same command resumes.")
        return "\n".join(lines)


@dataclass
class SweepRunner:
    """A run is named by its workdir within `folder`. One that fails is noted, and does not end the rest."""

    folder: storage.Path
    benchmarking: Benchmarking
    overrides: Mapping[str, Any]  # the user's
    benchmarked: Sequence[Problem] = ()  # no run trains on these, since each is scored on them
    failed: dict[str, str] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)  # the stored runs that are not those asked for
    stopped_by: int | None = None

    def attempt(self, name: str, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except Exception as error:
            self.failed[name] = str(error) if isinstance(error, HintRLError) else first_line(error)
            if isinstance(error, Outdated):
                self.outdated.add(name)
            log.warning("%s failed, and the others go on: %s", name, self.failed[name])
            return None

    def find_outdated(self, configs: Mapping[str, ConfigDict]) -> None:
        """Notes the runs of other code or of a larger budget. Other data or another model is found on resuming."""
        for name, config in configs.items():
            try:
                check_current(Workdir(self.folder / name), flatten(config))
            except Outdated as error:
                self.leave_out(name, str(error))

    def leave_out(self, name: str, why: str) -> None:
        self.failed[name] = why
        self.outdated.add(name)
        log.warning("%s is left out: %s", name, why)

    def train(self, name: str, config: ConfigDict) -> Summary | None:
        """The run's summary, if it came to its end."""
        if name in self.failed or self.stopped_by:
            return None
        log.info("Training %s.", name)
        # Given as overrides, these replace what a run has stored.
        retention = {key: x for key, x in self.overrides.items() if key.startswith("checkpoint.")}
        benchmarked = ProblemKeys(flatten(config)).of_all(self.benchmarked)
        training = partial(train_in, Workdir(self.folder / name), config, retention, benchmarked=benchmarked)
        summary = self.attempt(name, training)
        self.stopped_by = summary.signal if summary else None
        return None if self.stopped_by else summary

    def evaluate(self, name: str, config: ConfigDict) -> None:
        workdir = self.folder / name
        self.attempt(name, partial(self._evaluate, str(workdir), workdir / EVALUATION, config))

    def evaluate_untrained(self, config: ConfigDict) -> None:
        """It comes first, and its failure ends all, since every later evaluation would fail as it did."""
        self._evaluate(config.model.path, self.folder / UNTRAINED, config)

    def finish(self, baseline: str) -> Sweep:
        left_out = [self.folder / name for name in self.outdated]
        if all(workdir.path in left_out for workdir in workdirs_in(self.folder)):
            return Sweep(None, self.failed, self.stopped_by)
        report = self.attempt("The report", partial(report_without, left_out, self.folder, baseline))
        return Sweep(report, self.failed, self.stopped_by)

    def _evaluate(self, model: str, into: storage.Path, config: ConfigDict) -> None:
        tasks, data_root, limit, task_config = self.benchmarking
        if not tasks:
            return
        evaluation = partial(evaluate, model, tasks, into, data_root, limit, task_config, config)
        try:
            evaluation()
        except Outdated as error:  # as when a run was extended
            step = Store(into).plan.get("step")
            kept = storage.set_aside(into, into.with_name(f"{into.name}-{'earlier' if step is None else step}"))
            log.info("%s\nIt was moved to %s, and is done again.", error.cause, kept)
            evaluation()


def dry_run_of(preview: Preview, out: storage.Name, configs: Mapping[str, ConfigDict]) -> Sweep:
    """The result of a dry run, with the stored runs that are outdated."""
    if storage.is_url(out):
        return Sweep(None, {}, preview=preview)
    runner = SweepRunner(storage.locate(out), Benchmarking(), {})
    runner.find_outdated(configs)
    return Sweep(None, runner.failed, preview=preview)


def own_share(items: Sequence[T], share: str) -> Sequence[T]:
    """The Ith of every N items, where `share` is I/N."""
    match = re.fullmatch(r"(\d+)/(\d+)", share or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise HintRLError(f"A share is written as 2/3, counting from 1, not as {share!r}.")
    if int(match[1]) > len(items):
        raise HintRLError(f"There are only {len(items)} to share, so the share {share} has none.")
    return items[int(match[1]) - 1 :: int(match[2])]


def is_first(share: str) -> bool:
    return int(share.partition("/")[0] or 1) == 1


def config_of_run(recipe: str, method: str | Method, keys: Mapping[str, Any]) -> ConfigDict:
    """The checked config, with only those of the options in `keys` that its method and its loss declare."""
    known = flatten(load_config(recipe, {key: x for key, x in keys.items() if not key.startswith(DECLARED)}, method))
    config = load_config(recipe, {key: x for key, x in keys.items() if key in known}, method)
    check_config(config)
    return config


def check_declared(keys: Sequence[str], configs: Sequence[ConfigDict]) -> None:
    known = {key for config in configs for key in flatten(config)}
    unused = [key for key in keys if key not in known]
    if unused:
        raise HintRLError(f"No method or loss declares {unused[0]}.")
