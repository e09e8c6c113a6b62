"""Verdicts on maths and multiple choice, and reward functions."""

import itertools
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import cli
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings
from hintrl.records import Problem, Response
from hintrl.text.answers import response_answers
from tests.helpers import write_rows


def outcome(grader, gold, text, cut_off=False, **fields):
    return grader.grade(Problem("1", "?", gold, **fields), Response(text, cut_off)).outcome


@pytest.fixture(scope="module")
def grader():
    with Grader(RewardSettings(timeout_seconds=4, workers=1)) as grader:
        yield grader


EQUAL = r"""
\dfrac{9}{7} | \boxed{9/7}
004 | \boxed{4}
27.0 | \boxed{27}
1,625 | \boxed{1625}
0 | \boxed{0}
840 | \boxed{840} so \boxed{840}
840 | \boxed{840} \boxed{840}
\frac{7}{2} | \boxed{3\frac{1}{2}} or \boxed{\frac{7}{2}}
\frac{\sqrt{3}}{2} | \boxed{\frac{\sqrt{3}}{2}}
3.61e-10 | \boxed{3.61\times10^{-10}}
3.61e-10 | \boxed{0.000000000361}
3.83e35 | \boxed{38.3 \cdot 10^{34}}
1, 2 | \boxed{1} and \boxed{2}
$69$,$84$ | \boxed{84, 69}
2 | \boxed{1} Wait, that is wrong. \boxed{2}
5 | First $x = \boxed{3}$, so $y = \boxed{5}$.
2 | <think>\boxed{1} or</think> \boxed{2}
18 | 9 * 2 = 18 #### 18
18 | #### $18.00
\frac{1}{3} | \boxed{0.333333}
\text{east} | \boxed{East}
$abc$ | \boxed{cba}
C | \boxed{\text{(C)}}
-20*x**2 | \boxed{-20x^2}
[103] | \boxed{103}
x=5 | \boxed{5}
10\% | \boxed{10}
90^\circ | \boxed{90}
35,000 | \boxed{\$35{,}000}
(-\infty, 0) \cup\{1\}. | \boxed{\{1\} \cup (-\infty, 0)}
\sqrt{2}+\sqrt{3} | \boxed{\sqrt{5+2\sqrt{6}}}
5 | \boxed{5 \text{ cm}}
5 | \boxed{5 m}
18 | \boxed{18 dollars}
12 \text{ cm}^2 | \boxed{12\,\mathrm{cm}^{2}}
3, 4 | \boxed{3 \text{ cm}, 4 \text{ cm}}
5 \text{ meters} | \boxed{5\text{ m}}
0.5 | \boxed{½}
3.5 | \boxed{3½}
-\frac{7}{2} | \boxed{-3 1/2}
\frac{1}{8} | \boxed{12.5\%}
5 | \boxed{f(2)=5}
5 | \boxed{AB = 5}
30 | \boxed{\angle A = 30^\circ}
5 | \boxed{2+3=5}
1, 2 | \boxed{x_1=1, x_2=2}
$7$;$12$ | \boxed{7, 12}
2\sqrt{2} | \boxed{2√2}
\{x|x<1 \text{ or } x>3\} | \boxed{(-\infty,1)\cup(3,\infty)}
"""
UNEQUAL = r"""
1.6\times10^{-19} | \boxed{3.2\times10^{-19}}
\frac{1}{2^{99}} | \boxed{\frac{1}{2^{98}}}
1e-20 | \boxed{0}
0.0000001 | \boxed{0.0000002}
(1, 2^{-80}) | \boxed{(1, 2^{-81})}
\frac{x}{2^{99}} | \boxed{\frac{x}{2^{98}}}
east | \boxed{seat}
\text{east} | \boxed{\text{seat}}
(-\infty, 0) \cup\{1\}. | \boxed{0}
\pm 2021 | \boxed{2021}
x+2y-3=0 | \boxed{3x-y+5=0}
2 | \boxed{1} or \boxed{2}
2 | $\boxed{2}$, or perhaps $\boxed{1}$
2 | \boxed{1} \boxed{2}
2 | \boxed{1 \text{ or } 2}
1625 | \boxed{1}, \boxed{625}
12 | \boxed{1 2}
\frac{1}{3} | \boxed{0.33}
(1, 2) | \boxed{(2, 1)}
[3, 5] | \boxed{3, 5}
1 | \boxed{x^2+y^2=1}
1, 2 | \boxed{x+y=1, xy=2}
2 t | \boxed{2}
2 | \boxed{2t}
6 | \boxed{6 ab}
3 | \boxed{3\mathrm{x}}
7 | \boxed{12-5\mathrm{m}}
5 | \boxed{5 \text{ million}}
5 | \boxed{5 \text{ or more}}
3 | \boxed{3 \text{ cm}, 4 \text{ cm}}
5 \text{ cm} | \boxed{5 \text{ km}}
0.0000001\% | \boxed{0.0000002\%}
\{x|x>3\} | \boxed{[3,\infty)}
"""


def cases(table):
    return [line.split(" | ") for line in table.strip().splitlines()]


@pytest.mark.parametrize("gold, text", cases(EQUAL))
def test_equal_answers(grader, gold, text):
    assert outcome(grader, gold, text) == "correct"


@pytest.mark.parametrize("gold, text", cases(UNEQUAL))
def test_unequal_answers_and_hedges(grader, gold, text):
    assert outcome(grader, gold, text) == "wrong"


def test_brackets_are_a_list_where_one_is_asked_for(grader):
    assert grader.grade(Problem("1", "List the prime factors of 15.", "[3, 5]"), Response(r"\boxed{5, 3}")).correct


def test_outcomes_stay_apart(grader):
    assert (
        outcome(grader, "2", "\\boxed{1}\n\nChecking the second step again gives another sum.\n\n\\boxed{2}")
        == "correct"
    )
    assert outcome(grader, "4", "#### 5") == "wrong"
    for text in ("It is 4.", "\\boxed{}", "\\boxed{4", "#### Step 4\nMore to come."):
        assert outcome(grader, "4", text) == "no_answer"
    assert outcome(grader, "4", r"\boxed{4}", cut_off=True) == "cut_off"


def test_an_endless_check_is_killed_and_the_next_is_graded_from_a_thread(grader):
    assert outcome(grader, "5", r"\boxed{9^{9^{9^9}}}") in ("timed_out", "wrong")
    with ThreadPoolExecutor() as threads:
        assert threads.submit(outcome, grader, "2.0", r"\boxed{2}").result() == "correct"


def test_a_checker_that_dies_gives_no_verdict(grader):
    assert outcome(grader, "0.5", r"\boxed{\frac12}") == "correct"
    os.kill(grader._checkers._workers[0]._process.pid, signal.SIGKILL)
    assert outcome(grader, "0.5", r"\boxed{\frac12}") == "checker_error"
    assert outcome(grader, "0.5", r"\boxed{\frac12}") == "correct"


@pytest.mark.parametrize(
    ("question", "gold", "answer", "expected"),
    [
        ("What is 59 + 8 + 2?", "69", "59 + 8 + 2", "wrong"),
        ("What is 59 + 8 + 2?", "69", "67 + 2", "wrong"),
        ("What is 59 + 8 + 2?", "69", "x = (59 + 10) \\times 1", "wrong"),
        ("What is 59 + 8 + 2?", "69", "59 + 8 + 2 = 17", "wrong"),
        ("What is 59 + 8 + 2?", "69", "67 + 2 = 69", "correct"),
        ("What is 59 + 8 + 2?", "69", "67 + 2} = \\boxed{69", "correct"),
        ("Ann has 1,600 pens and gets 25. How many now?", "1,625", "1600 + 25 \\text{ pens}", "wrong"),
        ("What is $2^{10}$?", "1024", "2^{10}", "wrong"),
        ("Compute 5!.", "120", "5!", "wrong"),
        ("Two share 10 pens. How many has each?", "5", "\\frac{10}{2}", "wrong"),
        ("What is 6 * 4 * 5?", "120", "(6)(4)(5)", "wrong"),
        ("What is 1.5 + 2.25?", "3.75", "1.5 + 2.25", "wrong"),
        ("What is 1.5 + 2?", "3.5", "3\\frac{1}{2}", "correct"),
        ("What is the golden ratio?", "1.618034", "\\frac{1 + \\sqrt{5}}{2}", "correct"),
        ("How far?", "350000", "3.5 \\times 10^{5} \\text{ m/s}", "correct"),
        ("How many?", "12", "+12 \\text{ kilowatt-hours}", "correct"),
        ("How many subsets has a set of 10?", "1024", "2^{10}", "correct"),
        ("Which is larger, 1/2 or 1/3?", "0.5", "1/2", "correct"),
        ("Which is less, -3 or 2?", "-3", "(-3)", "correct"),
    ],
)
def test_a_calculation_that_is_left_to_the_checker_is_wrong(grader, question, gold, answer, expected):
    assert grader.grade(Problem("1", question, gold), Response(f"\\boxed{{{answer}}}")).outcome == expected


DRESSES = [
    "+ %s",
    "(%s)",
    r"\left(%s\right)",
    r"\{%s\}",
    "%s + 0",
    "x = %s",
    r"\frac{%s}{1}",
    "-(-(%s))",
    "%s, 60",
    "|%s|",
]


@given(
    st.lists(st.sampled_from(DRESSES), max_size=3),
    st.sampled_from(["43 + 9 + 8", r"43 +\, [17]", '"43" + "17"', "52 - (-8)", "6 × 10"]),
)
def test_no_dress_makes_a_copied_sum_correct(grader, dresses, answer):
    """A model trained by GRPO found `+ 43 + 9 + 8`."""
    for dress in dresses:
        answer = dress % answer
    assert outcome(grader, "60", f"\\boxed{{{answer}}}") == "wrong"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("11. pen\n12. cup", "no_answer"),
        ("12. cup\nThe answer is", "no_answer"),
        ("<think>The answer is 12.</think>I do not know.", "no_answer"),
        ("12. cup\n\nThe answer is 12.", "correct"),
        ('So the answer is "12". I counted 2 times.', "correct"),
        ("The final answer is: **12 words**", "correct"),
        ("The answer is 5. No, the answer is\n12", "correct"),
        ("The answer is 5, so \\boxed{12}", "correct"),
        ("The answer is 11.\n12. cup", "wrong"),
        ("The answer is 12.5.", "wrong"),
        ("The answer is 11 or 12.", "wrong"),
        ("The answer is not 12.", "wrong"),
    ],
)
def test_a_stated_answer_counts_and_a_list_that_ends_on_it_does_not(text, expected):
    with Grader(RewardSettings(extract="stated", workers=1)) as grader:
        assert outcome(grader, "12", text) == expected


PROSE = st.text("ab 12.,\n$()", max_size=40)
BALANCED = st.recursive(
    st.sampled_from(["1", "x", r"\{", r"\}", r"\pi"]), lambda inner: st.builds("{}{{{}}}".format, inner, inner)
)


@given(PROSE, BALANCED, PROSE)
def test_a_box_is_found_whole_at_any_depth(before, content, after):
    assert response_answers(f"{before}\\boxed{{{content}}}{after}", extract="last_number") == [content]


@given(st.text("ab .\n", max_size=30), st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}"]))
def test_the_last_number_is_found_as_written(before, number, style):
    assert response_answers(f"7 {before} {style.format(number)}.", extract="last_number") == [style.format(number)]


@given(
    st.lists(
        st.sampled_from(
            ["\\boxed{", "{", "}", "\\", "####", "1", " or ", "\n", "</think>", "\\boxed ", " answer is ", "."]
        )
    )
)
def test_whatever_is_extracted_stands_in_the_text(pieces):
    text = "".join(pieces)
    answers = [*response_answers(text, extract="last_number"), *response_answers(text, extract="stated")]
    assert all(answer and answer in text for answer in answers)


@pytest.mark.parametrize(
    "text, expected",
    [
        (r"\boxed{B}", "correct"),
        (r"\boxed{\text{(B) the moon}}", "correct"),
        (r"\boxed{The moon}", "correct"),
        ("So the answer is (B).", "correct"),
        ("**Answer:** B. The moon", "correct"),
        ("B", "correct"),
        (r"\boxed{A}", "wrong"),
        (r"\boxed{B, C}", "wrong"),
        (r"\boxed{B} or \boxed{A}", "wrong"),
        ("The answer is B or C.", "wrong"),
        ("A moon is not a star.", "no_answer"),
    ],
)
def test_multiple_choice(grader, text, expected):
    assert outcome(grader, "B", text, choices=(("A", "the sun"), ("B", "the moon"), ("C", "Mars"))) == expected


def test_a_sample_of_real_solutions_is_right_for_its_own_answer_only(grader, shared_data):
    problems = hintrl.read_data(shared_data / "math500/test.jsonl")[::10]
    for problem, other in itertools.pairwise(problems):
        assert outcome(grader, problem.answer, problem.solution) == "correct"
        assert outcome(grader, other.answer, problem.solution) == "wrong" or other.answer == problem.answer
    for problem in hintrl.read_data(shared_data / "minerva/test.jsonl")[::3]:
        if spelt := re.fullmatch(r"(.*\d)e(-?\d+)", problem.answer):
            assert outcome(grader, problem.answer, f"\\boxed{{{spelt[1]} \\times 10^{{{spelt[2]}}}}}") == "correct"


def test_the_grade_command_prints_a_line_for_each_row(tmp_path, capsys):
    rows = [{"answer": 0, "completion": "so 0"}, {"Answer": "5", "Completion": ""}, {"answer": 3, "completion": 4}]
    assert cli.main(["grade", str(write_rows(tmp_path / "rows.jsonl", rows)), "--extract", "last_number"]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["correct"], row["outcome"], row["extracted"]) for row in printed] == [
        (True, "correct", "0"),
        (False, "no_answer", None),
        (False, "wrong", "4"),
    ]
    assert cli.main(["grade", str(write_rows(tmp_path / "rows.jsonl", [rows[0], {"answer": "", "completion": "1"}]))])
    assert "line 2: the answer is empty" in capsys.readouterr().err


def by_length(completions, prompts, size, **columns):
    assert prompts == ["?"] * len(completions)
    assert columns["answer"] == ["7"] * len(completions)
    return [len(text) / n if text else None for text, n in zip(completions, size, strict=True)]


async def of_messages(completions):
    return [float(completion[0]["content"]) for completion in completions]


def test_a_reward_function_of_trls_shape():
    def verdicts(name, columns, *responses):
        with Grader(RewardSettings(function=f"tests.grading.test_grading:{name}")) as grader:
            problem = Problem("1", "?", "7", columns=columns)
            grader.check([problem])
            return [(v.outcome, v.reward) for v in grader.grade_all([(problem, [Response(*r) for r in responses])])[0]]

    assert verdicts("by_length", {"size": 2}, ["a"], ["ab"], [""], ["abc", True]) == [
        ("wrong", 0.5),
        ("correct", 1.0),
        ("checker_error", 0.0),
        ("cut_off", 1.5),
    ]
    assert verdicts("by_length", {"size": 0}, ["a"]) == [("checker_error", 0.0)]
    assert verdicts("of_messages", {"prompt": [{"role": "user", "content": "?"}]}, ["2"]) == [("correct", 2.0)]
    with pytest.raises(hintrl.HintRLError, match="size"):
        verdicts("by_length", {}, ["a"])
