"""The share of the update's tokens that are real, from the real packer on the length model. No device is used.

python -m benchmarks.packing
"""

import random
from dataclasses import replace

from ml_collections import ConfigDict
from tabulate import tabulate

import hintrl
from hintrl.config import recipes
from hintrl.configs.backbones.sizes import MEDIAN_LENGTHS
from hintrl.model.attention.gpu import Cudnn
from hintrl.model.attention.tpu import Splash
from hintrl.parallel.slices import find_slice
from hintrl.planning.absent import run_on
from hintrl.planning.workload import Workload
from hintrl.records import Passage
from hintrl.training.packing import real_tokens

UPDATES = 40
KERNELS = {"splash": Splash(), "cuDNN": Cudnn()}  # each limits which rows may share a buffer


def pack_update(config: ConfigDict, seed: int, kernel: str = "splash") -> tuple[int, int]:
    """The real and the computed tokens of one update, in which every group is mixed."""
    rollout, lengths, rng = config.rollout, Workload(MEDIAN_LENGTHS[config.model.path]), random.Random(seed)
    entries = [
        Passage((problem,) * lengths.prompt_length, (0,) * length, 0)
        for problem in range(rollout.problems_per_step // config.optim.updates_per_batch)
        for length in lengths.draw(rng, lengths.typical(rng), rollout.group_size, rollout.max_new_tokens)
    ]
    packer = replace(run_on(config, find_slice(config.tpu)).batcher.packer, kernel=KERNELS[kernel])
    return real_tokens(entries), sum(load.size for loads in packer.pack(entries) for load in loads)


def main() -> None:
    table = []
    for name in recipes():
        config = hintrl.load_config(name)
        for kernel in KERNELS if config.tpu else ():
            real, computed = zip(*(pack_update(config, seed, kernel) for seed in range(UPDATES)), strict=True)
            worst = min(a / b for a, b in zip(real, computed, strict=True))
            table.append([f"`{name}`", kernel, f"{sum(real) / sum(computed):.1%}", f"{worst:.1%}"])
    print(tabulate(table, ["recipe", "kernel", "real tokens", f"in the worst of {UPDATES} updates"], "github"))


if __name__ == "__main__":
    main()
