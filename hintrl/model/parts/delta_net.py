"""The Gated DeltaNet mixer (arXiv 2412.06464): its projections, its gates and its norm. `recurrence` has the rule."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.model.attention.views import Cache, CacheSizes, View
from hintrl.model.parts.norm import Norm
from hintrl.model.parts.weight import LayerWeights, Weight
from hintrl.model.recurrence.rule import Gates, StateHeads
from hintrl.model.recurrence.views import Recur, abstract_states, recurrence_in


@dataclass(frozen=True)
class DeltaNet:
    width: int
    heads: StateHeads
    output_norm: Norm  # of each value head

    def weights(self) -> dict[str, Weight]:
        """The mixer's weights.

        `delta_gates` holds, for each key head, what gives beta, and then what gives the decay.
        """
        K, Q, _, E, taps = self.heads
        X = self.heads.channels
        return {
            "delta_qkv": Weight((K, X, self.width), ("kv_heads", None, "embed"), inputs=1),
            "delta_filter": Weight((K, X, taps), ("kv_heads",)),
            "delta_gates": Weight((K, 2, Q, self.width), ("kv_heads", None, None, "embed"), inputs=1),
            "delta_log_rate": Weight((K, Q), ("kv_heads",)),
            "delta_step_offset": Weight((K, Q), ("kv_heads",)),
            "delta_out_gate": Weight((K, Q, E, self.width), ("kv_heads", None, None, "embed"), inputs=1),
            "delta_norm": self.output_norm.weight,
            "delta_out": Weight((self.width, K, Q, E), ("embed", "kv_heads"), inputs=3),
        }

    def cache(self, sizes: CacheSizes) -> Cache:
        """The shape of its states: one for each slot, however long the text is."""
        return abstract_states(sizes.layout, self.heads, sizes.shards, sizes.slots)

    def prepare(self, view: View) -> Recur:
        return recurrence_in(view, self.heads)

    def __call__(self, weights: LayerWeights, x_BTD: jax.Array, recur: Recur, cache: Cache) -> tuple[jax.Array, Cache]:
        """What the mixer adds to the stream, and the states after these tokens."""
        qkv_BTKX = weights.times("delta_qkv", x_BTD)
        read_BTKQE, cache = recur(weights["delta_filter"], qkv_BTKX, self._gates(weights, x_BTD), cache)
        normed_BTKQE = self.output_norm(weights["delta_norm"], read_BTKQE)
        gate_BTKQE = jax.nn.silu(weights.times("delta_out_gate", x_BTD).astype(jnp.float32))
        return weights.times("delta_out", (normed_BTKQE * gate_BTKQE).astype(x_BTD.dtype)), cache

    def _gates(self, weights: LayerWeights, x_BTD: jax.Array) -> Gates:
        for_strength, for_decay = jnp.unstack(weights.times("delta_gates", x_BTD).astype(jnp.float32), axis=3)
        rate_KQ = jnp.exp(weights["delta_log_rate"].astype(jnp.float32))
        step_BTKQ = jax.nn.softplus(for_decay + weights["delta_step_offset"])
        return Gates(-rate_KQ * step_BTKQ, jax.nn.sigmoid(for_strength))
