"""What release 2 stored still opens and resumes."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hintrl
from tests.helpers import metrics_of, read_rows
from tests.release_2 import make

HERE = Path(make.__file__).parent


@pytest.fixture
def stored(tmp_path, monkeypatch, demo_model):
    with tarfile.open(HERE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def resume(name):
    """Our metrics, and those with which the release itself went on."""
    config, keys = make.RUNS[name]
    assert hintrl.train(config, name, keys).step == 4
    return metrics_of(Path(name)), json.loads(Path("resumed.json").read_text())[name]


def test_a_run_that_looked_ahead_goes_on_as_the_release_itself_did(stored):
    for ours, released in zip(*resume("ahead"), strict=True):
        names = [name for name in released if not name.startswith(("time/", "sampler/"))]
        assert {name: ours[name] for name in names} == pytest.approx({name: released[name] for name in names}, abs=2e-3)


def test_a_lora_run_with_an_averaged_teacher_resumes(stored):
    """Its frozen weights are the demo's, which differ between machines. So only counts are compared."""
    ours, released = resume("averaged")
    assert [row["groups/collapsed"] for row in ours] == [row["groups/collapsed"] for row in released]
    assert all(row["tokens/taught"] > 0 and row["optim/grad_norm"] > 0 for row in ours[1:])


def test_a_run_on_rows_with_a_system_message_resumes_with_the_same_prompts(stored, said):
    ours, released = resume("chat")
    assert "is unchanged, but is read better than when this run began" in said.text  # its gold, (B), is now a choice
    assert [row["prompt/length"] for row in ours[1:]] == [row["prompt/length"] for row in released[1:]]


def test_that_run_is_still_refused_if_its_data_has_changed(stored):
    Path("chat.jsonl").write_text(Path("chat.jsonl").read_text().replace('"(B)"', '"(A)"', 1))
    with pytest.raises(hintrl.HintRLError, match=r"data\.train: was"):
        resume("chat")


def test_an_evaluation_of_those_rows_resumes(stored, said):
    before = read_rows(stored / "evaluation/generations.jsonl")
    hintrl.evaluate("chat", ["chat.jsonl"], "evaluation", limit=4)
    after = read_rows(stored / "evaluation/generations.jsonl")
    assert len(after) == 4
    assert "is read better than when this evaluation began" in said.text
    assert [row["completion"] for row in after[:2]] == [row["completion"] for row in before]


def test_an_adapter_is_exported_as_it_was(stored):
    released = load_file("adapter/adapter_model.safetensors")
    ours = load_file(hintrl.export("averaged", "again", adapter=True) / "adapter_model.safetensors")
    assert ours.keys() == released.keys()
    for name, weight in released.items():
        np.testing.assert_array_equal(ours[name], weight)
