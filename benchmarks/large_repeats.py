"""Time and memory on a file with the shape of DAPO-Math's: 17,917 problems, each 100 times.

python benchmarks/large_repeats.py FOLDER
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet

PROBLEMS, REPEATS = 17_917, 100
WORDS = [f"{start}{end}" for start in ("tri", "poly", "sub", "co", "iso") for end in ("angle", "gon", "set", "prime")]


def write(file: Path) -> None:
    rng = random.Random(0)
    rows = [
        {
            "data_source": "math_dapo",
            "prompt": [{"role": "user", "content": " ".join(rng.choices(WORDS, k=70))}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(rng.randrange(1000)), "style": "rule"},
            "extra_info": {"index": f"{rng.getrandbits(128):032x}"},
        }
        for _ in range(PROBLEMS)
    ]
    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.parquet.ParquetWriter(file, table.schema) as writer:
        for _ in range(REPEATS):
            writer.write_table(table)


def measure(*arguments: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "hintrl", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    print(f"{arguments[0]}: status {status}, {time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    write(file := folder / "repeats.parquet")
    measure("data", file)
    # One small step, with the demo's weights and a context that holds the prompts.
    keys = ["steps=1", "prompt.max_tokens=800", "model.context=1024", "rollout.problems_per_step=2", "data.eval="]
    keys += ["data.hold_out_cap=2", f"data.train={file}"]
    measure("train", "--config=demo:grpo", f"--workdir={folder / 'run'}", *(f"--config.{key}" for key in keys))
