"""Taught and supervised rows: the worked numbers of their sources, a plain pass, and whole runs."""

import math
import signal
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import hintrl
from hintrl import Group, HintRLError, rl
from hintrl.demo import cipher
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings
from hintrl.methods.ghpo import ghpo
from hintrl.methods.hint_distil import hint_distil
from hintrl.methods.hpt import hpt
from hintrl.methods.pope import pope
from hintrl.methods.reinforce_ada import reinforce_ada
from hintrl.methods.rft import rft
from hintrl.methods.sdpo import sdpo
from hintrl.methods.sft import sft
from hintrl.parallel.layout import make_layout
from hintrl.planning.run_spec import loss_spec
from hintrl.records import CodeTests, Outcome, Passage, Response, Verdict
from hintrl.rl import variants
from hintrl.rl.objective import group_loss
from hintrl.rl.terms import Scores
from hintrl.support.plugins import Passed
from hintrl.support.tally import Tally
from hintrl.training import batches
from hintrl.training.guide import Guide
from hintrl.training.packing import Packer, lay_out
from hintrl.training.policy import Policy
from hintrl.training.rows import Scored
from hintrl.training.scoring import read_buffers
from tests.helpers import (
    BARE,
    DESCENT,
    LEARNING_SEED,
    LEARNT,
    PROBLEM,
    SHORT_RUN,
    NumberPrompter,
    assert_same_run,
    assert_trees_close,
    group_of,
    learn,
    loss_with,
    make_state,
    play,
    rollout,
    weights_of,
    write_rows,
)
from tests.models import random_model

pytestmark = pytest.mark.slow

S0, T0 = np.log([0.5, 0.3, 0.15, 0.05]), np.log([0.2, 0.25, 0.45, 0.1])
NONE, SOME = [0, 0, 0, 0], [1, 0, 0, 0]
SMALL = {**SHORT_RUN, "rollout.problems_per_step": 4, "data.eval_limit": 4}


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"kind": "jensen_shannon", "top_k": 2}, 0.0768),
        ({"kind": "reverse", "top_k": 2}, 0.3105),
        ({"kind": "jensen_shannon"}, 0.0778),
        ({"kind": "forward"}, 0.3349),
        ({"kind": "forward", "entry_cap": 0.05}, -0.1288),
        ({"kind": "reverse"}, 0.3134),
    ],
)
def test_worked_divergences(keys, expected):
    assert rl.divergence(S0 + 3, T0, **keys) == approx(expected, abs=6e-5)


def loss_of(preset, rollouts, probabilities, teacher=None, **keys):
    """The loss of one group, and its slope in each log-prob, with the terms that the real batcher makes."""
    config = hintrl.load_config(f"base:{preset}", {f"loss.{key}": value for key, value in keys.items()})
    settings = loss_spec(config)
    batcher = batches.Batcher(Packer(1, 64, 16), NumberPrompter().tokens, 1, len(rollouts), 4)
    model = random_model()[0]
    rule = SimpleNamespace(
        loss=settings, replayed=None, policy=SimpleNamespace(model=model, guide=Guide(model, settings))
    )

    def as_sampled(pairs):
        return [Scored(np.array(rollouts[0].log_probs, np.float32)) for _ in pairs]

    (packing,) = batcher.packings(
        rule, [Group(rollouts)], 1, 0, batches._earned_advantages, as_sampled, as_sampled, Tally()
    )
    terms = jax.tree.map(lambda x: x[0], batches.terms_of(settings, packing, 0, True))

    def table(rows):
        return jnp.log(jnp.array([[*row, *[1] * (4 - len(row))] for row in rows]))

    def loss(log_probs):
        return group_loss(settings, Scores(log_probs, 0 * log_probs, 0 * log_probs, teacher and table(teacher)), terms)[
            0
        ]

    return jax.value_and_grad(loss)(table(probabilities))


def sampled(outcome, *probabilities):
    return rollout(outcome, tokens=[5] * len(probabilities), log_probs=np.log(probabilities))


def test_worked_supervised_losses():
    reference = sampled(1, 0.5, 0.25)
    assert loss_of("sft", play(sft, [reference]).trained, [[0.5, 0.25]])[0] == approx(1.0397, abs=1e-4)
    kept = play(rft, [Group((reference, sampled(0, 0.1), sampled(1, 0.8)))]).trained
    assert loss_of("rft", kept, [[0.5, 0.25], [0.8]])[0] == approx(0.7675, abs=1e-4)
    rows = [reference.as_supervised(), sampled(1, 0.3, 0.3, 0.3), sampled(0, 0.3, 0.3)]
    assert loss_of("hpt", rows, [[0.5, 0.25], [0.3] * 3, [0.3] * 2], entropy_weight=0)[0] == approx(0.9147, abs=1e-4)


@pytest.mark.parametrize("advantage, expected", [(1, [1.05, 0.9]), (-1, [-0.9545, -1.1])])
def test_worked_rlsd_advantages(advantage, expected):
    row = sampled(1, 0.5, 0.5).with_advantages(advantage).taught_under(BARE)
    _, slope = loss_of("rlsd", [row], [[0.5, 0.5]], teacher=[[0.55, 0.2]])
    assert (-2 * slope[0, :2]).tolist() == approx(expected, abs=1e-4)


@pytest.mark.parametrize("teacher, term, gate", [(0.3, 0.3583, 0.8836), (0.1, -0.0210, 0.0303)])
def test_worked_sdar_term(teacher, term, gate):
    value, slope = loss_of("sdar", [sampled(0, 0.2).taught_under(BARE)], [[0.2]], teacher=[[teacher]])
    assert (value / 0.01, slope[0, 0] / 0.01) == approx((term, -gate), abs=1e-4)


def test_worked_loss_options():
    _, slope = loss_of("distil", [sampled(0, 0.5).taught_under(BARE)], [[0.5]], teacher=[[0.2]], teacher_model="x")
    assert -slope[0, 0] == approx(-0.9163, abs=1e-4)
    value, slope = loss_of("cispo", [sampled(1, 0.4).with_advantages(1)], [[0.6]])
    assert (value, slope[0, 0]) == approx((0.6130, -1.2), abs=1e-4)
    value, slope = loss_of("grpo", [sampled(0, 0.1).with_advantages(-1)], [[0.5]], dual_clip=3)
    assert (value, slope[0, 0]) == approx((3, 0))
    assert variants.maxrl(jnp.array([1.0, 0, 0, 0]), jnp.ones(4, bool)).tolist() == approx([3, -1, -1, -1], abs=1e-4)


def test_pope_finds_the_shortest_prefix_once_and_trains_both_groups():
    problem, memory = replace(PROBLEM, solution=" ".join(map(str, range(100)))), {}
    run = play(
        pope, [NONE, NONE, NONE, [1, 1, 0, 0], SOME], problem, memory=memory, attempts=8, prefix_template="{prefix}"
    )
    assert memory == {"share": approx(0.1)}
    assert run.groups[1].rollouts[0].trained_under.hint.split()[-1] == "9"
    advantages = [rl.group_advantages([r.reward for r in group.rollouts])[:2].tolist() for group in run.groups]
    assert advantages == [[0, 0], approx([1.4997, -0.4999], abs=1e-4)]
    assert len(play(pope, [NONE, NONE], problem, memory=memory).groups) == 2
    assert len(play(pope, [NONE, SOME], problem, attempts=8).groups) == 1


def test_ghpo_stops_at_the_first_share_that_helps():
    run = play(ghpo, [NONE, NONE, SOME], replace(PROBLEM, solution="x" * 200))
    assert [len(request.prompt.hint or "") for request in run.asked] == [0, 50, 100]
    assert [(len(r.trained_under.hint), r.reward) for r in run.trained] == [(100, 1), *[(100, 0)] * 3]


def test_reinforce_ada_keeps_half_of_each_and_centres_on_all():
    run = play(reinforce_ada, [group_of([1] + [0] * 7), group_of([1, 1] + [0] * 6)])
    assert [r.advantages[0] for r in run.trained] == [0.8125] * 2 + [-0.1875] * 2
    assert len(play(reinforce_ada, [NONE, SOME], balanced=False).trained) == 4


def test_what_is_supervised_and_what_is_taught():
    assert [r.supervised for r in play(hpt, [NONE, rollout(1)]).trained] == [True]
    assert not any(r.supervised for r in play(hpt, [SOME]).trained)
    assert [(r.sampled_under.hinted, r.trained_under) for r in play(rft, [NONE, SOME], retry=True).trained] == [
        (True, BARE)
    ]
    assert {r.guide_prompt for r in play(hint_distil, [NONE, ""]).trained} == {BARE.with_hint("6 7")}
    assert {r.guide_prompt for r in play(hint_distil, [SOME]).trained} == {None}
    taught = play(sdpo, [SOME, "", "", ""], solution_template="{solution}").trained
    assert [r.guide_prompt and r.guide_prompt.hint for r in taught] == [None, *["attempt 0"] * 3]
    failed = replace(rollout(0), verdict=Verdict(Outcome.WRONG, feedback="f(2) is not 4"))
    assert "f(2) is not 4" in play(sdpo, [Group((failed, rollout(0))), ""]).trained[0].guide_prompt.hint


def test_a_failed_test_and_a_reward_functions_text_become_feedback():
    with Grader(RewardSettings()) as grader:
        asserted, compared = CodeTests("script", "assert f(2) == 4"), CodeTests("stdin", cases=(("2", "4"),))
        first, second = (
            grader.grade(replace(PROBLEM, tests=x), Response("f = abs\nprint(3)")) for x in (asserted, compared)
        )
    assert "assert f(2) == 4" in first.feedback
    assert second.feedback.endswith("Input: 2\nExpected: 4\nGot: 3")
    with Grader(RewardSettings(function=Passed(lambda completions: [(0.5, "Too long.")]))) as grader:
        ((verdict,),) = grader.grade_all([(PROBLEM, [Response("")])])
    assert (verdict.reward, verdict.feedback) == (0.5, "Too long.")


@pytest.mark.parametrize(
    "mesh, keys",
    [
        ((1, 1), {"kind": "forward"}),
        ((1, 1), {"kind": "reverse", "top_k": 5}),
        ((4, 2), {"kind": "jensen_shannon", "top_k": 5}),
    ],
)
def test_the_packed_divergence_and_its_gradient_equal_a_plain_pass(mesh, keys):
    (model, params), rng = random_model(*mesh, support=37), np.random.default_rng(0)
    second, theirs = random_model(*mesh, support=37, hidden_size=16, vocab_size=48)
    told = [BARE.with_hint("6 7 8 9 10"), BARE.with_hint("11"), None, BARE]
    rows = [rollout(0, tokens=rng.integers(3, 37, rng.integers(1, 12)).tolist()) for _ in range(8)]
    rows = [row.taught_under(prompt) if prompt else row for row, prompt in zip(rows, told * 2, strict=True)]
    loss = {"teacher": "model", "divergence": keys["kind"], "divergence_top_k": keys.get("top_k", 0)}
    state = make_state(model, params, 0.7, 8, **DESCENT, **loss, aggregation="token")
    policy = replace(state.rule.policy, guide=Guide(second, state.rule.loss))
    after, metrics = learn(
        replace(state, rule=replace(state.rule, policy=policy), guide=theirs), [Group(rows)], buffer=24
    )

    taught, tokens_of = [row for row in rows if row.guide_prompt], NumberPrompter().tokens

    def logits(decoder, weights, prompts):
        padded = np.array(
            [[*tokens_of(x), *row.tokens, *[0] * 32][:32] for x, row in zip(prompts, taught, strict=True)]
        )
        whole = decoder.clone(layout=make_layout(1)).apply({"params": weights}, padded, padded >= 0)[..., :37] / 0.7
        starts = [len(tokens_of(prompt)) - 1 for prompt in prompts]
        return jnp.concatenate([whole[n, starts[n] :][: len(row.tokens)] for n, row in enumerate(taught)])

    def plain(weights, theirs):
        pair = logits(model, weights, [BARE] * len(taught)), logits(second, theirs, [r.guide_prompt for r in taught])
        return rl.divergence(*pair, **keys).sum() / sum(len(row.tokens) for row in rows)

    value, gradient = jax.jit(jax.value_and_grad(plain))(*jax.device_get((params, theirs)))
    assert metrics["loss"] == approx(float(value), rel=1e-4)
    assert value > 0.1
    assert_trees_close(jax.tree.map(np.subtract, *jax.device_get((params, after.params))), gradient)


def test_the_divergence_never_holds_a_buffers_logits():
    model, params = random_model(vocab_size=152_000, hidden_size=8, num_hidden_layers=1, head_dim=2)
    policy = Policy(model, 1.0, 32, Guide(model, loss_with(teacher="initial")))
    (loads,) = Packer(1, 2048, 2048).pack([Passage((1,), (2,) * 2000, 0, (1, 3))])

    def loss(weights, teacher, buffers):
        return read_buffers(policy, weights, buffers, False, teacher)[0].divergence.sum()

    compiled = jax.jit(jax.grad(loss)).lower(params, params, lay_out(loads)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 152_000 * 4 / 4


def test_a_moving_teacher_follows_once_a_step_and_resumes_exactly(demo_model, tmp_path):
    keys = {**SMALL, "loss.teacher": "average", "loss.teacher_rate": 0.25}
    unbroken = hintrl.train("demo:hint_distil", tmp_path / "unbroken", keys)
    assert unbroken.metrics[1]["tokens/taught"] == unbroken.metrics[1]["tokens/sampled"]
    assert unbroken.metrics[1]["distil/divergence"] == approx(4 * math.log(10) / 11, rel=0.15)  # four digits are told
    hintrl.train(
        "demo:hint_distil",
        tmp_path / "resumed",
        keys,
        lambda row: row["step"] == 1 and signal.raise_signal(signal.SIGTERM),
    )
    first, initial = hintrl.load_model(tmp_path / "resumed")[1], weights_of(demo_model)
    assert_trees_close(first.guide, jax.tree.map(lambda a, b: 0.75 * a + 0.25 * b, initial, first.params), atol=1e-7)
    hintrl.train("demo:hint_distil", tmp_path / "resumed", keys)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    copy = Guide(None, loss_with(teacher="copy", teacher_every_steps=2))
    assert [copy.rate_after(step) for step in (1, 2, 3, 4)] == [0, 1, 0, 1]


def test_sft_learns_the_demo_and_its_workdir_starts_rl(demo_model, tmp_path):
    keys = {**SMALL, "steps": 60, "rollout.problems_per_step": 8, "optim.learning_rate": 1e-3, "seed": LEARNING_SEED}
    run = hintrl.train("demo:sft", tmp_path / "sft", keys)
    assert run.accuracy >= LEARNT
    assert not any(row["tokens/sampled"] for row in run.metrics)
    started_from_it = hintrl.train("demo:grpo", tmp_path / "rl", {**SMALL, "model.path": run.workdir})
    assert started_from_it.metrics[1]["reward/unhinted"] > 0.1


def test_a_leak_teaches_nothing_and_teaching_needs_a_teacher(demo_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{**row, "abstract_hint": row["answer"]} for row in cipher.train_rows()])
    row = hintrl.train("demo:hint_distil", tmp_path / "a", {**SMALL, "steps": 1, "data.train": rows}).metrics[1]
    assert (row["hints/dropped"], row["groups/trained"]) == (4, 0)
    for preset, message in (("hint_distil", r"Set loss\.teacher"), ("distil", "has no effect unless")):
        with pytest.raises(HintRLError, match=message):
            hintrl.train(f"demo:{preset}", tmp_path / preset, {**SMALL, "loss.teacher": "none"})
