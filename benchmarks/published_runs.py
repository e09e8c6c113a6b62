"""The plan's time model, beside runs that others have measured with other engines.

python -m benchmarks.published_runs

It prints each run's range at the shares of the peak that hintrl ships, and then the shares that fit best. Four shares
are fitted, to the runs that are marked so: the products, the weights, and the KV cache on a TPU and on a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from tabulate import tabulate

from hintrl.configs.backbones.sizes import SIZES
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import absent_layout
from hintrl.parallel.slices import Slice, find_slice
from hintrl.planning.rates import ON_GPU, ON_TPU, Rates, Shares, rates_of
from hintrl.planning.seconds import Timer


def like(name: str, **sizes: Any) -> ModelSpec:
    return read_spec({**SIZES[name], **sizes})


LLAMA = "meta-llama/Llama-3.1-8B"
LLAMA_8B = like(LLAMA)
LLAMA_70B = like(LLAMA, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64)
QWEN_4B = like("Qwen/Qwen3-4B")
QWEN_8B = like("Qwen/Qwen3-4B", hidden_size=4096, intermediate_size=12288, tie_word_embeddings=False)
# MaxText's default model at global_parameter_scale=16.
DENSE_16B = like(LLAMA, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=64, vocab_size=32000)


def training_step(spec: ModelSpec, rows: int, length: int, recomputes: bool, rates: Rates) -> float:
    """With FSDP alone. `rows` are one chip's."""
    assert rates.hardware
    layout = absent_layout(rates.hardware.chips, 1, rates.hardware)
    timer = Timer(Decoder(spec, layout, spec.vocab, "bfloat16", remat=recomputes), rates)
    attention = timer.attention(rows * length**2 / 2, trained=True)
    return (timer.update_pass(rows * length) + attention + timer.optimizer_step()).total


def seconds_at(flops: float, spec: ModelSpec, rows: int, length: int, causal: bool) -> float:
    """A training step's, from the model FLOP/s that MaxText reports for a chip."""
    attention = 12 * spec.depth * np.prod(spec.heads) * length / (2 if causal else 1)
    return float(rows * length * (6 * spec.weights_per_token + attention) / flops)


def decode_step(spec: ModelSpec, rows: int, prompt: int, response: int, dtype: str, rates: Rates) -> float:
    """On `tensor` alone, halfway through the responses."""
    assert rates.hardware
    layout = absent_layout(1, rates.hardware.chips, rates.hardware).for_decoding()
    timer = Timer(Decoder(spec, layout, spec.vocab, dtype), rates)
    return (timer.decode_step(rows) + timer.cache_reads(rows * (prompt + response / 2))).total


class Run(NamedTuple):
    name: str
    hardware: Slice
    measured: float  # seconds
    predict: Callable[[Rates], float]
    is_fitted: bool
    source: str

    def predicted(self, on_tpu: Shares = ON_TPU, on_gpu: Shares = ON_GPU) -> float:
        shares = on_tpu if self.hardware.chip.platform == "tpu" else on_gpu
        return self.predict(rates_of(self.hardware)._replace(shares=shares))


def _decoding(name: str, hardware: str, rows: int, prompt: int, response: int, ms: float, is_fitted: bool) -> Run:
    spec, source = {"Qwen3-8B": (QWEN_8B, "sglang-jax's cookbook"), "Llama-3.3-70B": (LLAMA_70B, "tpu-recipes")}[name]
    predict = partial(decode_step, spec, rows, prompt, response, "bfloat16")
    title = f"decode {name}, {rows} rows, prompts of {prompt:,}"
    return Run(title, find_slice(hardware), ms / 1000, predict, is_fitted, source)


_H100 = find_slice("h100-1")
FP8_ROWS = 450  # the source gives none. So many rows of 2,176 tokens fill the card's memory
RUNS = [
    Run(
        "train Llama-3.1-8B",
        find_slice("v6e-16"),
        3.393,
        partial(training_step, LLAMA_8B, 3, 8192, False),
        is_fitted=True,
        source="tpu-recipes",
    ),
    Run(
        "train Qwen3-4B",
        find_slice("a100-8"),
        seconds_at(178e12, QWEN_4B, 8, 2048, causal=True),
        partial(training_step, QWEN_4B, 8, 2048, False),
        is_fitted=True,
        source="MaxText PR 4478",
    ),
    Run(
        "train a dense 16B",
        find_slice("v5e-256"),
        seconds_at(120e12, DENSE_16B, 6, 2048, causal=False),
        partial(training_step, DENSE_16B, 6, 2048, True),
        is_fitted=True,
        source="MaxText's configs",
    ),
    _decoding("Qwen3-8B", "v6e-4", 64, 1024, 1024, 11.1, is_fitted=True),
    _decoding("Qwen3-8B", "v6e-4", 256, 1024, 1024, 30.0, is_fitted=True),
    _decoding("Qwen3-8B", "v6e-4", 64, 4096, 1024, 21.1, is_fitted=False),
    _decoding("Llama-3.3-70B", "v6e-8", 64, 1000, 1000, 23.1, is_fitted=True),
    _decoding("Llama-3.3-70B", "v6e-8", 128, 1000, 1000, 30.7, is_fitted=False),
    Run(
        "decode Llama-3.1-8B in FP8",
        _H100._replace(chip=_H100.chip._replace(flops=2 * _H100.chip.flops)),
        FP8_ROWS / 22_714,
        partial(decode_step, LLAMA_8B, FP8_ROWS, 128, 2048, "float8_e4m3fn"),
        is_fitted=True,
        source="TensorRT-LLM's overview",
    ),
]


def fitted_shares() -> tuple[Shares, Shares]:
    """A TPU's and a GPU's, with the least squared error in the logarithm of the time. None may pass 90%."""

    def shares_of(values: np.ndarray) -> tuple[Shares, Shares]:
        products, weights, tpu_cache, gpu_cache = values
        on_tpu = Shares(products, products, weights, tpu_cache, weights, ON_TPU.spread)
        return on_tpu, on_tpu._replace(cache=gpu_cache)

    def errors(values: np.ndarray) -> list[float]:
        return [np.log(run.predicted(*shares_of(values)) / run.measured) for run in RUNS if run.is_fitted]

    return shares_of(least_squares(errors, [0.5] * 4, bounds=(0.05, 0.9)).x)


def main() -> None:
    table = []
    for run in RUNS:
        likely = 1000 * run.predicted()
        ends = f"{likely / ON_TPU.spread:,.1f} to {likely * ON_TPU.spread:,.1f}"
        use = "fitted" if run.is_fitted else "held out"
        table.append([run.name, run.hardware.name, f"{1000 * run.measured:,.1f}", ends, use, run.source])
    titles = ["run", "hardware", "measured step, ms", "the model's range, ms", "use", "source"]
    print(tabulate(table, titles, "github", disable_numparse=True))
    on_tpu, on_gpu = fitted_shares()
    print(
        f"\nThe best fit: products {on_tpu.matmuls:.2f}, weights {on_tpu.weights:.2f}, and the KV cache "
        f"{on_tpu.cache:.2f} on a TPU and {on_gpu.cache:.2f} on a GPU."
    )


if __name__ == "__main__":
    main()
