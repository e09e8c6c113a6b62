"""Qwen3.5 and SmolLM3 against transformers, one sequence at a time: its own packed form lets state leak."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hintrl.model.decoder import Decoder
from hintrl.model.recurrence.packed import CHUNK
from hintrl.model.weights import _hf_tensors
from hintrl.parallel.layout import make_layout
from hintrl.records import Passage
from hintrl.sampling.jobs import Job
from hintrl.training.packing import NO_CELL, Packer, lay_out
from hintrl.training.policy import Policy
from hintrl.training.scoring import read_buffers, score
from hintrl.workdir.models import open_model
from tests.helpers import make_sampler
from tests.models import QWEN3_5, SMOLLM3, plain_logits, reference_logits, save_reference_model

pytestmark = pytest.mark.slow

FAMILIES = {"Qwen3_5": QWEN3_5, "SmolLM3": SMOLLM3}
BUFFER = 5 * CHUNK + 8


class Reference:
    def __init__(self, folder):
        import transformers

        self.source = open_model(str(folder))
        self.theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def ours(self, fsdp=1, tensor=1, **fields):
        model = Decoder(self.source.spec, make_layout(fsdp, tensor), self.source.spec.vocab, **fields)
        return model, self.source.load_params(model.layout)

    def log_probs(self, prompt, response):
        import torch

        logits = self.theirs(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(response)), list(response)]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return functools.cache(
        lambda family: Reference(save_reference_model(tmp_path_factory.mktemp(family), family, **FAMILIES[family]))
    )


def pairs_of(lengths, seed=0):
    """`lengths` has, for each prompt, its own and those of its responses."""
    rng = np.random.default_rng(seed)
    pairs = []
    for prompt_length, response_lengths in lengths:
        prompt = tuple(rng.integers(300, size=prompt_length).tolist())
        pairs += [(prompt, rng.integers(300, size=length)) for length in response_lengths]
    return pairs


def test_the_plain_pass_equals_transformers_with_two_turns_of_the_pattern_and_a_layer_left_over(tmp_path):
    kinds = (QWEN3_5["layer_types"] * 3)[:7]
    keys = {**QWEN3_5, "num_hidden_layers": 7, "layer_types": kinds, "attention_bias": True}
    model, params = Reference(save_reference_model(tmp_path, "Qwen3_5", **keys)).ours()
    is_real = np.arange(75)[None] >= 5
    ours = plain_logits(model, params, [[9] * 5 + [*range(70)]], is_real)
    np.testing.assert_allclose(ours[:, 5:], reference_logits(tmp_path, [range(70)]), atol=1e-3)


@pytest.mark.parametrize(
    "family, fsdp, tensor", [("Qwen3_5", 1, 1), ("Qwen3_5", 2, 4), ("Qwen3_5", 1, 8), ("SmolLM3", 2, 4)]
)
def test_decoding_with_shared_prompts_retries_and_a_full_pool_equals_transformers(reference, family, fsdp, tensor):
    """Pages hold 4 tokens and a call prefills 3, so prompts end on both sides of a page's border, and of a call's."""
    model, params = reference(family).ours(fsdp, tensor)
    sampler = make_sampler(model.for_decoding(), params, slots=4, pages=16)
    bare = list(range(3, 17))
    jobs = [Job(bare[:length], 3, 16, 1.0, seed=length) for length in (1, 2, 4, 5, 6, 13, 14)]
    jobs += [Job(bare, 1, 16, 1.0, 0), Job([*bare[:9], 20, 21, 22, *bare[9:]], 12, 16, 1.0, 1, bare)]
    for job, completions in zip(jobs, sampler.generate(jobs), strict=True):
        for completion in completions:
            expected = reference(family).log_probs(job.prompt, completion.tokens).detach()
            np.testing.assert_allclose(completion.log_probs, expected, atol=1e-3)
    counts = sampler.tally.values()
    assert counts["sampler/set_aside"] > 0
    assert counts["sampler/reused_tokens"] > 0


def test_a_group_prefills_its_prompt_once_and_a_later_one_prefills_it_again(reference):
    model, params = reference("Qwen3_5").ours()
    sampler = make_sampler(model.for_decoding(), params, slots=4, pages=16)
    for prefilled in (13, 26):
        sampler.generate([Job(list(range(3, 17)), 4, 2, 1.0, 0)])
        assert sampler.tally.values()["sampler/prefilled_tokens"] == prefilled


NEAR_A_BORDER = st.sampled_from([1, 2, 3, 4, 5, 30, CHUNK - 1, CHUNK, CHUNK + 1, CHUNK + 2, 2 * CHUNK + 1])
LENGTHS = st.lists(st.tuples(NEAR_A_BORDER, st.lists(NEAR_A_BORDER, min_size=1, max_size=4)), min_size=1, max_size=3)


class OneSize(Packer):
    """So that a test compiles once."""

    @property
    def sizes(self):
        return [self.buffer_tokens]


@pytest.fixture(scope="module")
def scorer(reference):
    model, params = reference("Qwen3_5").ours()
    return functools.partial(score, Policy(model, 1.0, BUFFER), OneSize(1, BUFFER, BUFFER), params)


@settings(max_examples=25)
@given(lengths=LENGTHS)
@example(lengths=[(CHUNK + 1, [CHUNK, CHUNK, 1]), (1, [2, 2]), (3, [1, 1, 1])])
def test_packed_rows_equal_transformers_wherever_the_chunks_borders_fall(reference, scorer, lengths):
    pairs = pairs_of(lengths)
    for pair, ours in zip(pairs, scorer(pairs), strict=True):
        np.testing.assert_allclose(ours, reference("Qwen3_5").log_probs(*pair).detach(), atol=1e-3)


@pytest.mark.parametrize("changed", range(5))
def test_changing_one_row_of_a_buffer_changes_no_bit_of_another(scorer, changed):
    pairs = pairs_of([(40, [70, 20, 3]), (9, [60, 2])])
    before = scorer(pairs)
    prompt, response = pairs[changed]
    pairs[changed] = prompt, (response + 1) % 300
    is_same = [np.array_equal(first, second) for first, second in zip(before, scorer(pairs), strict=True)]
    assert is_same == [number != changed for number in range(5)]


@pytest.mark.parametrize("family, fsdp, tensor", [("Qwen3_5", 1, 1), ("Qwen3_5", 4, 2), ("SmolLM3", 4, 2)])
def test_the_packed_gradient_equals_transformers(reference, family, fsdp, tensor):
    model, params = reference(family).ours(fsdp, tensor, remat=fsdp > 1)
    pairs = pairs_of([(CHUNK + 1, [CHUNK, 40, 1]), (1, [5]), (3, [CHUNK + 1, 2]), (20, [9, 9])])
    (loads,) = OneSize(fsdp, BUFFER, BUFFER).pack([Passage(*pair, cell=0) for pair in pairs])
    buffers = lay_out(loads)

    def total(params):
        scores, _ = read_buffers(Policy(model, 1.0, BUFFER), params, buffers, with_entropy=False)
        return scores.log_probs.mean(where=buffers.cells_BT != NO_CELL)

    value, gradient = jax.jit(jax.value_and_grad(total))(params)
    theirs = reference(family).theirs
    theirs.zero_grad()
    expected = sum(reference(family).log_probs(*pair).sum() for pair in pairs) / sum(len(row) for _, row in pairs)
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), abs=1e-4)
    ours = dict(_hf_tensors(model.spec, jax.device_get(gradient)))
    for name, weight in theirs.named_parameters():
        largest = weight.grad.abs().max().item()
        assert largest > 0, name
        np.testing.assert_allclose(ours[name], weight.grad, atol=1e-3 * largest, err_msg=name)
