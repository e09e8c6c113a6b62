"""A simulation of a step on each pod recipe: the real method, scheduler, sampler and packer, priced by rooflines.

python -m benchmarks.pod_steps [RECIPE ...]
"""

import statistics
import sys
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

import hintrl
from hintrl.commands.plan import run_on
from hintrl.configs.backbones.sizes import MEDIAN_LENGTHS
from hintrl.parallel.slices import find_slice
from hintrl.planning.counters import Work
from hintrl.planning.duration import simulation_of
from hintrl.planning.timing import Rates, Seconds, seconds
from hintrl.planning.workload import Workload
from hintrl.support.plugins import load_function

# Seconds of update, weights and cache by the same rooflines, with padded micro-batches and slots that reserve the cap.
PADDED = {
    "qwen2_5_3b": 23 + 15 + 5,
    "qwen2_5_7b": 26 + 24 + 5,
    "llama3_1_8b": 19 + 14 + 9,
    "llama3_2_3b_instruct": 19 + 20 + 40,
    "qwen2_5_7b_instruct": 12 + 27 + 10,
    "qwen3_4b": 13 + 17 + 117,
    "r1_distill_qwen_1_5b": 33 + 39 + 63,
}
STEPS = 4
SMALL_POOL = 0.1  # of the fitted one, so that rows do wait for it


@dataclass(frozen=True)
class Step:
    work: Work
    seconds: Seconds  # of one step
    pool_tokens: int

    @property
    def total(self) -> float:
        return sum(self.seconds)

    @property
    def comparable(self) -> float:
        """The three parts that PADDED has."""
        return sum(self.seconds[:3])


def simulate(name: str, method: str = "grpo", collapsed: float = 0.0, steps: int = STEPS, **keys: Any) -> Step:
    keys["group_size"] = 8  # as PADDED has it
    config = hintrl.load_config(f"{name}:{method}", {f"rollout.{key}": value for key, value in keys.items()})
    tpu = find_slice(config.tpu)
    run = run_on(config, tpu)
    simulation = simulation_of(config, run, Workload(MEDIAN_LENGTHS[config.model.path], collapsed=collapsed))
    function = load_function(config.method_function, "The method")
    simulation.train(function, config.method.to_dict(), config.rollout, config.optim.updates_per_batch, steps)
    work, paging = simulation.policy.work, run.sampler.paging
    taken = seconds(work, run.sampler, Rates(tpu.chip.flops, tpu.chip.bandwidth), run.rule.policy)
    return Step(work, Seconds(*(part / steps for part in taken)), paging.pages * paging.page_tokens)


def main() -> None:
    table, ratios = [], []
    for name in sys.argv[1:] or PADDED:
        plain, ahead = simulate(name, steps=STEPS // 2), simulate(name, look_ahead=1)
        tight = simulate(name, steps=1, pool_tokens=int(SMALL_POOL * plain.pool_tokens))
        retries = [simulate(name, method, 0.3, look_ahead=1) for method in ("hint", "sage")]
        excess = [step.total / ahead.total / (step.work.sampled / ahead.work.sampled) for step in retries]
        costs = plain.comparable, ahead.comparable, plain.total, ahead.total
        ratios.append([*(PADDED[name] / cost for cost in costs), *excess])
        fullness = [x for step in (plain, ahead, tight, *retries) for x in step.work.fullness]
        needed = min(step.work.all_cache_needed / step.work.all_cache_read for step in (plain, ahead))
        parts = [" + ".join(f"{part:.1f}" for part in step.seconds[:3]) for step in (plain, ahead)]
        table.append([f"`{name}`", f"{needed:.0%}", f"{min(fullness):.0%}", *parts, *(f"{x:.2f}" for x in ratios[-1])])
        print(*table[-1], file=sys.stderr)
    table.append(["median", *[""] * 4, *(f"{statistics.median(column):.2f}" for column in zip(*ratios, strict=True))])
    titles = "recipe|reads needed|pool full|seconds|ahead|speed-up|ahead|all costs|ahead|`hint`|`sage`"
    print(tabulate(table, titles.split("|"), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
