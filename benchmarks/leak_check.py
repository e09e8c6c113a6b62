"""The leak check on Scaf-GRPO's published hints: what it catches, and its false alarms.

python benchmarks/leak_check.py hints_scaf_grpo/sample.parquet
"""

import sys
from dataclasses import replace

import hintrl
from hintrl.grading.grader import Grader
from hintrl.keys import LeakSettings, RewardSettings
from hintrl.records import Problem, Response
from hintrl.teaching.leaks import LeakCheck
from hintrl.text.answers import boxes


def main(file: str) -> None:
    # Without solutions, only the answer can raise a flag.
    problems = [replace(problem, solution=None) for problem in hintrl.read_data(file)]
    with Grader(RewardSettings()) as grader:

        def show(title: str, pairs: list[tuple[Problem, str]]) -> None:
            findings = [x.result() for x in [LeakCheck(LeakSettings(), grader).submit(*pair) for pair in pairs]]
            flagged, unsure = sum(bool(x.reason) for x in findings), sum(x.unsure for x in findings)
            print(f"{title}: {flagged} of {len(pairs)} flagged, {unsure} undecided", flush=True)

        def boxes_gold(problem: Problem, hint: str) -> bool:
            return any(grader.grade(problem, Response(hint[box.start : box.end])).correct for box in boxes(hint))

        boxing = [(problem, hint) for problem in problems for hint in problem.hints if boxes_gold(problem, hint)]
        show("hints that box the answer", boxing)
        show("the same, with the box removed", [(problem, hint.replace("\\boxed", "")) for problem, hint in boxing])
        pairs = zip(problems, problems[1:] + problems[:1], strict=True)
        others = [
            (replace(p, answer=q.answer, choices=()), x) for p, q in pairs if p.answer != q.answer for x in p.hints
        ]
        show("all hints, against the next problem's answer", others)


if __name__ == "__main__":
    main(sys.argv[1])
