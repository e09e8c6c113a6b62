"""The decoder as a Flax user expects it."""

import flax.errors
import jax
import numpy as np
import pytest

import hintrl
from hintrl.model.lora import Lora
from tests.helpers import ROOT
from tests.manual_check import blocks
from tests.models import random_model, reference_logits

TOKENS = np.array([[3, 4, 5, 6], [7, 8, 9, 1]])


def test_init_gives_params_that_apply_takes():
    model = random_model()[0]
    variables = jax.jit(model.init)(jax.random.key(0), TOKENS)
    params = variables["params"]
    assert {name: x.shape for name, x in params.items()} == {n: w.shape for n, w in model.spec.weights().items()}
    assert (params["final_norm"] == 1).all()
    assert params["embed"].std() == pytest.approx(0.02, rel=0.1)
    assert (params["embed"] != model.init(jax.random.key(1), TOKENS)["params"]["embed"]).any()
    logits = model.apply(variables, TOKENS)
    assert logits.shape == (2, 4, model.spec.vocab)
    np.testing.assert_allclose(logits, model.apply(variables, TOKENS, np.ones((2, 4), bool)))
    grads = jax.jit(jax.grad(lambda variables: model.apply(variables, TOKENS)[0, -1, 3]))(variables)
    assert all(np.isfinite(x).all() and x.any() for x in grads["params"].values())


def test_new_adapters_change_nothing():
    plain = random_model()[0]
    model = plain.clone(lora=Lora(2, 4.0))
    params = model.init(jax.random.key(0), TOKENS)["params"]
    assert params["layer_qkv_lora_a"].any()
    frozen = {name: params[name] for name in plain.spec.weights()}
    np.testing.assert_allclose(model.apply({"params": params}, TOKENS), plain.apply({"params": frozen}, TOKENS))


def test_a_missing_or_misshapen_param_is_flaxs_own_error():
    model, params = random_model()
    with pytest.raises(flax.errors.ScopeParamNotFoundError, match="embed"):
        model.apply({"params": {name: x for name, x in params.items() if name != "embed"}}, TOKENS)
    with pytest.raises(flax.errors.ScopeParamShapeError, match="final_norm"):
        model.apply({"params": {**params, "final_norm": np.ones(3)}}, TOKENS)


def test_the_manuals_logits_are_those_of_transformers(demo_model):
    (example,) = [block for block in blocks(ROOT / "docs/library.md", "python") if "decoder" in block]
    names = {}
    exec(example, names)
    np.testing.assert_allclose(names["logits"], reference_logits(demo_model, [names["tokens"]]), atol=1e-3)


@pytest.mark.parametrize("trainable", [True, False])
def test_a_state_gives_logits_where_its_two_meshes_differ(demo_model, trainable):
    _, state = hintrl.load_model("demo", {"mesh.fsdp": 8, "mesh.decode_tensor": 2, "lora.rank": 2}, trainable)
    logits = state.decoder.apply({"params": state.weights}, TOKENS)
    np.testing.assert_allclose(logits, reference_logits(demo_model, TOKENS.tolist()), atol=1e-3)


def test_a_model_that_only_samples_holds_its_weights_once_in_its_own_dtype(demo_model):
    model, state = hintrl.load_model("demo", {"mesh.fsdp": 1, "model.dtype": "bfloat16"}, trainable=False)
    assert sum(array.nbytes for array in state.weights.values()) == 2 * state.decoder.spec.weight_count
    sampler = model._actor.sampler
    sampler.use(state.weights)
    assert set(map(id, sampler.engine.params.values())) == set(map(id, state.weights.values()))
