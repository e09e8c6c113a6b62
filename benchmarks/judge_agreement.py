"""Prints how often a judge agrees with OpenAI's labels of GPT-3's GSM8K outputs.

    python -m benchmarks.judge_agreement DATA_ROOT [--judge HuggingFaceTB/SmolLM3-3B] [--count 64] [--no_answers]

It takes one output for each of the first problems, from the four models in turn.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

import hintrl
from hintrl.support.estimates import estimate

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
RUBRIC = "The final answer, which follows `A:`, is correct. A response with a wrong final answer scores 0."
HEADER = ["agrees, in %", "passes a wrong one", "fails a right one", "no verdict"]


def labelled_rows(root: Path, count: int, with_answers: bool) -> list[dict[str, Any]]:
    lines = (root / "model_outputs/gsm8k_example_model_solutions.jsonl").read_text().splitlines()
    rows = []
    for number, problem in enumerate(map(json.loads, lines[:count])):
        output = problem[MODELS[number % len(MODELS)]]
        row = {
            "question": problem["question"],
            "completion": output["solution"],
            "is_right": output["is_correct"],
        }
        if with_answers:
            row["answer"] = problem["ground_truth"].rpartition("A: ")[2]
        rows.append(row)
    return rows


def agreement(labels: Sequence[bool], verdicts: Sequence[Mapping[str, Any]]) -> list[str]:
    """A row of the table. An output without a verdict counts as a disagreement."""
    pairs = Counter(zip(labels, (verdict["outcome"] for verdict in verdicts), strict=True))
    agreed = pairs[True, "correct"] + pairs[False, "wrong"]
    share = estimate([1] * agreed + [0] * (len(labels) - agreed))
    return [
        "{:.0f} [{:.0f}, {:.0f}]".format(*(100 * x for x in share)),
        f"{pairs[False, 'correct']} of {labels.count(False)}",
        f"{pairs[True, 'wrong']} of {labels.count(True)}",
        str(pairs[True, "checker_error"] + pairs[False, "checker_error"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path, metavar="DATA_ROOT")
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--no_answers", action="store_true", help="the judge must solve each problem itself")
    parser.add_argument("--out", type=Path, help="a file for the verdicts")
    arguments = parser.parse_args()

    rows = labelled_rows(arguments.root, arguments.count, not arguments.no_answers)
    labels = [row.pop("is_right") for row in rows]
    keys = {"reward.judge": arguments.judge, "reward.rubric": RUBRIC, "judge.max_tokens": 224, "judge.slots": 12}
    verdicts = hintrl.grade(rows, overrides=keys)
    if arguments.out:
        arguments.out.write_text("".join(json.dumps(verdict) + "\n" for verdict in verdicts))
    print(tabulate([agreement(labels, verdicts)], HEADER, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
