"""Several reward functions, and functions that exit, hang or return too much."""

import sys
import time

import pytest

import hintrl
from hintrl import HintRLError
from hintrl.checks import check_config
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings, settings_from
from hintrl.records import Response
from tests.helpers import PROBLEM, SHORT_RUN, rollout


def length(completions):
    return [len(text) for text in completions]


def has_a(completions):
    return [1.0 if "a" in text else None for text in completions]


def exits(completions):
    sys.exit(0)


async def exits_later(completions):
    sys.exit(0)


def hangs_lazily(completions):
    return map(lambda text: time.sleep(60), completions)  # noqa: C417


def verdicts(function, *texts, **keys):
    config = hintrl.load_config("base", {"reward.function": function, **{f"reward.{k}": x for k, x in keys.items()}})
    check_config(config, required="")
    with Grader(settings_from(RewardSettings, config.reward)) as grader:
        return grader.grade_all([(PROBLEM, [Response(text) for text in texts])])[0]


@pytest.mark.parametrize("functions", [[length, has_a], f"{__name__}:length, {__name__}:has_a"])
def test_rewards_are_weighted_and_none_is_left_out(functions):
    with_a, without = verdicts(functions, "ab", "xyz", weights="0.5,2", correct_at=3)
    assert (with_a.reward, with_a.correct, with_a.scores) == (3, True, (("length", 2), ("has_a", 1)))
    assert (without.reward, without.correct, without.scores) == (1.5, False, (("length", 3),))


def test_two_lambdas_stay_apart():
    (verdict,) = verdicts([lambda completions: [1], lambda completions: [10]], "x")
    assert verdict.reward == 11
    assert len(dict(verdict.scores)) == 2


def test_weights_must_be_as_many_as_the_functions():
    with pytest.raises(HintRLError, match=r"1 weight\(s\), for 2"):
        verdicts([length, has_a], "x", weights=[1])


@pytest.mark.parametrize("function", [exits, exits_later, [length, exits]])
def test_an_exit_is_a_checker_error(function):
    (verdict,) = verdicts(function, "x")
    assert verdict.outcome == "checker_error"
    assert "SystemExit" in verdict.detail


def test_a_lazy_result_has_the_deadline_too():
    (verdict,) = verdicts(hangs_lazily, "x", function_seconds=0.1)
    assert "did not return within reward.function_seconds" in verdict.detail


@pytest.mark.parametrize("reward", [1e20, -1e308])
def test_a_reward_that_float32_cannot_square_is_refused_by_name(reward):
    with pytest.raises(HintRLError, match=r"Problem p got a reward of .*Scale the reward down"):
        rollout(1).with_reward(reward)


def test_the_largest_reward_still_has_an_advantage():
    assert hintrl.rl.group_advantages([1e15, -1e15] * 512)[0] == pytest.approx(1, rel=0.01)


def test_each_reward_is_logged_and_the_run_resumes(demo_model, tmp_path):
    keys = {**SHORT_RUN, "reward.function": [length, has_a], "reward.weights": [0.25, 0], "data.eval_limit": 8}
    keys["reward.correct_by"] = "has_a"
    hintrl.train("demo:grpo", tmp_path, {**keys, "steps": 1})
    row = hintrl.train("demo:grpo", tmp_path, {**keys, "steps": 2}).metrics[2]
    assert row["reward/unhinted"] == pytest.approx(0.25 * row["rewards/length"])
    assert len(list((tmp_path / "source").iterdir())) == 2
