"""Splash attention, JAX's block-sparse TPU kernel, for training and prefill. Off a TPU it is interpreted."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from hintrl import ladder
from hintrl.model.attention import KeysValues
from hintrl.parallel.layout import Layout

RESIDUALS = "attention"  # their name, for the rematerialisation policy


@dataclass(frozen=True)
class SharedPromptMask(splash.Mask):
    """Causal, and a rollout sees the prompt and itself. Blocks between two rollouts are never computed."""

    length: int
    prompt: int
    rollout: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.length

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        query, key = (np.arange(*part.indices(self.length)) for part in block)
        own_start = self.prompt + (query - self.prompt) // self.rollout * self.rollout
        return (key <= query[:, None]) & ((key < self.prompt) | (key >= own_start[:, None]))


def attend(layout: Layout, q_PTKQH: jax.Array, kv: KeysValues, prompt_mask_PU: jax.Array, G: int = 0) -> jax.Array:
    """The token axis holds a prompt, then G rollouts end to end."""
    (P, total, K, Q, H), U = q_PTKQH.shape, prompt_mask_PU.shape[1]
    block = 512 if total >= 1024 else 128
    length = ladder.round_up(total, block)
    mask = SharedPromptMask(length, U, (total - U) // G if G else length)
    sizes = splash.BlockSizes(block, block, block, block, block, block, block, block)  # forward, dkv and dq

    def local(q_PKQTH: jax.Array, k_PKTH: jax.Array, v_PKTH: jax.Array, segment_PT: jax.Array) -> jax.Array:
        kernel = splash.make_splash_mqa_single_device(
            splash.MultiHeadMask([mask] * Q),
            block_sizes=sizes,
            residual_checkpoint_name=RESIDUALS,
            interpret=layout.platform != "tpu",
        )
        over_heads = jax.vmap(kernel, in_axes=(0, 0, 0, None))
        return jax.vmap(over_heads)(q_PKQTH, k_PKTH, v_PKTH, splash.SegmentIds(segment_PT, segment_PT))

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, length - total), (0, 0)])

    # The prompt's padding is a segment of its own, so it sees itself and nothing else sees it.
    segment_PT = jnp.pad(prompt_mask_PU.astype(jnp.int32), ((0, 0), (0, length - U)), constant_values=1)
    heads = layout.sharding(("batch", "kv_heads"), (P, K)).spec
    rows = jax.sharding.PartitionSpec(*heads[:1])
    sharded = jax.shard_map(
        local, mesh=layout.mesh, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False
    )
    q_PKQTH = q_PTKQH.transpose(0, 2, 3, 1, 4) * H**-0.5
    return sharded(padded(q_PKQTH), padded(kv.keys), padded(kv.values), segment_PT)[..., :total, :].transpose(
        0, 3, 1, 2, 4
    )
