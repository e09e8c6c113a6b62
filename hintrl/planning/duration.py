"""How long a run takes, from a simulation of some steps."""

import math
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from ml_collections import ConfigDict
from tabulate import tabulate

from hintrl.config import method_of, plays_episodes, trained_sources
from hintrl.configs.backbones.sizes import MEDIAN_LENGTHS
from hintrl.errors import HintRLError
from hintrl.methods.declarations import presets
from hintrl.methods.grpo import grpo
from hintrl.methods.requests import Method
from hintrl.planning.counters import sampling_seconds, update_seconds
from hintrl.planning.phases import RunShapes
from hintrl.planning.rates import Rates
from hintrl.planning.seconds import Seconds
from hintrl.planning.simulation import Simulation
from hintrl.planning.workload import Workload, measured
from hintrl.rollouts.hint_service import is_function, teacher_of
from hintrl.rollouts.judge import judges_of
from hintrl.support import buckets
from hintrl.support.plugins import describe
from hintrl.workdir.files import Workdir
from hintrl.workdir.metrics import with_total_flops

COLLAPSED = 0.3  # of Qwen2.5-7B's training problems are never solved (SAGE, arXiv 2602.03143)
TURNS = 3  # a guess at an episode, until a run or a probe has measured one
RESULT_LENGTH = 50
LAST_STEPS = 20  # of a workdir, since lengths grow
PROBLEMS_TO_SIMULATE = 128
Range = tuple[float, float]


@dataclass(frozen=True)
class Duration:
    """A run's time and cost.

    Each range lies around the likeliest figure, by as much as the time model has missed measured runs.
    """

    step_seconds: Range
    steps: int
    hours: Range
    chip_hours: Range
    cost: Range | None
    assumptions: list[str]
    sampling: Seconds  # where the likeliest step's time goes
    update: Seconds
    left_out: list[str]
    flops: float  # of all steps
    response_seconds: Range  # that each response adds to an evaluation

    def __str__(self) -> str:
        cost = f", which cost {as_text(self.cost)}" if self.cost else ""
        phases = {"sampling": self.sampling, "update": self.update, "both": self.sampling + self.update}
        rows = [[name, *asdict(seconds).values(), seconds.total] for name, seconds in phases.items()]
        lines = [
            tabulate(rows, ["seconds a step", *asdict(self.update), "total"], floatfmt=".2f"),
            f"A step takes {as_text(self.step_seconds)} s. With evaluation, {self.steps:,} steps take "
            f"{as_text(self.hours)} hours: {as_text(self.chip_hours)} chip-hours{cost}.",
            f"They spend {self.flops:.2g} FLOPs.",
            "That is a simulation, which assumes:",
            *(f"- {assumption}" for assumption in self.assumptions),
            "It leaves out:",
            *(f"- {what}" for what in self.left_out),
        ]
        return "\n".join(lines)


def as_text(ends: Range) -> str:
    def number(value: float) -> str:
        if value >= 100:
            return f"{value:,.0f}"
        return f"{value:.1f}" if value >= 1 else f"{value:.2g}"

    return " to ".join(map(number, ends))


def workload_of(config: ConfigDict, like: Any, **given: float | None) -> Workload:
    """The workload of a workdir or a probe, or else what is known of the model. What is `given` overrides either."""
    cap = config.rollout.max_new_tokens
    if isinstance(like, Workload):
        workload = like
    elif like:
        workdir = Workdir(os.fspath(like))
        its_cap = workdir.read_record()["config"]["rollout.max_new_tokens"]
        workload = measured(workdir.read_metrics()[-LAST_STEPS:], its_cap)
    else:
        prompt = min(Workload.prompt_length, config.prompt.max_tokens)
        workload = Workload(MEDIAN_LENGTHS.get(config.model.path, cap / 2), prompt, COLLAPSED)
        if _most_turns(config) > 1:
            workload = replace(workload, turns=min(TURNS, _most_turns(config)), result_length=RESULT_LENGTH)
    workload = replace(workload, **{name: x for name, x in given.items() if x is not None})  # type: ignore[arg-type]
    if not (0 <= workload.collapsed <= 1 and 1 <= workload.median_length < math.inf and workload.prompt_length >= 1):
        raise HintRLError(
            "--collapsed is a share between 0 and 1, and --median_length and --prompt_length are at least 1."
        )
    if workload.prompt_length > config.prompt.max_tokens and given.get("prompt_length"):
        raise HintRLError(f"--prompt_length is more than prompt.max_tokens ({config.prompt.max_tokens}).")
    if _most_turns(config) == 1 and (given.get("turns"), given.get("result_length")) != (None, None):
        raise HintRLError("--turns and --result_length are for episodes, which need task.tools or task.environment.")
    if not 1 <= workload.turns < math.inf or workload.result_length < 0:
        raise HintRLError("--turns is at least 1, and --result_length is not negative.")
    if workload.turns > _most_turns(config) and given.get("turns"):
        raise HintRLError(f"--turns is more than task.max_turns ({_most_turns(config)}).")
    return replace(workload, turns=min(workload.turns, _most_turns(config)))


def _most_turns(config: ConfigDict) -> int:
    return max(source.task.max_turns if plays_episodes(source) else 1 for source in trained_sources(config).values())


def duration(config: ConfigDict, run: RunShapes, workload: Workload, rates: Rates, price: float | None) -> Duration:
    """The run's time and cost. `price` is that of one chip-hour."""
    rollout = config.rollout
    simulated_steps = buckets.ceil_div(PROBLEMS_TO_SIMULATE, rollout.problems_per_step) * (1 + rollout.look_ahead)
    training, unfollowed = _simulate_training(config, run, workload, simulated_steps)
    sampling = sampling_seconds(training.policy.work, run.sampler, rates)
    if training.teacher and run.teacher:
        sampling += sampling_seconds(training.teacher.work, run.teacher, rates)
    sampling = 1 / simulated_steps * sampling
    update = 1 / simulated_steps * update_seconds(training.policy.work, run.rule.policy, rates)
    step_seconds = sampling.total + update.total

    held_out = config.data.eval_limit or config.data.hold_out_cap
    evaluation = Simulation(config, run, workload)
    evaluation.evaluate(held_out)
    evaluation_seconds = sampling_seconds(evaluation.policy.work, run.sampler, rates).total
    response_seconds = evaluation_seconds / (held_out * config.eval.repeats)

    steps = config.steps
    if config.max_sampled_tokens:
        tokens_per_step = max(training.policy.work.sampled / simulated_steps, 1)
        steps = min(steps, math.ceil(config.max_sampled_tokens / tokens_per_step))
    step_flops = with_total_flops(training.tally.values())["flops/total"] / simulated_steps
    if config.max_flops and step_flops:
        steps = min(steps, math.ceil(config.max_flops / step_flops))
    evaluations = 1 + buckets.ceil_div(steps, config.eval.every_steps or steps)

    spread = rates.shares.spread
    likely_hours = (steps * step_seconds + evaluations * evaluation_seconds) / 3600
    fewest_hours = min(likely_hours / spread, config.max_hours or math.inf)
    most_hours = min(likely_hours * spread, config.max_hours or math.inf)
    assumptions = [*_assumptions(workload, rates), f"{evaluations} evaluations of {held_out} problems"]
    if most_hours == config.max_hours:
        assumptions.append(f"max_hours ends the run after {config.max_hours:g} hours, before its last step")

    chips = run.rule.policy.model.layout.mesh.size
    return Duration(
        step_seconds=(step_seconds / spread, step_seconds * spread),
        steps=steps,
        hours=(fewest_hours, most_hours),
        chip_hours=(chips * fewest_hours, chips * most_hours),
        cost=None if price is None else (price * chips * fewest_hours, price * chips * most_hours),
        assumptions=assumptions,
        sampling=sampling,
        update=update,
        left_out=[*_left_out(config, run, rates), *unfollowed],
        flops=steps * step_flops,
        response_seconds=(response_seconds / spread, response_seconds * spread),
    )


def _assumptions(workload: Workload, rates: Rates) -> list[str]:
    shares = rates.shares
    median = workload.median_length
    lengths = f"prompts of {workload.prompt_length} tokens, and a steady median response of {median:.0f}"
    if workload.turns > 1:
        lengths += f", in {workload.turns:.2g} turns with {workload.result_length} tokens of results between each two"
    return [
        lengths,
        f"{workload.collapsed:.0%} of groups collapse, and a retry rescues {workload.rescued:.0%} of those",
        f"matmuls reach {shares.matmuls:.0%} of {rates.peak.flops / 1e12:.3g} TFLOP/s on each chip",
        f"weights are read at {shares.weights:.0%} of {rates.peak.bandwidth / 1e9:,.0f} GB/s, and the KV cache at "
        f"{shares.cache:.0%}",
    ]


def _left_out(config: ConfigDict, run: RunShapes, rates: Rates) -> list[str]:
    model = run.rule.policy.model
    left_out = ["compiling, saving and grading"]
    if config.teacher.url or is_function(teacher_of(config)):
        left_out.append("waiting for the teacher's server or function")
    if judges_of(config):
        left_out.append("judging")
    if _most_turns(config) > 1:
        left_out.append("waiting for tools and environments")
    if model.layout.mesh.size > 1 and not rates.hardware:
        left_out.append("communication, since the links between these devices are not known")
    if model.spec.mixtures:
        left_out.append("uneven loads and padding among the experts: all are taken to be equally likely")
    if any(model.spec.windows):
        left_out.append("what sliding windows save: every layer is taken to read all of its cache")
    return left_out


def _simulate_training(
    config: ConfigDict, run: RunShapes, workload: Workload, steps: int
) -> tuple[Simulation, list[str]]:
    """The simulation, and what it could not follow of the method."""

    def simulate(method: Method) -> Simulation:
        simulation = Simulation(config, run, workload)
        simulation.train(method, steps)
        return simulation

    method = method_of(config)
    try:
        simulation = simulate(method)
    except Exception as error:
        return simulate(grpo), [f"all retries, since stand-in problems did not suit the method. {describe(error)}"]
    is_preset = config.method_function in presets().values()
    return simulation, [] if is_preset else ["any request that the method makes only for some text of a response"]
