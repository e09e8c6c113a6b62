"""Each key, option and preset is declared once, and all else follows from that."""

import inspect
import math
import os
import shlex
import shutil
import subprocess
import sys

import pytest

import hintrl
from hintrl import HintRLError, Prompt, Sample, cli, option
from hintrl.checks import check_config
from hintrl.config import flatten, method_of
from hintrl.keys import KEYS, has_role
from hintrl.methods.declarations import declaration_of, presets
from hintrl.support.options import Role
from tests.helpers import ROOT

NEW_KEY = '    patience: int = key(3, "a new key", PER_SOURCE | RESUMABLE, at_most=9)\n'
USES_NEW_KEY = """
import hintrl
from docs.make_config_reference import reference
from hintrl.checks import check_config
from hintrl.rollouts.tasks import toolkit_of
from hintrl.workdir.migrations import current_record

config = hintrl.load_config("demo", {"task.patience": "5", "mix.a.task.patience": 10})
assert toolkit_of(config).settings.patience == 5
assert "| `task.patience=3` | a new key (≤9) `resume` `source` `workdir` |" in reference()
stored = {"config": {"method_name": "grpo", "method_function": ""}}
assert current_record(stored)["config"]["task.patience"] == 3
check_config(config)
"""


def test_a_new_key_takes_one_line(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "configs")
    for source, target in (("hintrl", "hintrl"), ("configs", "hintrl/configs"), ("docs", "docs")):
        shutil.copytree(ROOT / source, tmp_path / target, ignore=ignored)
    keys = tmp_path / "hintrl/keys.py"
    keys.write_text(keys.read_text().replace("class TaskSettings:\n", f"class TaskSettings:\n{NEW_KEY}"))
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", USES_NEW_KEY]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stderr.endswith("In the source mix.a: task.patience must be at most 9. It is 10.\n"), done.stderr


@pytest.mark.parametrize("recipe", ["base", "cpu", "demo", "demo_chain", "qwen3_4b"])
@pytest.mark.parametrize("preset", presets())
def test_a_copy_of_a_presets_file_gives_its_config(tmp_path, recipe, preset):
    config = hintrl.load_config(recipe, method=preset)
    copy = shutil.copy(inspect.getfile(method_of(config)), tmp_path / "mine.py")
    theirs = flatten(config)
    ours = flatten(hintrl.load_config(f"{recipe}:{copy}:{preset}"))
    assert {key for key in ours | theirs if ours.get(key) != theirs.get(key)} == {"method_name", "method_function"}


def test_a_copy_of_hint_has_aapo(tmp_path):
    copy = shutil.copy(ROOT / "hintrl/methods/hint.py", tmp_path / "mine.py")
    assert hintrl.load_config(f"demo:{copy}:hint").loss.affinity_lambda == 1


def test_a_recipe_leaves_alone_an_option_whose_default_was_edited(tmp_path):
    source = (ROOT / "hintrl/methods/sage.py").read_text().replace("option(1024,", "option(7,")
    (tmp_path / "mine.py").write_text(source.replace("def sage(", "def renamed("))
    options = hintrl.load_config(f"demo:{tmp_path}/mine.py:renamed").method
    assert (options.max_hint_tokens, options.write_template) == (7, "?{solution}")


@hintrl.loss(weight=option(0.5, at_most=1), shift=-1.0)
def shifted(group):
    return hintrl.rl.builtin_loss(group)


@hintrl.method(
    reveals=True,
    rollout={"max_rounds": 3},
    prompt={"hint_position": "before"},
    loss={"function": shifted, "options": {"weight": 0.25}},
    tries=option(2, at_least=1, at_most=8),
    mode=option("a", choices=("a", "b")),
    bonus=option(0.0, at_least=-1),
    cap=math.inf,
    marks=(1.0,),
)
def declared(problem, context):
    return [(yield Sample(Prompt(problem)))]


def test_a_users_method_sets_any_section_and_an_override_wins():
    config = hintrl.load_config("demo", {"rollout.max_rounds": 5, "method.bonus": -1}, declared)
    check_config(config)
    assert (config.rollout.max_rounds, config.prompt.hint_position, config.leaks.drop) == (5, "before", False)
    assert config.loss.options.to_dict() == {"weight": 0.25, "shift": -1.0}


def test_a_misspelt_key_of_a_method_is_refused():
    misspelt = hintrl.method(rollout={"max_round": 3})(lambda problem, context: None)
    with pytest.raises(HintRLError, match=r"Did you mean rollout\.max_rounds"):
        hintrl.load_config("demo", method=misspelt)


@pytest.mark.parametrize(
    "method, key, value, wanted",
    [
        ("hatch", "method.replies", "1e9", "at most 65,536"),
        ("hatch", "method.replies", "1", "at least 2"),
        ("hatch", "method.kappa", "inf", "finite"),
        ("ghpo", "method.shares", "0.5,2", "at most 1"),
        ("ghpo", "method.shares", "half", "only numbers"),
        ("sdar", "loss.options.weight", "nan", "finite"),
        ("rlsd", "loss.options.mix", "2", "at most 1"),
        (declared, "method.tries", "9", "at most 8"),
        (declared, "method.mode", "c", "one of a, b"),
        (declared, "method.bonus", "-2", "at least -1"),
        (declared, "method.cap", "nan", "finite"),
        (declared, "method.marks", (math.nan,), "finite"),
        (declared, "loss.options.weight", "2", "at most 1"),
        (declared, "loss.options.shift", "nan", "finite"),
    ],
)
def test_an_option_beyond_its_bounds_is_refused_before_any_work(tmp_path, method, key, value, wanted):
    with pytest.raises(HintRLError, match=f"{key} must .*{wanted}"):
        hintrl.train("demo", tmp_path / "run", {key: value}, method=method)
    assert not (tmp_path / "run").exists()


def test_every_default_is_allowed_and_no_number_of_a_preset_or_key_may_be_infinite():
    options = dict(KEYS)
    for preset in presets():
        function = method_of(hintrl.load_config("base", method=preset))
        options.update({f"{preset}.{name}": one for name, one in declaration_of(function).options.items()})
    for name, one in options.items():
        one.check(name, one.default)
        for value in (math.inf, math.nan, -1) if type(one.default) in (int, float) else ():
            with pytest.raises(HintRLError, match=name):
                one.check(name, value)


def test_an_export_can_name_no_code():
    assert not [name for name in KEYS if has_role(name, Role.EXPORTED) and has_role(name, Role.CODE | Role.FILE)]
    assert not has_role("mix.a.prompt.system", Role.EXPORTED)


def test_a_commands_flags_are_its_functions_parameters():
    words = shlex.split("sweep --config demo --out x --seeds 1 2 --grid a=1,2 b=3 --dry_run --limit 4 --config.steps=2")
    arguments = vars(cli.parse(words))
    assert arguments.keys() - {"command"} == inspect.signature(hintrl.sweep).parameters.keys()
    given = {"seeds": [1, 2], "grid": {"a": ["1", "2"], "b": ["3"]}, "dry_run": True, "limit": 4, "share": ""}
    assert arguments.items() >= given.items()
    short = cli.parse(shlex.split("eval --out x --repeats 2 --unsafe_code --config.seed 1"))
    assert short.overrides == {"seed": "1", "eval.repeats": 2, "reward.unsafe_code": True}


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_its_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.parse([command, "--help"])
    assert f"usage: hintrl {command} [-h]" in capsys.readouterr().out


def test_the_commands_that_need_no_jax_do_not_import_it():
    code = "import sys; from hintrl import cli; cli.parse(['data', 'x']); cli.parse(['grade', 'x'])"
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit('jax' in sys.modules)"]).returncode == 0


@pytest.mark.parametrize("weight", [True, None, "1"])
def test_a_rewards_weight_must_be_a_number(weight):
    with pytest.raises(HintRLError, match="only numbers"):
        KEYS["reward.weights"].check("reward.weights", (1.0, weight))
