"""`hintrl preflight`, with which `launch/tpu.py` checks a command before it rents a slice. It is not public."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from hintrl.checks import check_config
from hintrl.commands.plan import plan
from hintrl.commands.sweep import sweep_configs
from hintrl.config import all_sources, flatten, load_config
from hintrl.data.benchmarks import read_named
from hintrl.errors import HintRLError
from hintrl.evaluation.tasks import load_tasks
from hintrl.keys import with_role
from hintrl.parallel.slices import SLICES
from hintrl.rollouts.hint_service import teacher_of
from hintrl.rollouts.judge import judges_of
from hintrl.rollouts.toolkit import PYTHON_TOOL
from hintrl.support import credentials
from hintrl.support.logs import log, show_logs
from hintrl.support.options import Role
from hintrl.support.plugins import each_reference
from hintrl.training.problems import load_all_problems
from hintrl.training.recorder import check_trackers

_SAME_COST = ("seed", "optim.learning_rate")


def preflight(tpu: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """What the workers will need."""
    show_logs()
    problems = load_all_problems(configs := _configs(arguments))
    for config in configs:
        check_trackers(config.trackers.names, installed=False)
    if getattr(arguments, "tasks", None):
        leniently = {"needs_answer": False, "needs_question": False, "strict_columns": False}
        tasks = load_tasks(arguments.tasks, arguments.data_root, arguments.task_config, {"": leniently})
        problems += [problem for task in tasks for problem in task.problems]
    if arguments.command == "hints":
        problems += read_named(arguments.source, columns=arguments.columns, encoding=arguments.encoding).problems
    if arguments.command in ("train", "sweep"):
        _plan_all(configs, tpu)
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
        "runs": len(configs),
        "extras": [*trackers, "gym"] if any(problem.scorer for problem in problems) else trackers,
        "sandbox": PYTHON_TOOL in tools or any(problem.tests or problem.scorer for problem in problems),
        "secrets": sorted(set(keys)),
        "settings": sorted({flag for config in configs for flag in _text_settings(config)}),
    }


def _text_settings(config: ConfigDict) -> list[str]:
    values = flatten(config)
    lists = {key: x for key, x in with_role(values, Role.CODE).items() if isinstance(x, tuple)}
    values.update({key: ",".join(references) for key, references in lists.items()})
    return [f"--config.{key}={value}" for key, value in values.items() if value and isinstance(value, str)]


def _configs(arguments: argparse.Namespace) -> list[ConfigDict]:
    """The configs that will be trained or probed. Any other command's is only checked."""
    if arguments.command == "sweep":
        given = arguments.config, arguments.methods, arguments.seeds, arguments.grid or {}, arguments.overrides
        return list(sweep_configs(*given).values())
    if arguments.command in ("train", "probe"):
        check_config(config := load_config(arguments.config, arguments.overrides))
        return [config]
    overrides = {
        key: value for key, value in getattr(arguments, "overrides", {}).items() if not key.startswith("method.")
    }
    check_config(load_config(getattr(arguments, "config", None) or "base", overrides), required="")
    return []


def _plan_all(configs: Sequence[ConfigDict], tpu: str) -> None:
    if tpu.replace("v5litepod", "v5e") not in SLICES:
        log.warning("hintrl has no figures for %s, so memory and time are not checked.", tpu)
        return
    hours: dict[str, tuple[float, float]] = {}
    names = [str([item for item in flatten(config).items() if item[0] not in _SAME_COST]) for config in configs]
    for name, config in dict(zip(names, configs, strict=True)).items():
        if not (found := plan(config, tpu)).duration:
            raise HintRLError(f"{config.method_name} is too large for this slice.\n{found}")
        log.info("%s:\n%s", config.method_name, found)
        hours[name] = found.duration.hours
    if len(configs) > 1:
        low, high = (sum(hours[name][end] for name in names) for end in (0, 1))
        log.info("All %d runs take %.1f to %.1f hours of one slice.", len(configs), low, high)
