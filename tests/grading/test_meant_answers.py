"""Verdicts that depend on what a gold's author meant: its words, its order, its aliases and its file."""

import json

import pytest

import hintrl
from hintrl.grading.grader import Grader
from hintrl.grading.kinds import kind_of
from hintrl.grading.notation import normalise, top_level_parts
from hintrl.keys import LeakSettings, RewardSettings
from hintrl.records import Problem, Response
from hintrl.teaching.leaks import LeakCheck
from tests.helpers import read_rows, write_rows
from tests.rollouts.tasks import END, KEYS, talker

# The question, the gold, what is boxed and right, and what is boxed and wrong. Semicolons separate several.
TABLE = r"""
When? | 9 april | 9 April | 9 august ; 9
When? | 9 \text{ April} | \text{9 April} ; 9 \text{ April} | 9 \text{ August}
When? | 44 BC | 44 bc | 44 AD ; 44
When? | $1811-1815$ | 1811--1815 ; \text{1811–1815} | 1902-1906 ; -4
How long? | 5-6 km | 5 - 6 km | 7-8 km
Where? | 40 degrees west | 40 Degrees West | 40 degrees ; 40
Where? | 40^\circ \text{ W} | 40^\circ \text{ W} | 40^\circ \text{ E}
What is left? | 3 hens | 3 ; 3 \text{ hen} ; 3 brown hens | 3 goats ; 3 \text{ goats}
What is left? | 7 (puppies) | 7 ; 7 puppy | 7 kittens
How fast? | 60 miles per hour | 60 mph ; 60 | 60 miles ; 60 km/h
How much? | 12 \text{ cm}^2 | 12 square centimeters | 12 square meters
How much? | 5 Joules | 5 ; 5 \text{ J} | 5 watts
How many? | 8 (jars of plum jam) | 8 ; 8 jars | 9 ; 8 boxes
How many? | 12 (3-point shots) | 12 | 3
How warm? | 40 degrees Celsius | 40^\circ \text{C} ; 40 degrees | 40 degrees Fahrenheit
Solve x + y = 11 and x - y = -1. | 5, 6 | 5, 6 | 6, 5
Find x such that x^2 = 4. | -2, 2 | 2, -2 | 2
Find the sum and the product of the roots. | 5, 6 | 5, 6 | 6, 5
Find their sum and product. | 5, 6 | 5, 6 | 6, 5
Give these backwards: 1, 2. | 2, 1 | 2, 1 | 1, 2
Find $a$. Then find $b$. | 5, 6 | 5, 6 | 6, 5
Expand it. | 2xy | 2yx ; 2 x y | 2x ; 2xz
Write it in base 16. | 2af | 2AF | 2fa
Which place? | 2nd | 2nd | 2dn
Sort 3, 1, 2. | 1, 2, 3 | 1,2,3 ; [1, 2, 3] ; 1, 2 \text{ and } 3 | 3, 1, 2 ; (3, 1, 2) ; \{3, 1, 2\} ; 1, 2
Find all roots, in increasing order. | -1, 4 | -1, 4 | 4, -1
Find all roots of the equation. | -1, 4 | 4, -1 | 4
Solve $x^2 = 3x + 4$. | -1, 4 | 4, -1 | 4, 1
Solve the system of equations. | 3, 4 | 3, 4 | 4, 3
Determine $e(18)$ and $e(19)$. | $6764$,$10945$ | 6764, 10945 ; e(19) = 10945, e(18) = 6764 | 10945, 6764
What are $q$ and $p$? | 3, 4 | p = 4, q = 3 | p = 3, q = 4
What are $m$ and $n$? | m = 9, n = 6 | n = 6, m = 9 ; 9, 6 | 6, 9 ; m = 6, n = 9
What do they cost? | \$1,500, \$2,000 | 1500, 2000 | 2000, 1500
What is the point? | (1, 2) | (1,2) | 2, 1
Find $p + q$. | 14 | p+q = 14 | p - q = 14 ; p + q = 15
If $3x + 4y = 12$, find the largest $xy$ times 4. | 12 | 12 ; xy = 12 | 3x + 4y = 12
Who? | O’Dell | O'Dell | Dell
Who? | Zoë | Zoë | Zoe
Who? | the harbour master | Harbour Master | a harbour master ; master
What? | iPhone | iphone | ipad
Convert it to upper case. | HELLO | HELLO | hello
Which letters? | A B C | a b c | B C
"""
ROCKS = ["slate", "granite", "chalk", "clay"]


def graded(rows, **how):
    return [verdict["correct"] for verdict in hintrl.grade(rows, **how)]


def boxed(question, gold, said):
    return {"question": question, "answer": gold, "completion": f"\\boxed{{{said}}}"}


def test_each_gold_accepts_what_it_means_and_no_more():
    cases = []
    for line in TABLE.strip().splitlines():
        question, gold, right, wrong = line.split(" | ")
        cases += [(boxed(question, gold, said), True) for said in right.split(" ; ")]
        cases += [(boxed(question, gold, said), False) for said in wrong.split(" ; ")]
    verdicts = graded([row for row, _ in cases])
    assert [row for (row, expected), verdict in zip(cases, verdicts, strict=True) if verdict != expected] == []


@pytest.mark.parametrize(
    "said, expected",
    [
        ("answer: b.", True),
        ("The answer is (b).", True),
        ("The answer is b or c.", False),
        ("The answer is B as well as C.", False),
        ("<answer>B</answer> or <answer>C</answer>", False),
        ("<answer>C</answer> Wait, that is wrong. <answer>granite</answer>", True),
        ("<think><answer>B</answer></think>I cannot tell.", False),
    ],
)
def test_a_stated_choice(said, expected):
    assert graded([{"question": "Which?", "choices": ROCKS, "answer": "B", "completion": said}]) == [expected]


def test_tags_come_before_a_box_only_where_they_were_asked_for():
    said = r"First \boxed{6}, and then <answer>42</answer>"
    rows = [{"question": question, "answer": 42, "completion": said} for question in ("Use <answer>.", "What?")]
    assert graded(rows) == [True, False]


@pytest.mark.parametrize(
    "question, gold, one_is_enough",
    [
        ("Which metal is liquid?", ["mercury", "quicksilver"], True),
        ("Which metal is liquid?", "['mercury', 'quicksilver']", True),
        ("Which metal is liquid?", {"value": "mercury", "aliases": ["quicksilver"]}, True),
        ("What was in the thermometer?", ["mercury", "quicksilver"], True),
        ("What are the liquid elements?", ["mercury", "bromine"], False),
        ("Name the two liquid elements.", ["mercury", "bromine"], False),
        ("Put tin and mercury by weight.", ["mercury", "tin"], False),
        ("What is x?", ["2", "3"], False),
    ],
)
def test_a_list_is_aliases_or_one_answer_and_a_key_overrides_that(question, gold, one_is_enough):
    rows = [boxed(question, gold, "2" if "2" in gold else "mercury")]
    assert graded(rows) == [one_is_enough]
    assert graded(rows, answer_lists="any") == [True]
    assert graded(rows, answer_lists="all") == [False]


def test_a_files_other_golds_say_what_a_doubtful_one_is(tmp_path):
    doubtful = [
        ("Who are the makers?", ["Ash", "Birch"]),
        ("In which year?", ["1990", "1991"]),
        ("Open when?", ["24/7"]),
    ]
    quiz = [(f"Where is {name}?", [f"Lake {name}"]) for name in "ABCDEFGH"]

    def read(rows):
        file = write_rows(tmp_path / "rows.jsonl", [{"question": question, "answer": gold} for question, gold in rows])
        return [(problem.answer, problem.aliases, kind_of(problem)) for problem in hintrl.read_data(file)[:3]]

    assert read(doubtful) == [("Ash, Birch", (), "text"), ("1990, 1991", (), "maths"), ("24/7", (), "maths")]
    assert read(doubtful + quiz) == [("Ash", ("Birch",), "text"), ("1990", ("1991",), "maths"), ("24/7", (), "text")]
    product = [("What is m times g times h?", "mgh")]
    assert read(product)[0][2] == "text"
    assert read(product + [(f"What is {n}?", n) for n in range(4)])[0][2] == "maths"


def test_a_hint_that_names_an_alias_leaks():
    problem = Problem("1", "Which metal is liquid?", "mercury", aliases=("quicksilver",))
    with Grader(RewardSettings()) as grader:
        assert "quicksilver" in LeakCheck(LeakSettings(), grader).find(problem, "Think of quicksilver.").reason


# Model-labelled: OlympiadBench's problems that ask for named values, so that swapping the gold's is wrong.
ORDERED = {
    2012,
    2268,
    2317,
    2349,
    2356,
    2369,
    2382,
    2420,
    2445,
    2467,
    2472,
    2490,
    2509,
    2536,
    2575,
    2679,
    2702,
    2753,
    2754,
}
# Those whose question leaves it open, or whose gold is no plain list.
UNCLEAR = {1687, 1760, 1965, 2498, 2501, 2532}


def test_on_public_sets_a_reversed_list_is_wrong_only_where_its_order_is_asked_for(shared_data):
    rejected = set()
    with Grader(RewardSettings()) as grader:
        for name in ("olympiad", "math500"):
            for problem in hintrl.read_data(name, data_root=shared_data):
                items = top_level_parts(normalise(problem.answer), ",")
                if len(items) > 1 and problem.id not in map(str, UNCLEAR):
                    backwards = Response(f"\\boxed{{{', '.join(reversed(items))}}}")
                    rejected |= set() if grader.grade(problem, backwards).correct else {problem.id}
    assert rejected == set(map(str, ORDERED))


BROKEN = ['"\\frac{1}{2}"', '"2 \\times 3"', '"\\theta"', '"x \\neq 1"', '"\\\\frac{1}{2"']


def file_with_broken_golds(path):
    golds = [*BROKEN, "5", "5", "5"]
    path.write_text("".join(f'{{"question": "Sum {n}?", "answer": {gold}}}\n' for n, gold in enumerate(golds)))
    return path


def test_a_gold_that_no_response_could_match_is_set_aside(tmp_path, said):
    problems = hintrl.read_data(file_with_broken_golds(tmp_path / "rows.jsonl"))
    assert [problem.answer for problem in problems] == ["5"] * 3
    assert "line 1: the answer 'rac{1}{2}' has lost a backslash" in said.text
    assert "5 row(s) set aside" in said.text


@pytest.mark.slow
def test_training_and_evaluation_set_such_a_gold_aside_too(tmp_path, said):
    file = file_with_broken_golds(tmp_path / "rows.jsonl")
    model = talker(tmp_path / "model", [END])
    scores = hintrl.evaluate(model, [file], tmp_path / "eval", overrides={"mesh.fsdp": 1, "eval.max_new_tokens": 4})
    assert scores.tasks["rows"]["problems"] == 3
    assert len(json.loads((tmp_path / "eval/results.json").read_text())["tasks"]["rows"]["set_aside"]) == 5

    held_out = tmp_path / "held_out.jsonl"
    held_out.write_text(file.read_text().replace("Sum", "Add"))
    keys = {**KEYS, "model.path": model, "data.train": file, "data.eval": held_out, "steps": 2}
    run = hintrl.train("base:grpo", tmp_path / "run", keys)
    assert run.metrics[0]["eval/problems"] == 3
    assert "3 problems to train on" in said.text
    assert {row["answer"] for row in read_rows(tmp_path / "run/transcripts/000002.jsonl")} == {"5"}
