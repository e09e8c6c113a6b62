"""The public parts and the loss hook, used as a researcher would: through `hintrl` and `hintrl.rl` alone."""

import math
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hintrl
from docs.examples import added_term, other_optimiser, token_advantages
from hintrl import Group, HintRLError, Prompt, Sample, cli, rl
from tests.helpers import (
    LEARNING_SEED,
    LEARNT,
    ROOT,
    SHORT_RUN,
    assert_trees_close,
    group_of,
    read_rows,
    rollout,
    weights_of,
)
from tests.models import reference_logits

SMALL = {**SHORT_RUN, "steps": 2, "data.eval_limit": 4}
PROBLEMS = hintrl.read_data("hintrl.demo.cipher:train_rows")[:6]
HINTED = [Prompt(problem, problem.hints[0]) for problem in PROBLEMS]

pytestmark = pytest.mark.usefixtures("demo_model")


def one_step(model, state, step=1):
    groups = model.sample(state, HINTED, seed=step)
    for batch in model.batches(
        state, [g.trained_under(Prompt(p)) for p, g in zip(PROBLEMS, groups, strict=True)], step
    ):
        state, metrics = hintrl.update(state, batch)
    return state, {name: float(value) for name, value in metrics.items()}


@pytest.mark.long
def test_the_own_loop_learns_the_demo_from_public_names_alone(monkeypatch, optimised):
    script = ROOT / "docs/examples/own_loop.py"
    text = script.read_text()
    assert text.count("\n") <= 80
    assert "hintrl.train" not in text
    assert set(re.findall(r"^(?:from|import) (\S+)", text, re.MULTILINE)) == {"hintrl"}
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    shorter = text.replace("ENOUGH = 0.98", f"ENOUGH = {1.2 * LEARNT}").replace('"seed": 0', f'"seed": {LEARNING_SEED}')
    done = subprocess.run([sys.executable, "-c", shorter], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.splitlines()[-1]) >= LEARNT / 2, done.stdout


def test_scores_equal_transformers_and_the_samplers_own(demo_model):
    import transformers

    demo = hintrl.load_config("demo")
    keys = ["prompt.instruction", "prompt.hint_after", "prompt.max_tokens", "rollout.max_new_tokens", "reward.grader"]
    model, state = hintrl.load_model(
        demo_model, {**SMALL, **{key: demo[key] for key in keys}, "model.dtype": "float32"}
    )
    ((sampled,),) = (group.rollouts for group in model.sample(state, HINTED[:1], count=1))
    by_rollout, by_ids, by_text = model.score(state, [(HINTED[0], x) for x in (sampled, sampled.tokens, sampled.text)])
    np.testing.assert_allclose(by_rollout, sampled.log_probs, atol=1e-4)
    np.testing.assert_allclose([*by_ids, *by_text], [*by_rollout, *by_rollout[:-1]], atol=1e-4)
    chat = [{"role": "user", "content": f"{PROBLEMS[0].question}[{PROBLEMS[0].hints[0]}]"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_model)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    theirs = jax.nn.log_softmax(reference_logits(demo_model, [[*prompt, *sampled.tokens]])[0, len(prompt) - 1 : -1])
    np.testing.assert_allclose(by_rollout, theirs[np.arange(len(theirs)), np.array(sampled.tokens)], atol=1e-3)
    assert "".join(model.decode(sampled.tokens)).startswith(sampled.text)
    assert [r.correct for r in model.grade([(PROBLEMS[0], PROBLEMS[0].answer), (PROBLEMS[0], "a1")])] == [True, False]


def test_a_loop_saves_resumes_and_exports(tmp_path):
    model, first = hintrl.load_model("demo:hint", SMALL)
    assert model.sample(first, HINTED) != model.sample(first, HINTED)
    assert model.sample(first, []) == []
    state, _ = one_step(model, first)
    with pytest.raises(HintRLError, match="Use the state that it returned"):
        model.sample(first, HINTED)
    model.save(state, tmp_path / "run", 1)
    again, restored = hintrl.load_model(tmp_path / "run")
    assert (again.step, again.config.method_name) == (1, "hint")
    unbroken, resumed = (one_step(*pair, step=2)[0] for pair in ((model, state), (again, restored)))
    jax.tree.map(np.testing.assert_array_equal, unbroken.params, resumed.params)

    exported = hintrl.export(again.save(resumed, tmp_path / "run", 2), tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, weights_of(exported), jax.device_get(resumed.params))
    with pytest.raises(HintRLError, match="must be above 2"):
        model.save(unbroken, tmp_path / "run", 2)
    stranger, fresh = hintrl.load_model("demo:hint", SMALL)
    with pytest.raises(HintRLError, match="holds another run"):
        stranger.save(fresh, tmp_path / "run", 3)
    reader, weights = hintrl.load_model(f"{tmp_path}/run@2", trainable=False)
    pairs = [(PROBLEMS[0], PROBLEMS[0].answer)]
    np.testing.assert_allclose(reader.score(weights, pairs), again.score(resumed, pairs), atol=1e-5)
    with pytest.raises(HintRLError, match="trainable=False"):
        reader.batches(weights, [])


def test_rollouts_from_another_temperature_start_at_a_ratio_of_one():
    model, state = hintrl.load_model("demo:hint", SMALL)
    groups = model.sample(state, HINTED, temperature=2.0)
    groups = [g.with_rollouts(r.with_reward(n) for n, r in enumerate(g.rollouts)) for g in groups]
    assert float(hintrl.update(state, model.batches(state, groups)[0])[1]["aapo/affinity"]) == pytest.approx(
        1, abs=1e-4
    )


@hintrl.loss(scale=1.0)
def showing(group):
    seen = {
        "log_probs": group.log_probs_GT,
        "old": group.old_log_probs_GT,
        "sampler": group.sampler_log_probs_GT,
        "reference": group.reference_log_probs_GT,
        "entropy": group.entropy_GT,
        "tokens": group.tokens_GT,
        "marks": group.data["marks"] * group.options.scale,
        "hinted": group.hinted_G,
        "supplied": group.supplied_G,
        "step": group.step,
    }
    return -group.log_probs_GT * group.advantages_GT, seen


def test_a_loss_is_given_what_the_rollouts_hold():
    keys = {**SMALL, "loss.function": showing, "loss.options.scale": 3, "optim.updates_per_batch": 1}
    model, state = hintrl.load_model("demo:hint", keys)
    bare = Prompt(PROBLEMS[0])
    (group,), (supplied,) = model.sample(state, HINTED[:1], count=3), model.grade([(bare, PROBLEMS[0].answer)])
    sampled = group.trained_under(bare).rollouts
    rollouts = [*(r.with_data(marks=range(len(r.tokens))) for r in sampled), supplied]
    scores = np.concatenate(model.score(state, [(bare, r) for r in rollouts]))
    state, metrics = hintrl.update(state, model.batches(state, [Group(rollouts)], step=7)[0])
    expected = {
        **dict.fromkeys(["log_probs", "old", "reference"], scores.mean()),
        "sampler": sum(sum(r.log_probs) for r in sampled) / len(scores),
        "tokens": np.mean([token for r in rollouts for token in r.tokens]),
        "marks": 3 * sum(sum(range(len(r.tokens))) for r in sampled) / len(scores),
        **{"hinted": 3 / 4, "supplied": 1 / 4, "step": 7},
    }
    assert {name: float(metrics[f"loss/{name}"]) for name in expected} == pytest.approx(expected, abs=1e-4)
    assert 0.5 < float(metrics["loss/entropy"]) < math.log(10)
    assert "policy/clipped_share" not in metrics
    with pytest.raises(HintRLError, match=r"reads data\['marks'\], but a rollout has mark"):
        model.batches(state, [Group([supplied.with_data(mark=1)])])


def rewritten(group):
    gate = rl.aapo_gate(group.log_ratio_GT, group.advantages_G, group.mask_GT)
    return jnp.where(group.hinted_G.any(), gate, 1) * rl.clipped_loss(group.ratio_GT, group.advantages_G)


def test_a_loss_that_rewrites_the_built_in_one_trains_the_same_and_loads_no_reference():
    keys = {**SMALL, "optim.epsilon": 1e-3}
    (ours, _), (built_in, metrics) = (
        one_step(*hintrl.load_model("demo:hint", {**keys, "loss.function": f})) for f in (rewritten, "")
    )
    assert 0 < metrics["aapo/gate"] < 1
    assert not ours.initial
    assert_trees_close(ours.params, built_in.params, atol=1e-6)


def test_the_example_sweeps_a_losss_option_and_logs_its_metric(tmp_path):
    added_term.main(tmp_path, SMALL)
    without, with_bonus = (read_rows(run / "metrics.jsonl")[1] for run in sorted(tmp_path.glob("hint-loss.options*")))
    assert without["loss"] - with_bonus["loss"] == pytest.approx(0.1 * without["loss/hinted_entropy"], rel=0.1)


def test_the_example_of_token_advantages_learns_from_collapsed_groups(tmp_path):
    token_advantages.main(tmp_path, SMALL)
    row = read_rows(tmp_path / "metrics.jsonl")[1]
    assert row["groups/collapsed"] == row["groups/trained"] == 12
    assert row["optim/grad_norm"] > 0
    assert hintrl.load_model(tmp_path)[0].config.loss.aggregation == "token"


def test_the_example_of_another_optimiser_follows_the_cosine(tmp_path):
    other_optimiser.main(tmp_path, {**SMALL, "steps": 3})
    rates = [row["optim/learning_rate"] for row in read_rows(tmp_path / "metrics.jsonl")[1:]]
    assert rates == pytest.approx([1e-4, 0.75e-4, 0.25e-4])
    assert (tmp_path / "checkpoints/3/optimizer").exists()


def test_closures_serve_as_method_reward_and_teacher_and_resume(tmp_path):
    calls = []

    def teacher(message):
        calls.append(message)
        return "a1"

    @hintrl.method(needs=["teacher"], loss={"clip_high": 0.3})
    def asking(problem, context):
        return [(yield Sample(Prompt(problem, (yield hintrl.Ask(problem.question)))))]

    config = hintrl.load_config("demo", {**SMALL, "teacher.model": teacher}, method=asking)
    config.reward.function = lambda completions: [n % 2 for n in range(len(completions))]
    assert config.loss.clip_high == 0.3
    assert hintrl.load_config("demo", {"loss.clip_high": 0.1}, asking).loss.clip_high == 0.1
    hintrl.train(config, tmp_path, {"steps": 1})
    run = hintrl.train(config, tmp_path)
    assert len(calls) == 24
    assert [row["reward/trained"] for row in run.metrics[1:]] == [0.5, 0.5]


MISTAKES = """import hintrl
from hintrl import Prompt, Sample

def divides(problem, context):
    group = yield Sample(Prompt(problem))
    return [group][1 // 0]

def no_prompt(problem, context):
    return [(yield Sample(problem))]

def endless(problem, context):
    while True:
        yield []

def misspelt(group):
    return group.logprobs

def branches(group):
    return group.log_probs_GT if group.step > 3 else -group.log_probs_GT

def summed(group):
    return group.log_probs_GT.sum(), {}

def reward(completions):
    return [float(text) for text in completions]

@hintrl.method(loss={"clip_hihg": 0.3})
def declares(problem, context):
    yield []
"""


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("demo:mine.py:divides", r"The method failed: ZeroDivisionError.* \(at mine.py, line 6: return \[group\]"),
        ("demo:mine.py:no_prompt", "Sample takes a Prompt, not Problem.*mine.py, line 9"),
        ("demo:mine.py:endless", "mine.py, line 13, made more than 512 requests"),
        ("demo:mine.py:declares", r"no config key loss.clip_hihg. Did you mean loss.clip_high\?"),
        ("demo --config.loss.function=mine.py:misspelt", "The loss failed: AttributeError.*mine.py, line 16"),
        ("demo --config.loss.function=mine.py:branches", "The loss failed: Tracer.*mine.py, line 19"),
        ("demo --config.loss.function=mine.py:summed", r"loss.function \(summed\) returned one scalar"),
        ("demo --config.loss.function=mine.py:summed --config.loss.options.beta=1", "This loss declares no options"),
        ("demo --config.reward.function=mine.py:reward", "ValueError.*mine.py, line 25"),
        ("demo --config.zzzzzz=1", r"no config key zzzzzz. The nearest are [\w.]+, [\w.]+, [\w.]+$"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_users_own(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MISTAKES)
    keys = [f"--config.{key}={value}" for key, value in SMALL.items()]
    assert cli.main(["train", "--workdir=run", *f"--config={arguments}".split(), *keys]) == 1
    err = capsys.readouterr().err
    assert re.search(message, err.splitlines()[-1])
    assert "Traceback" not in err


def test_collapse_follows_a_groups_rollouts():
    mixed = group_of([1, 0, 0])
    assert mixed.with_rollouts(mixed.rollouts[1:]).collapsed
    assert not Group(mixed.rollouts).collapsed
    assert not mixed.with_rollouts([]).collapsed
    assert not mixed.with_rollouts([rollout("checker_error")]).collapsed
    cut_off = [rollout("cut_off")] * 2
    assert Group(cut_off).collapsed
    assert not Group(mixed.rollouts, spare_cut_off=True).with_rollouts(cut_off).collapsed


def test_the_pure_functions_take_lists_and_an_advantage_for_each_rollout():
    assert rl.is_collapsed([[0, 0], [0, 1]]).tolist() == [True, False]
    assert rl.group_advantages([1, 0, 0, 0], divide_by_std=False).tolist() == [0.75, -0.25, -0.25, -0.25]
    np.testing.assert_allclose(rl.clipped_loss([[1.5, 1], [0.5, 1]], [1, -1]), [[-1.2, -1], [0.8, 1]])
    log_ratio = jnp.array([[0.1, 0.5], [-0.2, 9.0]])
    gate, slope = jax.value_and_grad(rl.aapo_gate)(log_ratio, [2, -1], [[1, 1], [1, 0]], power=2.0)
    assert gate == pytest.approx((0.6 * math.exp(-math.sqrt(0.02) / (math.log(1.2) / 2))) ** 2, rel=1e-5)
    assert not slope.any()
