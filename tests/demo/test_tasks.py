"""The problems of `demo_chain` and `demo_habit`, and their models."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import Group, HintRLError, Problem
from hintrl.demo import chain, chain_teacher, chains, habit
from hintrl.methods.mentor import mentor
from tests.helpers import SHORT_RUN, play, read_rows, rollout

SEEDS = st.integers(0, 2**31)


@given(SEEDS, st.sampled_from([chain, habit]))
def test_the_answer_is_what_the_tables_give_and_no_level_holds_the_last_step(seed, task):
    row = task.problem(seed)
    state = row["question"][:3]
    for operator in row["question"][3:]:
        state = state.translate(str.maketrans(dict(chains.table_of(operator))))
    assert row["answer"] == state == row["solution"][-3:]
    assert chains.reward([row["solution"], state, state + "+"], [state] * 3) == [True, True, False]
    assert not any(row["solution"][-4:] in row[name] for name in ("hint", "level_1", "level_2", "level_3"))
    assert task.problem(seed, solutions="answers") == {**row, "solution": state}


def test_the_chains_hint_holds_nothing_of_the_problem():
    assert {chain.problem(seed)["hint"] for seed in range(20)} == {"w"}
    assert {chain.problem(seed, hints="strong")["hint"] for seed in range(20)} == {"s"}
    with pytest.raises(HintRLError, match="weak or strong"):
        chain.problem(0, hints="medium")


def test_no_wrong_habit_reaches_the_answer():
    rng = random.Random(0)
    for seed in range(2000):
        row = habit.problem(seed)
        attempt = habit.attempt(rng, chains.Chain(row["question"], row["solution"]), right_share=0.5)
        assert attempt.endswith(row["answer"]) == (attempt == row["solution"])


def test_the_teacher_is_warmed_up_on_the_messages_that_mentor_sends():
    problem = chains.Chain("371+*%", "+051*275%184")
    attempts = [chains.work_out("371", rules) for rules in ("ace", "+ce", "a*%", "+c%")]
    assert chain_teacher._through_first_wrong_step(problem, attempts) == "+051*275"
    group = Group(tuple(rollout(0, text=text) for text in attempts))
    replies = [group, "+051*", "+051*275", "", "HIGH:", [0, 1, 0, 0]]
    run = play(mentor, replies, Problem("p", problem.question, "184"), **chain_teacher.OPTIONS)
    fields = {"diagnosis": "+051*", "hint": "+051*275"}
    for template, place in (("diagnose_template", 1), ("draft_template", 2), ("judge_template", 4)):
        (example,) = chain_teacher._exchange(template, problem, "", attempts, **fields)
        assert "".join(example.read) == run.asked[place].message + "="


def test_a_function_without_parameters_gives_a_local_teachers_folder(demo_model, tmp_path):
    keys = {**SHORT_RUN, "steps": 1, "rollout.problems_per_step": 2, "data.eval_limit": 2, "prompt.max_tokens": 32}
    keys |= {"teacher.model": "hintrl.demo.warmup:model_folder", "teacher.max_tokens": 24}
    keys |= {"method.diagnose_template": "?{answer}", "method.generation": False, "method.judgment": False}
    hintrl.train("demo:mentor", tmp_path, keys)
    record = read_rows(tmp_path / "transcripts/000001.jsonl")[0]
    assert record["events"][1]["reply"] == "|".join(record["answer"][:end] for end in (4, 6, 8))


@pytest.mark.long
@pytest.mark.parametrize("config", ["demo_chain:hint_joined", "demo_habit:sage", "demo_habit:mentor"])
def test_hints_teach_the_task(config, tmp_path, optimised):
    run = hintrl.train(config, tmp_path, {"mesh.fsdp": 1})
    assert run.metrics[0]["eval/accuracy"] < 0.05
    assert run.metrics[0]["eval/problems"] == 200
    assert run.accuracy > 0.5
