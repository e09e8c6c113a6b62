"""What a step's updates made of each rollout: whether it taught anything, and the numbers of its tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hintrl.interface.visit import Fate, Visit
from hintrl.learning.rows import Row
from hintrl.rl.settings import LossSettings
from hintrl.rl.terms import Scores
from hintrl.support.tally import Tally


class Lesson(NamedTuple):
    """A rollout that went through an update."""

    row: Row
    scores: Scores | None  # of its tokens in that update, if a transcript needs them


Lessons = Mapping[int, Lesson]  # by the id() of the rollout that the method returned


def record_lessons(visits: Sequence[Visit], lessons: Lessons, loss: LossSettings, tally: Tally) -> None:
    """Counts the problems that gave a gradient, and those whose retry was all correct and gave none."""
    for visit in visits:
        rows = [lessons[id(rollout)].row for rollout in visit.attempts if id(rollout) in lessons]
        was_learnt_from = any(_teaches(row, loss) for row in rows)
        tally.add("groups/learnt_from", was_learnt_from)
        tally.add("collapsed/all_right_unused", visit.fate is Fate.ALL_RIGHT and not was_learnt_from)


def _teaches(row: Row, loss: LossSettings) -> bool:
    """A KL or entropy term alone says nothing of the problem. A user's loss may, unless it declares otherwise."""
    may_need_no_advantage = bool(loss.function) and not loss.zero_without_advantage
    return bool(row.advantages.any() or row.rollout.supervised or row.guide_prompt or may_need_no_advantage)
