"""`hintrl testbed`"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from tabulate import tabulate

from hintrl.checks import check_config
from hintrl.commands.flags import Flag, Overrides, Seeds
from hintrl.commands.train import train
from hintrl.config import flatten
from hintrl.demo.leaderboard import CONTROL, LEARNT, Leaderboard, RunResult, published, result_of
from hintrl.demo.testbed import ABLATIONS, TASKS, VARIANTS, TinyRun, Variant
from hintrl.errors import HintRLError, Outdated, first_line, suggest
from hintrl.keys import has_role
from hintrl.methods.requests import Method
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.options import Role
from hintrl.support.plugins import as_reference
from hintrl.training.summary import Summary
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import check_current

OWN_MARK = " *"
EARLIER = "earlier"  # the folder for runs that were outdated
# With one of these overridden, or a key of the budget or the scoring, a score is no longer like the published ones.
_TASK_KEYS = ("rollout.max_new_tokens", "model.path", "data.", "mix.")


@dataclass(frozen=True)
class Ranking:
    """What `testbed` returns. Printed, it is the tables, with the new runs among the published ones."""

    results: list[RunResult] = field(repr=False)  # of the new runs
    failed: dict[str, str]  # by run, why
    stopped_by: int | None = None
    other_terms: Sequence[str] = ()  # the overridden keys that change the task, the budget or the scoring

    @property
    def has_failed(self) -> bool:
        return bool(self.failed)

    def __str__(self) -> str:
        marked = [result._replace(variant=result.variant + OWN_MARK) for result in self.results]
        leaderboard = Leaderboard([*published(), *marked])
        ablations = [ablation.name for ablation in ABLATIONS]
        shown = [name for name in leaderboard.variants if name not in ablations]
        tables = {
            "Hint-free accuracy at the end, in %. A blank has no run.": leaderboard.accuracy(shown),
            f"Thousands of sampled tokens until it reached {LEARNT:.0%}.": leaderboard.tokens_to_learn(shown),
        }
        if marked and not self.other_terms:
            own = [result.variant for result in marked]
            tables[f"Your runs (*), in points over {CONTROL}, with 95% intervals."] = leaderboard.gains(own)

        parts = [f"{title}\n{tabulate(table, 'firstrow', disable_numparse=True)}" for title, table in tables.items()]
        if self.other_terms:
            parts.append(f"Your runs (*) have another {' and '.join(self.other_terms)}, so no gain is given.")
        parts += [f"{name} failed: {cause}" for name, cause in self.failed.items()]
        if self.stopped_by:
            parts.append("Stopped. The same command resumes.")
        return "\n\n".join(parts)


def testbed(
    methods: Annotated[Sequence[str | Method] | str | Method, Flag("those to train", "METHOD", nargs="+")] = (),
    out: Annotated[storage.Name, Flag("for the workdirs", "DIR")] = "",
    tasks: Annotated[Sequence[str] | str, Flag("such as demo_chain; by default all", "TASK", nargs="+")] = (),
    seeds: Seeds = (0, 1, 2),
    overrides: Overrides = None,
) -> Ranking:
    """Trains each method on the tiny tasks, at the published budgets, and ranks it among the published results.

    A method is a preset, another row of the published table, a `module:function` or a function. With none, nothing is
    trained. `out` gets the workdirs, so the same call resumes. A run that fails does not end the rest.
    """
    show_logs()
    overrides = dict(overrides or {})
    runs = plan_runs([methods] if isinstance(methods, str) or callable(methods) else methods, tasks, seeds)
    if runs and not out:
        raise HintRLError("Name a folder for the runs, with --out.")
    if "seed" in overrides or (overrides and not runs):
        raise HintRLError("Overrides are for the runs of --methods, and their seeds are given with --seeds.")
    folder = storage.locate(out)
    for run in runs:
        check_config(run.config(folder, overrides))

    results: list[RunResult] = []
    failed = {}
    other_terms = _other_terms(runs, folder, overrides)
    for number, run in enumerate(runs, 1):
        log.info("Run %d of %d: %s", number, len(runs), run)
        try:
            summary = train_run(run, folder, overrides)
        except HintRLError as error:
            failed[str(run)] = str(error)
            log.warning("%s failed, and the others go on: %s", run, first_line(error))
            continue
        if summary.signal:
            return Ranking(results, failed, summary.signal, other_terms)
        if summary.accuracy is None:
            failed[str(run)] = "its last evaluation has no score."
        else:
            results.append(result_of(run, summary))
    return Ranking(results, failed, other_terms=other_terms)


def plan_runs(methods: Sequence[str | Method], tasks: Sequence[str] | str, seeds: Sequence[int]) -> list[TinyRun]:
    """The runs that apply, with each task's together, since they share their compiled programs."""
    names = [tasks] if isinstance(tasks, str) else list(tasks) or list(TASKS)
    for name in names:
        if name not in TASKS:
            raise HintRLError(f"The testbed has no task {name!r}. {suggest(name, TASKS)}")
    variants = {variant.name: variant for variant in map(_variant, methods)}
    if len(variants) < len(set(methods)):
        raise HintRLError("Two of the methods have one name, so their runs would share their workdirs.")

    runs = []
    for name in dict.fromkeys(names):
        for variant in variants.values():
            if TinyRun(variant, TASKS[name], 0).applies:
                runs += [TinyRun(variant, TASKS[name], seed) for seed in dict.fromkeys(seeds)]
    idle = sorted(variants.keys() - {run.variant.name for run in runs})
    if idle:
        where = " and ".join(names)
        raise HintRLError(f"{idle[0]} has no run: it needs what {where} cannot give, or there is no seed.")
    return runs


def train_run(run: TinyRun, out: storage.Path, overrides: Mapping[str, Any]) -> Summary:
    """Trains or resumes it, after the model that it learns from, if there is one."""
    second_model = run.second_model
    if second_model and "loss.teacher_model" not in overrides:
        taught = train_run(second_model, out, {})
        if taught.signal:
            return taught
    config = run.config(out, overrides)
    workdir = run.workdir(out)
    try:
        check_current(Workdir(workdir), flatten(config))
        return train(config, workdir)
    except Outdated as error:
        kept = storage.set_aside(workdir, out / EARLIER / workdir.relative_to(out))
        log.warning("%s is trained afresh, and its old run is kept as %s. %s", run, kept, error.cause)
        return train(config, workdir)


def _other_terms(runs: Sequence[TinyRun], out: storage.Path, overrides: Mapping[str, Any]) -> list[str]:
    keys = [key for key in overrides if key.startswith(_TASK_KEYS) or has_role(key, Role.SCORING | Role.BUDGET)]
    if not keys:
        return []
    pairs = [(flatten(run.config(out, {})), flatten(run.config(out, overrides))) for run in runs]
    return [key for key in keys if any(usual.get(key) != own[key] for usual, own in pairs)]


def _variant(method: str | Method) -> Variant:
    name = str(as_reference(method))
    return VARIANTS.get(name) or Variant(name, method)
