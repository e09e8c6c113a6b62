"""`hintrl experiment`"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from ml_collections import ConfigDict

from hintrl.commands import flags
from hintrl.commands.design import ArmRun, Design, load_design
from hintrl.commands.flags import Flag
from hintrl.commands.preparation import check_preparation, has_rows, prepare
from hintrl.commands.preview import Benchmarking, Inspector, inspector_for
from hintrl.commands.runner import Sweep, SweepRunner, dry_run_of, is_first, own_share
from hintrl.config import flatten, with_overrides
from hintrl.errors import HintRLError
from hintrl.keys import with_role
from hintrl.parallel import hosts
from hintrl.reporting.manifest import Manifest
from hintrl.reporting.page import plotting_library
from hintrl.reporting.runs import UNTRAINED
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.options import Role
from hintrl.training.summary import Summary
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import has_trained
from hintrl.workdir.split import ProblemKeys


@hosts.command
def experiment(
    name: Annotated[str, Flag("such as demo, hint:qwen2_5_7b or mine.py", "NAME[:RECIPE]|FILE", positional=True)],
    out: Annotated[storage.Name, Flag("for the data, the workdirs and report.html", "DIR")],
    overrides: flags.Overrides = None,
    arms: Annotated[Sequence[str], Flag("only these, or further presets", "ARM", nargs="+")] = (),
    seeds: flags.Seeds = (),
    rates: Annotated[Sequence[float], Flag("learning rates to choose among", "RATE", nargs="+", type=float)] = (),
    tasks: Annotated[Sequence[str], flags.TASK_NAMES] = (),
    data_root: flags.DataRoot = "",
    limit: flags.TaskLimit = 0,
    task_config: flags.TaskConfig = None,
    share: flags.Share = "",
    dry_run: flags.DryRun = False,
    hardware: flags.Hardware = "",
    price: flags.Price = None,
) -> Sweep:
    """Prepares the data, chooses each arm's learning rate, trains and evaluates its seeds, and reports. It resumes.

    `arms`, `seeds`, `rates`, `tasks` and `task_config` take the place of the experiment's own.
    """
    show_logs()
    design = load_design(name, overrides, arms, seeds, rates, tasks)
    shared = set(itertools.chain(*own_share(shared_out(design), share)))
    own = [run for run in design.runs() if run in shared]
    benchmarking = Benchmarking(design.tasks, data_root, limit, task_config or design.task_config)
    plotting_library()
    inspector, hardware = inspector_for(design.shared, dry_run, hardware, price)
    responses = check_experiment(design, benchmarking, inspector)
    if dry_run:
        configs = all_configs(design, own)
        evaluated = [run.name for run in own] + [UNTRAINED] * (bool(design.tasks) and is_first(share))
        preview = inspector.preview(out, configs, dict.fromkeys(evaluated, responses), hardware, price)
        return dry_run_of(preview, out, configs)

    runner = SweepRunner(storage.locate(out), benchmarking, design.overrides, inspector.benchmarked)
    if is_first(share):
        runner.evaluate_untrained(design.shared)
    data = prepare(design, runner.folder / "data", inspector.benchmarked)
    runner.folder.mkdir(parents=True, exist_ok=True)
    _manifest(design).write(runner.folder)
    training = _Arms(design, runner, data)
    training.find_outdated()
    for run in own:
        training.train_and_evaluate(run)
    return runner.finish(baseline="")


def shared_out(design: Design) -> list[list[ArmRun]]:
    """What slices share: single runs, or whole arms where trials must first choose their rates."""
    if design.all_trials():
        return [[run for run in design.runs() if run.arm == arm] for arm in design.arms]
    return [[run] for run in design.runs()]


def all_configs(design: Design, runs: Sequence[ArmRun]) -> dict[str, ConfigDict]:
    """The config of every stage of the runs, and of their arms' trials, by workdir."""
    trials = [trial for arm in dict.fromkeys(run.arm for run in runs) for trial in design.trials(arm)]
    return {name: config for attempt in [*trials, *runs] for name, config in design.configs(attempt).items()}


def check_experiment(design: Design, benchmarking: Benchmarking, inspector: Inspector) -> int:
    """Refuses what would fail later. Gives the number of responses in one evaluation."""
    shared = design.shared
    configs = list(all_configs(design, design.runs()).values())
    responses = inspector.check_benchmarks([shared, *configs], benchmarking)
    inspector.check_training(configs, coming=design.write)
    check_preparation(design, inspector.trained)
    if design.select or design.write:
        inspector.note("the hours of preparing the data, and what the teacher will write")

    # What is held out of prepared rows has no benchmark's problem.
    if design.all_trials() and (shared.data.eval or not has_rows(shared)):
        key_of = ProblemKeys(flatten(shared))
        both = key_of.of_all(inspector.held_out) & key_of.of_all(inspector.benchmarked)
        if both:
            raise HintRLError(
                f"{len(both)} of the held-out problems are in the benchmarks too, so the learning rates would be "
                "chosen on those. Give data.eval other problems, or fix one rate with --rates."
            )
    return responses


def _manifest(design: Design) -> Manifest:
    runs = sorted(design.runs(), key=lambda run: list(design.arms).index(run.arm))
    return Manifest(
        title=design.title,
        task=design.shared.data.train,
        baseline=design.baseline,
        target=design.target,
        arms={run.name: run.arm for run in runs},
        stages={run.name: list(design.configs(run))[:-1] for run in runs},
        trials={trial.name: trial.arm for trial in design.all_trials()},
        published={row: dict(figures) for row, figures in design.published.items()},
    )


@dataclass
class _Arms:
    """Takes an experiment's arms through their trials and stages."""

    design: Design
    runner: SweepRunner
    data: Mapping[str, Any]  # the keys that name the prepared rows
    rates: dict[str, float | None] = field(default_factory=dict)  # by arm, once its trials have run

    def find_outdated(self) -> None:
        """Leaves out each run of which any stage is outdated, also in other shares, since the report has them all."""
        runner = self.runner
        for attempt in [*self.design.all_trials(), *self.design.runs()]:
            configs = self._configs(attempt)
            runner.find_outdated(configs)
            for (name, config), later in itertools.pairwise(configs.items()):
                workdir = Workdir(runner.folder / name)
                if has_trained(Workdir(runner.folder / later[0])) and not _has_budget_of(workdir, config):
                    why = f"{name} had another budget, and the next stage began from it. Use a new --out."
                    runner.leave_out(attempt.name, why)
            self._follow_stages(configs)

    def train_and_evaluate(self, run: ArmRun) -> None:
        if self.design.trials(run.arm):
            if run.arm not in self.rates:
                self.rates[run.arm] = self._best_rate(run.arm)
            if self.rates[run.arm] is None:
                return
            run = run._replace(rate=self.rates[run.arm])
        if self._train(run):
            self.runner.evaluate(run.name, self._configs(run)[run.name])

    def _best_rate(self, arm: str) -> float | None:
        """The rate with the best held-out accuracy, or else the quickest to it. None unless every trial has a score."""
        scores = {}
        for trial in self.design.trials(arm):
            summary = self._train(trial)
            if not summary or summary.accuracy is None:
                if not self.runner.stopped_by:
                    self.runner.failed[arm] = f"its trial of {trial.rate:g} has no score. --rates can leave that out."
                return None
            curve = [row["eval/accuracy"] for row in summary.metrics if "eval/accuracy" in row]
            scores[trial.rate] = summary.accuracy, statistics.fmean(curve)
        best = max(scores, key=scores.__getitem__)
        log.info("%s takes the learning rate %g.", arm, best)
        return best

    def _train(self, attempt: ArmRun) -> Summary | None:
        configs = self._configs(attempt)
        summary = None
        for name, config in configs.items():
            summary = None if attempt.name in self.runner.failed else self.runner.train(name, config)
            if not summary:
                break
        self._follow_stages(configs)
        return summary

    def _follow_stages(self, configs: Mapping[str, ConfigDict]) -> None:
        """A run is outdated if a stage before it is."""
        if self.runner.outdated & configs.keys():
            self.runner.outdated.add(list(configs)[-1])

    def _configs(self, attempt: ArmRun) -> dict[str, ConfigDict]:
        """The stages as they are trained: on the prepared rows, and each from the weights of the one before."""
        configs = {}
        keys = dict(self.data)
        for name, config in self.design.configs(attempt).items():
            configs[name] = with_overrides(config, keys)
            keys["model.path"] = str(self.runner.folder / name)
        return configs


def _has_budget_of(workdir: Workdir, config: ConfigDict) -> bool:
    stored = workdir.read_record()["config"] if workdir.holds_run else {}
    return with_role(stored, Role.BUDGET) == with_role(flatten(config), Role.BUDGET)
