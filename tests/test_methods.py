"""Each method's branches, against scripted replies."""

from dataclasses import replace

from hintrl import Sample
from hintrl.methods.grpo import grpo
from hintrl.methods.hint import hint, reroll
from tests.helpers import BARE, PROBLEM, play

NONE, SOME, ALL = [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]


def test_grpo_never_samples_again():
    assert play(grpo, [NONE]).asked == [Sample(BARE)]


def test_hint_leaves_a_group_with_a_success_alone():
    for outcomes in (SOME, ALL):
        assert [r.correct for r in play(hint, [outcomes]).trained] == outcomes


def test_hint_replaces_a_collapsed_group_and_trains_it_under_the_bare_question():
    for second in (SOME, NONE):
        run = play(hint, [NONE, second])
        assert [r.correct for r in run.trained] == second
        assert {(r.sampled_under, r.trained_under) for r in run.trained} == {(BARE.with_hint("6 7"), BARE)}


def test_a_problem_without_a_hint_keeps_its_first_group():
    assert play(hint, [NONE], problem=replace(PROBLEM, hints=())).groups[0].collapsed


def test_reroll_is_hint_without_the_text():
    run = play(reroll, [NONE, SOME])
    assert run.asked[1] == Sample(BARE.with_hint("")) and run.groups[0].hinted
    assert {r.trained_under for r in run.trained} == {BARE}
