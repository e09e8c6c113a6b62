"""`hintrl sweep`"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from ml_collections import ConfigDict

from hintrl.checks import check_config
from hintrl.commands.evaluate import evaluate
from hintrl.commands.flags import (
    RECIPE,
    TASK_NAMES,
    Baseline,
    DataRoot,
    Flag,
    GridAction,
    Overrides,
    Seeds,
    TaskConfig,
    TaskLimit,
)
from hintrl.commands.report import Report, report_without
from hintrl.commands.train import train
from hintrl.config import flatten, load_config
from hintrl.errors import HintRLError, Outdated, first_line
from hintrl.evaluation.store import Store
from hintrl.evaluation.tasks import load_tasks
from hintrl.methods.requests import Method
from hintrl.parallel import hosts
from hintrl.reporting.page import plotting_library
from hintrl.reporting.runs import EVALUATION, UNTRAINED
from hintrl.rollouts.tasks import evaluation_readings
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.plugins import Passed, as_reference
from hintrl.training.problems import load_all_problems
from hintrl.workdir.checkpoints import last_step
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import check_current

_GRID = Flag("one run for each combination", "KEY=VALUE,VALUE", nargs="+", action=GridAction)
DECLARED = ("method.", "loss.options.")  # keys that only some runs have


@dataclass(frozen=True)
class Sweep:
    """What `sweep` returns. Printed, it is the tables and the failures."""

    report: Report | None
    failed: dict[str, str]  # by run, why
    stopped_by: int | None = None
    planned: dict[str, int] | None = None  # of a dry run: the step that each run has saved

    @property
    def has_failed(self) -> bool:
        return bool(self.failed)

    def __str__(self) -> str:
        if self.planned is not None:
            states = {name: f"at step {step}" for name, step in self.planned.items()}
            return "\n".join(f"{name}: {state}" for name, state in {**states, **self.failed}.items())
        stopped = ["Stopped. The same command resumes the sweep."] if self.stopped_by else []
        return "\n".join(
            [str(self.report or "No run started."), *(f"{k} failed: {x}" for k, x in self.failed.items()), *stopped]
        )


@hosts.command
def sweep(
    config: Annotated[str, RECIPE],
    out: Annotated[storage.Name, Flag("for the workdirs and report.html", "DIR")],
    methods: Annotated[Sequence[str | Method], Flag("presets, or module:function", "METHOD", nargs="+")] = (),
    seeds: Seeds = (0,),
    grid: Annotated[Mapping[str, Sequence[Any]] | None, _GRID] = None,
    overrides: Overrides = None,
    tasks: Annotated[Sequence[str], TASK_NAMES] = (),
    data_root: DataRoot = "",
    limit: TaskLimit = 0,
    task_config: TaskConfig = None,
    baseline: Baseline = "",
    share: Annotated[str, Flag("only the Ith of every N runs, for one of N slices", "I/N")] = "",
    dry_run: Annotated[bool, Flag("only check every run and its data, and list them")] = False,
) -> Sweep:
    """Trains the recipe `config` with each method, seed and combination of `grid`, and reports. It resumes.

    With `tasks`, each run and the untrained model are evaluated on them. A run that fails does not end the rest.
    """
    show_logs()
    folder = storage.locate(out)
    configs = sweep_configs(config, methods, seeds, grid or {}, overrides or {})
    first = next(iter(configs.values()))
    number, count = _parse_share(share)
    outdated = _outdated_runs(folder, configs)  # also those of other shares, since the report has them all
    configs = dict(list(configs.items())[number - 1 :: count])
    plotting_library()
    if baseline and baseline.split()[0] not in (UNTRAINED, *(one.method_name for one in configs.values())):
        raise HintRLError(f"The baseline {baseline} is none of the sweep's methods.")
    if tasks:  # a misspelt task is refused now, and not after the first run
        readings = evaluation_readings(first, strict_columns=False)
        load_tasks(tasks, str(data_root) or first.data.root, task_config, readings, limit)
    if dry_run:
        load_all_problems(list(configs.values()))
        planned = {name: last_step(Workdir(folder / name).checkpoints) for name in configs}
        return Sweep(None, {name: why for name, why in outdated.items() if name in configs}, planned=planned)
    failed = dict(outdated)
    stopped_by = None

    def attempt(name: str, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            failed[name] = str(error) if isinstance(error, HintRLError) else first_line(error)
            if isinstance(error, Outdated):
                outdated[name] = str(error)
            log.warning("%s failed, and the sweep goes on: %s", name, failed[name])
            return None

    def examine(model: str, into: storage.Path, settings: ConfigDict) -> None:
        evaluation = partial(evaluate, model, tasks, into, data_root, limit, task_config, settings)
        try:
            evaluation()
        except Outdated as error:
            _set_aside_evaluation(into, error)
            evaluation()

    # Given as overrides, these replace what a run has stored.
    retention = {key: x for key, x in (overrides or {}).items() if key.startswith("checkpoint.")}
    for place, (name, one) in enumerate(configs.items(), 1):
        if name in outdated:
            continue
        log.info("Run %d of %d: %s", place, len(configs), name)
        summary = attempt(name, partial(train, one, folder / name, retention))
        stopped_by = summary and summary.signal
        if stopped_by:
            break
        if summary and tasks:
            attempt(name, partial(examine, str(folder / name), folder / name / EVALUATION, one))
    if tasks and not stopped_by and number == 1:
        if len({one.model.path for one in configs.values()}) > 1:
            log.warning("The runs start from several models. The untrained one in the table is %s.", first.model.path)
        attempt(UNTRAINED, partial(examine, first.model.path, folder / UNTRAINED, first))
    started = any(Workdir(folder / name).holds_run for name in configs if name not in outdated)
    write_report = partial(report_without, [folder / name for name in outdated], folder, baseline)
    return Sweep(attempt("The report", write_report) if started else None, failed, stopped_by)


def _outdated_runs(folder: storage.Path, configs: Mapping[str, ConfigDict]) -> dict[str, str]:
    """Why each stored run is not the one that is asked for, by its name.

    Other data or another model is found when it resumes.
    """
    outdated = {}
    for name, config in configs.items():
        try:
            check_current(Workdir(folder / name), flatten(config))
        except Outdated as error:
            outdated[name] = str(error)
            log.warning("%s is left out of the sweep: %s", name, error)
    return outdated


def _parse_share(share: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", share or "1/1")) or not 1 <= int(match[1]) <= int(match[2]):
        raise HintRLError(f"A share is written as 2/3, counting from 1, not as {share!r}.")
    return int(match[1]), int(match[2])


def _set_aside_evaluation(folder: storage.Path, error: Outdated) -> None:
    """Keeps it beside its place, under its step, as when a run was extended."""
    step = Store(folder).plan.get("step")
    kept = storage.set_aside(folder, folder.with_name(f"{folder.name}-{'earlier' if step is None else step}"))
    log.info("%s\nIt was moved to %s, and is done again.", error.cause, kept)


def sweep_configs(
    recipe: str,
    methods: Sequence[str | Method],
    seeds: Sequence[int],
    grid: Mapping[str, Sequence[Any]],
    overrides: Mapping[str, Any],
) -> dict[str, ConfigDict]:
    """The config of each run, by the name of its workdir.

    All are checked before any runs. A method gets only the options that it declares.
    """
    if "seed" in {*grid, *overrides} or (methods and ":" in recipe):
        raise HintRLError("Give a sweep its seeds with --seeds, and its methods either with --methods or in --config.")
    configs: dict[str, ConfigDict] = {}
    unused = {key for key in (*grid, *overrides) if key.startswith(DECLARED)}
    for seed, method, values in itertools.product(seeds, methods or [""], itertools.product(*grid.values())):
        varied = dict(zip(grid, map(as_reference, values), strict=True))
        keys = {**overrides, **varied, "seed": seed}
        known = flatten(load_config(recipe, {k: x for k, x in keys.items() if not k.startswith(DECLARED)}, method))
        keys = {key: x for key, x in keys.items() if key in known}
        unused -= set(keys)
        check_config(config := load_config(recipe, keys, method))
        words = [config.method_name, *(f"{key}={x}" for key, x in varied.items() if key in keys), f"seed{seed}"]
        name = "-".join(map(storage.folder_name, words))
        if _functions(configs.setdefault(name, config)) != _functions(config):
            raise HintRLError(f"Two of the sweep's functions have one name, so both runs would be {name}.")
    if unused or not configs:
        raise HintRLError(
            f"No method or loss declares {unused.pop()}." if unused and configs else "The sweep has no runs."
        )
    return configs


def _functions(config: ConfigDict) -> list[Any]:
    return [value.function for value in flatten(config).values() if isinstance(value, Passed)]
