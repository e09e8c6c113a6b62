"""Verdicts and layouts that look plausible when they are wrong."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import hintrl
from hintrl import Problem, Prompt, cli
from hintrl.data import reader
from hintrl.grading.grader import Grader
from hintrl.keys import PromptSettings, RewardSettings
from hintrl.records import Response
from hintrl.text.answers import response_answers
from hintrl.text.prompts import Prompter
from hintrl.text.tokenizer import Tokenizer
from tests.data.test_readers import as_parquet
from tests.helpers import read_rows, write_rows
from tests.models import byte_tokenizer

CASES = Path(__file__).parents[1] / "cases"


def layout(name):
    return hintrl.read_data(CASES / f"layouts/{name}.jsonl")


def test_every_case_gets_its_verdict():
    rows = read_rows(CASES / "grading.jsonl")
    verdicts = hintrl.grade(CASES / "grading.jsonl")
    assert [row for row, verdict in zip(rows, verdicts, strict=True) if verdict["correct"] != row["expected"]] == []


@pytest.mark.parametrize(
    "text, expected",
    [
        (r"So it is $\frac{3}{2}$.", r"\frac{3}{2}"),
        (r"It is 5\sqrt{2}", r"5\sqrt{2}"),
        ("That gives 2^{10}.", "2^{10}"),
        ("She eats 3½ pies", "3½"),
        ("She eats 3 1/2 pies", "3 1/2"),
        ("The area is 12 cm^2.", "12"),
        (r"It is 30^{\circ}", "30"),
        (r"About 3 \times 10^{8} m/s", r"3 \times 10^{8}"),
    ],
)
def test_the_last_number_is_a_whole_quantity(text, expected):
    assert response_answers(text, extract="last_number") == [expected]


def test_a_label_with_another_options_text_names_two():
    row = {"question": "Which?", "choices": ["sun", "moon", "star"], "answer": "B", "completion": r"\boxed{B. sun}"}
    assert not hintrl.grade([row])[0]["correct"]


def test_questions_and_answers_of_each_layout(said):
    assert (
        layout("body_and_question")[0].question == "A shelf holds 18 mugs. Five are taken away.\n\nHow many are left?"
    )
    assert "The question is made of: Body, Question" in said.text
    assert [(p.answer, p.choices) for p in layout("operand_columns")] == [("1", ()), ("5", ())]
    assert layout("headed_solution")[0].answer == "5"
    assert layout("labelled_options")[0].question.endswith("(A) 30\n(B) 36\n(C) 42")
    assert dict(layout("options_in_one_string")[0].choices) == {"A": "21", "B": "23", "C": "25", "D": "27"}
    assert dict(layout("options_on_one_line")[0].choices) == {"A": "4", "B": "19", "C": "7", "D": "2"}
    assert dict(layout("numbered_options")[0].choices) == {"1": "wood", "2": "iron", "3": "glass", "4": "wool"}
    assert "warning" not in [record.levelname.lower() for record in said.records]


def test_numbered_conditions_are_no_options(tmp_path):
    row = {"question": "Let n satisfy:\n1) n is even\n2) n is prime\n3) n < 9\nWhat is n?", "answer": 2}
    assert not hintrl.read_data(write_rows(tmp_path / "rows.jsonl", [row]))[0].choices


def test_an_answer_line_counts_only_where_it_is_asked_for():
    with Grader(RewardSettings()) as grader:
        problems = layout("asks_for_answer_line")[0], Problem("", "What is 40 plus 6?", "46")
        assert [grader.grade(p, Response("Add.\n**Answer: 46**")).outcome for p in problems] == ["correct", "no_answer"]


@pytest.mark.parametrize(
    "content, warning",
    [
        (
            (CASES / "layouts/already_templated.jsonl").read_text("utf-8"),
            "line 1, line 2: the question holds chat markers",
        ),
        ((CASES / "layouts/assistant_prefill.jsonl").read_text(), "assistant message is not used"),
        ('{"question": "a", "answer": 1}\n{"question": "b", "answer": "\\frac{4}{2}"}', r"line 2: JSON reads \frac"),
        ('{"question": "2 \\times 3?", "answer": 6}', r"line 1: JSON reads \times"),
        ("question,answer\nHalf?,2026-01-02\n", "line 2: the answer is a date"),
        ("question,answer\na,1\nb,NaN\nc,N/A\n", "line 3, line 4: the answer, such as NaN"),
        ("question;answer\na;1,125\n", "line 2: 1,125 is read as if it has a thousands separator"),
        ("story,question,answer\nTom has five red cups at home.,How many?,5\n", "the prose in story is not used"),
    ],
    ids=lambda value: value[:20],
)
def test_a_doubtful_reading_gets_a_warning(tmp_path, said, content, warning):
    (tmp_path / "rows").write_text(content, "utf-8")
    assert hintrl.read_data(tmp_path / "rows")
    assert warning in said.text


def test_repeats_are_understood_once_and_summarised(tmp_path, said, monkeypatch):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {n % 20} + 1?"}],
            "reward_model": {"ground_truth": str(n % 20 + 1)},
            "extra_info": {"index": n},
        }
        for n in range(2000)
    ]
    (tmp_path / "rows.parquet").write_bytes(as_parquet(rows))
    calls, understand = [], reader.to_problem
    monkeypatch.setattr(reader, "to_problem", lambda *a: (calls.append(1), understand(*a))[1])
    problems = hintrl.read_data(tmp_path / "rows.parquet")
    assert [problem.columns for problem in problems] == rows
    assert problems[-1].id == "2000"
    assert len(calls) == 20
    assert problems[0].columns["prompt"] is problems[20].columns["prompt"]
    assert "1,980 in all" in said.text
    assert "and so do 98 more" in said.text
    assert said.text.count(" repeats ") <= 20


def test_a_huge_question_is_set_aside_without_being_tokenised(monkeypatch):
    prompter = Prompter(Tokenizer(byte_tokenizer()), PromptSettings(**hintrl.load_config("base").prompt.to_dict()))
    assert prompter.fits(Prompt(Problem("", "Why?", "")))
    monkeypatch.setattr(Tokenizer, "encode", None)
    assert not prompter.fits(Prompt(Problem("", "Why? " * 10**6, "")))


def test_maths_is_graded_under_a_low_hard_limit_on_memory(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"answer": "1/2", "completion": r"\boxed{0.5}"}])
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (3_072_000_000,) * 2)}
    done = subprocess.run([sys.executable, "-m", "hintrl", "grade", rows], capture_output=True, text=True, **limited)
    assert json.loads(done.stdout)["correct"], done.stderr


def test_a_code_prompt_needs_no_docstring(tmp_path, capsys):
    row = {"prompt": "import math\n\ndef root(x):\n", "entry_point": "root", "test": "assert root(9) == 3"}
    programs = ["```python\ndef root(x):\n    return math.sqrt(x)\n```", "    return math.sqrt(x)", "print(1)"]
    assert cli.main(["grade", str(write_rows(tmp_path / "rows", [{**row, "completion": x} for x in programs]))]) == 0
    assert [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()] == [True, True, False]
