"""Do hints that a small model writes rescue anything? Probes SAGE and MENTOR on GSM8K's shortest problems.

    python benchmarks/hint_probes.py DATA/gsm8k/train.jsonl [--sizes 135M 360M] [--methods sage mentor]

The model is the policy, and under `mentor` its own teacher too. It prints a Markdown table.
"""

import argparse
import tempfile
from pathlib import Path

import hintrl

PROBLEMS = 44
SHORT = {"rollout.group_size": 4, "rollout.max_new_tokens": 64, "rollout.chunk_tokens": 16}
HEADER = (
    "method | model | collapsed | rescued | with blank hints | gain, in points | hints leaked | usable, or failed calls"
)


def row(method: str, size: str, data: Path) -> list[object]:
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    writer = {"teacher.model": model, "teacher.max_tokens": 64, "teacher.slots": 32}
    keys = {**SHORT, "model.path": model, "data.train": data}
    found = hintrl.probe(
        f"cpu:{method}", {**keys, **(writer if method == "mentor" else {"method.max_hint_tokens": 96})}
    )
    counts, gain = found.counts, (found.rescued_by_hints - found.rescued_by_reroll) / found.collapsed
    if method == "mentor":
        health = f"{counts['teacher/failures']} of {counts['teacher/calls']} calls failed"
        health += f", {counts['teacher/shortened']} shortened; {counts['method/fallback']:.0%} got the safe hint"
    else:
        health = f"{counts['method/usable_rate']:.0%} usable"
    rescues = found.collapsed, found.rescued_by_hints, found.rescued_by_reroll
    leaks = f"{counts['hints/leaked']} of {counts['hints/checked']}"
    return [f"`{method}`", size, *rescues, f"{100 * gain:+.0f} ± {100 * found.margin:.0f}", leaks, health]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"])
    parser.add_argument("--methods", nargs="+", default=["sage", "mentor"], choices=["sage", "mentor"])
    arguments = parser.parse_args()
    print(f"| {HEADER} |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "short.jsonl")
        data.write_text("\n".join(sorted(arguments.gsm8k.read_text().splitlines(), key=len)[:PROBLEMS]))
        for method in arguments.methods:
            for size in arguments.sizes:
                print(f"| {' | '.join(map(str, row(method, size, data)))} |", flush=True)


if __name__ == "__main__":
    main()
