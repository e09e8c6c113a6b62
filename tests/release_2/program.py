"""A user's program, written against release 2. It uses every name in that release's docs/library.md. Never edit it."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import optax

import hintrl
from hintrl import Ask, Context, FindLeak, Grade, Group, HintRLError, Outcome, Problem, Prompt, Rollout, Sample, rl
from hintrl.configs import demo

SMALL = {
    "steps": 2,
    "mesh.fsdp": 1,
    "rollout.problems_per_step": 12,
    "rollout.slots": 8,
    "optim.buffer_tokens": 32,
    "data.eval_limit": 8,
}


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3)


def pure_functions():
    assert rl.is_collapsed([[False, False], [True, False]], counted_PG=True, cut_off_PG=False).tolist() == [True, False]
    assert not rl.is_collapsed([[False]], cut_off_PG=[[True]], spare_cut_off=True)[0]
    close(rl.group_advantages([1.0, 0.0], valid_G=True, divide_by_std=False), [0.5, -0.5])
    close(rl.clipped_loss([[2.0], [5.0]], [1.0, -1.0], low=0.2, high=0.28, dual=3.0), [[-1.28], [3.0]])
    close(rl.cispo_loss([[-1.0]], [[2.0]], [1.0], high=0.2), [[1.2]])
    close(rl.divergence([0.0, 0.0], [0.0, math.log(3)], kind="forward", mix=0.5, top_k=0, entry_cap=0.0), 0.1308)
    close(rl.shaped_loss([[math.log(0.1)]], [1.0], gamma=0.1), [[-0.5]])
    close(rl.sequence_log_ratio([[1.0, 3.0]], [[True, True]]), [[2.0, 2.0]])
    close(rl.kl_estimate([[0.0]], [[1.0]], mask_GT=True), [[math.e - 2]])
    affinity = rl.measure_affinity([[0.0], [0.0]], [1.0, -1.0], mask_GT=True, epsilon=0.2)
    assert isinstance(affinity, rl.Affinity)
    close([affinity.eur, affinity.uc, affinity.affinity], [1, 0, 1])
    close(rl.aapo_gate([[0.0], [5.0]], [1.0, -1.0], mask_GT=True, epsilon=0.2, power=2.0), 0.25)


@hintrl.loss(zero_without_advantage=False, rowwise=True, weight=0.5)
def weighted(group: rl.LossInputs):
    loss_GT, metrics = rl.builtin_loss(group.replace(advantages_GT=group.advantages_GT))
    return loss_GT * group.options.weight, {**metrics, "tag": group.data["tag"]}


@hintrl.method(needs=["hints", "teacher"], bonus=0.25, loss={"clip_high": 0.28})
def everything(problem: Problem, context: Context):
    assert problem.id and problem.question and problem.solution and problem.levels and problem.tiers
    assert problem.columns["answer"] == problem.answer and problem in context.problems
    assert 1 <= context.step <= context.total_steps and context.max_new_tokens == 12 and context.drops_leaks
    bare = Prompt(problem, hint=None, prefix="")
    hinted = bare.with_hint(context.rng.choice(problem.hints))
    assert hinted.hinted and hinted.bare == bare and bare.with_prefix("a").hinted and context.fits(hinted)

    first, retry = yield [Sample(bare), Sample(hinted, count=context.group_size - 2, label="stored")]
    assert isinstance(first, Group) and retry.hinted and not first.hinted
    assert first.collapsed == (first.accuracy == 0) and first.mixed == (0 < first.accuracy < 1)
    shape = {"keys": (), "choices": (), "shorten": False}
    draft = yield Ask(f"draft {problem.answer}\n", temperature=0.5, max_tokens=12, policy=False, label="draft", **shape)
    context.log("leaked", bool((yield FindLeak(draft))))
    context.memory["visits"] = context.memory.get("visits", 0) + 1

    supplied: Rollout = yield Grade(bare, problem.answer)
    assert supplied.correct and supplied.outcome is Outcome.CORRECT and supplied.feedback == ""
    assert supplied.text == problem.answer and supplied.tokens and supplied.log_probs is None
    sampled = retry.trained_under(bare).taught_under(hinted).rollouts
    assert sampled[0].sampled_under == hinted and sampled[0].trained_under == bare
    rollouts = [
        sampled[0].with_advantages(0.5),
        sampled[1].taught_under(hinted),
        *sampled[2:],
        supplied.with_reward(supplied.reward + context.options.bonus).as_off_policy(),
        supplied.as_supervised(),
    ]
    return [retry.with_rollouts(rollout.with_data(tag=2.0) for rollout in rollouts)]


def own_method():
    keys = {**SMALL, "loss.function": weighted, "loss.options.weight": 0.75, "loss.teacher": "initial"}
    rows = []
    run = hintrl.train("demo", "run", overrides=keys, on_step=rows.append, method=everything)
    assert run.step == 2 and rows[2]["optim/grad_norm"] > 0 and "method/leaked" in rows[2]
    close(rows[2]["loss/tag"], 2)
    assert {Outcome.WRONG, Outcome.NO_ANSWER, Outcome.CUT_OFF, Outcome.TIMED_OUT, Outcome.CHECKER_ERROR} < set(Outcome)


def momentum(learning_rate):
    return optax.sgd(learning_rate, momentum=0.9)


def own_loop():
    config = hintrl.load_config("demo", overrides={**SMALL, "lora.rank": 2, "optim.function": momentum}, method="hint")
    model, state = hintrl.load_model(config, overrides=None, trainable=True)
    assert isinstance(model, hintrl.Model) and isinstance(state, hintrl.TrainState) and model.step == 0
    assert set(state.params) < set(state.weights) and jax.tree.leaves(state.optimizer_state)
    problems = hintrl.read_data(model.config.data.train)[:4]
    prompts = [Prompt(problem, hint=problem.hints[0]) for problem in problems]
    groups = model.sample(state, prompts, count=7, temperature=1.0, max_new_tokens=12, seed=0)
    rollout = groups[0].rollouts[0]
    close(model.score(state, [(prompts[0], rollout)])[0], rollout.log_probs)
    assert "".join(model.decode(rollout.tokens)).startswith(rollout.text)

    answers = model.grade([(problem, problem.answer) for problem in problems])
    groups = [group.with_rollouts([*group.rollouts, answer]) for group, answer in zip(groups, answers, strict=True)]
    for batch in model.batches(state, groups, step=1, learning_rate=1e-2):
        state, metrics = hintrl.update(state, batch)
    assert float(metrics["optim/grad_norm"]) > 0
    saved = model.save(state, workdir="own", step=1)
    assert hintrl.load_model(f"{saved}@1", trainable=False)[0].step == 1
    adapter = hintrl.export(saved, out="adapter", dtype="float32", adapter=True)
    assert (adapter / "adapter_config.json").exists()


def hint_writer(message):
    return "Look each letter up in the table."


def commands():
    assert demo.get_config("grpo").optim.buffer_tokens == 0
    assert "eval_rows" in str(hintrl.evaluate("run", ["hintrl.demo.cipher:eval_rows"], "run/eval", limit=4))
    assert hintrl.grade([{"answer": "1/2", "completion": "\\boxed{0.5}"}])[0]["correct"]
    Path("rows.jsonl").write_text(json.dumps({"question": "What is 20 + 22?", "answer": 42}) + "\n")
    assert hintrl.write_hints("rows.jsonl", "hinted.jsonl", hint_writer).written == 1
    probe = hintrl.probe("demo:hint", SMALL, limit=12)
    plan = hintrl.plan("colab:hint", "v5e-1", {"rollout.problems_per_step": 128}, price=1.2, like=probe)
    assert plan.fits and plan.duration.cost[0] > 0
    assert not hintrl.sweep("demo", "sweep", methods=["grpo"], seeds=[0], overrides={**SMALL, "steps": 1}).failed
    assert "grpo" in str(hintrl.report(["run", "sweep"], "report.html", figures="none"))
    try:
        hintrl.load_config("demo", {"stepz": 1})
    except HintRLError as error:
        assert "steps" in str(error)
    else:
        raise AssertionError("there is no such key")


if __name__ == "__main__":
    pure_functions()
    own_method()
    own_loop()
    commands()
    print("The program ran.")
