"""An exported adapter gives our logits in PEFT, whatever the run started from."""

import json

import numpy as np
import pytest

import hintrl
from tests.models import (
    GEMMA,
    OLMO3,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_MOE,
    SMOLLM3,
    YARN,
    plain_logits,
    reference_logits,
    save_model_that_sees_images,
    save_reference_model,
)

pytestmark = pytest.mark.slow

KEYS = {"mesh.fsdp": 1, "model.dtype": "float32", "prompt.max_tokens": 32, "rollout.max_new_tokens": 16}
TOKENS = np.arange(30)[None]
SUPPORT = 302


def assert_peft_gives_our_logits(tmp_path, base, **keys):
    import peft
    import torch

    model, state = hintrl.load_model("base", {**KEYS, "model.path": base, "lora.rank": 3, "lora.alpha": 5, **keys})
    before = plain_logits(model._builder.model, state.weights, TOKENS)[..., :SUPPORT]
    rng = np.random.default_rng(0)
    state.params.update({name: x + 0.1 * rng.standard_normal(x.shape, "f4") for name, x in state.params.items()})
    ours = plain_logits(model._builder.model, state.weights, TOKENS)[..., :SUPPORT]
    assert np.abs(ours - before).max() > 0.1

    run = model.save(state, tmp_path / "run", 1)
    adapter = hintrl.export(run, tmp_path / "adapter", adapter=True)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(str(adapter))(torch.tensor(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(theirs[..., :SUPPORT], ours, atol=1e-3)
    merged = hintrl.export(run, tmp_path / "merged")
    np.testing.assert_allclose(reference_logits(merged, TOKENS)[..., :SUPPORT], ours, atol=1e-3)


@pytest.mark.parametrize(
    "family, fields",
    [
        *[("Qwen3", {"head_dim": 8}), ("SmolLM3", SMOLLM3), ("Qwen3_5", QWEN3_5)],
        *[("Qwen3Moe", QWEN3_MOE), ("Qwen3_5Moe", QWEN3_5_MOE), ("Olmo3", OLMO3)],
    ],
)
def test_an_adapter_names_the_model_that_it_was_trained_on(tmp_path, family, fields):
    assert_peft_gives_our_logits(tmp_path, save_reference_model(tmp_path / "model", family, **fields))
    assert not (tmp_path / "adapter/base").exists()


@pytest.mark.parametrize(
    "family, fields, needs_a_base",
    [("Gemma3", GEMMA, False), ("Qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}, False), ("Qwen3_5", QWEN3_5, True)],
)
def test_the_adapter_of_a_model_that_also_sees_images(tmp_path, family, fields, needs_a_base):
    save_model_that_sees_images(tmp_path / "model", family, **fields)
    assert_peft_gives_our_logits(tmp_path, tmp_path / "model")
    assert (tmp_path / "adapter/base").exists() == needs_a_base


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # those for the other class
@pytest.mark.parametrize("family, fields", [("Qwen3_5", QWEN3_5), ("Qwen3_5Moe", QWEN3_5_MOE)])
def test_an_adapter_of_qwen3_5_also_has_the_keys_of_the_whole_model_as_vllm_needs(tmp_path, family, fields):
    """vLLM maps model.language_model. to its own modules, as transformers' whole model has them, and ignores model."""
    import peft
    import torch

    whole = save_model_that_sees_images(tmp_path / "model", family, **fields, tie_word_embeddings=True)
    assert_peft_gives_our_logits(tmp_path, tmp_path / "model")
    found = peft.PeftModel.from_pretrained(whole, tmp_path / "adapter")(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(found, reference_logits(tmp_path / "merged", TOKENS), atol=1e-3)


def test_an_adapter_that_was_trained_from_a_workdir_comes_with_its_base(tmp_path, said):
    model, state = hintrl.load_model("base", {**KEYS, "model.path": save_reference_model(tmp_path / "model")})
    assert_peft_gives_our_logits(tmp_path, model.save(state, tmp_path / "first", 1))
    assert "base is exported too" in said.text


def test_an_adapter_keeps_a_yarn_override(tmp_path, said):
    base = save_reference_model(tmp_path / "model", max_position_embeddings=64)
    assert_peft_gives_our_logits(tmp_path, base, **{"model.rope_scaling": json.dumps(YARN)})
    assert "changed the RoPE" in said.text
