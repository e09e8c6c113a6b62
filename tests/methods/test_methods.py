"""Each method's branches, against scripted replies."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hintrl import Ask, FindLeak, Group, Problem, Prompt, Sample
from hintrl.methods.bread import bread, prefixes
from hintrl.methods.controls import answer_hint, reroll, wrong_hint
from hintrl.methods.critique_grpo import critique_grpo
from hintrl.methods.dapo import dapo
from hintrl.methods.grpo import grpo
from hintrl.methods.hint import hint
from hintrl.methods.luffy import luffy
from hintrl.methods.mentor import NO_DIAGNOSIS, mentor
from hintrl.methods.questa import questa
from hintrl.methods.sage import sage, sage_light
from hintrl.methods.scaf_grpo import scaf_grpo
from hintrl.methods.srpo import srpo
from hintrl.teaching import wording
from hintrl.teaching.parsing import parse_levels, parse_plain_hint
from tests.helpers import BARE, PROBLEM, group_of, play, rollout

NONE, SOME, ALL = [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]
LEVELS = json.dumps({"level_1": "nudge", "level_2": "technique", "level_3": "skeleton"})


def prompts(run):
    """The hints that the trained rollouts were (sampled under, trained under)."""
    return {(r.sampled_under.hint, r.trained_under.hint) for r in run.trained}


def test_grpo_never_samples_again():
    assert play(grpo, [NONE]).asked == [Sample(BARE)]


@pytest.mark.parametrize("method", [hint, reroll, wrong_hint, answer_hint, sage, mentor, bread, scaf_grpo])
def test_a_group_with_a_success_is_left_alone(method):
    for outcomes in (SOME, ALL):
        run = play(method, [outcomes], step=50)
        assert [r.correct for r in run.trained] == outcomes
        assert prompts(run) == {(None, None)}


@pytest.mark.parametrize(
    "method, text",
    [(hint, "6 7"), (reroll, ""), (wrong_hint, "other"), (answer_hint, "first this, then that\nThe answer is 7.")],
)
def test_hint_and_its_controls_differ_in_the_text_alone(method, text):
    problems = [PROBLEM, Problem("q", "?", "1"), Problem("r", "??", "1", hints=("other",))]
    for second in (SOME, NONE):
        run = play(method, [NONE, *[""] * (method is not hint), second], problems=problems)  # "": the hint is no leak
        assert [r.correct for r in run.trained] == second
        assert prompts(run) == {(text, None)}
        assert run.groups[0].hinted


@pytest.mark.parametrize("method", [hint, wrong_hint, answer_hint, bread, scaf_grpo, luffy])
def test_a_problem_without_the_column_keeps_its_first_group(method):
    assert play(method, [NONE], problem=Problem("p", "?", "1"), step=50).groups[0].collapsed


def test_sage_climbs_until_a_level_succeeds_and_trains_under_it():
    run = play(sage, [NONE, LEVELS, NONE, SOME])
    assert run.asked[1].policy
    assert PROBLEM.solution in run.asked[1].message
    assert [request.prompt.hint for request in run.asked[2:]] == ["nudge", "technique"]
    assert prompts(run) == {("technique", "technique")}
    assert play(sage, [NONE, LEVELS, NONE, NONE, NONE]).groups[0].collapsed


def test_sage_asks_greedily_then_samples_then_gives_up():
    run = play(sage, [NONE, "no", "", '{"level_1": "only one"}'])
    assert [ask.temperature for ask in run.asked[1:]] == [0, 1, 1]
    assert prompts(run) == {(None, None)}
    assert [len(ask.keys) for ask in run.asked[1:]] == [0, 3, 3]
    assert run.metrics["method/usable_rate"] == 0
    assert play(sage, [NONE, "no", LEVELS, ALL]).metrics == {"method/parse_rate": 0.5, "method/usable_rate": 1}
    for options in ({"free_attempts": 3}, {"parser": "hintrl.demo.cipher_teacher:parse_levels"}):
        assert not any(ask.keys for ask in play(sage, [NONE, "", "", ""], **options).asked[1:])


def test_levels_that_are_all_dropped_are_not_usable():
    assert play(sage, [NONE, LEVELS, *[group_of(NONE)] * 3]).metrics["method/usable_rate"] == 0


def test_sages_ablations():
    assert prompts(play(sage, [NONE, LEVELS, NONE], fixed_level=2)) == {("technique", "technique")}
    assert prompts(play(sage, [NONE, LEVELS, SOME], train_under_hint=False)) == {("nudge", None)}
    light = play(sage_light, [LEVELS, SOME], memory={"accuracy": 0}, train_under_hint=False)
    assert prompts(light) == {("nudge", None)}


def test_sage_can_take_stored_levels():
    assert prompts(play(sage, [NONE, SOME], replace(PROBLEM, levels=("a", "b")), stored=True)) == {("a", "a")}


def test_latex_survives_the_parser():
    reply = r"""Sure: ```json {"level_1": "\frac{a}{b} \times \beta",
        "level_2": "x \neq \\sqrt{2}\nThen", "level_3": "\"\right\""}```"""
    assert parse_levels(reply) == [r"\frac{a}{b} \times \beta", "x \\neq \\sqrt{2}\nThen", r'"\right"']


@given(st.lists(st.text('ab\\{}"\n∑', min_size=1).map("x{}y".format), min_size=3, max_size=3))
def test_valid_json_parses_as_json(levels):
    assert parse_levels(json.dumps({f"level_{n}": text for n, text in enumerate(levels, 1)})) == levels


def test_sage_light_remembers_its_level_and_its_last_good_hints():
    memory = {}
    script = [
        ([NONE], None),
        ([LEVELS, NONE], "nudge"),
        (["?", "?", "?", NONE], "technique"),
        ([LEVELS, NONE], "skeleton"),
        ([LEVELS, SOME], "skeleton"),  # there is no higher level
        ([LEVELS, ALL], "skeleton"),  # 0.25 neither raises nor lowers
        ([LEVELS, ALL], "technique"),
        ([LEVELS, ALL], "nudge"),
        ([ALL], None),
        ([ALL], None),
    ]
    for replies, text in script:
        assert prompts(play(sage_light, replies, memory=memory)) == {(text, text)}
    assert prompts(play(sage_light, ["?"] * 3 + [NONE], memory={"accuracy": 0})) == {(None, None)}


SAFE = wording.SAFE_HINT
CAUSE = "It is 6 * 7 = 42.\n\n**Mistake:** cause"


@pytest.mark.parametrize(
    "replies, options, used",
    [
        ([CAUSE, "draft", "", "HIGH"], {}, "draft"),
        ([CAUSE, "draft", "", "LOW: vague", "better", "", "HIGH: apt"], {}, "better"),
        ([CAUSE, "draft", "it states the answer", "better", "", "HIGH"], {}, "better"),
        ([CAUSE, "word " * 200, "", "better", "", "HIGH"], {}, "better"),
        ([CAUSE, "a", "", "LOW", "b", "", "LOW", "c", "", "LOW"], {}, SAFE),
        ([""], {}, SAFE),
        ([CAUSE, ""], {}, SAFE),
        ([CAUSE, "draft", "", ""], {}, SAFE),
        ([CAUSE, "draft", "", "LOW", ""], {}, SAFE),
        ([CAUSE, 'Hint: "draft"', "", "LOW", "**Revised hint:** better", "", "HIGH"], {}, "better"),
        (["a solution that was cut off", "draft", "", "HIGH"], {}, "draft"),
        (["a solution that was cut off"], {"generation": False}, SAFE),
        (["cause", "", "HIGH"], {"generation": False, "diagnose_template": "Why? {failures}"}, "cause"),
        (["draft", "", "HIGH"], {"attribution": False}, "draft"),
        ([CAUSE, "", "HIGH"], {"generation": False}, "cause"),
        ([CAUSE, "draft"], {"judgment": False}, "draft"),
    ],
)
def test_mentors_branches(replies, options, used):
    run = play(mentor, [NONE, *replies, SOME], **options)
    assert prompts(run) == {(used, used)}
    assert run.metrics["method/fallback"] == (used == SAFE)


def test_mentor_passes_on_the_failures_the_diagnosis_and_the_reason():
    long = Group(tuple(rollout(0, text=f"start {i} {'x' * 50_000} end {i}") for i in range(4)), collapsed=True)
    run = play(mentor, [long, "Mistake: the cause", "a draft", "", "LOW: too vague", "better", "", "HIGH", SOME])
    diagnose, draft, check, judge, repair = run.asked[1:6]
    assert all(f"start {i}" in diagnose.message and f"end {i}" in draft.message for i in range(4))
    assert len(draft.message) < 16_000
    assert "the cause" in draft.message
    assert check == FindLeak("a draft")
    assert "a draft" in judge.message
    assert "too vague" in repair.message


@pytest.mark.parametrize("reply, diagnosis", [(CAUSE, "cause"), ("It is 6 * 7 = 42.", NO_DIAGNOSIS)])
def test_the_draft_never_sees_the_teachers_solution_and_starts_as_the_diagnosis_did(reply, diagnosis):
    run = play(mentor, [NONE, reply, "a draft", SOME], judgment=False)
    diagnose, draft = (request.message for request in run.asked[1:3])
    shared, _, rest = draft.partition("What went wrong: ")
    assert rest.startswith(f"{diagnosis}\n")
    assert "6 * 7" not in draft
    assert diagnose.startswith(shared)
    assert "attempt 3" in shared
    assert run.metrics["method/diagnosed"] == (reply == CAUSE)


@pytest.mark.parametrize(
    "reply, hint",
    [
        ("Hint: Add them.", "Add them."),
        ("**Hint**: Add them.", "Add them."),
        ("The hint for a student stuck on this problem is: Add them.", "Add them."),
        ('Here\'s a revised hint:\n\n"Add them."', "Add them."),
        ("Hint: ...", ""),
        ("Use the ratio as a hint: 3 to 4.", "Use the ratio as a hint: 3 to 4."),
        ('"Twice" means double, not "two more"', '"Twice" means double, not "two more"'),
    ],
)
def test_a_hint_loses_its_heading_and_nothing_else(reply, hint):
    assert parse_plain_hint(reply) == hint


def test_a_hints_writer_is_not_shown_calculator_marks():
    problem = replace(PROBLEM, solution="Half is 48/2 = $<<48/2=24>>24, and 1<<4>>2 is 4.")
    assert "48/2 = $24, and 1<<4>>2 is 4." in play(sage, [NONE, LEVELS, SOME], problem).asked[1].message


def test_dapo_drops_constant_groups_and_penalises_the_last_fifth():
    assert play(dapo, [NONE]).groups == play(dapo, [ALL]).groups == []
    group = Group(tuple(rollout(ok, tokens=[5] * n) for ok, n in ((1, 80), (1, 90), (0, 85), ("cut_off", 100))))
    assert [r.reward for r in play(dapo, [group]).trained] == [1, 0.5, -0.25, -1]


def test_luffy_adds_the_graded_reference():
    run = play(luffy, [[0, 0, 0], lambda request: rollout(1, text=request.text)])
    assert [(r.text, r.off_policy) for r in run.trained][2:] == [("attempt 2", False), (PROBLEM.solution, True)]
    assert prompts(run) == {(None, None)}
    assert not run.groups[0].collapsed


def test_bread_searches_for_a_mixed_group():
    problem = replace(PROBLEM, solution=" ".join(f"Step {n}." for n in range(1, 11)))
    run = play(bread, [NONE, NONE, ALL, SOME], problem)
    assert [request.prompt.prefix.count("Step") for request in run.asked] == [0, 5, 7, 6]
    assert {r.trained_under for r in run.trained} == {run.asked[-1].prompt}
    for hopeless in ([NONE] * 5, [NONE, ALL, ALL, ALL]):
        assert {r.trained_under for r in play(bread, hopeless, problem).trained} == {Prompt(problem)}


@given(st.text("ab .\n", max_size=80), st.integers(2, 12))
def test_prefixes_grow_and_never_give_the_whole_solution(solution, episodes):
    found = prefixes(solution, episodes)
    assert len(found) < episodes
    assert found == sorted(set(found), key=len)
    assert all(start and solution.strip().startswith(start) and start != solution.strip() for start in found)


def test_questa_gives_half_then_a_quarter_and_drops_constant_groups():
    problem = replace(PROBLEM, solution="<think>hm</think> a b c d e f g h")
    assert prompts(play(questa, [SOME], problem, step=5)) == {("a b c d", "a b c d")}
    assert prompts(play(questa, [SOME], problem, step=6)) == {("a b", "a b")}
    assert play(questa, [NONE]).groups == play(questa, [ALL]).groups == []


def test_scaf_grpo_replaces_one_failure_with_the_least_hinted_success():
    problem = replace(
        PROBLEM, tiers=(("knowledge", ("k1", "k2")), ("planning", ("p1", "p2", "p3")), ("solution", ("s",)))
    )
    assert play(scaf_grpo, [NONE], problem, step=15).groups[0].collapsed
    run = play(scaf_grpo, [NONE, [0], [0], [0], [1], [1]], problem, step=16)
    assert [(r.trained_under.hint, r.correct) for r in run.trained] == [(None, False)] * 3 + [("p1\np2", True)]
    assert prompts(play(scaf_grpo, [NONE] + [[0]] * 6, problem, step=16)) == {(None, None)}


def test_critique_grpo_trains_the_first_correct_refinement_under_the_question():
    run = play(critique_grpo, [[0, 1, 0], [0], [1], [1]])
    last = run.trained[-1]
    assert [r.off_policy for r in run.trained] == [False] * 3 + [True]
    assert last.trained_under == BARE
    assert "attempt 1" in last.sampled_under.hint
    assert "is right. The right answer is 7" in last.sampled_under.hint
    assert "7" not in play(critique_grpo, [[0, 0, 0], [0], [0], [0]], critique="verdict").asked[1].prompt.hint

    scored = [Group((rollout(0, text=str(x), reward=x),)) for x in (0.1, 0.4, 0.2)]
    run = play(critique_grpo, [[0, 0, 0], "a slip", "", "another", *scored], critique="teacher")
    assert isinstance(run.asked[1], Ask)
    assert "a slip" in run.asked[4].prompt.hint
    assert "is wrong" in run.asked[5].prompt.hint
    assert run.trained[-1].text == "0.4"


@pytest.mark.parametrize(
    "first, second, total, expected",
    [
        (0, 1, 20, 1 + 0.5 + 0.1),
        (1, 1, 25, 0.75 + 0.5 + 0.1 / math.e),
        (1, 0, 30, 0.25 + 0.5 + 0.1 * math.exp(-4)),
        (0, 0, 20, 0.5 + 0.1),
        ("no_answer", 1, 20, 1 + 0.1),
    ],
)
def test_srpos_rewards(first, second, total, expected):
    twice = rollout(second, text="one <reflection>hm</reflection> two", tokens=[5] * total)
    group = Group((twice, rollout(1, text="lone"), rollout(0, text="lone")))
    run = play(srpo, [group, rollout(first, tokens=[5] * 11), rollout(second)])
    assert [r.reward for r in run.trained] == pytest.approx([expected, 0.5, 0])
    assert [request.text for request in run.asked[1:]] == ["one ", " two"]
    assert not run.asked[0].prompt.hinted


def test_srpos_length_term_is_zero_without_a_first_attempt():
    group = Group((rollout(1, text="<reflection>hm</reflection> two"),))
    assert play(srpo, [group, rollout("no_answer", tokens=[2]), rollout(1)], wrong_right=3.0).trained[0].reward == 3
