"""Adds an `abstract_hint` to GSM8K problems, by rule and with no teacher.

    python benchmarks/gsm8k_hints.py gsm8k/train.jsonl gsm8k_hinted.jsonl

GSM8K's solutions mark each calculation as <<48/2=24>>. The hint lists those calculations, with every
computed value replaced by a letter: "Work out A = 48/2, then B = 48+A. The answer is B."
A hint that would still show the answer is left out.
"""

import argparse
import json
import re
import string
from pathlib import Path

NUMBER = re.compile(r"\d*\.?\d+")
CALCULATION = re.compile(r"<<([^=<>]*\d[^=<>]*?[-+*/][^=<>]*)=(\d*\.?\d+)>>")


def answer_of(solution: str) -> float:
    return abs(float(solution.rpartition("####")[2].replace(",", "")))


def derive_hint(solution: str) -> str | None:
    answer = answer_of(solution)
    names: dict[float, str] = {}
    steps = []
    for letter, (expression, result) in zip(string.ascii_uppercase, CALCULATION.findall(solution), strict=False):
        steps.append(f"{letter} = {NUMBER.sub(lambda number: names.get(float(number[0]), number[0]), expression)}")
        names[float(result)] = letter
    if answer not in names:
        return None
    hint = f"Work out {', then '.join(steps)}. The answer is {names[answer]}."
    return None if answer in map(float, NUMBER.findall(hint)) else hint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--max_answer", type=float, help="keep only hinted problems with an answer up to this")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.source.read_bytes().splitlines()]
    rows = [{**row, "abstract_hint": derive_hint(row["answer"])} for row in rows]
    if arguments.max_answer:
        rows = [row for row in rows if row["abstract_hint"] and answer_of(row["answer"]) <= arguments.max_answer]
    arguments.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{sum(bool(row['abstract_hint']) for row in rows)} of {len(rows)} problems have a hint.")


if __name__ == "__main__":
    main()
