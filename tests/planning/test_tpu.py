"""The TPU code path: the real compiler where it is installed, LoRA and the recipes."""

import dataclasses
import json

import numpy as np
import pytest

import hintrl
from benchmarks.plan_recipes import faults_in_programs
from hintrl.config import recipes
from hintrl.configs.backbones.sizes import SIZES
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.parallel.layout import make_layout
from hintrl.parallel.slices import find_slice
from hintrl.planning.absent import run_on
from hintrl.planning.run_spec import check_lengths
from hintrl.workdir.models import open_model
from tests.helpers import SHORT_RUN, assert_same_run, weights_of
from tests.models import plain_logits, reference_logits


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_takes_every_program_of_a_small_job(tmp_path, monkeypatch):
    """Two key/value heads on four chips."""
    monkeypatch.delenv("XLA_FLAGS")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps({**SIZES["Qwen/Qwen2.5-3B"], **sizes, "vocab_size": 2048}))
    keys = {
        "model.path": tmp_path,
        "rollout.max_new_tokens": 2048,
        "prompt.max_tokens": 256,
        "optim.buffer_tokens": 4096,
    }
    plan = hintrl.plan("qwen2_5_3b:hint", "v5e-4", {**keys, "rollout.slots": 32}, hlo=tmp_path / "hlo")
    assert plan.fits
    assert not any(phase["estimated"] for phase in plan.phases)
    assert faults_in_programs(tmp_path / "hlo") == []


@pytest.mark.parametrize("name", [name for name in recipes() if hintrl.load_config(name).tpu])
def test_a_recipe_can_be_planned_offline(name):
    config = hintrl.load_config(name)
    spec = read_spec(SIZES[config.model.path])
    check_lengths(config, spec)
    layout = run_on(config, find_slice(config.tpu)).rule.policy.model.layout
    assert layout.shape == (find_slice(config.tpu).chips, 1)  # FSDP alone
    assert spec.heads.kv % layout.for_decoding().shape.tensor == 0


def test_the_recipes_sizes_are_the_models_own(shared_data):
    compared = 0
    for name, sizes in SIZES.items():
        if (
            file := shared_data / "model_configs" / name.split("/")[1].replace("3B-Instruct", "3B") / "config.json"
        ).exists():
            real = read_spec(json.loads(file.read_text()))
            assert (read_spec(sizes).weights(), read_spec(sizes).context) == (real.weights(), real.context), name
            compared += 1
    assert compared == 8


def test_too_few_heads_split_the_caches_rows_instead():
    sharding = make_layout(2, 4).for_decoding().sharding((None, "batch", "kv_heads"), (3, 16, 2))
    assert sharding.shard_shape((3, 16, 2)) == (3, 2, 2)


@pytest.mark.long
def test_lora_trains_only_adapters_resumes_and_exports_merged(demo_model, tmp_path):
    keys = {**SHORT_RUN, "lora.rank": 4, "loss.kl_weight": 0.1, "optim.learning_rate": 1e-3, "eval.every_steps": 1}
    run = hintrl.train("demo:hint", tmp_path / "run", keys)
    assert run.metrics[1]["policy/kl"] < run.metrics[3]["policy/kl"]
    kept = hintrl.train("demo:mentor", tmp_path / "kept", keys)  # it trains under the prompt that it sampled under
    assert kept.metrics[3]["policy/sampler_gap"] < 1e-4
    for steps in (1, 3):
        hintrl.train("demo:hint", tmp_path / "resumed", {**keys, "steps": steps})
    assert_same_run(tmp_path / "run", tmp_path / "resumed")

    source, initial = open_model(str(tmp_path / "run")), weights_of(demo_model)
    model = Decoder(source.spec, make_layout(1), source.spec.vocab, lora=source.lora)
    adapters = source.read_trained(model.layout)
    assert set(adapters) == set(model.trained_weights())
    assert all("lora" in name for name in adapters)
    tokens = np.arange(3, 15)[None]
    ours = plain_logits(model, {**initial, **adapters}, tokens)
    assert np.abs(ours - plain_logits(dataclasses.replace(model, lora=None), initial, tokens)).max() > 0.01
    np.testing.assert_allclose(
        reference_logits(hintrl.export(tmp_path / "run", tmp_path / "out"), tokens), ours, atol=1e-3
    )
