"""Whole runs, in this process."""

import json
import os
import signal
from collections import Counter

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hintrl
from hintrl import HintRLError, Prompt, Sample
from hintrl.demo import cipher
from hintrl.model.decoder import Decoder
from hintrl.parallel import compiler_flags
from hintrl.parallel.layout import make_layout
from hintrl.planning import memory, run_spec
from hintrl.training import trainer
from hintrl.workdir.checkpoints import saved_steps
from hintrl.workdir.metrics import ALWAYS_LOGGED
from hintrl.workdir.models import open_model
from tests.helpers import (
    LEARNING_SEED,
    LEARNT,
    SHORT_RUN,
    assert_same_run,
    metrics_of,
    read_rows,
    weights_of,
    write_rows,
)
from tests.models import plain_logits, reference_logits, save_reference_model

pytestmark = pytest.mark.usefixtures("demo_model")


def train(method, workdir, **overrides):
    return hintrl.train(f"demo:{method}", workdir, {**SHORT_RUN, **overrides})


def test_hints_give_a_gradient_where_grpo_has_none(tmp_path):
    hinted = train("hint", tmp_path / "hint")
    control = train("grpo", tmp_path / "grpo")
    assert hinted.totals["groups/rescued"] > 0
    assert all(row["optim/grad_norm"] > 0 for row in hinted.metrics[1:])
    assert not any(row["optim/grad_norm"] for row in control.metrics[1:])
    assert all(np.isfinite(row[key]) for row in hinted.metrics for key in ALWAYS_LOGGED)
    assert f"0.000 -> {hinted.accuracy:.3f}" in str(hinted)


def train_until_learnt(method, workdir):
    """It trains for up to twice the recipe's steps."""
    keys = {"mesh.fsdp": 1, "seed": LEARNING_SEED, "eval.every_steps": 10}
    for steps in range(40, 601, 10):
        run = hintrl.train(f"demo:{method}", workdir, {**keys, "steps": steps})
        if run.accuracy >= LEARNT:
            break
    return run


@pytest.mark.parametrize("method", ["hint", "sage", "mentor"])
def test_hints_teach_the_demo(method, tmp_path, optimised):
    run = train_until_learnt(method, tmp_path)
    assert run.metrics[0]["eval/accuracy"] == 0
    assert run.accuracy >= LEARNT
    assert f"0.000 -> {run.accuracy:.3f}" in str(run)
    assert [row["step"] for row in run.metrics] == list(range(run.step + 1))
    assert all(np.isfinite(row[key]) for row in run.metrics for key in ALWAYS_LOGGED)
    kept = saved_steps(tmp_path / "checkpoints")
    assert {run.best_step, run.step} <= set(kept)
    assert len(set(kept) - {run.best_step}) <= 2


@pytest.mark.long
def test_grpo_does_not_learn_the_demo(tmp_path, optimised):
    assert hintrl.train("demo:grpo", tmp_path, {"mesh.fsdp": 1, "seed": LEARNING_SEED}).accuracy < LEARNT / 2


def test_the_demos_hints_never_reveal_an_answer_and_its_evaluation_is_held_out():
    rows = cipher.train_rows()
    assert all(len(set(row["question"]) - set(row["abstract_hint"])) == 1 for row in rows)
    assert not {row["question"] for row in rows} & {row["question"] for row in cipher.eval_rows()}


@pytest.mark.parametrize("method", ["hint", "hint_is"])
def test_affinity_falls_below_one_and_lambda_changes_the_run(tmp_path, method):
    gated = train(method, tmp_path / "gated")
    train(method, tmp_path / "plain", **{"loss.affinity_lambda": 0})
    assert all(0 < row["aapo/affinity"] < 0.99 for row in gated.metrics[1:])
    assert np.abs(weights_of(tmp_path / "gated")["head"] - weights_of(tmp_path / "plain")["head"]).max() > 1e-5


def test_a_constant_gate_is_warned_of(tmp_path, said):
    run = train("hint", tmp_path, **{"optim.updates_per_batch": 1})
    assert "gate is constant" in said.text
    assert run.metrics[1]["aapo/gate"] == pytest.approx(1, abs=1e-3)


def test_the_seed_fixes_the_run(tmp_path):
    for name, seed in zip("abc", (0, 0, 1), strict=True):
        train("hint", tmp_path / name, seed=seed)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert metrics_of(tmp_path / "a") != metrics_of(tmp_path / "c")


def test_the_transcript_shows_prompt_hint_rollouts_and_verdicts(tmp_path):
    train("hint", tmp_path, steps=1)
    record, text = (
        read_rows(tmp_path / "transcripts/000001.jsonl")[0],
        (tmp_path / "transcripts/000001.txt").read_text(),
    )
    bare, hinted = record["events"]
    assert record["rescued"]
    assert bare["prompt"] == f"<s>{record['question']}="
    assert hinted["prompt"] == f"<s>{record['question']}[{hinted['hint']}]="
    assert hinted["prompt"] in text
    assert f"correct, answer {record['answer']}" in text


def test_the_reference_model_survives_donation(tmp_path):
    run = train("hint", tmp_path, **{"loss.kl_weight": 0.1, "optim.updates_per_batch": 1})
    assert run.metrics[1]["policy/kl"] < 1e-8 < 1e-5 < run.metrics[3]["policy/kl"]


def test_every_evaluation_problem_is_scored_even_one_beyond_the_prompt_limit(tmp_path):
    rows = [*cipher.eval_rows()[:30], {"question": "abc" * 9, "answer": "a1"}]
    keys = {"data.eval": write_rows(tmp_path / "eval.jsonl", rows), "rollout.slots": 16}
    run = train("grpo", tmp_path / "run", steps=1, **keys)
    assert [row["eval/problems"] for row in run.metrics] == [31, 31]
    assert "nothing was learnt" in str(run)


def test_rollouts_that_are_all_cut_off_get_a_warning_and_can_be_spared_a_hint(tmp_path, said):
    for spare, collapsed in ((False, 12), (True, 0)):
        keys = {"rollout.max_new_tokens": 4, "rollout.spare_cut_off_groups": spare}
        assert train("hint", tmp_path / str(spare), steps=1, **keys).metrics[1]["groups/collapsed"] == collapsed
    assert "Raise rollout.max_new_tokens" in said.text


def test_the_warm_up_follows_overridden_steps(tmp_path):
    run = train("grpo", tmp_path, steps=8, **{"optim.warmup_fraction": 0.25})
    assert [row["optim/learning_rate"] for row in run.metrics[1:4]] == [1.5e-4, 3e-4, 3e-4]


def adafactor(learning_rate):
    return optax.adafactor(learning_rate, min_dim_size_to_factor=8)


@pytest.mark.parametrize("function", [f"{__name__}:adafactor", "optax:sgd"])
def test_another_optimiser_with_a_decay_resumes_exactly(tmp_path, function):
    keys = {"optim.function": function, "optim.decay": "linear", "eval.every_steps": 0, "checkpoint.keep_best": False}
    run = train("hint", tmp_path / "whole", **keys)
    assert [row["optim/learning_rate"] for row in run.metrics[1:]] == pytest.approx([3e-4, 2e-4, 1e-4])
    assert all(0.5 < row["update/real_share"] <= 1 for row in run.metrics[1:])

    def stop(row):
        return row["step"] == 2 and os.kill(os.getpid(), signal.SIGTERM)

    assert hintrl.train("demo:hint", tmp_path / "broken", {**SHORT_RUN, **keys}, stop).step == 2
    train("hint", tmp_path / "broken", **keys)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    with pytest.raises(HintRLError, match=r"optim\.beta2 has no effect unless optim.function is unset"):
        train("hint", tmp_path / "refused", **keys, **{"optim.beta2": 0.9})


def test_a_budget_of_hours_ends_the_run_and_counts_earlier_starts(tmp_path):
    for _ in range(2):
        run = train("grpo", tmp_path, max_hours=1e-9)
        assert run.step == 1
        assert "eval/accuracy" in run.metrics[1]
        assert "Budget spent" in str(run)


def test_a_run_keeps_the_size_of_its_pool(tmp_path, monkeypatch):
    def pages(steps, **keys):
        train("grpo", tmp_path, steps=steps, **keys)
        return json.loads((tmp_path / "config.json").read_text())["pool"]["pages"]

    first = pages(1)
    monkeypatch.setattr(memory, "pages_that_fit", lambda *_: 7)
    assert (pages(2), pages(2, **{"rollout.pool_tokens": 160}), pages(2)) == (first, 5, 7)
    assert first > 16


def test_a_run_keeps_the_type_that_it_chose_when_it_moves_to_another_cpu(tmp_path, monkeypatch):
    for steps, dtype in ((1, "float32"), (2, "bfloat16")):
        monkeypatch.setattr(run_spec, "fastest_dtype", lambda _, dtype=dtype: dtype)
        train("hint", tmp_path, steps=steps, **{"model.dtype": "auto"})
        assert json.loads((tmp_path / "config.json").read_text())["config"]["model.dtype"] == "float32"


def explodes_when_any_advantage(log_probs, old_log_probs, advantages, mask):
    return log_probs * jnp.where(advantages.any(), jnp.inf, 0)


def hints_from_step_three(problem, context):
    prompt = Prompt(problem, problem.hints[0] if context.step >= 3 else None)
    return [(yield Sample(prompt))]


def test_repeated_non_finite_gradients_stop_the_run_at_the_last_good_checkpoint(tmp_path):
    keys = {"loss.token_loss": f"{__name__}:explodes_when_any_advantage", "checkpoint.every_steps": 2}
    with pytest.raises(HintRLError, match=r"not finite in 4 updates.*checkpoints/2"):
        train(f"{__name__}:hints_from_step_three", tmp_path, steps=9, **keys)
    assert [row.get("optim/skipped_updates") for row in metrics_of(tmp_path)[1:]] == [0, 0, 2, 2]
    assert np.isfinite(weights_of(tmp_path)["embed"]).all()


def test_on_an_accelerator_a_first_gradient_that_is_not_finite_stops_the_run_and_names_the_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--overlap=true")
    monkeypatch.setattr(trainer, "flags_as_suspects", lambda _: compiler_flags.flags_as_suspects("tpu"))
    keys = {"loss.token_loss": f"{__name__}:explodes_when_any_advantage"}
    with pytest.raises(HintRLError, match=r"first update is not finite.*LIBTPU_INIT_ARGS is '--overlap=true'"):
        train("hint", tmp_path, **keys)
    assert len(metrics_of(tmp_path)) == 1


@hintrl.method(bonus=0.5)
def counts_visits(problem, context):
    context.memory["visits"] = context.memory.get("visits", 0) + 1
    context.log("visits", context.memory["visits"])
    group = yield Sample(Prompt(problem))
    return [group.with_rollouts(r.with_reward(context.options.bonus * context.rng.random()) for r in group.rollouts)]


def test_a_users_method_gets_its_options_memory_and_metrics(tmp_path):
    keys = {"data.train": write_rows(tmp_path / "rows.jsonl", cipher.train_rows()[:12]), "method.bonus": "8"}
    run = train(f"{__name__}:counts_visits", tmp_path / "run", **keys)
    assert [row["method/visits"] for row in run.metrics[1:]] == [1, 2, 3]
    assert 3 < run.metrics[1]["reward/trained"] < 5
    assert run.metrics[1]["reward/unhinted"] == 0


def test_each_epoch_holds_every_problem_once(tmp_path):
    keys = {"data.train": write_rows(tmp_path / "rows.jsonl", cipher.train_rows()[:9]), "transcripts.problems": 12}
    train("grpo", tmp_path / "run", **keys)
    seen = Counter(row["id"] for path in (tmp_path / "run/transcripts").glob("*.jsonl") for row in read_rows(path))
    assert list(seen.values()) == [4] * 9


@pytest.mark.parametrize(
    "method, family, config, mesh",
    [
        ("dr_grpo", "Qwen3", {"head_dim": 16, "shard_size": "30KB"}, {"mesh.fsdp": 2, "mesh.tensor": 2}),
        ("gspo", "Qwen2", {"tie_word_embeddings": True}, {"model.dtype": "bfloat16", "model.remat": True}),
    ],
)
def test_load_train_and_export_give_transformers_our_logits(tmp_path, method, family, config, mesh):
    start = save_reference_model(tmp_path / "start", family, max_position_embeddings=64, **config)
    keys = {
        "model.path": start,
        "prompt.max_tokens": 64,
        "loss.entropy_weight": 0.1,
        "optim.learning_rate": 1e-2,
        **mesh,
    }
    with pytest.raises(HintRLError, match=r"prompt.max_tokens \(64\) \+ rollout.max_new_tokens \(12\).*context of 64"):
        train(method, tmp_path / "run", **keys)
    train(method, tmp_path / "run", steps=1, **keys, **{"model.context": 256, "model.rope_theta": 77})

    out = hintrl.export(tmp_path / "run", tmp_path / "out")
    tokens, source = np.arange(40)[None], open_model(str(tmp_path / "run"))
    ours = plain_logits(Decoder(source.spec, make_layout(1), source.spec.vocab), weights_of(tmp_path / "run"), tokens)
    np.testing.assert_allclose(reference_logits(out, tokens), ours, atol=1e-3)
    assert np.abs(weights_of(out)["layer_down"] - weights_of(start)["layer_down"]).max() > 1e-3
    exported = json.loads((out / "config.json").read_text())
    assert (exported["max_position_embeddings"], exported["rope_parameters"]["rope_theta"]) == (256, 77)
    assert open_model(str(out)).settings["prompt.max_tokens"] == 64
    with pytest.raises(HintRLError, match="not an empty folder"):
        hintrl.export(tmp_path / "run", out)


def test_what_the_papers_plot(tmp_path):
    keys = {
        "rollout.temperature": 0.7,
        "loss.log_entropy": True,
        "optim.updates_per_batch": 1,
        "transcripts.problems": 12,
    }
    rows, solved = train("hint", tmp_path, steps=2, **keys).metrics, {}
    for step in (1, 2):
        records = read_rows(tmp_path / f"transcripts/{step:06}.jsonl")
        rates = [np.mean([x["reward"] for x in record["events"][-1]["rollouts"]]) for record in records]
        assert rows[step]["groups/gradient_chance"] == pytest.approx(np.mean([1 - p**8 - (1 - p) ** 8 for p in rates]))
        for record, rate in zip(records, rates, strict=True):
            solved[record["id"]] = solved.get(record["id"]) or rate > 0
        assert 0 < rows[step]["problems/never_solved"] == pytest.approx(1 - np.mean(list(solved.values()))) != 1
    # Under the bare question, all of a word's five digits are a guess. Under its hint, one is.
    assert rows[1]["trainer_entropy/hinted"] == pytest.approx(5 * np.log(10) / 11, rel=0.1)
    assert rows[1]["policy/entropy_hinted"] < rows[1]["trainer_entropy/hinted"] / 3
