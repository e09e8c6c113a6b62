"""A user's reward function, as people write them for TRL."""

import asyncio
import os
import signal
import time

import pytest

import hintrl
from hintrl import HintRLError, Problem
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings
from hintrl.records import Response
from hintrl.support import deadline
from hintrl.support.plugins import Passed
from hintrl.workdir.checkpoints import saved_steps
from tests.helpers import SHORT_RUN, read_rows

SMALL = {**SHORT_RUN, "steps": 1, "data.eval_limit": 2, "rollout.problems_per_step": 4}


def verdicts(function, groups=1, cut_off=False, **settings):
    with Grader(RewardSettings(function=Passed(function), **settings)) as grader:
        return [group[0] for group in grader.grade_all([(Problem("1", "?", "2"), [Response("2", cut_off)])] * groups)]


def verified(completions):
    from math_verify import parse, verify

    return [float(verify(parse("$1/2$"), parse(r"\boxed{0.5}"))) for _ in completions]


async def verified_later(completions):
    await asyncio.sleep(0)
    return verified(completions)


@pytest.mark.parametrize("reward", [verified, verified_later])
def test_math_verify_works_in_training(demo_model, tmp_path, reward):
    assert hintrl.train("demo:grpo", tmp_path, {**SMALL, "reward.function": reward}).metrics[1]["reward/unhinted"] == 1


def test_a_rollout_that_was_cut_off_keeps_its_reward_and_is_not_correct():
    (verdict,) = verdicts(lambda completions: [2], cut_off=True)
    assert (verdict.reward, verdict.correct) == (2, False)


def test_async_calls_share_a_semaphore_also_in_a_notebook():
    places, busy, most = asyncio.Semaphore(2), [], []

    async def judge(completions):
        async with places:
            busy.append(1)
            await asyncio.sleep(0.01)
            most.append(len(busy))
            busy.pop()
        return [1]

    async def in_a_cell():
        return verdicts(judge, 5)

    assert all(v.correct for v in verdicts(judge, 5) + verdicts(judge, 5) + asyncio.run(in_a_cell()))
    assert max(most) == 2


def sleeps(completions):
    try:
        time.sleep(1000)
    except Exception:
        return [0]


async def waits(completions):
    await asyncio.Event().wait()


@pytest.mark.parametrize("reward", [sleeps, waits])
def test_a_call_that_hangs_meets_its_deadline(reward):
    (verdict,) = verdicts(reward, function_seconds=0.1)
    assert verdict.outcome == "checker_error"
    assert "reward.function_seconds" in verdict.detail


def test_a_function_that_always_hangs_ends_the_run_with_its_line():
    with pytest.raises(HintRLError, match=r"3 times in a row.*time.sleep\(1000\)"):
        verdicts(sleeps, 10, function_seconds=0.1)


def test_a_stop_during_a_hang_saves_the_last_whole_step(demo_model, tmp_path, monkeypatch):
    monkeypatch.setattr(deadline, "GRACE_SECONDS", 0.1)
    rows = []

    def reward(completions):
        if len(rows) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000)
        return [0] * len(completions)

    run = hintrl.train("demo:grpo", tmp_path, {**SMALL, "steps": 9, "reward.function": reward}, rows.append)
    assert (run.stopped_by, saved_steps(tmp_path / "checkpoints")) == (signal.SIGTERM, [2])
    assert read_rows(tmp_path / "metrics.jsonl") == rows


async def cancelled(completions):
    raise asyncio.CancelledError


def endless_power(completions):
    return [9**9**9]


@pytest.mark.parametrize("name, detail", [("cancelled", "CancelledError"), ("endless_power", "did not return within")])
def test_a_reward_that_is_cancelled_or_holds_the_interpreters_lock_is_a_checker_error(name, detail):
    with Grader(RewardSettings(function=f"{__name__}:{name}", function_seconds=0.5)) as grader:
        ((verdict,),) = grader.grade_all([(Problem("1", "?", ""), [Response("")])])
    assert verdict.outcome == "checker_error"
    assert detail in verdict.detail
