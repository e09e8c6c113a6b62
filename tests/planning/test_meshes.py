"""Which meshes a job gets, and that they change no result."""

import json

import jax
import numpy as np
import pytest

import hintrl
from hintrl.config import flatten
from hintrl.parallel.slices import find_slice
from hintrl.planning import meshes
from hintrl.planning.absent import run_on
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import kept_from_start
from tests.helpers import SHORT_RUN, assert_same_run, weights_of


def shapes(recipe, hardware, **keys):
    config = hintrl.load_config(recipe, {key.replace("__", "."): value for key, value in keys.items()})
    layout = run_on(config, find_slice(hardware)).rule.policy.model.layout
    return layout.shape, layout.for_decoding().shape


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({}, ((16, 1), (8, 2))),
        ({"mesh__tensor": 2}, ((8, 2), (8, 2))),
        ({"mesh__tensor": 1}, ((16, 1), (16, 1))),
        ({"mesh__fsdp": 8}, ((8, 2), (8, 2))),
        ({"mesh__fsdp": 4, "mesh__tensor": 4}, ((4, 4), (4, 4))),
        ({"mesh__decode_tensor": 8}, ((16, 1), (2, 8))),
    ],
)
def test_a_mesh_that_is_set_serves_both_phases(keys, expected):
    assert shapes("qwen2_5_3b", "v5e-16", **keys) == expected


def test_the_update_takes_tensor_only_where_fsdp_alone_does_not_fit():
    assert shapes("llama3_1_8b", "v5e-32")[0] == (32, 1)
    keys = {"optim.buffer_tokens": 12288, "data.eval_limit": 1}
    with_fsdp_alone = hintrl.plan("llama3_1_8b", "v5e-16", {**keys, "mesh.decode_tensor": 8})
    assert with_fsdp_alone.free_share < meshes.WANTED_FREE
    assert shapes("llama3_1_8b", "v5e-16", **keys)[0].tensor > 1


def test_a_local_teacher_leaves_the_policy_room_for_fsdp_alone():
    run = run_on(hintrl.load_config("qwen3_4b:mentor", {"teacher.model": "Qwen/Qwen3-32B"}), find_slice("v6e-16"))
    assert run.teacher.engine.model.layout.shape == (2, 8)
    assert run.rule.policy.model.layout.shape == (16, 1)


def test_a_model_too_large_for_one_chip_decodes_on_several():
    assert shapes("llama3_1_8b", "v5e-32")[1].tensor * 15.75 * 2**30 > 2 * 8e9


def test_a_decoding_mesh_that_cannot_be_is_refused():
    with pytest.raises(hintrl.HintRLError, match=r"decode_tensor \(2\) must be a multiple of the update's tensor \(4"):
        shapes("qwen2_5_3b", "v5e-16", mesh__tensor=4, mesh__decode_tensor=2)


def test_an_older_run_keeps_its_mesh(tmp_path):
    record = {"hintrl_workdir_format": 1, "defaults": 2, "config": flatten(hintrl.load_config("qwen2_5_3b"))}
    record["config"] |= {"mesh.tensor": 2}
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert kept_from_start(Workdir(tmp_path), flatten(hintrl.load_config("qwen2_5_3b")), ()) == {"mesh.tensor": 2}


def test_separate_meshes_train_as_one_does_and_a_resumed_run_keeps_them(demo_model, tmp_path, monkeypatch):
    # A large epsilon keeps Adam from blowing a rounding up into a whole step.
    keys = {**SHORT_RUN, "steps": 2, "rollout.problems_per_step": 4, "data.eval_limit": 8, "optim.epsilon": 1e-4}
    keys["eval.every_steps"] = 1
    hintrl.train("demo:hint", tmp_path / "one", keys)

    four = meshes.devices_here(jax.devices()[:4])
    monkeypatch.setattr(meshes, "devices_here", lambda: four)
    keys |= {"mesh.fsdp": 0, "rollout.slots": 4, "rollout.pool_tokens": 96}
    with monkeypatch.context() as patch:
        patch.setattr(meshes, "_ranked_meshes", lambda *_: [[meshes.Meshes(4, 1, 2)]])
        hintrl.train("demo:hint", tmp_path / "unbroken", keys)
        hintrl.train("demo:hint", tmp_path / "resumed", {**keys, "steps": 1})
    hintrl.train("demo:hint", tmp_path / "resumed", keys)  # left to choose, it would now decode with FSDP alone

    stored = Workdir(tmp_path / "resumed").read_record()["meshes"]
    assert stored == {"device": "cpu", "devices": 4, "fsdp": 4, "tensor": 1, "decode_tensor": 2}
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")
    ours, theirs = weights_of(tmp_path / "resumed"), weights_of(tmp_path / "one")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), ours, theirs)
