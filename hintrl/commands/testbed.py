"""`hintrl testbed`"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from hintrl.assembly.checks import check_config
from hintrl.assembly.loading import flatten
from hintrl.commands.train import train
from hintrl.errors import HintRLError, Outdated, first_line, suggest
from hintrl.interface.method import Method
from hintrl.ranking.design import ABLATIONS, ENTRANTS, TASKS, Entrant
from hintrl.ranking.finishes import LEARNT, Finish, finish_of, published
from hintrl.ranking.heats import Heat
from hintrl.ranking.standings import CONTROL, Standings
from hintrl.run.identity import SCORING_KEYS
from hintrl.run.resume import BUDGET_KEYS, check_current
from hintrl.run.summary import Summary
from hintrl.run.workdir import Workdir
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.plugins import as_reference

OWN_MARK = " *"
EARLIER = "earlier"  # the folder for runs that were outdated
# With one of these overridden, a run's score is no longer like the published ones.
_TERMS = (*SCORING_KEYS, *BUDGET_KEYS, "rollout.max_new_tokens", "model.path", "data.", "mix.")


@dataclass(frozen=True)
class Ranking:
    """What `testbed` returns. Printed, it is the tables, with the new runs among the published ones."""

    finishes: list[Finish] = field(repr=False)  # of the new runs
    failed: dict[str, str]  # by run, why
    stopped_by: int | None = None
    other_terms: Sequence[str] = ()  # the overridden keys that change the task, the budget or the scoring

    def __str__(self) -> str:
        marked = [finish._replace(entrant=finish.entrant + OWN_MARK) for finish in self.finishes]
        standings = Standings([*published(), *marked])
        ablations = [ablation.name for ablation in ABLATIONS]
        shown = [name for name in standings.entrants if name not in ablations]
        tables = {
            "Hint-free accuracy at the end, in %. A blank has no run.": standings.accuracy(shown),
            f"Thousands of sampled tokens until it reached {LEARNT:.0%}.": standings.tokens_to_learn(shown),
        }
        if marked and not self.other_terms:
            own = [finish.entrant for finish in marked]
            tables[f"Your runs (*), in points over {CONTROL}, with 95% intervals."] = standings.gains(own)

        parts = [f"{title}\n{tabulate(table, 'firstrow', disable_numparse=True)}" for title, table in tables.items()]
        if self.other_terms:
            parts.append(f"Your runs (*) have another {' and '.join(self.other_terms)}, so no gain is given.")
        parts += [f"{name} failed: {cause}" for name, cause in self.failed.items()]
        if self.stopped_by:
            parts.append("Stopped. The same command resumes.")
        return "\n\n".join(parts)


def testbed(
    methods: Sequence[str | Method] | str | Method = (),
    out: storage.Name = "",
    tasks: Sequence[str] | str = (),
    seeds: Sequence[int] = (0, 1, 2),
    overrides: Mapping[str, Any] | None = None,
) -> Ranking:
    """Trains each method on the tiny tasks, at the published budgets, and ranks it among the published results.

    A method is a preset, another row of the published table, a `module:function` or a function. With none, nothing is
    trained. `out` gets the workdirs, so the same call resumes. A run that fails does not end the rest.
    """
    show_logs()
    overrides = dict(overrides or {})
    heats = plan_heats([methods] if isinstance(methods, str) or callable(methods) else methods, tasks, seeds)
    if heats and not out:
        raise HintRLError("Name a folder for the runs, with --out.")
    if "seed" in overrides or (overrides and not heats):
        raise HintRLError("Overrides are for the runs of --methods, and their seeds are given with --seeds.")
    folder = storage.locate(out)
    for heat in heats:
        check_config(heat.config(folder, overrides))

    finishes: list[Finish] = []
    failed = {}
    other_terms = _other_terms(heats, folder, overrides)
    for number, heat in enumerate(heats, 1):
        log.info("Run %d of %d: %s", number, len(heats), heat)
        try:
            run = run_heat(heat, folder, overrides)
        except HintRLError as error:
            failed[str(heat)] = str(error)
            log.warning("%s failed, and the others go on: %s", heat, first_line(error))
            continue
        if run.signal:
            return Ranking(finishes, failed, run.signal, other_terms)
        if run.accuracy is None:
            failed[str(heat)] = "its last evaluation has no score."
        else:
            finishes.append(finish_of(heat, run))
    return Ranking(finishes, failed, other_terms=other_terms)


def plan_heats(methods: Sequence[str | Method], tasks: Sequence[str] | str, seeds: Sequence[int]) -> list[Heat]:
    """Those that apply, with each task's together, since they share their compiled programs."""
    names = [tasks] if isinstance(tasks, str) else list(tasks) or list(TASKS)
    for name in names:
        if name not in TASKS:
            raise HintRLError(f"The testbed has no task {name!r}. {suggest(name, TASKS)}")
    entrants = {entrant.name: entrant for entrant in map(_entrant, methods)}
    if len(entrants) < len(set(methods)):
        raise HintRLError("Two of the methods have one name, so their runs would share their workdirs.")

    heats = []
    for name in dict.fromkeys(names):
        for entrant in entrants.values():
            if Heat(entrant, TASKS[name], 0).applies:
                heats += [Heat(entrant, TASKS[name], seed) for seed in dict.fromkeys(seeds)]
    idle = sorted(entrants.keys() - {heat.entrant.name for heat in heats})
    if idle:
        where = " and ".join(names)
        raise HintRLError(f"{idle[0]} has no run: it needs what {where} cannot give, or there is no seed.")
    return heats


def run_heat(heat: Heat, out: storage.Path, overrides: Mapping[str, Any]) -> Summary:
    """Trains or resumes it, after the model that it learns from, if there is one."""
    second_model = heat.second_model
    if second_model and "loss.teacher_model" not in overrides:
        taught = run_heat(second_model, out, {})
        if taught.signal:
            return taught
    config = heat.config(out, overrides)
    workdir = heat.workdir(out)
    try:
        check_current(Workdir(workdir), flatten(config))
        return train(config, workdir)
    except Outdated as error:
        kept = storage.set_aside(workdir, out / EARLIER / workdir.relative_to(out))
        log.warning("%s is trained afresh, and its old run is kept as %s. %s", heat, kept, error.cause)
        return train(config, workdir)


def _other_terms(heats: Sequence[Heat], out: storage.Path, overrides: Mapping[str, Any]) -> list[str]:
    keys = [key for key in overrides if key.startswith(_TERMS)]
    if not keys:
        return []
    pairs = [(flatten(heat.config(out, {})), flatten(heat.config(out, overrides))) for heat in heats]
    return [key for key in keys if any(usual.get(key) != own[key] for usual, own in pairs)]


def _entrant(method: str | Method) -> Entrant:
    name = str(as_reference(method))
    return ENTRANTS.get(name) or Entrant(name, method)
