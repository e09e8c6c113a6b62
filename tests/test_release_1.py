"""What release 1 stored still opens and resumes, and a program written against it still runs."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import hintrl
from hintrl.assembly.loading import flatten
from hintrl.run.resume import kept_from_start
from hintrl.run.workdir import Workdir
from tests.helpers import metrics_of, read_rows, weights_of
from tests.release_1 import make

HERE = Path(make.__file__).parent
PUBLIC = """Ask Context FindLeak Grade Group HintRLError Outcome Problem Prompt Rollout Sample evaluate export grade
load_config method plan probe read_data report sweep train write_hints"""


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(HERE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_stopped_run_goes_on_as_the_release_itself_did(stored, demo_model, said):
    config, keys = make.RUNS["full"]
    with pytest.raises(hintrl.HintRLError, match=r"optim\.decay: was 'none', now 'cosine'"):
        hintrl.train(config, "full", {**keys, "optim.decay": "cosine"})
    said.clear()
    hintrl.train(config, "full", keys)
    (warning,) = {record for record in said.records if "retired" in record.message}
    assert warning.message == "optim.micro_batch_rows is retired. Its successor is optim.buffer_tokens."
    for ours, released in zip(metrics_of(stored / "full"), json.loads(Path("unbroken.json").read_text()), strict=True):
        names = [name for name in released if not name.startswith(("time/", "sampler/"))]
        assert {name: ours[name] for name in names} == pytest.approx({name: released[name] for name in names}, abs=2e-3)


def test_a_lora_run_with_a_teacher_exports_as_it_did_and_resumes(stored, demo_model):
    for name, weight in weights_of(hintrl.export("lora", "again")).items():
        np.testing.assert_allclose(weight, weights_of("export")[name], atol=1e-6)
    config, keys = make.RUNS["lora"]
    run = hintrl.train(config, "lora", keys)
    assert run.step == 4
    assert all(row["teacher/calls"] and row["optim/grad_norm"] for row in run.metrics[1:])


def test_old_and_new_runs_are_reported_as_seeds_of_one_method(stored, demo_model):
    config, keys = make.RUNS["full"]
    hintrl.train(config, "new", {**keys, "seed": 1})
    assert [row[0] for row in hintrl.report(["full", "new"], "report.html").summary[1:]] == ["hint"]


def test_an_evaluation_of_an_export_resumes_and_samples_the_same(stored):
    before = read_rows(stored / "evaluation/generations.jsonl")
    for out in ("evaluation", "afresh"):
        hintrl.evaluate("export", [make.TASK], out, limit=6)
        rows = read_rows(stored / out / "generations.jsonl")
        assert len(rows) == 6
        assert all(row in rows for row in before)


def test_a_hint_file_is_read_and_its_work_is_not_paid_for_again(stored):
    assert [bool(problem.hints) for problem in hintrl.read_data("hinted.jsonl")] == [True, True, False]
    Path("teacher.py").write_text(make.TEACHER.replace("units", "ones"))
    assert hintrl.write_hints("rows.jsonl", "hinted.jsonl", "teacher.py:write").written == 3
    assert ["units" in problem.hints[0] for problem in hintrl.read_data("hinted.jsonl")] == [True, True, False]


def test_a_users_program_runs(tmp_path, demo_model):
    text = (HERE / "program.py").read_text()
    assert set(PUBLIC.split()) <= set(hintrl.__all__)
    assert all(name in text for name in PUBLIC.split())
    options = {"cwd": tmp_path, "env": {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, HERE / "program.py"], **options)
    assert done.stdout.endswith("The program ran.\n"), done.stderr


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
