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
from hintrl.methods.grpo import grpo
from hintrl.planning.simulation import Simulation
from hintrl.planning.timing import Rates, seconds
from hintrl.planning.workload import Workload, measured
from hintrl.run.workdir import Workdir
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
        def span(ends: Range) -> str:
            return " to ".join(
                f"{end:,.0f}" if end >= 100 else f"{end:.2g}" if end < 1 else f"{end:.1f}" for end in ends
            )

        cost = f", which cost {span(self.cost)}" if self.cost else ""
        return (
            f"A step takes {span(self.step_seconds)} s. With evaluation, {self.steps:,} steps take {span(self.hours)} "
            f"hours: {span(self.chip_hours)} chip-hours{cost}.\nThat is a simulation, which assumes:\n"
            + "\n".join(f"- {assumption}" for assumption in self.assumptions)
        )


def workload_of(config: ConfigDict, like: Any, **given: float | None) -> Workload:
    """From a workdir or a probe, else from what is known of the model. What is `given` overrides either."""
    cap = config.rollout.max_new_tokens
    if isinstance(like, Workload):
        workload = like
    elif like:
        workdir = Workdir(os.fspath(like))
        workload = measured(
            workdir.read_metrics()[-LAST_STEPS:], workdir.read_record()["config"]["rollout.max_new_tokens"]
        )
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
    rollout, section, notes = config.rollout, config.eval, []
    simulated = -(-PROBLEMS_TO_SIMULATE // rollout.problems_per_step) * (1 + rollout.look_ahead)
    schedule = config.method.to_dict(), rollout, config.optim.updates_per_batch, simulated
    method, training = load_function(config.method_function, "The method"), simulation_of(config, run, workload)
    try:
        training.train(method, *schedule)
    except Exception as error:
        notes.append(f"no retries, since stand-in problems did not suit the method. {describe(error)}")
        (training := simulation_of(config, run, workload)).train(grpo, *schedule)
    cap, held_out = section.max_new_tokens or rollout.max_new_tokens, config.data.eval_limit or config.data.hold_out_cap
    (evaluation := simulation_of(config, run, workload, group_size=section.repeats, max_new_tokens=cap)).evaluate(
        held_out
    )

    tokens = training.policy.work.sampled / simulated
    steps = min(config.steps, math.ceil(config.max_sampled_tokens / max(tokens, 1)) or config.steps)
    evaluations = 1 + (-(-steps // section.every_steps) if section.every_steps else 1)
    step_seconds, hours = [], []
    for share in reached[::-1]:
        rates = Rates(peak.flops * share.flops, peak.bandwidth * share.bandwidth)
        total = sum(seconds(training.policy.work, run.sampler, rates, run.rule.policy))
        total += (
            sum(seconds(training.teacher.work, run.hint_teacher, rates)) if training.teacher and run.hint_teacher else 0
        )
        step_seconds.append(total / simulated)
        whole = steps * step_seconds[-1] + evaluations * sum(seconds(evaluation.policy.work, run.sampler, rates))
        hours.append(min(whole / 3600, config.max_hours or math.inf))

    (worst, best), chips = reached, run.rule.policy.model.layout.mesh.size
    notes += [
        f"prompts of {workload.prompt_length} tokens, and a steady median response of {workload.median_length:.0f}",
        f"{workload.collapsed:.0%} of groups collapse, and a retry rescues {workload.rescued:.0%} of those",
        f"{worst.flops:.0%} to {best.flops:.0%} of {peak.flops / 1e12:.3g} TFLOP/s, and {worst.bandwidth:.0%} to "
        f"{best.bandwidth:.0%} of {peak.bandwidth / 1e9:,.0f} GB/s, on each chip",
        f"{evaluations} evaluations of {held_out} problems",
        "no time for compiling, saving, grading or a teacher's server",
        *(
            [f"max_hours ends the run after {config.max_hours:g} hours, before its last step"]
            if config.max_hours == hours[1]
            else []
        ),
    ]

    def times(factor: float) -> Range:
        return factor * hours[0], factor * hours[1]

    cost = None if price is None else times(chips * price)
    return Duration((step_seconds[0], step_seconds[1]), steps, times(1), times(chips), cost, notes)
