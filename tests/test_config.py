"""Configs, and the one clear message that each mistake gets."""

import os
import subprocess
import sys

import pytest

import hintrl
from hintrl import cli
from hintrl.config import flatten
from hintrl.methods.declarations import presets
from tests.helpers import write_rows

RECIPE = """
from hintrl.configs import demo

def get_config({parameter}):
    config = demo.get_config({argument})
    config.{key} = 7
    return config
"""


def test_overrides_take_the_type_of_their_key():
    texts = {
        "steps": "1e3",
        "optim.learning_rate": "1",
        "model.remat": "true",
        "prompt.system": "123",
        "rollout.stop_strings": "Question:",
        "rollout.stop_ids": "5,6",
    }
    config = hintrl.load_config("demo", texts)
    assert [repr(config[key]) for key in texts] == ["1000", "1.0", "True", "'123'", "('Question:',)", "(5, 6)"]


@pytest.mark.parametrize("preset", presets())
def test_a_preset_sets_only_control_flow_and_loss(preset):
    ours, grpo = (flatten(hintrl.load_config(f"cpu:{name}")) for name in (preset, "grpo"))
    changed = {key for key in ours if ours[key] != grpo.get(key)}
    allowed = ("method", "loss.", "prompt.hint_position", "leaks.drop", "rollout.max_rounds", "data.supervised")
    assert all(key.startswith(allowed) for key in changed)


def test_a_recipe_file_takes_a_method_and_its_keys_are_checked(tmp_path):
    recipe = tmp_path / "recipe.py"
    for parameter, argument in (("method='grpo'", "method"), ("", "'grpo'")):
        recipe.write_text(RECIPE.format(parameter=parameter, argument=argument, key="steps"))
        config = hintrl.load_config(f"{recipe}:hint_is")
        assert (config.steps, config.loss.hinted_old_log_probs) == (7, "sampler")
    recipe.write_text(RECIPE.format(parameter="", argument="", key="rollout.groupsize"))
    with pytest.raises(hintrl.HintRLError, match=r"Did you mean rollout\.group_size"):
        hintrl.load_config(str(recipe))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--config=demo --config.rollout.groupsize=4", "Did you mean rollout.group_size?"),
        ("--config=demo --config.learning_rate=1", "optim.learning_rate"),
        ("--config=demo:hnit", "Did you mean hint?"),
        ("--config=demmo", "Did you mean demo?"),
        ("--config=missing.py", "no recipe file missing.py"),
        ("--config=demo:nowhere:method", "cannot import nowhere"),
        ("--config=demo --config.rollout.group_size=1", "rollout.group_size must be at least 2"),
        ("--config=demo --config.steps=many", "steps must be a whole number"),
        ("--config=demo --config.optim.learning_rate=nan", "optim.learning_rate must be finite"),
        ("--config=demo --config.loss.aggregation=mean", "one of sequence, token, constant"),
        ("--config=demo --config.optim.updates_per_batch 33", "exceeds rollout.problems_per_step"),
        ("--config=demo --config.mesh.tensor=3", "do not fit the 8 device"),
        ("--config=cpu", "data.train must be set"),
        ("--config=demo --config.data.train=missing.jsonl", "no data file missing.jsonl"),
        ("--config=demo --config.model.path=./missing", "no model folder ./missing"),
        ("--config=demo --config.model.path=.", "has no config.json"),
        ("--config=cpu:hint --config.data.train=plain.jsonl", "needs the column abstract_hint"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "plain.jsonl", [{"question": f"{n}+1?", "answer": n + 1} for n in range(4)])
    assert cli.main(["train", "--workdir=run", *arguments.split()]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith("error: ")
    assert message in err
    assert err.count("\n") == 1
    assert not (tmp_path / "run/config.json").exists()


def test_an_unknown_hub_model_gets_one_message_from_a_real_process(tmp_path):
    arguments = ["train", "--config=demo", f"--workdir={tmp_path}", "--config.model.path=nobody/nothing"]
    # On a busy machine, a status line would otherwise come first.
    code = "from hintrl import cli; from hintrl.support import logs; logs.MOST_SILENT_SECONDS = 1e9; exit(cli.main())"
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    process = subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)
    err = process.stderr
    assert process.returncode == 1
    assert err.startswith("error: The model nobody/nothing")
    assert err.count("\n") == 1


def test_importing_hintrl_does_not_start_jax():
    code = "import sys, hintrl; hintrl.Sample, hintrl.load_config('demo'); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
