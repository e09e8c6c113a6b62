"""Qwen3-MoE, Qwen3.5-MoE and OLMo 3 against transformers, and the grouped kernels against plain sums."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from hintrl.model.grouped.choice import fault_of
from hintrl.model.grouped.gpu import Triton
from hintrl.model.grouped.kernels import RaggedDot, TileLoop, grouped_matmul
from hintrl.model.grouped.tiles import tiles_for, to_rows, to_tokens
from hintrl.model.weights import _hf_tensors
from hintrl.records import Passage
from hintrl.sampling.jobs import Job
from hintrl.training.packing import NO_CELL, lay_out
from hintrl.training.policy import Policy
from hintrl.training.scoring import read_buffers
from tests.helpers import assert_trees_close, long_except, make_sampler
from tests.model.test_recurrence import OneSize, Reference, pairs_of
from tests.models import OLMO3, QWEN3_5_MOE, QWEN3_MOE, plain_logits, reference_logits, save_reference_model

pytestmark = pytest.mark.slow

FAMILIES = {"Qwen3Moe": QWEN3_MOE, "Qwen3_5Moe": QWEN3_5_MOE, "Olmo3": OLMO3}
BUFFER = 128


def favour_one_expert_and_shun_another(model):
    """The stream's first number is a constant, which sends every token to expert 0, and none to expert 1."""
    for name, weight in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            weight.data[:, 0] = 8
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")):
            weight.data[..., 0, :] = 0
        elif name.endswith("mlp.gate.weight"):
            weight.data[:, 0] = 0
            weight.data[:2] = 0
            weight.data[0, 0], weight.data[1, 0] = 1.5, -1.5


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @functools.cache
    def of(family):
        edit = favour_one_expert_and_shun_another if "Moe" in family else None
        return Reference(save_reference_model(tmp_path_factory.mktemp(family), family, edit=edit, **FAMILIES[family]))

    return of


def on_meshes(*meshes):
    return [(family, *mesh) for family in FAMILIES for mesh in meshes]


@pytest.mark.parametrize(
    "family, fsdp, tensor",
    long_except([*on_meshes((1, 1), (2, 4)), ("Qwen3Moe", 1, 8)], *on_meshes((1, 1)), ("Qwen3Moe", 2, 4)),
)
def test_decoding_equals_transformers(reference, family, fsdp, tensor):
    model, params = reference(family).ours(fsdp, tensor)
    sampler = make_sampler(model.for_decoding(), params, slots=4, pages=16)
    bare = list(range(3, 17))
    jobs = [Job(bare[:length], 3, 16, 1.0, seed=length) for length in (1, 5, 14)]
    jobs.append(Job([*bare[:9], 20, 21, 22, *bare[9:]], 12, 16, 1.0, 1, bare))
    for job, completions in zip(jobs, sampler.generate(jobs), strict=True):
        for completion in completions:
            expected = reference(family).log_probs(job.prompt, completion.tokens).detach()
            np.testing.assert_allclose(completion.log_probs, expected, atol=1e-3)
    if model.spec.mixtures:
        assert sampler.engine.params["layer_0_experts_down"].addressable_shards[0].data.shape == (8 // tensor, 32, 24)


@pytest.mark.parametrize(
    "family, fsdp, tensor, kernel",
    long_except(
        [(*case, TileLoop()) for case in on_meshes((1, 1), (4, 2))]
        + [("Qwen3Moe", 2, 4, RaggedDot()), ("Qwen3Moe", 2, 2, Triton(interpret=True))],
        *[(family, 1, 1, TileLoop()) for family in FAMILIES],
        ("Qwen3Moe", 4, 2, TileLoop()),
    ),
)
def test_the_packed_gradient_equals_transformers(reference, family, fsdp, tensor, kernel):
    model, params = reference(family).ours(fsdp, tensor, remat=fsdp > 1, grouped_kernel=kernel)
    pairs = pairs_of([(17, [30, 20, 1]), (1, [5]), (9, [9, 9])])
    (bins,) = OneSize(fsdp, BUFFER, BUFFER).pack([Passage(*pair, cell=0) for pair in pairs])
    buffers = lay_out(bins)

    def total(params):
        scores, live = read_buffers(Policy(model, 1.0, BUFFER), params, buffers, with_entropy=False)
        return scores.log_probs.mean(where=buffers.cells_BT != NO_CELL), live

    (value, live), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(params)
    theirs = reference(family).theirs
    theirs.zero_grad()
    expected = sum(reference(family).log_probs(*pair).sum() for pair in pairs) / sum(len(row) for _, row in pairs)
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), abs=1e-4)

    gradient = jax.device_get(gradient)
    ours = dict(_hf_tensors(model.spec, gradient))
    for place, number in enumerate(model.spec.mixtures):
        for name in ("gate_up", "down"):
            ours[f"model.layers.{number}.mlp.experts.{name}_proj"] = gradient[f"layer_experts_{name}"][place]
    for name, weight in theirs.named_parameters():
        largest = weight.grad.abs().max().item()
        assert largest > 0, name
        np.testing.assert_allclose(ours[name], weight.grad, atol=1e-3 * largest, err_msg=name)
    if model.spec.mixtures:
        load = model.spec.route_shape.counts(buffers.inputs.routing, live, buffers.inputs.routing.is_real_BT).load_LE[0]
        assert load[:2].tolist() == [buffers.inputs.routing.is_real_BT.sum(), 0]
        assert params["layer_experts_down"].addressable_shards[0].data.shape[1:] == (8 // (fsdp * tensor), 32, 24)


def test_fused_and_separate_experts_load_alike_also_in_shards(tmp_path):
    keys = {
        **QWEN3_MOE,
        "norm_topk_prob": True,
        "mlp_only_layers": [],
        "decoder_sparse_step": 2,
        "num_hidden_layers": 5,
    }
    separate = Reference(save_reference_model(tmp_path / "separate", "Qwen3Moe", **keys))
    separate.theirs.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.1.mlp.experts.7.up_proj.weight" in load_file(tmp_path / "separate/model.safetensors")
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "fused/model.safetensors")
    model, params = separate.ours()
    assert_trees_close(jax.device_get(Reference(tmp_path / "fused").ours(4, 2)[1]), jax.device_get(params), atol=0)
    tokens = [range(40)]
    np.testing.assert_allclose(
        plain_logits(model, params, tokens), reference_logits(tmp_path / "fused", tokens), atol=1e-3
    )
    assert model.spec.weight_count == separate.theirs.num_parameters()


@functools.partial(jax.jit, static_argnums=0)
def through_tiles(tile, x, matrices, experts):
    tiles = tiles_for(experts, len(matrices), tile)
    return to_tokens("cpu", grouped_matmul(TileLoop(), to_rows("cpu", x, tiles), matrices, tiles), tiles)


@settings(max_examples=60)
@given(tile=st.sampled_from([1, 4, 16]), choices=st.lists(st.permutations(range(-1, 5)), min_size=9, max_size=9))
def test_no_token_is_dropped_whatever_the_routes(tile, choices):
    """Of the six experts, the first and the last two are on other devices."""
    rng = np.random.default_rng(0)
    x, matrices = rng.standard_normal((9, 5), "f4"), rng.standard_normal((3, 7, 5), "f4")
    experts = np.array(choices)[:, :4]
    expected = np.einsum("ne,eoi,ni->no", (experts[..., None] == np.arange(3)).sum(1), matrices, x)
    np.testing.assert_allclose(through_tiles(tile, x, matrices, experts), expected, atol=1e-4)


@pytest.mark.parametrize("kernel, dtype", [(Triton(interpret=True), "bfloat16"), (RaggedDot(), "float32")])
def test_each_devices_kernel_passes_a_runs_check(kernel, dtype):
    assert fault_of(kernel, "cpu", dtype, 40, 192) == ""


def test_a_wrong_kernel_or_one_that_does_not_compile_fails_it():
    class Wrong(RaggedDot):
        def outer(self, y_RO, x_RI, tiles):
            return jnp.roll(super().outer(y_RO, x_RI, tiles), 1, axis=0)

    assert "it is off by" in fault_of(Wrong(), "cpu", "float32", 16, 16)
    assert "interpret mode" in fault_of(Triton(), "cpu", "float32", 16, 16)
