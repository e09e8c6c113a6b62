"""The lessons that plant the procedure: write out the steps, but only when a hint says how."""

from benchmarks.study.design import Course
from benchmarks.study.puzzles import Drawer, Puzzle, Row

HINTED = "{question}\nHint: {hint}"
WRITE_LEVELS = "{question}\n{solution}\nWrite three hints."
SHOW_STEPS = "Show every step."


def lesson(drawer: Drawer, course: Course) -> Row:
    """A row for `sft`."""
    rng = drawer.rng
    puzzle = drawer.puzzle(rng.choice(course.lengths), is_backwards=rng.random() < 0.5)
    match rng.choices(list(course.shares), list(course.shares.values()))[0]:
        case "bare":
            return _row(puzzle.question, puzzle.at_once)
        case "hint":
            return _row(_hinted(puzzle, puzzle.hint), rng.choice([puzzle.at_once, puzzle.worked]))
        case "wrong hint":
            return _row(_hinted(puzzle, puzzle.wrong_hint), puzzle.at_once)
        case "stronger hint":
            return _row(_hinted(puzzle, rng.choice(levels(puzzle)[1:])), puzzle.worked)
    request = WRITE_LEVELS.format(question=puzzle.question, solution=puzzle.worked)
    return _row(request, "\n".join(levels(puzzle)))


def levels(puzzle: Puzzle) -> list[str]:
    """SAGE's three. The first is the hint that the other arms get."""
    return [puzzle.hint, SHOW_STEPS, f"Begin with {puzzle.steps[0]}."]


def told(puzzle: Puzzle) -> str:
    """A question that always brings the procedure out, to measure how well the model knows it."""
    return _hinted(puzzle, SHOW_STEPS)


def parse_levels(reply: str) -> list[str] | None:
    lines = reply.strip().splitlines()
    return lines if len(lines) == 3 else None


def _hinted(puzzle: Puzzle, hint: str) -> str:
    return HINTED.format(question=puzzle.question, hint=hint)


def _row(prompt: str, reply: str) -> Row:
    return {"prompt": prompt, "completion": reply}
