"""How long a run takes, from a simulation of some steps."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.blueprint import rollout_settings
from hintrl.assembly.phases import RunShapes
from hintrl.configs.backbones.sizes import MEDIAN_LENGTHS
from hintrl.errors import HintRLError
from hintrl.interface.method import Method
from hintrl.methods.grpo import grpo
from hintrl.planning.simulation import Simulation
from hintrl.planning.timing import Rates, seconds
from hintrl.planning.workload import Workload, measured
from hintrl.run.workdir import Workdir
from hintrl.support import ladder
from hintrl.support.plugins import describe, load_function
from hintrl.teaching.teacher import POLICY

COLLAPSED = 0.3  # of Qwen2.5-7B's training problems are never solved (SAGE, arXiv 2602.03143)
LAST_STEPS = 20  # of a workdir, since lengths grow
PROBLEMS_TO_SIMULATE = 128
Range = tuple[float, float]


@dataclass(frozen=True)
class Duration:
    """Each figure is a range, from the best rates assumed to the worst."""

    step_seconds: Range
    steps: int
    hours: Range
    chip_hours: Range
    cost: Range | None
    assumptions: list[str]

    def __str__(self) -> str:
        cost = f", which cost {_as_text(self.cost)}" if self.cost else ""
        lines = [
            f"A step takes {_as_text(self.step_seconds)} s. With evaluation, {self.steps:,} steps take "
            f"{_as_text(self.hours)} hours: {_as_text(self.chip_hours)} chip-hours{cost}.",
            "That is a simulation, which assumes:",
            *(f"- {assumption}" for assumption in self.assumptions),
        ]
        return "\n".join(lines)


def _as_text(ends: Range) -> str:
    def number(value: float) -> str:
        if value >= 100:
            return f"{value:,.0f}"
        return f"{value:.1f}" if value >= 1 else f"{value:.2g}"

    return " to ".join(map(number, ends))


def workload_of(config: ConfigDict, like: Any, **given: float | None) -> Workload:
    """From a workdir or a probe, else from what is known of the model. What is `given` overrides either."""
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
    workload = replace(workload, **{name: x for name, x in given.items() if x is not None})  # type: ignore[arg-type]
    if not (0 <= workload.collapsed <= 1 and 1 <= workload.median_length < math.inf and workload.prompt_length >= 1):
        raise HintRLError(
            "--collapsed is a share between 0 and 1, and --median_length and --prompt_length are at least 1."
        )
    if workload.prompt_length > config.prompt.max_tokens and given.get("prompt_length"):
        raise HintRLError(f"--prompt_length is more than prompt.max_tokens ({config.prompt.max_tokens}).")
    return workload


def simulation_of(config: ConfigDict, run: RunShapes, workload: Workload, **sampling: Any) -> Simulation:
    asks_policy = not config.teacher.url and config.teacher.model in ("", POLICY)
    return Simulation(
        run, workload, replace(rollout_settings(config), **sampling), asks_policy, config.teacher.max_tokens
    )


def duration(
    config: ConfigDict,
    run: RunShapes,
    workload: Workload,
    peak: Rates,
    reached: tuple[Rates, Rates],
    price: float | None,
) -> Duration:
    """The run's time and cost, on chips that reach between the worst and the best share of their `peak` rates."""
    rollout = config.rollout
    simulated_steps = ladder.parts(PROBLEMS_TO_SIMULATE, rollout.problems_per_step) * (1 + rollout.look_ahead)
    training, notes = _simulate_training(config, run, workload, simulated_steps)
    held_out = config.data.eval_limit or config.data.hold_out_cap
    cap = config.eval.max_new_tokens or rollout.max_new_tokens
    evaluation = simulation_of(config, run, workload, group_size=config.eval.repeats, max_new_tokens=cap)
    evaluation.evaluate(held_out)

    steps = config.steps
    if config.max_sampled_tokens:
        tokens_per_step = max(training.policy.work.sampled / simulated_steps, 1)
        steps = min(steps, math.ceil(config.max_sampled_tokens / tokens_per_step))
    evaluations = 1 + ladder.parts(steps, config.eval.every_steps or steps)

    def step_seconds(rates: Rates) -> float:
        total = sum(seconds(training.policy.work, run.sampler, rates, run.rule.policy))
        if training.teacher and run.teacher:
            total += sum(seconds(training.teacher.work, run.teacher, rates))
        return total / simulated_steps

    def hours(rates: Rates) -> float:
        evaluation_seconds = sum(seconds(evaluation.policy.work, run.sampler, rates))
        whole = steps * step_seconds(rates) + evaluations * evaluation_seconds
        return min(whole / 3600, config.max_hours or math.inf)

    worst, best = reached
    slow = Rates(peak.flops * worst.flops, peak.bandwidth * worst.bandwidth)
    fast = Rates(peak.flops * best.flops, peak.bandwidth * best.bandwidth)
    notes += [
        f"prompts of {workload.prompt_length} tokens, and a steady median response of {workload.median_length:.0f}",
        f"{workload.collapsed:.0%} of groups collapse, and a retry rescues {workload.rescued:.0%} of those",
        f"{worst.flops:.0%} to {best.flops:.0%} of {peak.flops / 1e12:.3g} TFLOP/s, and {worst.bandwidth:.0%} to "
        f"{best.bandwidth:.0%} of {peak.bandwidth / 1e9:,.0f} GB/s, on each chip",
        f"{evaluations} evaluations of {held_out} problems",
        "no time for compiling, saving, grading or a teacher's server",
    ]
    if hours(slow) == config.max_hours:
        notes.append(f"max_hours ends the run after {config.max_hours:g} hours, before its last step")

    def hours_times(factor: float) -> Range:
        return factor * hours(fast), factor * hours(slow)

    chips = run.rule.policy.model.layout.mesh.size
    return Duration(
        step_seconds=(step_seconds(fast), step_seconds(slow)),
        steps=steps,
        hours=hours_times(1),
        chip_hours=hours_times(chips),
        cost=None if price is None else hours_times(chips * price),
        assumptions=notes,
    )


def _simulate_training(
    config: ConfigDict, run: RunShapes, workload: Workload, steps: int
) -> tuple[Simulation, list[str]]:
    """The simulation, and a note if it had to take GRPO in the method's place."""

    def simulate(method: Method) -> Simulation:
        simulation = simulation_of(config, run, workload)
        simulation.train(method, config.method.to_dict(), config.rollout, config.optim.updates_per_batch, steps)
        return simulation

    method = load_function(config.method_function, "The method")
    try:
        return simulate(method), []
    except Exception as error:
        return simulate(grpo), [f"no retries, since stand-in problems did not suit the method. {describe(error)}"]
