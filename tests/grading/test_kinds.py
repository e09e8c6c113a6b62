"""The kind of a gold answer, the verdicts that follow from it, and the grader's test of itself."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import cli
from hintrl.grading import text
from hintrl.grading.grader import Grader
from hintrl.grading.kinds import is_maths
from hintrl.keys import RewardSettings
from hintrl.records import Problem
from hintrl.training.problems import warn_of_wrong_verdicts
from tests.helpers import write_rows

MATHS = r"7|-3.5|004|1,625|3.61e-10|3 2/5|½|12.5%|n|p - q|2x|x=1 or x=2|-20*x**2|2*sqrt(3)|(1, 2)|3:4|\frac{a}{b}|$xk$"
TEXT = "up 3|3 1 4 2|1 2\n3 4|xk|D5|0x21|0xff|ant, bee|a, b, c|True|2020-01-05|12:30|A->B|well-known|[]()|{'a': 1}|#7"
QUESTION = "Which is a gas?\n(A) iron\n(B) neon\n(C) salt"
# The gold, a response, and whether it is correct.
VERDICTS = [
    ("8 2 6", r"\boxed{16}", False),
    ("8 2 6", r"\boxed{6 2 8}", False),
    ("8 2 6", r"\boxed{8\ 2\ 6}", True),
    ("8 2 6", r"\boxed{826}", False),
    ("16", r"\boxed{8 2 6}", False),
    ("0", r"\boxed{0x1b}", False),
    ("0x1b", r"\boxed{0x2c}", False),
    ("0x1b", r"\boxed{\texttt{0x1B}}", True),
    ("5 6\n7 8", r"\boxed{\begin{array}{cc} 5 & 6 \\ 7 & 8 \end{array}}", True),
    ("5 6\n7 8", "\\boxed{5 6 7\n8}", False),
    ("qz", r"\boxed{zq}", False),
    ("qZ", r"\boxed{Qz}", False),
    ("elm, fir, oak", r"\boxed{\text{Elm, fir, oak}}", True),
    ("elm, fir, oak", r"\boxed{oak, fir, elm}", False),
    ("elm", r"\boxed{elm} or \boxed{oak}", False),
    ("2020-01-05", r"\boxed{2014}", False),
    ("['3', '4']", r"\boxed{['3', '4']}", True),
    ("['3', '4']", r"\boxed{['4', '3']}", False),
    ("['3']", r"\boxed{['3']}", True),
    ("2, 2, 3", r"\boxed{2, 3}", False),
    ("2, 2, 3", r"\boxed{3, 2, 2}", True),
    ("9 (dimes)", r"\boxed{9}", True),
    ("9", r"\boxed{9 (million)}", False),
    ("9", r"\boxed{9 bees}", True),
    (r"I=3 e^{-t} \sin 2 t", r"\boxed{I=4 e^{-t} \cos 2 t}", False),
    (r"I=3 e^{-t} \sin 2 t", r"\boxed{I=3 \sin(2t) e^{-t}}", True),
    (r"\binom{80}{40}", r"\boxed{2 \binom{79}{39}}", True),
    ("8", r"\boxed{2 \binom{4}{2}}", False),
    ("36", r"\boxed{\binom{4}{2}\binom{4}{2}}", True),
    ("5", r"\boxed{2(3)}", False),
    ("[5, 8, 2]", r"\boxed{[2, 8, 5]}", False),
    (r"\frac{1}{2}\binom{80}{40}", r"\boxed{\binom{79}{39} + 1}", False),
]


@pytest.mark.parametrize("golds, expected", [(MATHS, True), (TEXT, False)])
def test_a_gold_is_maths_or_text(golds, expected):
    assert [gold for gold in golds.split("|") if is_maths(gold) != expected] == []


def test_verdicts_follow_the_kind():
    graded = hintrl.grade([{"answer": gold, "completion": said} for gold, said, _ in VERDICTS])
    assert [case for case, verdict in zip(VERDICTS, graded, strict=True) if verdict["correct"] != case[2]] == []


@pytest.mark.parametrize("gold", ["B", "(B)", "B)", "B. neon", "(B) neon", r"\text{(B)}"])
def test_a_gold_that_names_an_option_is_a_choice(gold):
    said = {"So the answer is (B).": True, "The answer is neon.": True, r"\boxed{B}": True, "Answer: salt": False}
    graded = hintrl.grade([{"question": QUESTION, "answer": gold, "completion": one} for one in said])
    assert [verdict["correct"] for verdict in graded] == list(said.values())


def test_a_point_is_one_last_number():
    rows = [{"answer": gold, "completion": "It lies at (-4, 9)."} for gold in ("(-4,9)", "9")]
    assert [verdict["correct"] for verdict in hintrl.grade(rows, "last_number")] == [True, False]


@given(st.lists(st.text("abc123", min_size=1, max_size=3), min_size=2, max_size=6), st.randoms(use_true_random=False))
def test_text_accepts_only_its_own_order(items, rng):
    shuffled = rng.sample(items, len(items))
    assert text.equal(" ".join(items), "  ".join(shuffled)) == (shuffled == items)


def test_the_kind_is_shown_and_can_be_set_for_a_file_or_a_row(tmp_path, capsys):
    rows = [{"question": "Sort.", "answer": "1, 2, 3"}, {"question": "Times.", "answer": "mg", "answer_kind": "maths"}]
    file = str(write_rows(tmp_path / "rows.jsonl", [*rows, {"question": QUESTION, "answer": "(B)"}]))

    def kinds(*flags):
        assert cli.main(["data", file, *flags]) == 0
        return [json.loads(line)["kind"] for line in capsys.readouterr().out.splitlines()]

    assert kinds() == ["maths", "maths", "choice"]
    assert kinds("--answer_kind=text") == ["text", "maths", "text"]
    assert cli.main(["data", file, "--answer_kind=words"]) == 1


def test_the_check_names_the_answers_that_fail_and_the_kind_mends_them(tmp_path, said):
    golds = ["7", "3, 1, 2", "elm, oak", r"\frac{1}{2}", "a } b", "2^0"]
    file = write_rows(tmp_path / "rows.jsonl", [{"question": f"Why {n}?", "answer": x} for n, x in enumerate(golds)])
    hintrl.read_data(file, check=True)
    assert "problem 5: its answer 'a } b' does not accept itself" in said.text

    assert "problem 6: the maths answer '2^0' also accepts '3^0'" in said.text
    said.clear()
    hintrl.read_data(file, check=True, answer_kind="text")
    assert "problem 6" not in said.text


def never_called(completions):
    raise AssertionError


def test_training_warns_of_a_sample_and_never_calls_a_reward(said):
    problems = [Problem("1", "?", "a } b")]
    with Grader(RewardSettings(function=f"{__name__}:never_called")) as grader:
        warn_of_wrong_verdicts(grader, problems)
    assert not said.text
    with Grader(RewardSettings()) as grader:
        warn_of_wrong_verdicts(grader, problems)
    assert "1 of 1 sampled answers fail the grader's test" in said.text
