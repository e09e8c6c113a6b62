"""`hintrl preflight`, with which `launch/tpu.py` checks a command before it rents a slice. It is not public."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from hintrl.checks import check_config
from hintrl.commands.design import load_design
from hintrl.commands.experiment import all_configs, check_experiment, shared_out
from hintrl.commands.preview import Benchmarking, Inspector
from hintrl.commands.sweep import sweep_configs
from hintrl.config import all_sources, flatten, load_config
from hintrl.data.benchmarks import read_named
from hintrl.evaluation.tasks import load_tasks
from hintrl.keys import with_role
from hintrl.parallel.slices import SLICES
from hintrl.reporting.runs import UNTRAINED
from hintrl.rollouts.hint_service import teacher_of
from hintrl.rollouts.judge import judges_of
from hintrl.rollouts.toolkit import PYTHON_TOOL
from hintrl.support import credentials
from hintrl.support.logs import log, show_logs
from hintrl.support.options import Role
from hintrl.support.plugins import each_reference


class _Job(NamedTuple):
    configs: Mapping[str, ConfigDict]  # by workdir
    responses: Mapping[str, int]  # of each one's evaluation
    shares: int  # the most slices that it can use
    preparing: Sequence[ConfigDict] = ()  # that name the teacher of an experiment's hints
    files: Sequence[str] = ()  # that an experiment names, as flags


def preflight(tpu: str, price: float | None, arguments: argparse.Namespace) -> dict[str, Any]:
    """What the workers will need."""
    show_logs()
    inspector = Inspector(runs_here=False)
    job = _checked_job(arguments, inspector)
    configs = list(job.configs.values())
    problems = [*inspector.trained, *inspector.held_out, *inspector.benchmarked]
    if arguments.command == "eval" and arguments.tasks:
        leniently = {"needs_answer": False, "needs_question": False, "strict_columns": False}
        tasks = load_tasks(arguments.tasks, arguments.data_root, arguments.task_config, {"": leniently})
        problems += [problem for task in tasks for problem in task.problems]
    if arguments.command == "hints":
        problems += read_named(arguments.source, columns=arguments.columns, encoding=arguments.encoding).problems
    if arguments.command in ("train", "sweep", "experiment"):
        _show_hours(job, inspector, tpu, price)
    configs += job.preparing
    trackers = sorted({name for config in configs for name in config.trackers.names})
    keys = [f"{name.upper()}_API_KEY" for name in trackers if name != "tensorboard"]
    called = [one for config in configs for one in (teacher_of(config), *judges_of(config).values())]
    for teacher in (one for one in called if one.url):
        variable = credentials.key_variable(teacher.url, teacher.api_key_env)
        keys += [variable] if os.environ.get(variable) else []
        keys += credentials.variables_in(teacher.extra_body)
    sources = [source for config in configs for source in all_sources(config).values()]
    tools = [tool for source in sources for tool in each_reference(source.task.tools)]
    tools += getattr(arguments, "overrides", {}).get("task.tools", "").split(",")  # those of an evaluation
    return {
        "runs": job.shares,
        "extras": [*trackers, "gym"] if any(problem.scorer for problem in problems) else trackers,
        "sandbox": PYTHON_TOOL in tools or any(problem.tests or problem.scorer for problem in problems),
        "secrets": sorted(set(keys)),
        "settings": sorted({*job.files, *(flag for config in configs for flag in _text_settings(config))}),
    }


def _text_settings(config: ConfigDict) -> list[str]:
    values = flatten(config)
    lists = {key: x for key, x in with_role(values, Role.CODE).items() if isinstance(x, tuple)}
    values.update({key: ",".join(references) for key, references in lists.items()})
    return [f"--config.{key}={value}" for key, value in values.items() if value and isinstance(value, str)]


def _checked_job(arguments: argparse.Namespace, inspector: Inspector) -> _Job:
    """The configs that will be trained or probed. Any other command's is only checked."""
    overrides = getattr(arguments, "overrides", {})
    if arguments.command == "experiment":
        return _checked_experiment(arguments, inspector)
    if arguments.command == "sweep":
        configs = sweep_configs(arguments.config, arguments.methods, arguments.seeds, arguments.grid or {}, overrides)
        benchmarking = Benchmarking(arguments.tasks, arguments.data_root, arguments.limit, arguments.task_config)
        responses = inspector.check_benchmarks(list(configs.values()), benchmarking)
        inspector.check_training(configs.values())
        evaluated = [*configs, UNTRAINED] if responses else []
        return _Job(configs, dict.fromkeys(evaluated, responses), len(configs))
    if arguments.command in ("train", "probe"):
        check_config(config := load_config(arguments.config, overrides))
        inspector.check_training([config])
        return _Job({config.method_name: config}, {}, 1)
    overrides = {key: value for key, value in overrides.items() if not key.startswith("method.")}
    check_config(load_config(getattr(arguments, "config", None) or "base", overrides), required="")
    return _Job({}, {}, 0)


def _checked_experiment(arguments: argparse.Namespace, inspector: Inspector) -> _Job:
    design = load_design(
        arguments.name, arguments.overrides, arguments.arms, arguments.seeds, arguments.rates, arguments.tasks
    )
    task_config = arguments.task_config or design.task_config
    benchmarking = Benchmarking(design.tasks, arguments.data_root, arguments.limit, task_config)
    responses = check_experiment(design, benchmarking, inspector)
    configs = all_configs(design, design.runs())
    evaluated = [*(run.name for run in design.runs()), UNTRAINED] if responses else []
    files = [f"--config={design.recipe}", *(f"--tasks={task}" for task in design.tasks)]
    files += [f"--methods={config.method_name}" for config in configs.values()]
    return _Job(configs, dict.fromkeys(evaluated, responses), len(shared_out(design)), [design.shared], files)


def _show_hours(job: _Job, inspector: Inspector, tpu: str, price: float | None) -> None:
    if tpu.replace("v5litepod", "v5e") not in SLICES:
        log.warning("hintrl has no figures for %s, so memory and time are not checked.", tpu)
        return
    preview = inspector.preview(None, job.configs, job.responses, tpu, price)
    log.info("%s", preview.plans[0] if len(preview.runs) == 1 else preview)
