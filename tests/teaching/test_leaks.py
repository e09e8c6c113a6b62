from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl.grading.grader import Grader
from hintrl.keys import LeakSettings, RewardSettings
from hintrl.records import Problem
from hintrl.teaching.leaks import LeakCheck


@pytest.fixture(scope="module")
def check():
    with Grader(RewardSettings(workers=1)) as grader:
        yield LeakCheck(LeakSettings(), grader)


def leaks(check, gold, hint, question="How many?", **fields):
    finding = check.find(Problem("1", question, gold, **fields), hint)
    assert not finding.unsure
    return bool(finding.reason)


@pytest.mark.parametrize(
    "gold, hint",
    [
        ("1/2", "You should get 0.5."),
        (r"\frac{1}{2}", "It happens 50% of the time."),
        ("0.5", r"Look for $\dfrac12$."),
        ("0.5", "It is one half."),
        ("1625", "That makes $1,625 in all."),
        ("18", "She ends with eighteen dollars."),
        ("-3", "Then x = -3."),
        ("2", r"So \boxed{2}"),
        ("2", "The answer is two."),
        ("1024", "Think of $2^{10}$."),
        ("3.61e-10", r"About 3.61 \times 10^{-10} m."),
        (r"2\sqrt{2}", r"The side is $\sqrt{8}$."),
        ("x^2+1", "It simplifies to x^2 + 1."),
        (r"\text{east}", "She faces East."),
    ],
)
def test_the_answer_in_another_form_is_a_leak(check, gold, hint):
    assert leaks(check, gold, hint)


@pytest.mark.parametrize(
    "hint",
    ["There are 12 of them.", "Look at step 2.", "1. Read.\n2. Add.", "Use $x^2$, $a_2$ and $2x$.", "Try 2.5 or 1/2."],
)
def test_other_twos_are_not_a_leak(check, hint):
    assert not leaks(check, "2", hint)


def test_a_number_from_the_question_leaks_only_when_it_is_declared(check):
    question = "Ann has 2 cats and 4 dogs. How many more dogs?"
    assert not leaks(check, "2", "Take the 2 cats from the dogs.", question)
    assert leaks(check, "2", "The answer is 2.", question)
    assert leaks(check, "2", r"\boxed{2.0}", question)
    strict = replace(check, settings=LeakSettings(repeats_question=True))
    assert leaks(strict, "2", "Take the 2 cats from the dogs.", question)


@pytest.mark.parametrize(
    "hint, is_leak",
    [
        ("He shovelled 35 / 7 = 5 drives.", True),
        ("That is $35 ÷ $7 per drive = $5.", True),
        (r"So $40 - 7 \times 5 = 5$.", True),
        ("His allowance is 3 * 5 = 15.", False),
        ("He gets 7 + 3 dollars, and his allowance a = 5.", False),
        ("Let a = 5, and find 35 / 7.", False),
    ],
)
def test_a_number_from_the_question_leaks_as_the_result_of_a_calculation(check, hint, is_leak):
    assert leaks(check, "5", hint, "He gets $5 a month, and $7 for each drive. How many drives?") == is_leak


def test_calculator_marks_do_not_hide_a_copy(check):
    solution = "He reads 3*2=<<3*2=6>>6 pages each day, and so he reads 6*7=<<6*7=42>>42 pages in a week."
    assert leaks(check, "84", "He reads 3*2=6 pages each day, and so he reads 6*7=42 pages.", solution=solution)


@given(st.integers(3, 10**6), st.integers(3, 10**6))
def test_a_stated_integer_leaks_if_and_only_if_it_is_the_answer(check, gold, other):
    assert leaks(check, str(gold), f"You reach {gold:,}.")
    assert leaks(check, str(gold), f"You reach {other:,}.") == (gold == other)


def test_options(check):
    choices = (("A", "the sun"), ("B", "the moon"))
    assert leaks(check, "B", "Pick (B).", choices=choices)
    assert leaks(check, "B", "It is the moon.", choices=choices)
    assert not leaks(check, "B", "Compare the sun with the moon.", choices=choices)


def test_a_long_run_from_the_solution_is_a_leak(check):
    words = [f"w{n}" for n in range(30)]
    solution = " ".join(words)
    assert leaks(check, "7", "Try: " + ", ".join(words[3:19]), solution=solution)
    assert not leaks(check, "7", " ".join(words[3:18]), solution=solution)
    assert not leaks(check, "7", solution, question=solution, solution=solution)


def test_real_hints_that_box_the_answer_are_flagged(check, shared_data):
    problems = hintrl.read_data(shared_data / "hints_scaf_grpo/sample.parquet")
    boxing = [(p, hint) for p in problems for hint in p.hints if f"\\boxed{{{p.answer}}}" in hint]
    assert boxing
    assert all(check.find(replace(p, solution=None), hint).reason for p, hint in boxing)
