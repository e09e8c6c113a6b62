import os
import signal

import pytest

from hintrl.grading.grader import Grader, GraderSettings, Response
from hintrl.records import Problem


def outcome(grader, gold, text, cut_off=False):
    return grader.grade(Problem("1", "?", gold), Response(text, cut_off)).outcome


@pytest.fixture(scope="module")
def grader():
    with Grader(GraderSettings(extract="last_number", timeout_seconds=2, workers=1)) as grader:
        yield grader


def test_outcomes_stay_apart(grader):
    assert outcome(grader, r"\dfrac{9}{7}", r"so \boxed{9/7}") == "correct"
    assert outcome(grader, "1625", "3 boxes, so $1,625.") == "correct"
    assert outcome(grader, "4", "#### 5") == "wrong"
    assert outcome(grader, "4", "no idea") == "no_answer"
    assert outcome(grader, "4", r"\boxed{4}", cut_off=True) == "cut_off"


def test_an_endless_check_is_killed_and_the_next_is_graded(grader):
    assert outcome(grader, "5", r"\boxed{9^{9^{9^9}}}") in ("timed_out", "wrong")
    assert outcome(grader, "0.5", r"\boxed{\frac12}") == "correct"


def test_a_checker_that_dies_gives_no_verdict(grader):
    assert outcome(grader, "0.5", r"\boxed{\frac12}") == "correct"
    os.kill(grader._checkers._workers[0]._process.pid, signal.SIGKILL)
    assert outcome(grader, "0.5", r"\boxed{\frac12}") == "checker_error"
    assert outcome(grader, "0.5", r"\boxed{\frac12}") == "correct"
