"""Prints the table of the real teacher's probes, or publishes it in the docs.

python -m benchmarks.teacher.summary [OUT] [--write]
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.pages import markdown, points, write_tables
from benchmarks.teacher.run import STUDENT, Row, read_stage
from hintrl.records import Outcome
from hintrl.support.estimates import estimate

PUBLISHED = Path(__file__).with_name("results.jsonl")
PAGE = Path(__file__).parents[2] / "docs/results.md"
METHODS = ("hint", "mentor", "sage")
NO_RETRY: Row = {"texts": [], "groups": [], "counts": {}}


class Result(NamedTuple):
    """What is kept of a method on a collapsed problem. It has none of the problem's text."""

    method: str
    id: str
    hinted: list[int]  # the correct rollouts of each try
    blank: list[int]  # the same of the control, which all methods share
    allowed: int  # tries that the method could have made
    checked: int  # hints, with the drafts that were rejected
    leaked: int
    is_usable: bool  # some hint that was written for it could be shown

    @property
    def control(self) -> list[int]:
        return self.blank[: self.allowed]


def collect(out: Path) -> list[Result]:
    """The results of each method that has finished. The quick problems finish first, so a part would be biased."""
    collapsed = sorted(key for key, row in read_stage(out, "failures").items() if row["texts"])
    blank = read_stage(out, "blank")
    results = []
    for method in METHODS:
        written = read_stage(out, f"{method}_hints")
        no_retries = {key: NO_RETRY for key, row in written.items() if not row["texts"]}
        stages = written, {**no_retries, **read_stage(out, method)}, blank
        if lacking := [key for key in collapsed if not all(key in rows for rows in stages)]:
            print(f"{method} is left out, since {len(lacking)} problem(s) are unfinished.", file=sys.stderr)
        else:
            results += [_result(method, *(rows[key] for rows in stages)) for key in collapsed]
    return results


def _result(method: str, written: Row, retry: Row, blank: Row) -> Result:
    # SAGE's levels are first checked in the retry, and the other hints as they are written.
    checks = (retry if method == "sage" else written)["counts"]
    return Result(
        method,
        written["id"],
        _correct(retry),
        _correct(blank),
        allowed=len(retry["texts"]),
        checked=int(checks.get("hints/checked", 0)),
        leaked=int(checks.get("hints/leaked", 0)),
        is_usable=bool(retry["groups"]) and not written["counts"].get("method/fallback"),
    )


def _correct(row: Row) -> list[int]:
    return [sum(rollout["outcome"] == Outcome.CORRECT for rollout in group) for group in row["groups"]]


def published() -> list[Result]:
    return [Result(**json.loads(line)) for line in PUBLISHED.read_text().splitlines()]


def table(results: list[Result]) -> str:
    header = ["method", "groups rescued", "with blank hints", "gain", "first try's pass rate", "gain"]
    rows = [[*header, "hints that leaked", "problems with no usable hint"]]
    for method in dict.fromkeys(result.method for result in results):
        own = [result for result in results if result.method == method]
        rescued = [any(result.hinted) for result in own]
        control = [any(result.control) for result in own]
        tried = [result for result in own if result.hinted]
        rates = np.array([(result.hinted[0], result.blank[0]) for result in tried]).T / STUDENT["rollout.group_size"]
        gain = points(estimate(rescued, control), "+")
        rescues = [_share(sum(rescued), len(own)), _share(sum(control), len(own)), gain]
        first_try = ["{:.0%} against {:.0%}".format(*rates.mean(1)), points(estimate(*rates), "+")]
        leaked = _share(sum(result.leaked for result in own), sum(result.checked for result in own))
        unusable = _share(sum(not result.is_usable for result in own), len(own))
        rows.append([method, *rescues, *first_try, leaked, unusable])
    return markdown(rows)


def _share(count: int, whole: int) -> str:
    return f"{count} of {whole} ({count / whole:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, nargs="?", help="of benchmarks.teacher.run; unset, the published results")
    parser.add_argument("--write", action="store_true", help=f"publish them, and rewrite docs/{PAGE.name}")
    arguments = parser.parse_args()
    results = collect(arguments.out) if arguments.out else published()
    print(table(results))
    if arguments.write:
        if {result.method for result in results} != set(METHODS):
            parser.error("only a finished run can replace the published results")
        PUBLISHED.write_text("".join(json.dumps(result._asdict()) + "\n" for result in results))
        write_tables(PAGE, {"teacher": table(results)})


if __name__ == "__main__":
    main()
