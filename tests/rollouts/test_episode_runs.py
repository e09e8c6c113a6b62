"""Whole runs and commands on `demo_tool`."""

import json
import random
import shutil

import pytest

import hintrl
from docs.examples import curriculum
from hintrl import HintRLError, cli
from hintrl.demo import lookup
from hintrl.reporting.page import data_in
from hintrl.workdir.checkpoints import read_progress, saved_steps
from tests.helpers import (
    LEARNING_SEED,
    SHORT_RUN,
    assert_same_run,
    read_rows,
    start,
    steps_logged,
    train_arguments,
    wait_until,
)
from tests.rollouts import mixed
from tests.rollouts.tasks import END, load, talker

pytestmark = pytest.mark.usefixtures("tool_model")
SMALL = {**SHORT_RUN, "steps": 1, "rollout.problems_per_step": 4, "data.eval_limit": 8, "optim.buffer_tokens": 48}
TASK = "hintrl.demo.lookup:problem"


@pytest.fixture(scope="module")
def taught(tool_model, tmp_path_factory):
    keys = {"mesh.fsdp": 1, "seed": LEARNING_SEED, "steps": 40, "data.eval_limit": 32}
    return hintrl.train("demo_tool:hint_distil", tmp_path_factory.mktemp("taught"), keys)


def test_a_hint_teaches_the_model_to_call_its_tool(taught):
    first = taught.metrics[1]
    assert first["episode/unhinted_with_call"] < 0.05
    assert first["groups/collapsed"] >= first["groups/problems"] - 1
    assert taught.metrics[0]["eval/accuracy"] == 0
    assert taught.accuracy >= 0.5
    assert not taught.totals["hints/leaked"]  # a result holds the answer, and is no hint
    assert f"Of {taught.totals['tools/calls']:,} tool calls" in str(taught)
    progress = read_progress(taught.workdir / "checkpoints", taught.step)
    assert not progress.solved  # nothing is kept of problems that will not come again


def test_transcripts_and_an_evaluation_show_the_episodes(taught, tmp_path):
    assert 'calls lookup with {"word": ' in (taught.workdir / "transcripts/000040.txt").read_text()
    results = hintrl.evaluate(taught.workdir, TASK, tmp_path, limit=32, overrides={"mesh.fsdp": 1})
    assert results.tasks["problem"]["accuracy"] == taught.accuracy
    assert "An episode of problem took" in str(results)
    rows = read_rows(tmp_path / "generations.jsonl")
    for row in (row for row in rows if row["correct"]):
        call, result, answer = row["episode"]["messages"]
        assert call["tool_calls"][0]["function"] == {"name": "lookup", "arguments": {"word": row["question"]}}
        assert result["content"] == answer["content"] == lookup.lookup(row["question"])

    assert hintrl.evaluate(None, [], tmp_path, regrade=True).tasks["problem"]["accuracy"] == taught.accuracy
    assert read_rows(tmp_path / "generations.jsonl") == rows
    with pytest.raises(HintRLError, match=r"task\.tools: was"):
        hintrl.evaluate(taught.workdir, TASK, tmp_path, overrides={"mesh.fsdp": 1, "task.tools": ""})


def test_an_export_says_that_it_lacks_the_tools(taught, tmp_path, said):
    stored = json.loads((hintrl.export(taught.workdir, tmp_path / "out") / "hintrl.json").read_text())
    assert "lookup" not in json.dumps(stored)
    assert "give task.tools or task.environment again" in said.text


@pytest.mark.parametrize("preset", ["hint", "sage", "mentor", "sdar"])
def test_a_hint_method_works_on_episodes_as_it_is(tmp_path, preset):
    row = hintrl.train(f"demo_tool:{preset}", tmp_path, SMALL).metrics[1]
    assert row["groups/collapsed"] == 4
    if preset == "sdar":
        assert row["tokens/taught"] == row["tokens/sampled"]
        assert row["optim/grad_norm"] > 0
    else:
        assert row["groups/rescued"] == 4
        assert row["tools/calls"] >= 30
        assert row["episode/result_length"] == pytest.approx(lookup.CODE_LENGTH + 1, abs=0.5)


@pytest.mark.parametrize("preset", ["bread", "luffy", "hpt", "srpo"])
def test_a_preset_that_cannot_play_episodes_says_so(tmp_path, preset):
    with pytest.raises(HintRLError, match=f"{preset} works on single responses only"):
        hintrl.train(f"demo_tool:{preset}", tmp_path, SMALL)
    assert not list(tmp_path.iterdir())


def test_the_probe_plays_episodes_and_the_plan_counts_their_turns(capsys):
    found = hintrl.probe("demo_tool:hint", SMALL, limit=4)
    assert (found.collapsed, found.rescued_by_hints, found.rescued_by_reroll) == (4, 4, 0)
    assert f"--turns={found.workload.turns:.1f} --result_length=6" in str(found)

    keys = {"task.tools": "python", "steps": 10, "rollout.problems_per_step": 8}
    one, four = (hintrl.plan("qwen2_5_3b", overrides=keys, turns=n, result_length=200).duration for n in (1, 4))
    assert four.update.total > 1.1 * one.update.total
    assert "in 4 turns with 200 tokens of results" in str(four)
    assert cli.main(["plan", "--config=qwen2_5_3b", "--turns=3"]) != 0
    assert "need task.tools or task.environment" in capsys.readouterr().err


@pytest.mark.long
def test_tools_a_mix_and_a_curriculum_killed_and_resumed_equal_an_unbroken_run(tmp_path):
    keys = {**SMALL, **mixed.KEYS, "steps": 16, "checkpoint.every_steps": 3}
    unbroken = hintrl.train(mixed.CONFIG, tmp_path / "unbroken", keys)
    for row in unbroken.metrics[1:]:
        assert (row["mix/codes/problems"], row["mix/game/problems"]) == (3, 1)
    assert unbroken.metrics[-1]["method/length"] > unbroken.metrics[1]["method/length"]
    assert {"eval/codes/accuracy", "eval/game/accuracy", "mix/game/reward"} <= set(unbroken.metrics[-1])

    killed = tmp_path / "killed"
    process = start(*train_arguments(mixed.CONFIG, killed, keys))
    wait_until(lambda: steps_logged(killed) >= 5 and saved_steps(killed / "checkpoints"), process)
    process.kill()
    process.communicate()
    assert saved_steps(killed / "checkpoints")[-1] < 16
    hintrl.train(mixed.CONFIG, killed, keys)
    assert_same_run(killed, unbroken.workdir)

    with pytest.raises(HintRLError, match=r"mix\.game\.weight: was None, now 2"):
        hintrl.train(mixed.CONFIG, killed, {**keys, "mix.game.weight": 2})
    out = tmp_path / "eval"
    results = hintrl.evaluate(killed, "game=task.environment", out, limit=4, overrides={"mesh.fsdp": 1})
    assert results.tasks["game"]["episodes"]["mean_turns"] == 2
    with pytest.raises(HintRLError, match="their environments are gone"):
        hintrl.evaluate(None, [], out, regrade=True)
    assert "mix/game/reward" in hintrl.report(killed, tmp_path / "report.html").out.read_text()


def test_the_curriculum_example_climbs(tmp_path):
    def lenient(completions, question):
        return [1.0 + random.Random(text).random() for text in completions]

    keys = {"data.train": curriculum.sums, "reward.function": lenient, "method.window": 4, "prompt.max_tokens": 24}
    run = hintrl.train("demo_tool", tmp_path, {**SMALL, **keys, "steps": 4}, method=curriculum.climb)
    assert [row["method/level"] for row in run.metrics[1:]] == [0, 0, 1, 1]
    assert read_rows(tmp_path / "transcripts/000003.jsonl")[0]["question"].count("+") == 2


@pytest.mark.long
def test_the_openenv_example_is_played(tmp_path):
    folder = talker(tmp_path, favourites=("5", END))
    model, state = load(folder, task__environment="docs/examples/openenv_game.py:Player", task__max_turns=3)
    (group,) = model.sample(state, [hintrl.Problem("1", "", "")])
    assert all(rollout.judged and rollout.episode.opening.startswith("I am thinking") for rollout in group.rollouts)
    replies = {message.content for rollout in group.rollouts for message in rollout.episode.messages[1::2]}
    assert replies & {"Higher.", "Lower."}


@pytest.mark.long
def test_trls_environment_and_reward_run_unedited_on_a_real_model(smollm):
    example = "docs/examples/counter.py"
    keys = {"task.environment": f"{example}:Counter", "reward.function": f"{example}:reached", "task.max_turns": 2}
    model, state = hintrl.load_model("cpu", {**keys, "mesh.fsdp": 1, "rollout.slots": 2}, trainable=False)
    problems = hintrl.read_data(f"{example}:rows")[:2]
    rollouts = [group.rollouts[0] for group in model.sample(state, problems, count=1, temperature=0)]
    assert all(rollout.judged for rollout in rollouts)
    assert any(rollout.correct and rollout.episode.call_outcomes[0] == "answered" for rollout in rollouts)


def test_a_report_opens_whatever_a_stored_call_holds(taught, tmp_path):
    run = shutil.copytree(taught.workdir, tmp_path / "run")
    file = run / "transcripts/000040.jsonl"
    odd = '"arguments":{"a":NaN,"b":' + "[" * 500 + "]" * 500 + ","
    assert '"arguments":{' in file.read_text()
    file.write_text(file.read_text().replace('"arguments":{', odd))
    data = data_in(hintrl.report(run, tmp_path / "report.html").out.read_bytes())
    assert "calls lookup with" in json.dumps(data, allow_nan=False)
