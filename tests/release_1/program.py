"""A user's program, written against release 1. It uses every public name and all three loss hooks. Never edit it."""

import json
from pathlib import Path

import jax.numpy as jnp

import hintrl
from hintrl import Ask, Context, FindLeak, Grade, Group, HintRLError, Outcome, Problem, Prompt, Rollout, Sample, method
from hintrl.configs import base, demo

TEACHER = "hintrl.data.cipher_teacher:teacher"
SMALL = {
    "steps": 2,
    "mesh.fsdp": 1,
    "rollout.problems_per_step": 12,
    "rollout.slots": 8,
    "rollout.prefill_batch": 2,
    "optim.micro_batch_groups": 2,
    "optim.micro_batch_rows": 4,
    "optim.logit_chunk": 64,
    "data.eval_limit": 8,
}


@method(needs=["hints", "teacher"], bonus=0.25)
def tutored(problem: Problem, context: Context):
    bare = Prompt(problem)
    group: Group = yield Sample(bare)
    if group.collapsed:
        hint = yield Ask(f"draft {problem.answer}\n", label="draft")
        context.log("leaked", bool((yield FindLeak(hint))))
        group = yield Sample(bare.with_hint(hint), context.group_size - 1, "drafted")
    supplied: Rollout = yield Grade(bare, problem.answer)
    assert supplied.outcome is Outcome.CORRECT
    context.memory["seen"] = context.step
    rollouts = [*group.trained_under(bare).rollouts[:7], supplied.with_reward(1 + context.options.bonus)]
    return [group.with_rollouts(rollouts)]


def advantage(rewards_G, valid_G):
    return rewards_G - rewards_G.mean(where=valid_G)


def token_loss(log_probs_GT, old_log_probs_GT, advantages_G, mask_GT):
    return -jnp.exp(log_probs_GT - old_log_probs_GT) * advantages_G[:, None] * mask_GT


def gate(log_ratio_GT, advantages_G, mask_GT):
    return jnp.exp(-jnp.abs(log_ratio_GT).mean(where=mask_GT))


def hint_writer(message):
    return "Look each letter up in the table."


def main():
    assert base.get_config("grpo").optim.micro_batch_groups >= 1
    config = demo.get_config("__main__:tutored")
    config.optim.micro_batch_rows = 2
    config.rollout.slots = 16
    hooks = {f"loss.{name}": f"__main__:{name}" for name in ("advantage", "token_loss", "gate")}
    rows = []
    run = hintrl.train(config, "run", {**SMALL, **hooks, "loss.affinity_lambda": 1}, on_step=rows.append)
    assert (run.step, run.total_steps, run.stopped_by, run.metrics) == (2, 2, None, rows) and run.accuracy is not None
    assert 0 < rows[2]["aapo/gate"] < 1 and rows[2]["optim/grad_norm"] > 0 and "method/leaked" in rows[2]

    exported = hintrl.export(workdir="run@2", out="model", dtype="bfloat16")
    results = hintrl.evaluate(model=exported, tasks=["hintrl.data.cipher:eval_rows"], out="run/eval", limit=4)
    assert results.tasks and "eval_rows" in str(results)
    assert hintrl.grade([{"answer": "1/2", "completion": "\\boxed{0.5}"}], extract="boxed")[0]["correct"]

    Path("rows.jsonl").write_text(json.dumps({"question": "What is 20 + 22?", "answer": 42}) + "\n")
    assert hintrl.write_hints("rows.jsonl", "hinted.jsonl", teacher="__main__:hint_writer").written == 1
    assert hintrl.read_data("hinted.jsonl")[0].hints == ("Look each letter up in the table.",)

    probe = hintrl.probe(hintrl.load_config("demo:hint", SMALL), limit=12)
    assert probe.problems == 12 and probe.rescued_by_hints > probe.rescued_by_reroll
    sweep = hintrl.sweep("demo", "sweep", methods=["grpo"], seeds=[0], overrides={**SMALL, "steps": 1})
    assert not sweep.failed and sweep.report.out.exists()
    assert "grpo" in str(hintrl.report(["run", "sweep"], out="report.html", baseline="grpo"))
    try:
        hintrl.plan("qwen2_5_3b:hint", tpu="v5e-17", overrides={"rollout.slots": 8}, hlo="")
    except HintRLError as error:
        assert "v5e-17" in str(error)
    else:
        raise AssertionError("there is no such slice")
    print("The program ran.")


if __name__ == "__main__":
    main()
