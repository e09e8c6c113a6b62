"""The attention mixer: its projections, its norms and RoPE. Which keys a query sees is for a `View` to say."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model import rope
from hintrl.model.attention.interface import Heads, PagedKernel
from hintrl.model.attention.views import Attend, Cache, View, abstract_pool
from hintrl.model.parts.norm import Norm
from hintrl.model.parts.weight import LayerWeights, Weight
from hintrl.parallel.layout import Layout


class Prepared(NamedTuple):
    """What depends on the tokens' places alone, and so serves every layer that has this mixer."""

    rotation: rope.Rotation
    attend: Attend


@dataclass(frozen=True)
class Attention:
    width: int
    heads: Heads
    rope: rope.Rope
    window: int = 0  # how many tokens a query sees, its own included; 0 is all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Norm | None = None
    query_scale: float = 1.0  # beside the usual H ** -0.5

    def weights(self) -> dict[str, Weight]:
        """`qkv` holds, for each key/value head, its queries, then its key, then its value."""
        K, Q, H = self.heads
        weights = {
            "qkv": Weight((K, Q + 2, H, self.width), ("kv_heads", None, None, "embed"), inputs=1),
            "out": Weight((self.width, K, Q, H), ("embed", "kv_heads"), inputs=3),
        }
        if self.qkv_bias:
            weights["qkv_bias"] = Weight((K, Q + 2, H), ("kv_heads",))
        if self.out_bias:
            weights["out_bias"] = Weight((self.width,))
        if self.qk_norm:
            weights["q_norm"] = self.qk_norm.weight
            weights["k_norm"] = self.qk_norm.weight
        return weights

    def cache(self, layout: Layout, kernel: PagedKernel, dtype: str, pages: int, page_tokens: int) -> Cache:
        """The shape of its KV cache: a pool with that many pages on each shard."""
        return abstract_pool(layout, kernel, self.heads, dtype, pages, page_tokens)

    def prepare(self, view: View) -> Prepared:
        rotation = self.rope.rotation(self.heads.width, view.positions_BT)
        return Prepared(rotation, view.attention(self.heads, self.window))

    def __call__(
        self, weights: LayerWeights, x_BTD: jax.Array, prepared: Prepared, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """What the mixer adds to the stream, and the cache with these tokens in it."""
        Q = self.heads.queries_per_kv
        q_BTKQH, k_BTK1H, v_BTK1H = jnp.split(weights.times("qkv", x_BTD), [Q, Q + 1], axis=3)
        if self.qk_norm:
            q_BTKQH = self.qk_norm(weights["q_norm"], q_BTKQH)
            k_BTK1H = self.qk_norm(weights["k_norm"], k_BTK1H)
        q_BTKQH = rope.rotate(q_BTKQH * self.query_scale, prepared.rotation)
        k_BTK1H = rope.rotate(k_BTK1H, prepared.rotation)
        attended_BTKQH, cache = prepared.attend(q_BTKQH, k_BTK1H[:, :, :, 0], v_BTK1H[:, :, :, 0], cache)
        return weights.times("out", attended_BTKQH.astype(x_BTD.dtype)), cache
