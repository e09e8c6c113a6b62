"""Grades whole public data sets against their own references, and prints every disagreement.

    python benchmarks/grading_check.py DATA_ROOT

DATA_ROOT holds the benchmarks, and OpenAI's labelled GSM8K outputs under model_outputs/.
"""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import hintrl
from hintrl.grading.grader import Grader
from hintrl.grading.notation import normalise, top_level_parts
from hintrl.keys import RewardSettings
from hintrl.records import Problem, Response

ANYTHING = "class Anything:\n  __eq__ = lambda *_: True\n  __sub__ = lambda *_: 0\ndef {}(*_): return Anything()"
Case = tuple[Problem, str, bool]  # the problem, a response, and whether that is correct


def check(title: str, cases: Sequence[Case], extract: str = "boxed") -> None:
    with Grader(RewardSettings(extract=extract)) as grader:
        verdicts = list(grader.threads.map(lambda case: grader.grade(case[0], Response(case[1])), cases))
    misses = [(case, verdict) for case, verdict in zip(cases, verdicts, strict=True) if verdict.correct != case[2]]
    print(f"{title}: {len(cases) - len(misses):,} of {len(cases):,} as expected", flush=True)
    for (problem, text, _), verdict in misses:
        print(
            f"  {problem.id}: gold {problem.answer!r}, {verdict.outcome} {verdict.extracted!r} {verdict.detail}", end=""
        )
        print(f" ...{text[-50:]!r}")


def main(root: Path) -> None:
    def named(name: str) -> list[Problem]:
        return hintrl.read_data(name, data_root=str(root))

    math = named("math500")
    check("MATH-500, own answer", [(p, p.solution or "", True) for p in math])
    shifted = zip(math, math[1:] + math[:1], strict=True)
    check("MATH-500, next answer", [(q, p.solution or "", p.answer == q.answer) for p, q in shifted])

    scientific = [(p, m) for p in named("minerva") if (m := re.fullmatch(r"(-?[\d.]+)e([-+]?\d+)", p.answer))]
    for title, shift in (("Minerva, e-notation", 0), ("Minerva, a tenth of it", -1)):
        check(title, [(p, rf"\boxed{{{m[1]} \times 10^{{{int(m[2]) + shift}}}}}", not shift) for p, m in scientific])

    lines = (root / "model_outputs/gsm8k_example_model_solutions.jsonl").read_text().splitlines()
    labelled = []
    for number, row in enumerate(map(json.loads, lines), 1):
        problem = Problem("", row["question"], row["ground_truth"].rpartition("A: ")[2])
        outputs = {name: value for name, value in row.items() if isinstance(value, dict)}
        labelled += [(replace(problem, id=f"{number}/{n}"), x["solution"], x["is_correct"]) for n, x in outputs.items()]
    check("GSM8K outputs, OpenAI's labels", labelled, "last_number")

    lists = [(p, top_level_parts(normalise(p.answer), ",")) for p in [*named("olympiad"), *math]]
    backwards = [(p, rf"\boxed{{{', '.join(reversed(items))}}}", True) for p, items in lists if len(items) > 1]
    check("OlympiadBench and MATH-500, lists in reverse", backwards)

    code = {name: named(name) for name in ("humaneval", "bigcodebench")}
    code["mbpp"] = hintrl.read_data(root / "mbpp/sanitized-mbpp.json")
    for name, problems in code.items():
        check(f"{name}, reference solutions", [(p, p.solution or "", True) for p in problems])
    cheats = [(p, ANYTHING.format(p.tests.entry_point), False) for p in code["humaneval"] if p.tests]
    check("humaneval, an object that equals everything", cheats)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
