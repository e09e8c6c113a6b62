"""MFC, PrefixRL, HINT-SD and `prefix_joined`: their worked numbers, and runs that branch."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import hintrl
from hintrl import Ask, FindLeak, HintRLError, Prompt, rl
from hintrl.branches import Forced
from hintrl.demo import long_habit, quest
from hintrl.messages import Episode, Message
from hintrl.methods import mfc as mfc_module
from hintrl.methods.hint_sd import hint_sd, parse_corrections
from hintrl.methods.prefix_joined import prefix_joined
from hintrl.methods.prefix_rl import draw_cuts, prefix_rl
from hintrl.text.steps import openings
from tests.helpers import LEARNING_SEED, LEARNT, PROBLEM, ROOT, SHORT_RUN, assert_same_run, play, read_rows, rollout
from tests.manual_check import blocks

FOUR_STEPS = replace(PROBLEM, solution="One.\nTwo.\n\nThree.\nSo 7.")
SMALL = {**SHORT_RUN, "rollout.problems_per_step": 4, "data.eval_limit": 8, "checkpoint.keep_best": False}


@pytest.mark.parametrize(
    "solution, expected",
    [
        ("a = 1\r\n\r\nb = 2.\r\n", ["a = 1", "a = 1\r\n\r\nb = 2."]),
        ("1. Take 2.5 cups. Done!", ["1. Take 2.5 cups.", "1. Take 2.5 cups. Done!"]),
        ("<think>Hm.\nSo.</think>先加。再乘", ["先加。", "先加。再乘"]),
        ("42", ["42"]),
        (" ", []),
    ],
)
def test_a_step_is_a_line_or_else_a_sentence(solution, expected):
    assert openings(solution) == expected


def test_mfcs_frontier_falls_to_what_is_mastered_and_never_rises(monkeypatch):
    memory = {}
    seen = []
    draws = iter([4, 3, 1, 2, 0])
    monkeypatch.setattr(random.Random, "randint", lambda _, low, high: seen.append(high) or next(draws))
    for correct in (0, 4, 3, 8, 4):
        outcomes = [1] * correct + [0] * (8 - correct)
        played = play(mfc_module.mfc, [outcomes], FOUR_STEPS, memory=memory, group_size=8, steps_template="{steps}")
        assert {one.trained_under for one in played.trained} == {played.asked[0].prompt}
        seen += [played.asked[0].prompt.hint, memory["frontier"]]
    three = "One.\nTwo.\n\nThree."
    assert seen == [4, three, 4, 4, three, 3, 3, "One.", 3, 3, "One.\nTwo.", 2, 2, None, 0]
    loss = hintrl.load_config("base:mfc").loss
    assert (loss.clip_low, loss.clip_high, loss.kl_weight) == (0.2, 0.28, 0.001)


def test_prefix_rl_cuts_a_success_of_200_tokens_between_80_and_160_and_keeps_those_cuts():
    options = SimpleNamespace(least_share=0.4, most_share=0.8, prefixes=2000)
    assert set(draw_cuts(200, options, random.Random(0))) == set(range(80, 161))
    assert set(draw_cuts(1, options, random.Random(0))) == {0}

    success = rollout(1, tokens=range(200))
    memory = {}
    found = [[0] * 4, [0] * 4, hintrl.Group([rollout(0), success]), *[[1, 0, 0, 0]] * 3]
    first = play(prefix_rl, found, memory=memory)
    assert [request.count for request in first.asked[:3]] == [None, 4, 8]
    starts = [group.rollouts[0].trained_under.start.tokens for group in first.groups]
    assert starts == [(), *(success.tokens[:cut] for cut in memory["cuts"])]
    later = play(prefix_rl, [[1] * 4] * 4, memory=memory)  # nothing fades
    assert [request.prompt.start.tokens for request in later.asked] == starts

    divides = hintrl.load_config("base:prefix_rl").loss.divide_by_std
    np.testing.assert_allclose(rl.group_advantages([1, 0, 0, 0], divide_by_std=divides), [0.75, -0.25, -0.25, -0.25])


@pytest.mark.parametrize("replies", [[[1, 0, 0, 0]], [[0] * 4, [0] * 4]])
def test_prefix_rl_trains_only_the_bare_question_of_an_easy_or_a_hopeless_problem(replies):
    memory = {}
    assert len(play(prefix_rl, replies, memory=memory, attempts=8).groups) == 1
    assert len(play(prefix_rl, [[0] * 4], memory=memory).asked) == 1


def test_prefix_joined_trains_the_first_step_in_half_of_a_collapsed_group():
    def started(request):
        return hintrl.Group([replace(rollout(x, request.prompt, " So"), forced=Forced(prefix=(8, 9))) for x in (1, 0)])

    played = play(prefix_joined, [[0] * 4, "", started], FOUR_STEPS)
    assert played.asked[-1].prompt.prefix == "One."
    assert [one.tokens for one in played.trained] == [(5, 2), (5, 2), (8, 9, 5, 2), (8, 9, 5, 2)]
    assert {one.trained_under for one in played.trained} == {Prompt(FOUR_STEPS)}
    assert len(play(prefix_joined, [[0, 1, 0, 0]], FOUR_STEPS).asked) == 1
    assert len(play(prefix_joined, [[0] * 4], replace(PROBLEM, solution="It is 7.")).asked) == 1


def test_hint_sd_teaches_at_most_three_turns_of_each_failure_by_reverse_kl():
    messages = [Message(role, f"{role} {n}") for n in range(5) for role in ("assistant", "user")][:-1]
    episode = Episode(messages=tuple(messages), spans=tuple(range(2 * n, 2 * n + 1) for n in range(5)))
    failure = replace(rollout(0, tokens=range(9)), episode=episode, loss_mask=(True, False) * 4 + (True,))
    reply = "Turn 5: e\n**Turn 2:** b\n- turn 1. a\nTurn 9: none\nTurn 4: d"
    played = play(hint_sd, [hintrl.Group([rollout(1), failure, rollout("checker_error")]), reply, "", "", ""])
    assert [type(request) for request in played.asked[1:]] == [Ask, FindLeak, FindLeak, FindLeak]
    assert "Turn 2\n    assistant:\n        assistant 1\n    user:\n        user 1" in played.asked[1].message
    taught = [(x.tokens, x.advantages, x.guide_prompt.help, x.guide_prompt.start.tokens) for x in played.trained]
    assert taught == [((0,), (0,), "a", ()), ((2,), (0,), "b", (0, 1)), ((6,), (0,), "d", (0, 1, 2, 3, 4, 5))]
    assert not any(one.trained_under.hinted for one in played.trained)

    loss = hintrl.load_config("base:hint_sd").loss
    assert (loss.teacher, loss.teacher_rate, loss.divergence_top_k) == ("average", 0.001, 100)
    student, teacher = np.log([[0.5, 0.3, 0.15, 0.05], [0.2, 0.25, 0.45, 0.1]])
    assert float(rl.divergence(student, teacher, kind=loss.divergence, top_k=2)) == pytest.approx(0.3105, abs=1e-4)
    assert (parse_corrections("Add first.", 1), parse_corrections("Add first.", 2)) == ({0: "Add first."}, {})


@pytest.mark.parametrize(
    "method, keys, message",
    [("mfc", {"step_pattern": "("}, "not a regular expression"), ("prefix_rl", {"least_share": 0.9}, "at most method")],
)
def test_options_that_cannot_work_are_refused_at_the_start(tmp_path, method, keys, message):
    with pytest.raises(HintRLError, match=message):
        hintrl.train(f"demo:{method}", tmp_path, {f"method.{name}": value for name, value in keys.items()})


def test_the_long_habits_problems_are_distinct_and_its_steps_share_no_operator():
    trained, tested = long_habit.train_rows(), long_habit.eval_rows()
    assert (len(trained), len({row["question"] for row in trained + tested})) == (128, 328)
    assert len(set("".join(long_habit.OPERATORS_BY_STEP))) == 12
    row = trained[0]
    assert row["hint"] == row["solution"][:12]
    assert long_habit.teacher(f"{row['question']} a1 {row['solution'][:9]}") == row["solution"][:12]
    assert long_habit.teacher(f"{row['question']} {row['solution'][:-1]}") == row["solution"][:20]


def test_the_quest_is_won_only_by_every_door_and_its_signs_depend_on_the_doors_taken():
    def played(seed, wrong_at=None):
        game = quest.Quest()
        signs = ["a"]
        game.reset("a", seed)
        while signs[-1]:
            signs.append(game.respond("x" if len(signs) == wrong_at else quest.DOORS[signs[-1]]))
        return game.get_reward(), tuple(signs)

    assert [played(0, wrong_at)[0] for wrong_at in (None, 1, 2, 3, 4, 5)] == [True] + [False] * 5
    assert len({played(seed)[1] for seed in range(20)}) > 15
    assert played(0)[1] != played(0, 1)[1]


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    file = tmp_path_factory.mktemp("manual") / "my_method.py"
    file.write_text("\n\n".join(blocks(ROOT / "docs/own_method.md", "python")))
    return file


def assert_resumes_exactly(config, folder, keys):
    rows = hintrl.train(config, folder / "whole", keys).metrics
    hintrl.train(config, folder / "parts", {**keys, "steps": 1})
    hintrl.train(config, folder / "parts", keys)
    assert_same_run(folder / "whole", folder / "parts")
    return rows, read_rows(folder / "whole/transcripts/000002.jsonl")[0]


def by_parity(completions):
    return [sum(str(text).encode()) % 7 / 7 for text in completions]


def test_the_manuals_hint_in_mid_rollout_trains_and_resumes_exactly(demo_model, manual, tmp_path):
    keys = {**SMALL, "steps": 2, "eval.every_steps": 1, "reward.function": by_parity, "reward.correct_at": 2}
    rows, record = assert_resumes_exactly(f"demo:{manual}:hint_at_doubt", tmp_path, keys)
    assert rows[2]["groups/collapsed"] == 4
    assert rows[1]["tokens/trained"] + rows[2]["tokens/trained"] > 0
    first, retry = record["events"]
    kept = "".join(first["rollouts"][0]["by_token"]["texts"][: retry.get("branch", {"tokens": 0})["tokens"]])
    assert all(one["text"].startswith(kept) for one in retry["rollouts"])
    assert retry["prompt"].endswith(f"={kept}[{retry['hint']}]" if kept else f"[{retry['hint']}]=")


def test_the_manuals_hint_at_a_turn_is_followed_and_resumes_exactly(quest_model, manual, tmp_path):
    keys = {
        **SMALL,
        "steps": 2,
        "eval.every_steps": 1,
        "reward.function": by_parity,
        "reward.correct_by": "environment",
    }
    rows, record = assert_resumes_exactly(f"demo_quest:{manual}:hint_at_last_turn", tmp_path, keys)
    assert (rows[2]["branches/replayed"], rows[2]["branches/dropped"]) == (32, 0)
    retry = record["events"][1]
    assert retry["branch"]["turns"] == 4
    assert sum(one["episode"]["messages"][-1]["content"] == retry["hint"] for one in retry["rollouts"]) >= 6
    assert retry["rollouts"][0]["by_token"]["tracks"]["advantage"]


def test_hint_sd_teaches_the_wrong_turns_of_the_quest(quest_model, tmp_path):
    rows = hintrl.train("demo_quest:hint_sd", tmp_path, {**SMALL, "steps": 1}).metrics
    assert 0 < rows[1]["tokens/taught"] <= 3 * 2 * 32
    record = read_rows(tmp_path / "transcripts/000001.jsonl")[0]
    for one in record["events"][0]["rollouts"]:
        signs = [record["question"], *(x["content"] for x in one["episode"]["messages"][1::2])]
        doors = [x["content"] for x in one["episode"]["messages"][::2]]
        wrong = [turn for turn in range(5) if doors[turn] != quest.DOORS[signs[turn]]]
        divergences = one["by_token"]["tracks"]["divergence"]
        assert [turn for turn in range(5) if divergences[4 * turn] is not None] == wrong[:3]


@pytest.mark.long
def test_hint_sd_learns_the_quest(quest_model, optimised, tmp_path):
    keys = {"mesh.fsdp": 1, "seed": LEARNING_SEED, "steps": 70, "eval.every_steps": 0}
    assert hintrl.train("demo_quest:hint_sd", tmp_path, keys).accuracy > LEARNT
