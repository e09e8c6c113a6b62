import pytest

import hintrl
from hintrl import Problem
from hintrl.builder import open_grader
from hintrl.grading.lenient import is_leniently_correct

SUM = Problem("sum", "What is 3/8 + 1/8?", "0.5")
CITY = Problem("city", "Where is the Prado?", "Madrid")
OPTIONS = Problem("options", "Which?", "B", choices=(("A", "iron"), ("B", "tin"), ("C", "lead")))


@pytest.fixture(scope="module")
def grader():
    with open_grader(hintrl.load_config("base")) as opened:
        yield opened


@pytest.mark.parametrize(
    "problem, said, is_right",
    [
        (SUM, "3 and 1 make 4, so it is 1/2.", True),
        (SUM, "It is 1/2, or perhaps 3.", False),
        (SUM, r"<think>So \boxed{0.5}. Let me check that 3", True),
        (SUM, r"\boxed{2} is near 0.5", False),
        (SUM, "", False),
        (CITY, "Not Paris.\nIt is in **Madrid**.", True),
        (CITY, "Madrid is too hot, so Oslo.", False),
        (OPTIONS, "Not C. I would pick B here. A good question!", True),
        (OPTIONS, "B is tempting, but I take (a)", False),
    ],
)
def test_only_the_last_thing_said_counts(grader, problem, said, is_right):
    assert is_leniently_correct(grader, problem, said) is is_right
