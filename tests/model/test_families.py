"""Windows, Gemma's norms and YaRN against transformers, on every path."""

import json

import jax
import numpy as np
import pytest

import hintrl
from hintrl import Problem
from hintrl.model.decoder import Decoder
from hintrl.parallel.layout import make_layout
from hintrl.workdir.models import open_model
from tests.helpers import long_except
from tests.models import (
    GEMMA,
    QWEN3_5,
    YARN,
    plain_logits,
    reference_logits,
    save_model_that_sees_images,
    save_reference_model,
)

pytestmark = pytest.mark.slow

KEYS = {
    **{"mesh.fsdp": 1, "model.dtype": "float32", "prompt.max_tokens": 96, "prompt.instruction": ""},
    **{"rollout.max_new_tokens": 60, "rollout.group_size": 4, "rollout.slots": 4, "rollout.problems_per_step": 1},
    **{"optim.updates_per_batch": 1, "optim.buffer_tokens": 256, "reward.grader": "exact"},
}
PROBLEM = Problem("1", "Which of these many different words was the quickest to type?", "7")
MODELS = {
    "gemma": ({"family": "Gemma3", **GEMMA}, {}),
    "mistral": ({"family": "Mistral", "sliding_window": 9}, {"model.attention": "cudnn"}),
    "yarn": ({"family": "Qwen2", "head_dim": 16, "rope_parameters": {**YARN, "rope_theta": 1e4}}, {}),
}


def their_log_probs(logits, prompt, response):
    table = np.asarray(jax.nn.log_softmax(logits[len(prompt) - 1 : -1]))
    return table[np.arange(len(response)), list(response)]


@pytest.mark.parametrize("name", long_except(MODELS, "gemma"))
def test_decoding_the_update_and_the_export_equal_transformers_past_the_window(tmp_path, name):
    folder = save_reference_model(tmp_path / "model", **MODELS[name][0])
    model, state = hintrl.load_model("base", {**KEYS, **MODELS[name][1], "model.path": folder})
    (group,), prompt = model.sample(state, [PROBLEM]), model._builder.prompter.tokens(hintrl.Prompt(PROBLEM))
    support = model._builder.support
    assert len(prompt) > 40
    assert max(len(rollout.tokens) for rollout in group.rollouts) > 40
    for rollout, scored in zip(group.rollouts, model.score(state, [(PROBLEM, r) for r in group.rollouts]), strict=True):
        logits = reference_logits(folder, [tokens := [*prompt, *rollout.tokens]])[0]
        for ours in (rollout.log_probs, scored):
            np.testing.assert_allclose(ours, their_log_probs(logits[:, :support], prompt, rollout.tokens), atol=1e-3)
    np.testing.assert_allclose(
        plain_logits(model._builder.model, state.params, [tokens])[0, :, :302], logits[:, :302], atol=1e-3
    )
    exported = hintrl.export(model.save(state, tmp_path / "run", 1), tmp_path / "out")
    np.testing.assert_allclose(reference_logits(exported, [tokens])[0], logits, atol=1e-5)
    rewarded = group.with_rollouts(r.with_reward(n) for n, r in enumerate(group.rollouts))
    metrics = hintrl.update(state, model.batches(state, [rewarded])[0])[1]
    assert float(metrics["policy/sampler_gap"]) < 1e-4 < float(metrics["optim/grad_norm"])


def test_yarn_can_be_switched_on_by_a_key_and_lengthens_the_context(tmp_path):
    folder = save_reference_model(tmp_path, "Qwen2", max_position_embeddings=64)
    source = open_model(str(folder), 0, 0, json.dumps(YARN))
    (folder / "config.json").write_text(json.dumps(source.config))
    ours = plain_logits(Decoder(source.spec, make_layout(1), 320), source.load_params(make_layout(1)), [range(200)])
    np.testing.assert_allclose(ours, reference_logits(folder, [range(200)]), atol=1e-3)
    assert source.spec.context == 512


def our_logits(folder, length=60):
    source = open_model(str(folder))
    return plain_logits(Decoder(source.spec, make_layout(1), 320), source.load_params(make_layout(1)), [range(length)])


@pytest.mark.parametrize("family, fields", [("Gemma3", GEMMA), ("Qwen3_5", QWEN3_5)])
def test_the_language_model_of_one_that_also_sees_images(tmp_path, family, fields):
    import torch

    theirs = save_model_that_sees_images(tmp_path, family, **fields)
    np.testing.assert_allclose(our_logits(tmp_path), theirs(torch.arange(60)[None]).logits.detach(), atol=1e-3)


def test_only_the_listed_layers_of_a_mistral_have_a_window(tmp_path):
    save_reference_model(tmp_path, "Mistral", sliding_window=9, head_dim=4)
    everywhere = reference_logits(tmp_path, [range(60)])
    config = json.loads((tmp_path / "config.json").read_text())
    config["layer_types"] = ["sliding_attention", "full_attention"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = reference_logits(tmp_path, [range(60)])
    assert np.abs(theirs - everywhere).max() > 0.1
    np.testing.assert_allclose(our_logits(tmp_path), theirs, atol=1e-3)


def test_layers_whose_pattern_does_not_divide_their_number_equal_transformers(tmp_path):
    """Two turns of the pattern are scanned, and one layer is left over."""
    kinds = ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
    folder = save_reference_model(tmp_path, "Gemma3", **{**GEMMA, "layer_types": kinds, "num_hidden_layers": 5})
    source = open_model(str(folder))
    ours = plain_logits(Decoder(source.spec, make_layout(1), 320), source.load_params(make_layout(1)), [range(60)])
    assert source.spec.period == 2
    np.testing.assert_allclose(ours, reference_logits(folder, [range(60)]), atol=1e-3)
