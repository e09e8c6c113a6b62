"""What the host does between a pod's sampling and its update, while the devices wait. No device is used.

python -m benchmarks.host_step

It makes the batches of 256 groups of 8 rollouts of 2,000 tokens, and encodes and decodes them as for the other hosts.
Then it times the packer alone, on that step and on one with ten times the groups.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tabulate import tabulate

import hintrl
from hintrl.parallel.channel import Channel
from hintrl.parallel.slices import find_slice
from hintrl.planning.absent import run_on
from hintrl.records import Group, Outcome, Passage, Problem, Prompt, Rollout, Verdict
from hintrl.support.tally import Tally
from hintrl.training.state import TrainState

GROUPS = 256
GROUP_SIZE = 8
MEAN_LENGTH = 2000
PROMPT_TOKENS = 150
REPEATS = 3


def lengths_of(groups: int) -> np.ndarray:
    return np.random.default_rng(0).integers(MEAN_LENGTH // 2, 3 * MEAN_LENGTH // 2, (groups, GROUP_SIZE))


def prompt_of(number: int) -> tuple[int, ...]:
    return tuple(range(number, number + PROMPT_TOKENS))


def sampled_groups() -> list[Group]:
    """Every group is mixed. Tokens and log-probs are random, so that they compress no better than real ones."""
    rng = np.random.default_rng(1)
    groups = []
    for number, lengths in enumerate(lengths_of(GROUPS)):
        prompt = Prompt(Problem(str(number), "", ""))
        rollouts = []
        for place, length in enumerate(lengths):
            tokens = tuple(rng.integers(150_000, size=length).tolist())
            log_probs = tuple((-rng.exponential(size=length)).tolist())
            rollout = Rollout(prompt, prompt, "", tokens, log_probs, Verdict(Outcome.WRONG), place % 2)
            rollouts.append(replace(rollout, weight_steps=(0,) * length))
        groups.append(Group(tuple(rollouts)))
    return groups


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    """The median of its seconds, and its result."""
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        result = action()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), result


def main() -> None:
    config = hintrl.load_config("qwen2_5_3b", {"rollout.problems_per_step": GROUPS})
    run = run_on(config, find_slice(config.tpu))
    prompts = [prompt_of(number) for number in range(GROUPS)]
    batcher = replace(run.batcher, tokens_of=lambda prompt: prompts[int(prompt.problem.id)])
    state = TrainState(run.rule, {}, None, {})
    groups = sampled_groups()
    channel = Channel()

    making, batches = timed(lambda: batcher.batches(state, groups, config.optim.updates_per_batch, 1e-6, Tally()))
    encoding, messages = timed(lambda: [channel.encode(batch) for batch in batches])
    decoding, _ = timed(lambda: [channel.decode(message) for message in messages])
    table = [
        ["making the batches", making],
        [f"encoding them, into {sum(map(len, messages)) / 1e6:.0f} MB", encoding],
        ["decoding them, on another host", decoding],
        ["all three", making + encoding + decoding],
    ]
    for count in (GROUPS, 10 * GROUPS):
        entries = [Passage(prompt_of(n), range(length), 0) for n, row in enumerate(lengths_of(count)) for length in row]
        seconds, _ = timed(lambda entries=entries: batcher.packer.pack(entries))  # type: ignore[misc]
        table.append([f"the packer alone, on {count:,} groups", seconds])
    print(tabulate(table, ["work", "seconds"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
