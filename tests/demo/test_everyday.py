"""The everyday tasks, against solvers that read only the words of a question."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import HintRLError
from hintrl.demo import everyday
from hintrl.text.steps import openings


def numbers(text):
    return [int(number) for number in re.findall(r"-?\d+", text.replace("- ", "-").replace("sells ", "-"))]


SOLVERS = {
    "count_words": lambda question: question.count(",") + 1,
    "add_up": lambda question: sum(numbers(question)),
    "stock": lambda question: sum(numbers(question)),
    "chain_sum": lambda question: sum(numbers(question)),
    "bill": lambda question: sum(math.prod(numbers(part)) for part in question.split(" and ")),
    "minutes": lambda question: 60 * numbers(question)[0] + numbers(question)[1],
}


@pytest.fixture(scope="module", autouse=True)
def gym_is_loaded():
    pytest.importorskip("reasoning_gym")


@pytest.mark.parametrize("task", everyday.TASKS)
@given(seed=st.integers(0, 2**31 - 1), size=st.integers(2, 22))
def test_the_answer_and_every_step_are_right(task, seed, size):
    row = everyday.problem(seed, task, size)
    assert row == everyday.problem(seed, task, size)
    assert row["answer"] == SOLVERS[task](row["question"])
    *steps, statement = row["solution"].splitlines()
    assert statement == f"The answer is {row['answer']}."
    assert numbers(steps[-1])[-1] == row["answer"]
    for left, right in re.findall(r"(-?\d[-+* \d]*) = (-?\d+)", row["solution"]):
        assert (math.prod if "*" in left else sum)(numbers(left)) == int(right)
    assert openings(row["solution"])[0] == row["hint"].splitlines()[-1] == steps[0]


@pytest.mark.parametrize("task", ["add_up", "minutes"])
def test_training_never_has_a_test_question_even_as_an_example(task):
    tested = [row["question"] for row in everyday.rows_to_test(task, 2, 200)]
    assert len(set(tested)) == len(tested) >= (200 if task == "add_up" else 5)
    for seed in range(2000):
        row = everyday.problem(seed, task, hint="example")
        assert not {row["question"], row["hint"].splitlines()[1]} & set(tested)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('{"task": "addup"}', "Did you mean add_up?"),
        ('{"hint": "answer"}', "no everyday hint 'answer'"),
        ('{"task": "bill", "size": 23}', "from 2 to 22"),
        ('{"size": "3"}', "whole number"),
    ],
)
def test_a_wrong_option_is_refused_before_the_model_loads(options, message, tmp_path):
    with pytest.raises(HintRLError, match=re.escape(message)):
        hintrl.train("everyday:prefix_joined", tmp_path / "run", {"data.options": options})
