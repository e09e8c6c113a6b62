"""Routes are replayed, from the pass that gave each row its old log-probs."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

import hintrl
from hintrl import Group, Problem, Prompt
from hintrl.sampling.jobs import Job
from hintrl.training.update import update_and_scores
from tests.helpers import (
    assert_same_run,
    gradient,
    long_except,
    make_batches,
    make_sampler,
    make_state,
    rollout,
    write_rows,
)
from tests.model.test_recurrence import Reference
from tests.models import QWEN3_5_MOE, QWEN3_MOE, save_reference_model
from tests.rollouts import tasks

pytestmark = pytest.mark.slow

KEYS = {"mesh.fsdp": 1, "prompt.max_tokens": 64, "prompt.instruction": "", "rollout.max_new_tokens": 24}
KEYS |= {"optim.updates_per_batch": 1}
KEYS |= {"rollout.slots": 8, "optim.buffer_tokens": 256, "rollout.group_size": 4, "rollout.problems_per_step": 2}
PROBLEMS = [Problem(str(n), f"What is {n} + 3?", str(n + 3), hints=("Add them.",)) for n in range(6)]


def near_ties(model):
    """The routers read eight numbers that are the same for all tokens, and in which their rows' weights cancel.

    So all experts tie but for rounding, and a pass that rounds otherwise may choose others.
    """
    import torch

    constant = torch.linspace(1, 2, 8)
    for name, weight in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            weight.data[:, :8] = constant
        elif name.endswith(("o_proj.weight", "down_proj")):
            weight.data[..., :8, :] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            weight.data[:8] = 1
        elif name.endswith("mlp.gate.weight"):
            weight.data[:, 8:] = 0
            weight.data[:, :8] -= torch.outer(weight.data[:, :8] @ constant, constant) / (constant @ constant)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    keys = {**QWEN3_MOE, "num_experts": 32, "num_experts_per_tok": 2, "mlp_only_layers": [], "norm_topk_prob": True}
    return save_reference_model(tmp_path_factory.mktemp("tied"), "Qwen3Moe", edit=near_ties, **keys)


def log_ratio(model, state, groups):
    """The state, the mean absolute log-ratio of the first update's bare and hinted rows, and its metrics."""
    (batch,) = model.batches(state, groups, learning_rate=0.0)
    state, metrics, table = update_and_scores(state, batch)
    gaps = np.abs(np.asarray(table.log_probs) - batch.groups.old_log_probs_GT)
    masks = (batch.groups.mask_GT & (batch.groups.hinted_G == is_hinted)[..., None] for is_hinted in (False, True))
    return state, np.array([gaps[mask].mean() for mask in masks]), metrics


def with_advantages(group):
    return group.with_rollouts(rollout.with_reward(n % 2) for n, rollout in enumerate(group.rollouts))


@pytest.mark.long
def test_in_bfloat16_replay_makes_the_first_log_ratio_five_times_smaller_for_bare_and_hinted_rows(tied, optimised):
    gaps = {}
    for replays in (False, True):
        keys = {"model.path": tied, "model.dtype": "bfloat16", "loss.replay_routes": replays}
        model, state = hintrl.load_model("base", {**KEYS, **keys, "rollout.max_new_tokens": 96})
        groups = model.sample(state, [Prompt(problem, hint) for problem in PROBLEMS for hint in (None, "Add them.")])
        groups = [with_advantages(group.trained_under(group.rollouts[0].sampled_under.bare)) for group in groups]
        state, gaps[replays], metrics = log_ratio(model, state, groups)
    assert 0.02 < float(metrics["experts/changed_routes"]) < 0.5
    assert (gaps[False] > 5 * gaps[True]).all()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(save_reference_model(tmp_path_factory.mktemp("experts"), "Qwen3Moe", **QWEN3_MOE))


def their_routes(reference, tokens):
    import torch

    logits = reference.theirs(torch.tensor([tokens]), output_router_logits=True).router_logits
    return np.concatenate([layer.topk(3).indices for layer in logits], axis=-1)


@pytest.mark.parametrize("fsdp, tensor", long_except([(1, 1), (2, 4)], (1, 1)))
def test_a_completion_has_the_routes_of_all_its_text_however_its_pages_came_about(reference, fsdp, tensor):
    """Prompts are shared and found again, rows are set aside, and the last job branches from the first's text."""
    model, params = reference.ours(fsdp, tensor)
    sampler = make_sampler(model.for_decoding(), params, slots=4, pages=16)
    sampler.keeps_routes = True
    bare = list(range(3, 17))
    jobs = [Job(bare[:length], 3, 16, 1.0, seed=length) for length in (1, 5, 13, 14)]
    jobs += [Job([*bare[:9], 20, 21, 22, *bare[9:]], 12, 16, 1.0, 1, bare), Job(bare, 1, 16, 1.0, 0, is_turn=True)]
    found = sampler.generate(jobs)
    jobs.append(Job([*bare, *found[-1][0].tokens, 5], 2, 4, 1.0, 0, bare))
    for job, completions in zip(jobs, found + sampler.generate(jobs[-1:]), strict=True):
        for completion in completions:
            assert completion.routes.dtype == np.uint8
            expected = their_routes(reference, [*job.prompt, *completion.tokens[:-1]])
            np.testing.assert_array_equal(completion.routes, expected)
    assert sampler.tally.values()["sampler/set_aside"] > 0


def test_text_that_is_prefilled_again_keeps_its_routes_until_the_weights_change(reference):
    model, params = reference.ours()
    sampler = make_sampler(model.for_decoding(), params, slots=4, pages=16)
    sampler.keeps_routes = True
    ((first,),) = sampler.generate([Job([3, 4, 5], 1, 6, 1.0, 0, is_turn=True)])
    others = (first.routes + 1) % 8
    next_turn = Job([3, 4, 5, *first.tokens, 9, 9], 1, 3, 1.0, 0, after=first.bookmark._replace(routes=others))
    sampler.free_pool()
    ((second,),) = sampler.generate([next_turn])
    np.testing.assert_array_equal(second.routes[: len(others)], others)
    with replaying(reference, second.routes):
        expected = reference.log_probs(next_turn.prompt, second.tokens).detach()
    np.testing.assert_allclose(second.log_probs, expected, atol=1e-3)

    sampler.use(params, step=1)
    np.testing.assert_array_equal(sampler.generate([next_turn])[0][0].routes[: len(others)], first.routes)


@contextlib.contextmanager
def replaying(reference, routes):
    """Has transformers take those experts, with the weights that its router gives them. The last token takes any."""
    import torch

    def hook_for(chosen):
        ids = torch.tensor(np.concatenate([chosen, chosen[-1:]]), dtype=torch.long)
        return lambda _, __, found: (found[0], found[0].softmax(-1).gather(-1, ids), ids)

    routers = [module for name, module in reference.theirs.named_modules() if name.endswith("mlp.gate")]
    with contextlib.ExitStack() as hooks:
        for router, chosen in zip(routers, np.split(routes, len(routers), axis=1), strict=True):
            hooks.enter_context(router.register_forward_hook(hook_for(chosen)))
        yield


def test_rows_of_one_prompt_keep_their_own_routes_and_the_router_gets_its_gradient(reference):
    model, params = reference.ours()
    prompt, responses = (3, 4, 5, 1), [(7, 8, 9, 2), (6, 2)]
    routes = [(their_routes(reference, [*prompt, *tokens[:-1]]) + n + 1) % 8 for n, tokens in enumerate(responses)]
    reference.theirs.zero_grad()
    rollouts = []
    for tokens, own in zip(responses, routes, strict=True):
        with replaying(reference, own):
            log_probs = reference.log_probs(prompt, tokens)
        (-log_probs.sum() / 6).backward()
        one = rollout(1, tokens=tokens, log_probs=log_probs.tolist()).with_advantages(1)
        rollouts.append(replace(one, routes=own.astype(np.uint8)))

    found, metrics = gradient(model, params, [Group(rollouts)], aggregation="token")
    assert metrics["policy/sampler_gap"] < 1e-4
    assert metrics["experts/changed_routes"] == 1
    expected = reference.theirs.model.layers[0].mlp.gate.weight.grad
    np.testing.assert_allclose(found["layer_router"][0], expected, atol=1e-3 * expected.abs().max().item())


def test_routes_from_under_another_prompt_or_other_weights_are_never_replayed(reference):
    model, params = reference.ours()
    bare = rollout(1, tokens=(7, 8, 2)).with_advantages(1)
    unlikely = np.tile(np.arange(3, dtype=np.uint8), (7, 2))
    hinted = replace(bare, sampled_under=bare.sampled_under.with_hint("6"), routes=unlikely)
    stale = replace(bare, routes=unlikely[:6], weight_steps=(0, 0, 0))
    scored = their_routes(reference, [3, 4, 5, 1, 7, 8])

    def given(one, **loss):
        (batch,) = make_batches(make_state(model, params, **loss), [Group([one])], step=1)
        routing = batch.passes[0].inputs.routing
        return np.roll(routing.given_BTR[routing.is_given_BT], 3, axis=0).tolist()  # a buffer has its prompts last

    assert given(replace(stale, weight_steps=(1, 1, 1))) == unlikely[:6].tolist()
    assert given(hinted) == given(stale) == given(bare) == scored.tolist()
    assert given(hinted, hinted_old_log_probs="sampler") == given(stale.as_supervised()) == []


def by_chance(completion_ids):
    return [sum(ids) % 5 == 0 for ids in completion_ids]


def keys_of_a_run(folder, family, fields):
    rows = [{"question": p.question, "answer": p.answer, "hint": p.hints[0], "solution": "So " * 5} for p in PROBLEMS]
    keys = {"model.path": save_reference_model(folder / "model", family, **fields), "model.dtype": "float32"}
    keys |= {"data.train": write_rows(folder / "rows.jsonl", rows), "reward.function": f"{__name__}:by_chance"}
    return {**KEYS, **keys, "steps": 3, "rollout.problems_per_step": 4, "optim.learning_rate": 1e-3}


RUNS = {
    "retries": ("Qwen3Moe", QWEN3_MOE, "hint_joined", {}),
    "look-ahead": ("Qwen3_5Moe", QWEN3_5_MOE, "hint", {"rollout.look_ahead": 1}),
    "distillation with LoRA": (
        "Qwen3Moe",
        QWEN3_MOE,
        "hint_distil",
        {"lora.rank": 2, "mesh.fsdp": 2, "mesh.tensor": 2},
    ),
    "Muon": ("Qwen3Moe", QWEN3_MOE, "grpo", {"optim.function": "optax.contrib:muon", "loss.kl_weight": 0.1}),
}


@pytest.mark.parametrize("case", long_except(list(RUNS), "retries"))
def test_a_run_logs_its_routes_and_resumes_exactly(case, tmp_path):
    family, fields, method, keys = RUNS[case]
    keys = {**keys_of_a_run(tmp_path, family, fields), **keys, "checkpoint.every_steps": 1}

    def fail(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    # Under look-ahead, a resume samples the rows in flight again, so it equals only another resume.
    for name in ("first", "second") if case == "look-ahead" else ("second",):
        with pytest.raises(KeyboardInterrupt):
            hintrl.train(f"base:{method}", tmp_path / name, keys, on_step=fail)
    for name in ("first", "second"):
        for row in hintrl.train(f"base:{method}", tmp_path / name, keys).metrics[1:]:
            assert row["experts/changed_routes"] < 0.01
            assert 1 < row["experts/peak_load"] <= 8 / 3
            assert row["optim/weight_change"] > 0
    assert_same_run(tmp_path / "first", tmp_path / "second")


def test_episodes_their_turns_and_their_branches_replay_the_samplers_routes(tmp_path, monkeypatch):
    folder = tasks.talker(tmp_path, family="Qwen3Moe", **QWEN3_MOE)
    model, state = tasks.load(folder, trainable=True, task__tools=[tasks.add], task__concurrency=0)
    (group,) = model.sample(state, [tasks.PROBLEM], count=16, seed=0)
    episode = next(one for one in group.rollouts if one.episode.turns >= 3)
    (branches,) = model.sample(state, [Prompt(tasks.PROBLEM).branch(episode, turns=1)], count=2, seed=1)
    rollouts = [one.with_advantages(1) for one in (episode, episode.turn(0), episode.turn(1), *branches.rollouts)]
    monkeypatch.delattr("hintrl.training.scoring.score_buffers")  # none is scored again
    _, gap, metrics = log_ratio(model, state, [Group(rollouts)])
    assert (gap < 1e-4).all()
    assert metrics["experts/changed_routes"].count > 2 * len(episode.tokens)
    assert float(metrics["experts/changed_routes"]) < 0.01
