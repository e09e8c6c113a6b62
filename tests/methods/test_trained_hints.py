"""`Write` and `Score`, and the methods hint_joined, oc_grpo and hatch, against the worked numbers."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from pytest import approx

import hintrl
from hintrl import Ending, Group, HintRLError, Prompt, Sample, Score, Write, rl
from hintrl.methods.ghpo import oc_grpo
from hintrl.methods.hatch import RECENT, hatch, hint_reward, hinted_weight
from hintrl.methods.hint import hint
from hintrl.methods.hint_joined import hint_joined
from hintrl.rl.inputs import loss_inputs
from hintrl.rl.objective import token_losses
from hintrl.rl.terms import Scores, empty_terms
from hintrl.support.run_state import RunState, merged
from hintrl.teaching.parsing import parse_tagged_hint
from tests.helpers import BARE, PROBLEM, SHORT_RUN, assert_same_run, loss_with, play, read_rows, rollout

NONE = [0] * 8
SMALL = {**SHORT_RUN, "steps": 2, "rollout.problems_per_step": 4, "data.eval_limit": 8, "checkpoint.keep_best": False}


def advantages(group):
    return np.asarray(rl.group_advantages([one.reward for one in group.rollouts]))


def test_a_hint_that_always_works_gives_hint_joined_an_advantage_and_hint_none():
    run = play(hint_joined, [NONE, "", [1] * 4], group_size=8)
    assert advantages(run.groups[0]) == approx([-0.935] * 4 + [0.935] * 4, abs=5e-4)
    assert [one.text for one in run.trained[:4]] == [f"attempt {n}" for n in range(4)]
    assert [one.sampled_under.hint for one in run.trained] == [None] * 4 + ["6 7"] * 4
    assert {one.trained_under for one in run.trained} == {BARE}
    assert not advantages(play(hint, [NONE, [1] * 8], group_size=8).groups[0]).any()
    assert hintrl.load_config("base:hint_joined").loss.affinity_lambda == 0


def test_hint_joined_keeps_the_larger_half_of_an_odd_group_and_never_rerolls_for_a_dropped_hint():
    assert [one.correct for one in play(hint_joined, [[0] * 5, "", [1, 1]], group_size=5).trained] == [0, 0, 0, 1, 1]
    dropped = play(hint_joined, [[0] * 4, "it states the answer"], drops_leaks=True)
    assert dropped.groups[0].collapsed
    assert dropped.metrics == {"hints/dropped": 1}


def test_oc_grpo_climbs_in_fifths_and_trains_under_the_bare_question():
    problem = replace(PROBLEM, solution="0123456789")
    run = play(oc_grpo, [[0] * 4] * 5 + [[0, 1, 1, 1]], problem)
    assert [request.prompt.hint for request in run.asked[1:]] == ["01", "0123", "012345", "01234567", "0123456789"]
    assert {one.trained_under for one in run.trained} == {Prompt(problem)}


def losses_of(function, old, sampler, hinted=True, new=None, data=None, gap=1.0):
    """Of one row of tokens with these probabilities and an advantage of 1."""
    settings = loss_with(function=function)
    terms = jax.tree.map(lambda x: x[0], empty_terms(1, 1, len(old), settings.data_names))
    terms = terms._replace(
        mask_GT=np.ones((1, len(old)), bool),
        advantages_GT=np.ones((1, len(old))),
        old_log_probs_GT=np.log([old]),
        sampler_log_probs_GT=np.log([sampler]),
        gap_weight_GT=np.full((1, len(old)), gap),
        hinted_G=np.array([hinted]),
        data=data or {},
    )
    scores = Scores(jnp.log(jnp.array([new or old])), jnp.zeros((1, len(old))))
    return np.asarray(token_losses(loss_inputs(settings, scores, terms))[0][0])


def test_oc_grpos_correction_lies_outside_the_ratio():
    function = "hintrl.rl.variants:oc_grpo"
    assert losses_of(function, [0.1, 0.6, 0.001], [0.5, 0.3, 0.5]) == approx([-0.2, -1, -0.01])
    assert losses_of(function, [0.1], [0.5], new=[0.15]) == approx([-0.2 * 1.2])  # the ratio alone is clipped
    assert losses_of(function, [0.1], [0.5], hinted=False) == approx([-1])
    # A stale token was sampled at 0.4, and has 0.5 under the old weights.
    assert losses_of(function, [0.1], [0.4], gap=1.25) == approx([-0.2 * 1.25])


def replies(*texts):
    def answer(request):
        return Group(tuple(rollout("no_answer", Prompt(PROBLEM, message=request.message), text) for text in texts))

    return answer


def lower_by(nats):
    return lambda request: tuple(x - nats for x in request.rollout.log_probs)


HINTS = replies("why <hint>a</hint>", "<hint>b</hint>", "<hint>c</hint>", "<hint>it is 7</hint>")
CHECKS = ["", "", "", "it states the answer"]
RETRIES = [[1] * 2 + [0] * 6, [1] * 4 + [0] * 4, [1] * 8]
WORKED = [NONE, HINTS, *CHECKS, *RETRIES, *[lower_by(0.15)] * 2, *[lower_by(0.45)] * 4]


def test_hatch_gives_its_writer_hills_rewards_and_trains_every_hinted_group_under_its_hint():
    run = play(hatch, WORKED, group_size=8, drops_leaks=True)
    *solved, written = run.groups
    assert [reply.reward for reply in written.rollouts] == approx([0.5458, 0.2214, 0, -0.2], abs=5e-5)
    assert advantages(written) == approx([1.264, 0.249, -0.444, -1.069], abs=1e-3)
    assert [{one.trained_under.hint for one in group.rollouts} for group in solved] == [{"a"}, {"b"}, {"c"}]
    assert (run.asked[1].count, run.asked[1].temperature) == (4, 0.3)
    assert PROBLEM.solution in run.asked[1].message
    assert {request.prompt for request in run.asked if isinstance(request, Score)} == {BARE}
    assert all(reply.advantages is None for reply in written.rollouts)
    assert hint_reward(0.5, 8, transfer=+1.0) == 1 - 2 * 0.5**8


def test_an_untrained_writer_has_the_same_rewards_and_no_advantage():
    written = play(hatch, WORKED, group_size=8, drops_leaks=True, train_writer=False).groups[-1]
    assert written.rollouts[0].reward == approx(0.5458, abs=5e-5)
    assert not any(any(reply.advantages) for reply in written.rollouts)


def test_replies_without_a_hint_get_the_penalty_and_no_rollouts():
    def cut_off(request):
        group = replies("no tags", "<hint></hint>", "<hint>open", "<hint>whole</hint> and on")(request)
        return group.with_rollouts([*group.rollouts[:3], replace(group.rollouts[3], ended_by=Ending.LENGTH)])

    first, written = play(hatch, [[0] * 4, cut_off]).groups
    assert first.collapsed
    assert [reply.reward for reply in written.rollouts] == [-0.2] * 4
    assert parse_tagged_hint("<think><hint>no</hint></think><hint>one</hint> or <hint> two\n</hint>.") == "two"


def test_the_hinted_groups_weight_anneals_with_the_recent_problems():
    assert [hinted_weight(n, m, 1) for n, m in ((1, 0), (1, 1), (1, 3))] == [1, 1 / 32, 1 / 1024]
    assert [hinted_weight(n, m, 32) for n, m in ((3, 1), (1, 1), (1, 3))] == [1, 1, 1 / 32]
    state = {RECENT: ["other", "other", "mixed", "mixed", "mixed"]}
    view = RunState(state)
    run = play(hatch, WORKED, group_size=8, drops_leaks=True, run_state=view, window=4)
    assert run.metrics["method/hinted_weight"] == 1 / 32
    assert merged(state, [view])[RECENT] == ["mixed", "mixed", "mixed", "collapsed"]
    data = {"weight": np.array([run.trained[0].data["weight"]])}
    assert losses_of("hintrl.rl.variants:hatch", [0.5] * 2, [0.5] * 2, data=data) == approx([-1 / 32] * 2)
    assert losses_of("hintrl.rl.variants:hatch", [0.5] * 2, [0.5] * 2, hinted=False, data=data) == approx([-1] * 2)


@pytest.mark.parametrize(
    "make", [lambda: Write("?", 0), lambda: Write("?", temperature=0), lambda: Write(BARE), lambda: Score(BARE, "text")]
)
def test_a_bad_request_is_refused_on_the_users_line(make):
    with pytest.raises(HintRLError):
        make()


def test_replies_and_scores_have_transformers_log_probs_and_replies_are_trained_at_their_temperature(
    demo_model, tmp_path
):
    seen = []

    def writes(problem, context):
        written = yield Write(f"?{problem.solution}", 3, temperature=3.0, max_new_tokens=30)
        hinted = yield Sample(Prompt(problem, problem.hints[0]), 2)
        reply = written.rollouts[0]
        scores = yield [Score(Prompt(problem), hinted.rollouts[0]), Score(reply.sampled_under, reply)]
        seen.append((problem, reply, hinted.rollouts[0], *scores))
        return [written.with_rollouts(one.with_reward(place) for place, one in enumerate(written.rollouts))]

    keys = {**SMALL, "steps": 1, "optim.updates_per_batch": 1, "optim.buffer_tokens": 64}
    row = hintrl.train("demo", tmp_path, keys, method=writes).metrics[1]
    reference = transformers.AutoModelForCausalLM.from_pretrained(demo_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_model)

    def expected(text, tokens, temperature):
        prompt = tokenizer.encode(f"<s>{text}=", add_special_tokens=False)
        logits = reference(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1] / temperature
        return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()

    for problem, reply, attempt, bare_scores, own_scores in seen:
        assert bare_scores == approx(expected(problem.question, attempt.tokens, 1), abs=1e-3)
        assert own_scores == approx(expected(f"?{problem.solution}", reply.tokens, 3), abs=1e-3)
        assert reply.log_probs == approx(own_scores, abs=1e-3)
    assert max(len(reply.tokens) for _, reply, *_ in seen) > 12  # the cap of a response
    assert row["policy/sampler_gap"] < 1e-4
    assert row["optim/grad_norm"] > 0
    assert (row["writer/replies"], row["writer/reward"]) == (12, 1)
    assert row["tokens/trained"] == approx(12 * row["writer/length"])
    assert row["tokens/sampled"] == approx(row["tokens/trained"] + 8 * row["response/length"])
    assert row["rollouts/returned"] == row["groups/rescued"] == 0
    record = read_rows(tmp_path / "transcripts/000001.jsonl")[0]
    assert [reply["reward"] for reply in record["events"][0]["rollouts"]] == [0, 1, 2]


def test_a_message_without_room_gets_an_empty_group_and_a_warning(demo_model, tmp_path, said):
    run = hintrl.train("demo:hatch", tmp_path, {**SMALL, "steps": 1, "teacher.max_prompt_tokens": 5})
    assert run.metrics[1]["writer/too_long"] == 4
    assert "4 Write request(s) got no replies" in said.text


def test_a_run_of_hatch_resumes_exactly(demo_model, tmp_path):
    keys = {**SMALL, "eval.every_steps": 2, "method.kappa": 0.5, "optim.buffer_tokens": 64}
    unbroken = hintrl.train("demo:hatch", tmp_path / "unbroken", {**keys, "steps": 4})
    assert all(row["tokens/scored"] and math.isfinite(row["writer/reward"]) for row in unbroken.metrics[1:])
    for steps in (2, 4):
        hintrl.train("demo:hatch", tmp_path / "resumed", {**keys, "steps": steps})
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.long
def test_hatch_looks_ahead_and_can_be_probed(demo_model, tmp_path):
    rows = hintrl.train("demo:hatch", tmp_path, {**SMALL, "steps": 3, "rollout.look_ahead": 1}).metrics[1:]
    assert all(row["tokens/scored"] and row["optim/grad_norm"] for row in rows)
    assert any(row["policy/staleness"] for row in rows)
    probe = hintrl.probe("demo:hatch", SMALL, limit=8)
    assert probe.counts["tokens/scored"]
    assert probe.rescued_by_hints > probe.rescued_by_reroll == 0
