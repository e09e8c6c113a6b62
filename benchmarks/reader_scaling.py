"""Times the readers on 20,000 and 200,000 rows, each in a fresh process, and prints a Markdown table."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet

MEASURE = """
import sys, time, pyarrow.parquet
from hintrl.commands.data import read_data
def peak(): return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) / 1024
started = time.perf_counter()
read_data(sys.argv[1])
print(time.perf_counter() - started, peak())
"""


def write(path: Path, count: int) -> None:
    rows = [
        {"question": f"Problem {n}. " + "Some words. " * 25, "answer": str(n), "hint": "Add."} for n in range(count)
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(path: Path, count: int) -> list[float]:
    write(path, count)
    done = subprocess.run([sys.executable, "-c", MEASURE, path], capture_output=True, check=True, text=True)
    return [float(figure) for figure in done.stdout.split()]


def main() -> None:
    print("| format | 20,000 rows | 200,000 rows | time | peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("jsonl", "csv", "parquet"):
            few, many = (measure(Path(folder) / f"rows.{kind}", count) for count in (20_000, 200_000))
            cells = [f"{seconds:.1f} s, {mib:.0f} MiB" for seconds, mib in (few, many)]
            print(f"| {kind} | {' | '.join(cells)} | ×{many[0] / few[0]:.1f} | ×{many[1] / few[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
