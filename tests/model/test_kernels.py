"""The TPU's and the GPU's kernels, inside the real sampler and update, against a pass over whole sequences."""

import contextlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hintrl.errors import HintRLError
from hintrl.model.attention import tpu, trials
from hintrl.model.attention.autotune import MOST_ERROR
from hintrl.model.attention.gpu import Cudnn, PageList
from hintrl.model.attention.hopper import FusedPaged
from hintrl.model.attention.interface import Blocks, Heads, Span
from hintrl.model.attention.kernels import plain_kernels, usual_kernels
from hintrl.model.attention.plain import PlainPacked
from hintrl.model.attention.tpu import RaggedPaged, Slabs, Splash
from hintrl.model.attention.trials import PagedTrial
from hintrl.parallel.layout import absent_layout
from hintrl.parallel.slices import find_slice
from hintrl.records import Group, Passage, Problem, Prompt
from hintrl.sampling.jobs import Job
from hintrl.training.packing import Packer, lay_out
from tests.helpers import NumberPrompter, assert_trees_close, gradient, long_except, make_sampler, rollout
from tests.interpreter import gpu_interpreter, tpu_interpreter
from tests.models import plain_log_probs, random_model

pytestmark = pytest.mark.slow

# Seven query heads share a key head. The first layer has a window, and the second none.
SIZES = {
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "use_sliding_window": True,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
}
MESHES = pytest.mark.parametrize(
    "fsdp, tensor, head_dim",
    long_except([(1, 1, 64), (4, 2, 128)], (1, 1, 64)),
    ids=["one device, heads of 64", "eight, heads of 128"],
)
PAGED = {"tpu": RaggedPaged(queries=8, keys=16), "gpu": PageList(keys_at_once=4096)}
PACKED = {"tpu": Splash(block=128, interpret=True), "gpu": Cudnn(implementation="xla"), "plain": PlainPacked()}


@MESHES
@pytest.mark.parametrize("device", PAGED)
def test_decoding_through_a_kernel_equals_a_full_pass(device, fsdp, tensor, head_dim):
    """The rows share a prompt. The middle one ends first, and its neighbours go on into a new page."""
    model, params = random_model(fsdp, tensor, head_dim=head_dim, **SIZES)
    decoder = model.for_decoding().clone(paged_kernel=PAGED[device])
    job = Job(list(range(3, 18)), 3, [3, 1, 3], 1.0, 0)
    with tpu_interpreter() if device == "tpu" else contextlib.nullcontext():
        (completions,) = make_sampler(decoder, params, stop_ids=(), slots=4, pages=12, page=8).generate([job])
    assert [len(completion.tokens) for completion in completions] == job.limits
    for completion in completions:
        expected = plain_log_probs(model, params, job.prompt, completion.tokens)
        np.testing.assert_allclose(completion.log_probs, expected, atol=2e-4)


def test_the_fused_kernel_equals_a_full_pass_inside_the_sampler():
    """The rows go on from a third page into a fourth. They have two splits, and the window hides their first page."""
    sizes = {**SIZES, "num_attention_heads": 4, "sliding_window": 70}
    model, params = random_model(head_dim=64, **sizes)
    decoder = model.for_decoding().clone(paged_kernel=FusedPaged(split_pages=2))
    job = Job([3 + n % 37 for n in range(191)], 2, [3, 1], 1.0, 0)
    with gpu_interpreter():
        (completions,) = make_sampler(decoder, params, stop_ids=(), slots=2, pages=8, page=64).generate([job])
    for completion, length in zip(completions, job.limits, strict=True):
        expected = plain_log_probs(model, params, job.prompt, completion.tokens)
        np.testing.assert_allclose(completion.log_probs, expected, atol=2e-4)
        assert len(expected) == length


@pytest.mark.long
@pytest.mark.parametrize("heads, stages", [(Heads(2, 3, 128), 2), (Heads(1, 9, 256), 3)], ids=str)
def test_the_fused_kernel_passes_its_trial_in_bfloat16(monkeypatch, heads, stages):
    """A split has more pages than there are stages, so their memory is used again."""
    monkeypatch.setattr(trials, "ON_CPU", trials.ON_CPU._replace(row_tokens=384))
    with gpu_interpreter():
        error = PagedTrial("cpu", heads, "bfloat16", True, 64).error(FusedPaged(split_pages=4, stages=stages))
    assert 0 < error < MOST_ERROR["bfloat16"] / 3


@given(st.lists(st.integers(-1, 64 * 600 - 1), min_size=1, max_size=4), st.sampled_from([0, 1, 64, 65, 1024, 9000]))
def test_a_rows_splits_hold_each_page_that_it_sees_once(positions, window):
    blocks = Blocks(np.array(positions)[:, None], np.zeros((len(positions), 600), int))
    splits = FusedPaged().plan(blocks, Heads(1, 1, 64), 64, window)
    for position, firsts, ends in zip(positions, splits.first_NS.tolist(), splits.end_NS.tolist(), strict=True):
        seen = range(max(position - window + 1, 0) if window else 0, position + 1)
        read = [page for first, end in zip(firsts, ends, strict=True) for page in range(first, end)]
        assert read == sorted({token // 64 for token in seen})


@pytest.mark.parametrize(
    "hardware, dtype, width, expected",
    [
        ("h100-1", "bfloat16", 128, FusedPaged()),
        ("h200-1", "bfloat16", 256, FusedPaged()),
        ("h100-1", "bfloat16", 96, PageList()),
        ("h100-1", "float32", 128, PageList()),
        ("a100-1", "bfloat16", 128, PageList()),
        ("v5e-1", "bfloat16", 256, RaggedPaged(vector_mib=32)),
        ("v5e-1", "float32", 256, plain_kernels("tpu").paged),
        ("v4-8", "bfloat16", 128, RaggedPaged(vector_mib=15)),
    ],
)
def test_each_device_gets_a_paged_kernel_that_it_can_run(hardware, dtype, width, expected):
    layout = absent_layout(1, 1, find_slice(hardware))
    assert usual_kernels("auto", layout, dtype, Heads(2, 2, width)).paged == expected


def test_wide_heads_reach_the_ragged_kernel_one_to_a_page(monkeypatch):
    """With more, the kernel would need a strided load of 256 lanes, which the TPU's compiler lacks."""
    pages = set()

    def noting_pages(queries, pool, *, attend=tpu.ragged_paged_attention, **rest):
        pages.add(pool.shape[1:])
        return attend(queries, pool, **rest)

    monkeypatch.setattr(tpu, "ragged_paged_attention", noting_pages)
    with tpu_interpreter():
        error = PagedTrial("cpu", Heads(2, 2, 256), "bfloat16", False, 32).error(RaggedPaged(queries=32, keys=64))
    assert 0 < error < MOST_ERROR["bfloat16"] / 3
    assert pages == {(32, 2, 256)}


def test_the_page_list_grows_with_the_rows_and_changes_no_sample():
    model, params = random_model()
    jobs = [Job([3] * 40, 3, [30, 2, 9], 1.0, 0), Job([4, 5], 1, 12, 1.0, 1)]
    listing = make_sampler(model.clone(paged_kernel=PageList(keys_at_once=600)), params, stop_ids=()).generate(jobs)
    plain = make_sampler(model, params, stop_ids=()).generate(jobs)
    assert [[row.tokens for row in rows] for rows in listing] == [[row.tokens for row in rows] for rows in plain]
    assert [PageList().sized_for(8, pages).listed for pages in (1, 32, 33, 200)] == [32, 32, 64, 256]


@MESHES
@pytest.mark.parametrize("device", PACKED)
def test_the_gradient_through_a_kernel_equals_that_of_a_full_pass(device, fsdp, tensor, head_dim):
    """Rows that share prompts, over several blocks. Their loss is the mean of -log p, which needs no reward."""
    model, params = random_model(fsdp, tensor, remat=True, head_dim=head_dim, **SIZES)
    rng = np.random.default_rng(0)
    groups, sequences = [], []
    for prompt_length, lengths in ((20, (100, 1, 12)), (0, (5, 16))):
        prompt = Prompt(Problem("p", " ".join(map(str, rng.integers(3, 40, prompt_length))), ""))
        rollouts = [rollout(1, prompt, tokens=rng.integers(40, size=n).tolist()).as_supervised() for n in lengths]
        groups.append(Group(tuple(rollouts)))
        sequences += [(NumberPrompter().tokens(prompt), one.tokens) for one in rollouts]

    tokens_BT = np.array(
        [[*prompt, *response] + [0] * (128 - len(prompt + response)) for prompt, response in sequences]
    )
    trained_BT = np.array([[len(a) <= place < len(a + b) for place in range(1, 128)] for a, b in sequences])

    def whole_loss(params):
        logits_BTV = random_model(head_dim=head_dim, **SIZES)[0].apply({"params": params}, tokens_BT, tokens_BT >= 0)
        log_probs_BT = jnp.take_along_axis(jax.nn.log_softmax(logits_BTV[:, :-1]), tokens_BT[:, 1:, None], -1)[..., 0]
        return -log_probs_BT.mean(where=trained_BT)

    expected_loss, expected = jax.jit(jax.value_and_grad(whole_loss))(jax.device_get(params))
    found, metrics = gradient(model.clone(packed_kernel=PACKED[device]), params, groups, buffer=640)
    assert metrics["loss"] == pytest.approx(float(expected_loss), abs=1e-4)
    assert_trees_close(found, expected, atol=1e-4)


@pytest.mark.parametrize("heads", [Heads(3, 2, 64), Heads(1, 2, 96)], ids=str)
def test_the_ragged_kernel_takes_odd_heads_in_bfloat16(heads):
    with tpu_interpreter():
        error = PagedTrial("cpu", heads, "bfloat16", False, 32).error(RaggedPaged(queries=32, keys=64))
    assert 0 < error < MOST_ERROR["bfloat16"] / 3


def test_a_page_table_too_large_for_one_call_is_split(monkeypatch):
    monkeypatch.setattr(tpu, "MOST_TABLE_ENTRIES", 3 * tpu.LANES)
    with tpu_interpreter():
        assert PagedTrial("cpu", Heads(1, 1, 128), "float32", False, 32).error(RaggedPaged(queries=32, keys=96)) < 1e-5


@given(st.integers(1, 40), st.integers(1, 3), st.sampled_from([8, 16, 48, 64, 96, 128, 256]))
def test_slabs_have_a_shape_that_the_kernel_takes_and_keep_each_head_apart(K, Q, H):
    slabs = Slabs.of(K, H)
    assert slabs.number in (1, 2, 4) or slabs.number % 8 == 0
    assert slabs.width % tpu.LANES == 0
    assert slabs.number * slabs.heads_each >= K
    assert slabs.heads_each * H <= slabs.width


rows = st.lists(st.tuples(st.integers(1, 200), st.lists(st.integers(1, 300), min_size=1, max_size=40)), max_size=4)


@given(rows, st.sampled_from(["tpu", "gpu"]), st.integers(1, 2), st.sampled_from([64, 512, 2048]))
def test_whatever_is_packed_fits_the_kernel_and_each_token_sees_its_own_past(groups, device, shards, size):
    """Long prompts with many short responses would pass the room for copies of prompts, were the packer not told."""
    entries = [
        Passage(tuple(range(1000 * p, 1000 * p + prompt)), tuple(range(-length, 0)), 10**5 * p + 1000 * g)
        for p, (prompt, lengths) in enumerate(groups)
        for g, length in enumerate(lengths)
    ]
    checked = 0
    for loads in Packer(shards, size, 500, PACKED[device]).pack(entries):
        buffers = lay_out(loads)
        for entry in entries:
            for shard, last in np.argwhere(buffers.cells_BT == entry.cell + len(entry.response) - 1):
                places = jax.tree.map(lambda x, shard=shard: x[shard], buffers.inputs.places)
                if device == "tpu":
                    seen = places.source_U[places.start_T[last] : places.end_T[last]]
                else:
                    row, place = divmod(places.place_T[last], places.source_RU.shape[1])
                    seen = places.source_RU[row, : place + 1]
                assert tuple(buffers.inputs.tokens_BT[shard, seen]) == entry.prompt + entry.response[:-1]
                checked += 1
    assert checked == len(entries)


def test_a_range_beyond_32768_keys_survives_its_packing_and_one_beyond_the_limit_is_refused():
    kernel = Splash()
    places = kernel.lay_out(50_000, [[Span(range(0), range(40_000)), Span(range(0), range(40_000, 50_000))]])
    both_ends = jnp.asarray(places.start_T[0, 45_000]) << 16 | places.end_T[0, 45_000]
    assert np.flatnonzero(tpu._in_range(both_ends, jnp.arange(60_000))).tolist() == list(range(40_000, 45_001))
    with pytest.raises(HintRLError, match=r"model\.attention=plain"):
        replace(kernel, block=1024).lay_out(70_000, [[Span(range(0), range(70_000))]])
