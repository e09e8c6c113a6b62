"""What release 1 stored still opens and resumes."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import hintrl
from hintrl.config import flatten
from hintrl.workdir import migrations
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import kept_from_start
from tests.helpers import metrics_of, read_rows, weights_of
from tests.release_1 import make

HERE = Path(make.__file__).parent
TASK = make.TASK.replace("hintrl.data.", "hintrl.demo.")
# The runs' commands, as their user gives them today. The stored configs still have the key that is left out.
RUNS = {
    name: (config, {key: value for key, value in keys.items() if key != "optim.micro_batch_rows"})
    for name, (config, keys) in make.RUNS.items()
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(HERE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_stopped_run_goes_on_as_the_release_itself_did(stored, demo_model):
    config, keys = RUNS["full"]
    with pytest.raises(hintrl.HintRLError, match=r"optim\.decay: was 'none', now 'cosine'"):
        hintrl.train(config, "full", {**keys, "optim.decay": "cosine"})
    hintrl.train(config, "full", keys)
    for ours, released in zip(metrics_of(stored / "full"), json.loads(Path("unbroken.json").read_text()), strict=True):
        names = [name for name in released if not name.startswith(("time/", "sampler/"))]
        assert {name: ours[name] for name in names} == pytest.approx({name: released[name] for name in names}, abs=2e-3)


def test_a_lora_run_with_a_teacher_exports_as_it_did_and_resumes(stored, demo_model):
    for name, weight in weights_of(hintrl.export("lora", "again")).items():
        np.testing.assert_allclose(weight, weights_of("export")[name], atol=1e-6)
    config, keys = RUNS["lora"]
    run = hintrl.train(config, "lora", keys)
    assert run.step == 4
    assert all(row["teacher/calls"] and row["optim/grad_norm"] for row in run.metrics[1:])


def test_old_and_new_runs_are_reported_as_seeds_of_one_method(stored, demo_model):
    config, keys = RUNS["full"]
    hintrl.train(config, "new", {**keys, "seed": 1})
    assert [row[0] for row in hintrl.report(["full", "new"], "report.html").summary[1:]] == ["hint"]


def test_an_evaluation_of_an_export_resumes_and_samples_the_same(stored):
    before = read_rows(stored / "evaluation/generations.jsonl")
    for out in ("evaluation", "afresh"):
        hintrl.evaluate("export", [TASK], out, limit=6)
        rows = read_rows(stored / out / "generations.jsonl")
        assert len(rows) == 6
        assert all(row in rows for row in before)


def test_a_hint_file_is_read_and_its_work_is_not_paid_for_again(stored):
    assert [bool(problem.hints) for problem in hintrl.read_data("hinted.jsonl")] == [True, True, False]
    Path("teacher.py").write_text(make.TEACHER.replace("units", "ones"))
    assert hintrl.write_hints("rows.jsonl", "hinted.jsonl", "teacher.py:write").written == 3
    assert ["units" in problem.hints[0] for problem in hintrl.read_data("hinted.jsonl")] == [True, True, False]


def test_a_colab_run_from_before_lora_was_its_default_keeps_its_own_settings(stored):
    record = json.loads((file := Path("full/config.json")).read_text())
    file.write_text(json.dumps({**record, "config": {**record["config"], "optim.learning_rate": 1e-6}}))
    now = flatten(hintrl.load_config("colab"))
    others = {"optim.learning_rate": 1e-6, "mesh.tensor": 1, "reward.wait_tokens": 1, "data.chats": False}
    assert kept_from_start(Workdir("full"), now, ()) == {"lora.rank": 0, **others}
    assert kept_from_start(Workdir("full"), now, ["lora.rank"]) == others


def test_only_a_run_of_that_release_keeps_its_prompts_and_its_recipe(stored, demo_model):
    then = {"data.train": "hf:open-r1/OpenR1-Math-220k:default@train", "method.judge_template": "Rate {hint}"}
    record = json.loads((file := Path("lora/config.json")).read_text())
    file.write_text(json.dumps({**record, "config": {**record["config"], **then}}))
    now = flatten(hintrl.load_config("qwen3_4b:mentor"))
    kept = kept_from_start(Workdir("lora"), now, ())
    assert kept.items() >= {**then, "rollout.group_size": 8, "optim.weight_decay": 0, "loss.dual_clip": 0}.items()
    for folder in (Workdir("lora"), Workdir("new")):
        folder.path.mkdir(exist_ok=True)
        folder.write_record({**now, **kept}, {})
    assert kept_from_start(Workdir("lora"), now, ()) == kept
    assert not kept_from_start(Workdir("new"), now, ())


@pytest.mark.parametrize("method, key", [("mentor", "method.diagnose_template"), ("sage", "method.write_template")])
def test_a_run_keeps_the_prompts_and_the_teachers_cap_that_it_began_with(method, key):
    now = flatten(hintrl.load_config(f"cpu:{method}"))
    then = {key: "An earlier prompt for {question}", "teacher.max_tokens": 128}
    assert migrations.earlier_defaults({"defaults": 6, "config": {**now, **then}}, now, ()) == then


def test_what_was_removed_is_migrated_where_it_is_stored_and_refused_where_it_is_typed(stored):
    raw = json.loads(Path("full/config.json").read_text())["config"]
    assert (raw["optim.micro_batch_rows"], raw["data.train"]) == (4, "hintrl.data.cipher:train_rows")
    config = Workdir("full").read_record()["config"]
    assert config.keys() == flatten(hintrl.load_config("demo:hint")).keys()
    assert config["data.train"] == "hintrl.demo.cipher:train_rows"
    with pytest.raises(hintrl.HintRLError, match=r"no config key optim\.micro_batch_rows"):
        hintrl.load_config(*make.RUNS["full"])
    with pytest.raises(hintrl.HintRLError, match=r"cannot import hintrl\.data\.cipher"):
        hintrl.read_data("hintrl.data.cipher:train_rows")


def test_an_evaluation_is_graded_again_from_the_source_that_it_stored(stored):
    assert hintrl.evaluate(None, [], "evaluation", regrade=True).tasks


def rewritten(**keys):
    record = json.loads((file := Path("full/config.json")).read_text())
    file.write_text(json.dumps({**record, "config": {**record["config"], **keys}}))


def test_a_variants_run_resumes_though_it_stored_its_methods_function(stored, demo_model):
    rewritten(**{"method_name": "hint_is", "loss.hinted_old_log_probs": "sampler"})
    assert hintrl.train("demo:hint_is", "full", RUNS["full"][1]).step == 4


def test_a_run_of_a_presets_bare_function_keeps_the_loss_that_it_had(stored, demo_model):
    name = "hintrl.methods.hint:hint"
    rewritten(**{"method_name": name, "loss.affinity_lambda": 0.0})
    assert hintrl.train(f"demo:{name}", "full", RUNS["full"][1]).step == 4
    assert Workdir("full").read_record()["config"]["loss.affinity_lambda"] == 0
