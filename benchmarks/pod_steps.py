"""A simulation of a step on each pod recipe: the real method, scheduler, sampler and packer, priced as the plan does.

python -m benchmarks.pod_steps [RECIPE ...]
"""

import sys
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

import hintrl
from hintrl.config import method_of
from hintrl.configs.backbones.sizes import MEDIAN_LENGTHS
from hintrl.parallel.slices import find_slice
from hintrl.planning.absent import run_on
from hintrl.planning.counters import Work, sampling_seconds, update_seconds
from hintrl.planning.rates import rates_of
from hintrl.planning.simulation import Simulation
from hintrl.planning.workload import Workload

RECIPES = (
    *("qwen2_5_3b", "qwen2_5_7b", "llama3_1_8b", "llama3_2_3b_instruct", "qwen2_5_7b_instruct", "qwen3_4b"),
    "r1_distill_qwen_1_5b",
)
STEPS = 2
COLLAPSED = 0.3


@dataclass(frozen=True)
class Step:
    work: Work
    seconds: float
    pool_tokens: int


def simulate(name: str, method: str = "grpo", collapsed: float = 0.0, steps: int = STEPS, **rollout: Any) -> Step:
    config = hintrl.load_config(f"{name}:{method}", {f"rollout.{key}": value for key, value in rollout.items()})
    hardware = find_slice(config.tpu)
    run = run_on(config, hardware)
    simulation = Simulation(config, run, Workload(MEDIAN_LENGTHS[config.model.path], collapsed=collapsed))
    simulation.train(method_of(config), steps)
    work = simulation.policy.work
    rates = rates_of(hardware)
    taken = sampling_seconds(work, run.sampler, rates) + update_seconds(work, run.rule.policy, rates)
    return Step(work, taken.total / steps, run.sampler.paging.pages * run.sampler.paging.page_tokens)


def main() -> None:
    table = []
    for name in sys.argv[1:] or RECIPES:
        grpo = [simulate(name, look_ahead=ahead) for ahead in (0, 1)]
        hint = [simulate(name, "hint", COLLAPSED, look_ahead=ahead) for ahead in (0, 1)]
        needed = grpo[0].work.all_cache_needed / grpo[0].work.all_cache_read
        table.append([f"`{name}`", *(f"{step.seconds:.0f}" for step in grpo + hint), f"{needed:.0%}"])
    titles = ["recipe", "`grpo`, s", "`grpo` looking ahead, s", "`hint`, s", "`hint` looking ahead, s"]
    print(tabulate(table, [*titles, "share of KV cache reads that is needed"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
