"""Rows whose values are chats, typed parts or tests, and text that is full of LaTeX."""

import json

import pytest

import hintrl
from hintrl import HintRLError
from hintrl.workdir.earlier_readings import earlier_readings
from tests.helpers import write_rows

PARTS = [{"type": "text", "text": "Halve it."}, {"type": "text", "text": "\\boxed{4}"}]
SHAREGPT = [{"from": "human", "value": "Half of 8?"}, {"from": "gpt", "value": "It is \\boxed{4}."}]
CODE = {"prompt": "def half(x):\n", "test": "def check(f):\n    assert f(8) == 4\n\ncheck(half)"}


def read(tmp_path, row, **options):
    return hintrl.read_data(write_rows(tmp_path / "rows.jsonl", [row]), **options)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_full_of_latex_is_read_in_its_own_encoding(tmp_path, encoding):
    questions = [f"Find $\\frac{{{n}}}{{y^2}} + \\sqrt{{{n}}}$ if $y = (0, \\pi]$ and $|y| > 0$." for n in range(4000)]
    questions[-1] += " Use 5 × 6."
    lines = [json.dumps({"question": question, "answer": 1}, ensure_ascii=False) for question in questions]
    (tmp_path / "rows.jsonl").write_bytes("\n".join(lines).encode(encoding))
    assert [problem.question for problem in hintrl.read_data(tmp_path / "rows.jsonl")] == questions


@pytest.mark.parametrize(
    "value, expected",
    [
        (SHAREGPT, "It is \\boxed{4}."),
        (json.dumps(SHAREGPT), "It is \\boxed{4}."),
        ([{"role": "assistant", "content": PARTS}], "Halve it.\n\\boxed{4}"),
        (PARTS, "Halve it.\n\\boxed{4}"),
        ({"steps": ["½"], "sure": True}, '{"steps": ["½"], "sure": true}'),
    ],
)
def test_a_solution_is_never_pythons_text_for_a_list_or_a_dict(tmp_path, value, expected):
    row = {"question": "Half of 8?", "answer": 4, "worked": value}
    assert read(tmp_path, row, columns="solution=worked").solution == expected


def test_typed_parts_are_a_question_unless_one_is_an_image(tmp_path):
    assert read(tmp_path, {"prompt": [{"role": "user", "content": PARTS[:1]}], "answer": 4}).question == "Halve it."
    with pytest.raises(HintRLError, match="not text, such as an image"):
        read(tmp_path, {"prompt": [{"role": "user", "content": [{"type": "image"}, *PARTS]}], "answer": 4})


def test_a_nested_answer_is_json(tmp_path):
    assert read(tmp_path, {"question": "?", "answer": [["a", None], ["b", 2]]}).answer == '[["a", null], ["b", 2]]'


def test_tests_without_an_entry_point_are_read_or_named(tmp_path):
    assert read(tmp_path, CODE).tests.entry_point == "half"
    with pytest.raises(HintRLError, match="no entry_point"):
        read(tmp_path, {**CODE, "test": "assert half(8) == 4"})


@pytest.mark.parametrize("change", [{"language": "Java"}, {"test": "int main() { return half(8) != 4; }"}])
def test_code_in_another_language_is_refused(tmp_path, change):
    with pytest.raises(HintRLError, match="only Python is run"):
        read(tmp_path, {**CODE, "entry_point": "half", **change})


def test_the_earlier_readings_have_what_release_2_made_of_a_file(tmp_path):
    rows = [
        {"question": "2 × 3?\n(A) 5\n(B) 6", "answer": "(B)", "solution": SHAREGPT},
        {"prompt": [{"role": "user", "content": PARTS}], "answer": 4},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    readings = [[(p.question, p.answer, p.solution) for p in one] for one in earlier_readings(f"{tmp_path}/rows.jsonl")]
    assert [("2 Ã— 3?\n(A) 5\n(B) 6", "(B)", "{'from': 'human', 'value': 'Half of 8?'}")] in readings
