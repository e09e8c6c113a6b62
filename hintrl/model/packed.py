"""Attention in a packed buffer: a token sees its prompt and its own row, and other blocks are never computed.

On a TPU that is splash, JAX's block-sparse kernel. Elsewhere it is `blocks`. cuDNN has no such mask to skip by: it
is given a dense one, and computes every block.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import PartitionSpec

from hintrl.model import blocks
from hintrl.model.attention import KeysValues, Layer
from hintrl.parallel.layout import Layout

RESIDUALS = "attention"  # their name, for the rematerialisation policy
SPLASH_BLOCKS = 512, 256, 128
# (tokens in a block, pairs of blocks computed at once). A CPU wants a round to stay in its cache.
CPU_BLOCKS, ACCELERATOR_BLOCKS = (64, 4), (128, 32)


class Spans(NamedTuple):
    """What each token of a buffer sees: from `own_start` to itself, and from `prompt_start` up to `prompt_end`."""

    own_start: Any
    prompt_start: Any
    prompt_end: Any


def sees(spans: Spans, query: jax.Array, key: jax.Array) -> jax.Array:
    """`spans` are those of `query`."""
    own_start, prompt_start, prompt_end = spans
    return ((own_start <= key) & (key <= query)) | ((prompt_start <= key) & (key < prompt_end))


def within(window: int, spans: Spans) -> Spans:
    """A row continues its prompt, so what the row leaves of the window reaches back from the prompt's end."""
    query = jnp.arange(spans.own_start.shape[-1])
    left = window - (query - spans.own_start + 1)
    prompt_start = jnp.clip(spans.prompt_end - left, spans.prompt_start, spans.prompt_end)
    return Spans(jnp.maximum(spans.own_start, query - window + 1), prompt_start, spans.prompt_end)


def attention(
    layout: Layout, kind: str, spans: Spans, window: int = 0
) -> Callable[[jax.Array, KeysValues, Layer], jax.Array]:
    """Works out the blocks of [B, T] buffers once, and returns the function that every layer calls."""
    block, at_once = CPU_BLOCKS if layout.platform == "cpu" else ACCELERATOR_BLOCKS
    B, T = spans.own_start.shape
    block = SPLASH_BLOCKS[-1] if kind == "splash" else min(block, T)
    padding = -T % block
    itself = jnp.broadcast_to(jnp.arange(T, T + padding), (B, padding))
    spans = Spans(*(jnp.concatenate([x, itself], axis=1) for x in spans))
    kinds: dict[str, tuple[Callable[[Spans], Any], Callable[..., jax.Array]]] = {
        "splash": (functools.partial(_splash_kernel, layout.platform != "tpu"), _splash),
        "cudnn": (_dense_mask, functools.partial(_dense, "cudnn" if layout.platform == "gpu" else "xla")),
        "plain": (lambda one: (one, _visible_pairs(block, at_once, one)), functools.partial(_blockwise, block)),
    }
    plan_of, local = kinds[kind]
    plans = jax.vmap(plan_of)(within(window, spans)) if window else None, jax.vmap(plan_of)(spans)

    def on_shard(*arguments: Any) -> jax.Array:
        """A loop and not `vmap`, since each buffer has its own number of blocks. A shard usually has one."""
        return jnp.stack([local(*jax.tree.map(lambda x, b=b: x[b], arguments)) for b in range(len(arguments[0]))])

    def padded(x_BKT: jax.Array) -> jax.Array:
        return jnp.pad(x_BKT, [(0, padding if axis == 2 else 0) for axis in range(x_BKT.ndim)])

    def attend(q_BTKQH: jax.Array, kv: KeysValues, layer: Layer) -> jax.Array:
        heads = layout.sharding(("batch", "kv_heads"), kv.keys.shape[:2]).spec
        specs = heads, heads, heads, PartitionSpec(*heads[:1])
        sharded = jax.shard_map(on_shard, mesh=layout.mesh, in_specs=specs, out_specs=heads, check_vma=False)
        return sharded(*map(padded, (q_BTKQH.swapaxes(1, 2), *kv)), layer.choose(*plans))[:, :, :T].swapaxes(1, 2)

    return attend


def _dense_mask(spans: Spans) -> jax.Array:
    at = jnp.arange(len(spans.own_start))
    return sees(Spans(*(x[:, None] for x in spans)), at[:, None], at)


def _dense(implementation: Any, q_KTQH: jax.Array, k_KTH: jax.Array, v_KTH: jax.Array, mask_TU: jax.Array) -> jax.Array:
    K, T, Q, H = q_KTQH.shape
    q, k, v = (x.swapaxes(0, 1).reshape(1, T, -1, H) for x in (q_KTQH, k_KTH, v_KTH))
    out = jax.nn.dot_product_attention(q, k, v, mask=mask_TU[None, None], implementation=implementation)
    return out.reshape(T, K, Q, H).swapaxes(0, 1)


def _splash_kernel(interpret: bool, spans: Spans) -> Any:
    block = next(size for size in SPLASH_BLOCKS if len(spans.own_start) % size == 0)
    kernel = splash.make_splash_mqa_single_device(
        _dense_mask(spans)[None],
        block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),  # forward, dkv and dq
        residual_checkpoint_name=RESIDUALS,
        interpret=interpret,
    )
    # JAX has made these flags arrays, and would then fail to branch on them. They only name a scope.
    for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
        setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=None))
    return kernel


def _splash(q_KTQH: jax.Array, k_KTH: jax.Array, v_KTH: jax.Array, kernel: Any) -> jax.Array:
    return jax.vmap(kernel)(q_KTQH.swapaxes(1, 2) * q_KTQH.shape[-1] ** -0.5, k_KTH, v_KTH).swapaxes(1, 2)


def _visible_pairs(block: int, at_once: int, spans: Spans) -> blocks.Pairs:
    query, first = jnp.arange(len(spans.own_start))[:, None], jnp.arange(0, len(spans.own_start), block)
    own_start, prompt_start, prompt_end = (x[:, None] for x in spans)
    in_row = (own_start < first + block) & (first <= query)
    in_prompt = jnp.maximum(prompt_start, first) < jnp.minimum(prompt_end, first + block)
    return blocks.list_pairs((in_row | in_prompt).reshape(len(first), block, -1).any(1), at_once)


def _blockwise(block: int, q_KTQH: jax.Array, k_KTH: jax.Array, v_KTH: jax.Array, plan: Any) -> jax.Array:
    K, T, H = k_KTH.shape
    q, k, v = (x.reshape(K, T // block, -1, H).swapaxes(0, 1) for x in (q_KTQH, k_KTH, v_KTH))
    return _attend_blocks(q, k, v, *plan).swapaxes(0, 1).reshape(q_KTQH.shape)


def _fetch(q_NKRH: jax.Array, k_NKUH: jax.Array, v_NKUH: jax.Array, spans: Spans) -> blocks.Fetch:
    (N, _, R, _), U = q_NKRH.shape, k_NKUH.shape[2]
    query_NR1, *spans_NR1 = (jnp.repeat(x, R // U).reshape(N, R, 1) for x in (jnp.arange(N * U), *spans))

    def fetch(query_W: jax.Array, key_W: jax.Array) -> blocks.Triple:
        key_W1U = key_W[:, None, None] * U + jnp.arange(U)
        return k_NKUH[key_W], v_NKUH[key_W], sees(Spans(*(x[query_W] for x in spans_NR1)), query_NR1[query_W], key_W1U)

    return fetch


@jax.custom_vjp
def _attend_blocks(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, pairs: blocks.Pairs) -> jax.Array:
    """JAX cannot differentiate a loop whose length is not fixed."""
    return _forward(q, k, v, spans, pairs)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, pairs: blocks.Pairs) -> tuple[jax.Array, Any]:
    out, log_mass = (checkpoint_name(x, RESIDUALS) for x in blocks.attend(q, pairs, _fetch(q, k, v, spans)))
    return out, (q, k, v, spans, pairs, out, log_mass)


def _backward(kept: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, spans, pairs, out, log_mass = kept
    return *blocks.attend_backward(q, pairs, _fetch(q, k, v, spans), out, log_mass, d_out, k.shape[2]), None, None


_attend_blocks.defvjp(_forward, _backward)
