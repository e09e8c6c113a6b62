"""The attention mixer: its projections, its norms and RoPE. Which keys a query sees is for a `View` to say."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from hintrl.model import fusion
from hintrl.model.attention.interface import Heads
from hintrl.model.attention.views import Attend, Cache, CacheSizes, View, abstract_pool
from hintrl.model.parts.norm import Norm
from hintrl.model.parts.weight import LayerWeights, Weight
from hintrl.model.rope import Rope, Rotation, rotate


class Prepared(NamedTuple):
    """What depends on the tokens' places alone, and so serves every layer that has this mixer."""

    rotation: Rotation | None
    attend: Attend


@dataclass(frozen=True)
class Attention:
    width: int
    heads: Heads
    rope: Rope | None
    window: int = 0  # how many tokens a query sees, its own included; 0 is all
    qkv_bias: bool = False
    out_bias: bool = False
    q_norm: Norm | None = None  # of each head, or of all together if it is as wide as they are
    k_norm: Norm | None = None
    query_scale: float = 1.0  # beside the usual H ** -0.5
    gated: bool = False  # each query comes with a vector, by whose sigmoid its output is multiplied

    @property
    def query_vectors(self) -> int:
        """How many vectors the queries of one key/value head take. A gate follows its query."""
        return self.heads.queries_per_kv * (2 if self.gated else 1)

    def weights(self) -> dict[str, Weight]:
        """The mixer's weights. `qkv` holds, for each key/value head, its queries, then its key, then its value."""
        K, Q, H = self.heads
        vectors = self.query_vectors + 2
        weights = {
            "qkv": Weight((K, vectors, H, self.width), ("kv_heads", None, None, "embed"), inputs=1),
            "out": Weight((self.width, K, Q, H), ("embed", "kv_heads"), inputs=3),
        }
        if self.qkv_bias:
            weights["qkv_bias"] = Weight((K, vectors, H), ("kv_heads",), fill=0)
        if self.out_bias:
            weights["out_bias"] = Weight((self.width,), fill=0)
        if self.q_norm and self.k_norm:
            weights["q_norm"] = self.q_norm.weight
            weights["k_norm"] = self.k_norm.weight
        return weights

    def cache(self, sizes: CacheSizes) -> Cache:
        """The shape of its KV cache: a pool with that many pages on each shard."""
        return abstract_pool(sizes, self.heads)

    def prepare(self, view: View) -> Prepared:
        rotation = self.rope.rotation(self.heads.width, view.positions_BT) if self.rope else None
        return Prepared(rotation, view.attention(self.heads, self.window))

    def __call__(
        self, weights: LayerWeights, x_BTD: jax.Array, prepared: Prepared, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """What the mixer adds to the stream, and the cache with these tokens in it."""
        split = self.query_vectors
        queries, k_BTK1H, v_BTK1H = fusion.split(weights.times("qkv", x_BTD), (split, split + 1), 3)
        q_BTKQH = queries[:, :, :, ::2] if self.gated else queries
        if self.q_norm and self.k_norm:
            q_BTKQH = _normed(self.q_norm, weights["q_norm"], q_BTKQH)
            k_BTK1H = _normed(self.k_norm, weights["k_norm"], k_BTK1H)
        q_BTKQH *= self.query_scale
        if prepared.rotation:
            q_BTKQH = rotate(q_BTKQH, prepared.rotation)
            k_BTK1H = rotate(k_BTK1H, prepared.rotation)
        attended_BTKQH, cache = prepared.attend(q_BTKQH, k_BTK1H[:, :, :, 0], v_BTK1H[:, :, :, 0], cache)
        if self.gated:
            attended_BTKQH *= jax.nn.sigmoid(queries[:, :, :, 1::2])
        return weights.times("out", attended_BTKQH.astype(x_BTD.dtype)), cache


def _normed(norm: Norm, scale: jax.Array, x_BTKQH: jax.Array) -> jax.Array:
    if norm.width == x_BTKQH.shape[-1]:
        return norm(scale, x_BTKQH)
    return norm(scale, x_BTKQH.reshape(*x_BTKQH.shape[:2], -1)).reshape(x_BTKQH.shape)
