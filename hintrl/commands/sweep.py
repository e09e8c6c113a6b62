"""`hintrl sweep`"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from ml_collections import ConfigDict

from hintrl.commands import flags
from hintrl.commands.flags import RECIPE, TASK_NAMES, Flag, GridAction
from hintrl.commands.preview import Benchmarking, inspector_for
from hintrl.commands.runner import Sweep, SweepRunner, check_declared, config_of_run, dry_run_of, is_first, own_share
from hintrl.config import flatten
from hintrl.errors import HintRLError
from hintrl.methods.requests import Method
from hintrl.parallel import hosts
from hintrl.reporting.page import plotting_library
from hintrl.reporting.runs import UNTRAINED
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.plugins import Passed, as_reference

_GRID = Flag("one run for each combination", "KEY=VALUE,VALUE", nargs="+", action=GridAction)


@hosts.command
def sweep(
    config: Annotated[str, RECIPE],
    out: Annotated[storage.Name, Flag("for the workdirs and report.html", "DIR")],
    methods: Annotated[Sequence[str | Method], Flag("presets, or module:function", "METHOD", nargs="+")] = (),
    seeds: flags.Seeds = (0, 1, 2),
    grid: Annotated[Mapping[str, Sequence[Any]] | None, _GRID] = None,
    overrides: flags.Overrides = None,
    tasks: Annotated[Sequence[str], TASK_NAMES] = (),
    data_root: flags.DataRoot = "",
    limit: flags.TaskLimit = 0,
    task_config: flags.TaskConfig = None,
    baseline: flags.Baseline = "",
    share: flags.Share = "",
    dry_run: flags.DryRun = False,
    hardware: flags.Hardware = "",
    price: flags.Price = None,
) -> Sweep:
    """Trains the recipe `config` with each method, seed and combination of `grid`, and reports. It resumes.

    With `tasks`, the untrained model and each run are evaluated on them. A run that fails does not end the rest.
    """
    show_logs()
    configs = sweep_configs(config, methods, seeds, grid or {}, overrides or {})
    first = next(iter(configs.values()))
    own = dict(own_share(list(configs.items()), share))
    if baseline and baseline.split()[0] not in (UNTRAINED, *(one.method_name for one in configs.values())):
        raise HintRLError(f"The baseline {baseline} is none of the sweep's methods.")
    plotting_library()
    inspector, hardware = inspector_for(first, dry_run, hardware, price)
    benchmarking = Benchmarking(tasks, data_root, limit, task_config)
    responses = inspector.check_benchmarks(list(configs.values()), benchmarking)
    if dry_run:
        inspector.check_training(own.values())
        evaluated = [*own, UNTRAINED] if tasks and is_first(share) else list(own)
        preview = inspector.preview(out, own, dict.fromkeys(evaluated, responses), hardware, price)
        return dry_run_of(preview, out, own)

    runner = SweepRunner(storage.locate(out), benchmarking, overrides or {}, inspector.benchmarked)
    runner.find_outdated(configs)  # also those of other shares, since the report has them all
    if tasks and is_first(share):
        if len({one.model.path for one in configs.values()}) > 1:
            log.warning("The runs start from several models. The untrained one in the table is %s.", first.model.path)
        runner.evaluate_untrained(first)
    for name, one in own.items():
        if runner.train(name, one):
            runner.evaluate(name, one)
    return runner.finish(baseline)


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
    for seed, method, values in itertools.product(seeds, methods or [""], itertools.product(*grid.values())):
        varied = dict(zip(grid, map(as_reference, values), strict=True))
        config = config_of_run(recipe, method, {**overrides, **varied, "seed": seed})
        settings = [f"{key}={x}" for key, x in varied.items() if key in flatten(config)]
        name = "-".join(map(storage.folder_name, [config.method_name, *settings, f"seed{seed}"]))
        if _functions(configs.setdefault(name, config)) != _functions(config):
            raise HintRLError(f"Two of the sweep's functions have one name, so both runs would be {name}.")
    if not configs:
        raise HintRLError("The sweep has no runs.")
    check_declared([*grid, *overrides], list(configs.values()))
    return configs


def _functions(config: ConfigDict) -> list[Any]:
    return [value.function for value in flatten(config).values() if isinstance(value, Passed)]
