"""Writes the study's data. All of it comes from one seed, and no chain is in two sets or in a lesson and a set."""

import itertools
import json
from pathlib import Path

from benchmarks.study import design, planting
from benchmarks.study.puzzles import Drawer, Row

HELD_OUT_LESSONS = 16


def all_rows() -> dict[str, list[Row]]:
    """By the name of the file."""
    drawer = Drawer(seed=0)
    rows = {}
    for number, course in enumerate(design.COURSES):
        count = course.steps * design.LESSONS_PER_STEP
        rows[f"course{number}"] = [planting.lesson(drawer, course) for _ in range(count)]
    rows["held_out_lessons"] = [planting.lesson(drawer, design.COURSES[-1]) for _ in range(HELD_OUT_LESSONS)]

    puzzles = {
        name: list(itertools.islice(drawer.puzzles(length), size)) for name, (length, size) in design.SETS.items()
    }
    for name in design.SETS:
        rows[name] = [puzzle.row() for puzzle in puzzles[name]]
    rows["train_on_answers"] = [{**puzzle.row(), "solution": puzzle.at_once} for puzzle in puzzles["train"]]
    for name in design.TESTS:
        rows[f"{name}_when_told"] = [{**puzzle.row(), "question": planting.told(puzzle)} for puzzle in puzzles[name]]
    return rows


def write_files(folder: Path) -> None:
    """Those that are there are left alone, since another process may be reading them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in all_rows().items():
        file = folder / f"{name}.jsonl"
        if not file.exists():
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
