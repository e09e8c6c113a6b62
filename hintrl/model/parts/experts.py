"""A mixture of experts: y = sum of w_e MLP_e(x) over the k experts with the highest p = softmax(router x).

`tensor` splits the experts. Each device runs its own for all of its shard's tokens, and their results are added.
"""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from hintrl.model import fusion
from hintrl.model.attention.views import on_each_device
from hintrl.model.grouped.kernels import grouped_matmul
from hintrl.model.grouped.tiles import Tiles, tiles_for, to_rows, to_tokens
from hintrl.model.matmul import kept_as, matmul
from hintrl.model.parts.mlp import Mlp
from hintrl.model.parts.weight import EXPERT, MATMULS, LayerWeights, Params, Weight
from hintrl.model.routes import ROUTES, RouteShape, Routing


@dataclass(frozen=True)
class Experts:
    width: int
    hidden_width: int  # of each
    count: int
    chosen: int  # for each token
    normalises: bool = True  # w is p over the sum of those chosen; else it is p
    shared: Mlp | None = None  # that every token passes, times the sigmoid of a gate

    def weights(self) -> dict[str, Weight]:
        E, F, D = self.count, self.hidden_width, self.width
        weights = {
            "router": Weight((E, D), (None, "embed"), inputs=1, is_adapted=False),
            "experts_gate_up": Weight((E, 2 * F, D), (EXPERT, None, "embed"), inputs=1),
            "experts_down": Weight((E, D, F), (EXPERT, "embed", None), inputs=1),
        }
        if self.shared:
            weights |= {**self.shared.weights(), "shared_gate": Weight((1, D), (None, None), 1, is_adapted=False)}
        return weights

    def __call__(self, weights: LayerWeights, x_BTD: jax.Array, routing: Routing) -> tuple[jax.Array, jax.Array]:
        """What it adds to the stream, and the router's own choice [B, T, K], even where another is given."""
        logits_BTE = matmul(weights.layout, x_BTD, weights["router"], 1, jnp.float32)
        live_BTK = checkpoint_name(self._highest(weights, jax.lax.stop_gradient(logits_BTE)), ROUTES)
        expert_BTK = routing.taken(live_BTK).astype(jnp.int32)

        # The weights come from the router as it is now, so that it has its gradient under any routes.
        scores_BTE = logits_BTE if self.normalises else jax.nn.softmax(logits_BTE)
        scores_BTK = jnp.where(expert_BTK[..., None] == jnp.arange(self.count), scores_BTE[:, :, None], 0).sum(-1)
        w_BTK = jax.nn.softmax(scores_BTK) if self.normalises else scores_BTK

        y_BTD = self._routed(weights, x_BTD, jnp.where(routing.is_real_BT[..., None], expert_BTK, -1), w_BTK)
        if self.shared:
            gate_BT1 = jax.nn.sigmoid(matmul(weights.layout, x_BTD, weights["shared_gate"], 1, jnp.float32))
            y_BTD += (gate_BT1 * self.shared(weights, x_BTD)).astype(x_BTD.dtype)
        return y_BTD, live_BTK

    def _highest(self, weights: LayerWeights, logits_BTE: jax.Array) -> jax.Array:
        """On each device, since XLA would gather every shard's logits to sort them."""

        def on_device(logits_BTE: jax.Array) -> jax.Array:
            return jax.lax.top_k(logits_BTE, self.chosen)[1].astype(RouteShape(1, self.chosen, self.count).dtype)

        by_shard = weights.layout.sharding(("batch",), logits_BTE.shape).spec
        return on_each_device(weights.layout, on_device, by_shard, by_shard)(logits_BTE)

    def _routed(self, weights: LayerWeights, x_BTD: jax.Array, expert_BTK: jax.Array, w_BTK: jax.Array) -> jax.Array:
        layout = weights.layout
        arrays = {name: array for name, array in weights.arrays.items() if name.startswith("experts_")}
        by_shard = layout.sharding(("batch",), x_BTD.shape).spec
        by_expert = layout.sharding(("own_experts",), (self.count,)).spec

        def on_device(arrays: Params, ids_E: jax.Array, *tokens: jax.Array) -> jax.Array:
            x_ND, expert_NK, w_NK = (x.reshape(-1, x.shape[-1]) for x in tokens)
            tiles = tiles_for(expert_NK - ids_E[0], len(ids_E), weights.grouped.tile(expert_NK.size / self.count))
            return _own_experts(replace(weights, arrays=arrays), x_ND, w_NK, tiles).reshape(1, *tokens[0].shape)

        inputs = by_expert, by_expert, by_shard, by_shard, by_shard
        sharded = on_each_device(layout, on_device, inputs, PartitionSpec(*(by_expert or [None]), *by_shard))
        # In the model's dtype, so that the fewest bytes travel.
        return jax.lax.reduce_sum(sharded(arrays, jnp.arange(self.count), x_BTD, expert_BTK, w_BTK), axes=(0,))


def _own_experts(weights: LayerWeights, x_ND: jax.Array, w_NK: jax.Array, tiles: Tiles) -> jax.Array:
    """The part of y that one device's experts give."""
    platform = weights.layout.platform

    def times(name: str, x_RI: jax.Array) -> jax.Array:
        y_RO = grouped_matmul(weights.grouped, x_RI, weights[name], tiles)
        if f"{name}_lora_a" in weights.arrays:
            narrow_RA = weights.lora_scale * grouped_matmul(weights.grouped, x_RI, weights[f"{name}_lora_a"], tiles)
            y_RO += grouped_matmul(weights.grouped, narrow_RA, weights[f"{name}_lora_b"], tiles)
        return y_RO

    # With w applied before the last matmul, the backward pass does not need that one's result.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def gated(both_R2F: jax.Array, w_R1: jax.Array) -> jax.Array:
        gate_RF, up_RF = (x.astype(jnp.float32) for x in fusion.split(both_R2F, (both_R2F.shape[1] // 2,), 1))
        return (jax.nn.silu(gate_RF) * up_RF * w_R1).astype(x_ND.dtype)

    w_R1 = to_rows(platform, w_NK.reshape(-1, 1), tiles._replace(row_NK=tiles.row_NK.reshape(-1, 1)))
    both_R2F = kept_as(MATMULS, times("experts_gate_up", to_rows(platform, x_ND, tiles)), platform)
    return to_tokens(platform, times("experts_down", gated(both_R2F, w_R1)), tiles)
