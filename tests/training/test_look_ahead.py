import os
import random
import signal
import time

import pytest

import hintrl
from hintrl import Prompt, Sample
from hintrl.demo import cipher
from hintrl.workdir.checkpoints import read_progress
from tests.helpers import SHORT_RUN, assert_same_run, read_rows, write_rows

pytestmark = pytest.mark.usefixtures("demo_model")
# Chunks are short, so that a step ends while rows of the next are half written.
KEYS = {**SHORT_RUN, "steps": 5, "rollout.look_ahead": 1, "rollout.chunk_tokens": 4, "transcripts.problems": 99}
KEYS |= {"data.eval_limit": 8, "eval.every_steps": 2, "reward.wait_tokens": 8}


def problems_by_step(workdir):
    return [sorted(row["id"] for row in read_rows(path)) for path in sorted(workdir.glob("transcripts/*.jsonl"))]


def stop_after_two(row):
    if row["step"] == 2:
        os.kill(os.getpid(), signal.SIGTERM)


def watched(problem, context):
    group = yield Sample(Prompt(problem, problem.hints[0]), 3)
    for rollout in group.rollouts:
        steps = rollout.weight_steps
        assert len(steps) == len(rollout.tokens)
        assert sorted(steps) == list(steps)
        assert set(steps) <= {context.step - 2, context.step - 1}
    context.log("spans_an_update", any(len(set(rollout.weight_steps)) > 1 for rollout in group.rollouts))
    return [] if int(problem.id) % 4 == 0 else [group]


def test_each_problem_is_trained_in_its_own_step_and_evaluation_does_not_disturb_that(tmp_path):
    keys = {**KEYS, "rollout.group_size": 2, "rollout.problems_per_step": 3, "loss.entropy_weight": 0.1}
    run = hintrl.train("demo:grpo", tmp_path / "ahead", keys)
    staleness = [row["policy/staleness"] for row in run.metrics[1:]]
    assert staleness[0] == 0 < max(staleness) <= 1
    plain = hintrl.train("demo:grpo", tmp_path / "plain", {**keys, "rollout.look_ahead": 0})
    assert problems_by_step(run.workdir) == problems_by_step(plain.workdir)
    assert not any(row["policy/staleness"] for row in plain.metrics[1:])
    seldom = hintrl.train("demo:grpo", tmp_path / "seldom", {**keys, "eval.every_steps": 0})
    assert [row["loss"] for row in seldom.metrics] == [row["loss"] for row in run.metrics]


def test_a_stop_loses_and_repeats_no_problem_even_where_some_are_replaced(tmp_path):
    keys = {**KEYS, "rollout.max_rounds": 3, "data.train": write_rows(tmp_path / "rows.jsonl", cipher.train_rows())}
    config = f"demo:{__name__}:watched"
    whole = hintrl.train(config, tmp_path / "whole", keys)
    assert any(row["method/spans_an_update"] for row in whole.metrics[1:])
    for name in ("broken", "again"):
        assert hintrl.train(config, tmp_path / name, keys, stop_after_two).step == 2
        resumed = hintrl.train(config, tmp_path / name, keys)
    assert problems_by_step(resumed.workdir) == problems_by_step(whole.workdir)
    assert resumed.metrics[3]["policy/staleness"] == 0
    drawn = [name for step in problems_by_step(whole.workdir) for name in step]
    assert len(drawn) == len(set(drawn)) > 5 * 12
    assert_same_run(tmp_path / "broken", tmp_path / "again")


@pytest.mark.parametrize("look_ahead", [0, 1])
def test_random_delays_of_a_reward_function_change_no_weight(tmp_path, look_ahead):
    keys = {**KEYS, "steps": 3, "rollout.look_ahead": look_ahead, "rollout.problems_per_step": 6}
    for name, longest in (("prompt", 0), ("delayed", 0.12)):
        delays = random.Random(0)

        def reward(completions, delays=delays, longest=longest):
            time.sleep(longest * delays.random())
            return [sum(text.encode()) % 5 == 0 for text in completions]

        run = hintrl.train("demo:hint", tmp_path / name, {**keys, "reward.function": reward})
    assert all(row["optim/grad_norm"] > 0 for row in run.metrics[1:])
    assert_same_run(tmp_path / "prompt", tmp_path / "delayed")


def counts_visits(problem, context):
    before = context.memory.get("visits", 0)
    group = yield Sample(Prompt(problem), 2)
    context.memory["visits"] = before + 1
    return [] if problem.id == "1" else [group]


@pytest.mark.parametrize(
    "keys",
    [
        {"rollout.problems_per_step": 4},
        {"rollout.problems_per_step": 8, "rollout.look_ahead": 0},
        {"rollout.problems_per_step": 2, "rollout.max_rounds": 3},
    ],
    ids=["in two steps at once", "twice in a step", "as a replacement"],
)
def test_no_write_to_a_problems_memory_is_lost(tmp_path, keys):
    rows = write_rows(tmp_path / "rows.jsonl", cipher.train_rows()[:4])
    run = hintrl.train(f"demo:{__name__}:counts_visits", tmp_path / "run", {**KEYS, **keys, "data.train": rows})
    memory = read_progress(run.workdir / "checkpoints", run.step).memory
    assert sum(one["visits"] for one in memory.values()) == run.totals["groups/problems"]
