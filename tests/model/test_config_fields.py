"""Every field of transformers' config classes is read, or refused, or leaves the model's output as it is."""

import copy
import json

import numpy as np
import pytest

from hintrl import HintRLError
from hintrl.model.families import FAMILIES, FIXED, read_spec
from tests.models import QWEN3_5, QWEN3_5_MOE, QWEN3_MOE, SIZES, disturb

pytestmark = pytest.mark.slow

WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
OWN_FIELDS = {
    "ministral": WINDOWS,
    "smollm3": {**WINDOWS, "use_sliding_window": True, "no_rope_layer_interval": 2},
    "qwen2": {**WINDOWS, "use_sliding_window": True},
    "qwen3": {**WINDOWS, "use_sliding_window": True},
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": {**QWEN3_MOE, "mlp_only_layers": [0], "sliding_window": 5, "use_sliding_window": True},
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "olmo3": WINDOWS,
    "gemma3_text": WINDOWS,
}
FOR_AN_EMPTY_FIELD = [True, False, 3, 0.5]
OTHER_TEXT = {"hidden_act": "relu", "hidden_activation": "relu"}
# They say how transformers runs the model or what it returns, not what the model is.
ABOUT_THE_CALL = {"return_dict", "dtype", "transformers_version", "model_type", "architectures"}


def their_config(fields):
    import transformers

    return transformers.AutoConfig.for_model(**copy.deepcopy(fields))


def small_config(family):
    fields = {**SIZES, "model_type": family, "head_dim": 16, "pad_token_id": None, **OWN_FIELDS.get(family, {})}
    return json.loads(their_config({**fields, "bos_token_id": 1, "eos_token_id": 2}).to_json_string(use_diff=False))


def their_model(fields, weights=None):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(their_config(fields)).eval()
    if weights is None:
        disturb(model)
    else:
        model.load_state_dict(weights, strict=False)
    return model


def logits_of(model):
    import torch

    with torch.no_grad():
        return model(torch.arange(5, 25)[None]).logits.numpy()


def variants_of(fields):
    """Each is the name of a field, and the fields with another value in that one."""
    for name, value in fields.items():
        if name in ABOUT_THE_CALL:
            continue
        for other in other_values(name, value):
            yield name, {**fields, name: other}


def other_values(name, value):
    match value:
        case bool():
            return [not value]
        case int() | float():
            return [2 * value or 0.5]
        case None:
            return FOR_AN_EMPTY_FIELD
        case str():
            return [OTHER_TEXT.get(name, "other")]
        case list():
            return [value[::-1]]
    return [fields for _, fields in variants_of(value)]


def unheeded_fields(fields):
    """Those that change transformers' logits and not our spec, and how many were found to change neither."""
    spec = read_spec(fields)
    model = their_model(fields)
    expected = logits_of(model)
    unheeded = set()
    harmless = 0
    for name, changed in variants_of(fields):
        try:
            if read_spec(changed) != spec:
                continue
        except HintRLError:
            continue
        try:
            logits = logits_of(their_model(changed, model.state_dict()))
        except Exception:  # no model has a value that transformers refuses
            continue
        if np.allclose(logits, expected, atol=1e-5):
            harmless += 1
        else:
            unheeded.add(name)
    return unheeded, harmless


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_that_changes_transformers_logits_is_ignored(family):
    unheeded, harmless = unheeded_fields(small_config(family))
    assert not unheeded
    assert harmless >= 5


def test_a_field_that_is_ignored_would_be_caught(monkeypatch):
    monkeypatch.delitem(FIXED, "final_logit_softcapping")
    assert unheeded_fields(small_config("gemma3_text"))[0] == {"final_logit_softcapping"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_field_that_is_left_out_has_transformers_default_or_is_asked_for(family):
    fields = small_config(family)
    for name in fields.keys() - {"model_type"}:
        fewer = {key: value for key, value in fields.items() if key != name}
        try:
            ours = read_spec(fewer)
        except HintRLError:
            continue
        assert ours == read_spec(their_config(fewer).to_dict()), name
