"""The decoder against transformers' own models."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hintrl.errors import HintRLError
from hintrl.model import weights
from hintrl.model.attention.views import Whole
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.model.matmul import fastest_dtype, matmul
from hintrl.parallel.layout import make_layout
from hintrl.workdir.models import open_model
from tests.models import SIZES, plain_logits, random_model, reference_logits, save_reference_model

TOKENS = np.random.default_rng(0).integers(0, 300, (2, 48))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama3": {"family": "Llama", "rope_parameters": LLAMA3_ROPE, "head_dim": 16},
    "llama with biases": {"family": "Llama", "attention_bias": True, "tie_word_embeddings": True},
    "qwen2, tied, bfloat16 files": {"family": "Qwen2", "tie_word_embeddings": True, "dtype": "bfloat16"},
    "qwen3, sharded files, wide heads": {"family": "Qwen3", "head_dim": 16, "shard_size": "30KB"},
}


def our_logits(folder, tokens=TOKENS, layout=None):
    source, layout = open_model(str(folder)), layout or make_layout(1)
    return plain_logits(Decoder(source.spec, layout, source.spec.vocab), source.load_params(layout), tokens)


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers_on_one_device_and_on_eight(tmp_path, name):
    folder = save_reference_model(tmp_path, **MODELS[name])
    expected = reference_logits(folder, TOKENS)
    np.testing.assert_allclose(our_logits(folder), expected, atol=1e-3)
    np.testing.assert_allclose(our_logits(folder, layout=make_layout(2, 4)), expected, atol=1e-3)


def test_smollm2_logits_equal_transformers(smollm):
    tokens = [[1, 4093, 198, 1780, 314, 216, 34, 1232, 216, 35, 47, 2, 198, 1, 520, 9531, 198]]
    np.testing.assert_allclose(our_logits(smollm, tokens), reference_logits(smollm, tokens), atol=1e-3)


def test_rope_theta_is_read_at_the_top_level_too(tmp_path):
    folder = save_reference_model(tmp_path, **MODELS["llama3"])
    nested, config = our_logits(folder), json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config.update(rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    (folder / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(our_logits(folder), nested)


@pytest.mark.parametrize(
    "config, named",
    [
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "longrope"),
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(config, named):
    with pytest.raises(HintRLError, match=named):
        read_spec({"model_type": "llama", **SIZES, **config})


@pytest.mark.parametrize("name", ["Qwen2.5-3B", "Qwen3-4B", "Llama-3.2-3B", "DeepSeek-R1-Distill-Qwen-1.5B"])
def test_real_configs_give_transformers_weight_count(shared_data, name):
    import torch
    import transformers

    folder = shared_data / "model_configs" / name
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    assert read_spec(json.loads((folder / "config.json").read_text())).weight_count == model.num_parameters()


def test_no_matrix_is_read_whole_when_it_is_sharded(tmp_path, monkeypatch):
    source, read, sizes = open_model(str(save_reference_model(tmp_path))), weights._read_weight, {}

    def spy(folder, spec, name, *rest):
        shard = read(folder, spec, name, *rest)
        sizes[name] = max(shard.size, sizes.get(name, 0))
        return shard

    monkeypatch.setattr(weights, "_read_weight", spy)
    params = source.load_params(make_layout(2, 4))
    assert all(sizes[name] * 8 == weight.size for name, weight in params.items() if not name.endswith("norm"))


def test_weights_saved_in_several_files_load_in_transformers(tmp_path, monkeypatch):
    source = open_model(str(save_reference_model(tmp_path / "in", "Qwen2")))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text(json.dumps(source.config))
    monkeypatch.setattr(weights, "SHARD_BYTES", 50_000)
    weights.save_params(tmp_path / "out", source.spec, source.load_params(make_layout(2, 2)))
    assert len(weights.weight_files(tmp_path / "out")) > 2
    np.testing.assert_array_equal(reference_logits(tmp_path / "out", TOKENS), reference_logits(source.folder, TOKENS))


def test_damaged_or_mismatched_weights_are_named(tmp_path):
    folder = save_reference_model(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "intermediate_size": 64}))
    with pytest.raises(HintRLError, match=r"gate_proj.*\(48, 32\)"):
        our_logits(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:9000])
    with pytest.raises(HintRLError, match="damaged"):
        our_logits(folder)


def test_left_padding_changes_neither_positions_nor_logits():
    model, params = random_model()
    tokens, mask = np.array([[9] * 7 + [3, 4, 5, 6]]), np.array([[False] * 7 + [True] * 4])
    assert Whole(mask).positions_BT[0, 7:].tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(
        plain_logits(model, params, tokens, mask)[:, 7:], plain_logits(model, params, tokens[:, 7:]), atol=1e-5
    )


def test_a_token_affects_only_what_follows_it():
    model, params = random_model()
    first, second = plain_logits(model, params, [[3, 4, 5, 6], [3, 4, 9, 6]])
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-6)
    assert np.abs(first[3] - second[3]).max() > 1e-3


@pytest.mark.skipif(fastest_dtype("cpu") != "bfloat16", reason="without instructions for it, every product is widened")
@pytest.mark.parametrize("width", [576, 2048])
def test_decoding_on_a_cpu_does_not_widen_a_bfloat16_matrix(width):
    multiply = jax.jit(lambda x, matrix: matmul(make_layout(1).for_decoding(), x, matrix, 1))
    compiled = multiply.lower(jnp.ones((32, width), "bfloat16"), jnp.ones((3072, width), "bfloat16")).compile()
    assert f"f32[3072,{width}]" not in compiled.as_text()


@pytest.mark.parametrize("rows", [8, 96])
def test_a_wide_bfloat16_matmul_is_the_same_in_either_form(rows):
    rng = np.random.default_rng(0)
    x, matrix = (rng.integers(-2, 3, shape) for shape in ((1, rows, 32, 64), (3, 5, 32, 64)))
    layout = make_layout(1).for_decoding()
    found = matmul(layout, jnp.asarray(x, "bfloat16"), jnp.asarray(matrix, "bfloat16"), 2, jnp.float32)
    np.testing.assert_array_equal(found, np.einsum("brhd,ijhd->brij", x, matrix))
