"""The decoder. Its entry points share one stack of layers and differ only in what attention sees."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from hintrl.model import attention, rope
from hintrl.model.attention import KeysValues, Seating
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import Layout

Params = dict[str, jax.Array]
# (queries, their keys and values, this layer's slice of the cache) -> attention's output
Attend = Callable[[jax.Array, KeysValues, Any], jax.Array]


def positions_of(mask_BT: jax.Array) -> jax.Array:
    """Padding, on either side, takes no position."""
    return jnp.maximum(jnp.cumsum(mask_BT, axis=-1) - 1, 0)


def param_shardings(spec: ModelSpec, layout: Layout) -> dict[str, NamedSharding]:
    return {name: layout.sharding(weight.axes, weight.shape) for name, weight in spec.weights().items()}


class Decoder(nn.Module):
    spec: ModelSpec
    layout: Layout
    support: int  # ids from here on are padding rows of the embedding, unknown to the tokenizer
    dtype: str = "float32"
    remat: bool = False

    def setup(self) -> None:
        self.weights = {
            name: self.param(name, _initializer(name, self.spec), weight.shape)
            for name, weight in self.spec.weights().items()
        }

    def __call__(self, tokens_BT: jax.Array, mask_BT: jax.Array) -> jax.Array:
        """Logits of whole sequences: the plain pass, which the faster ones are tested against."""
        hidden_BTD, _ = self._plain_pass(tokens_BT, mask_BT)
        return self.logits(hidden_BTD)

    def prefill(self, tokens_PU: jax.Array, mask_PU: jax.Array) -> KeysValues:
        """Every layer's keys and values for the prompts."""
        return self._plain_pass(tokens_PU, mask_PU)[1]

    def respond(self, prompt_PU: jax.Array, mask_PU: jax.Array, inputs_PGT: jax.Array) -> jax.Array:
        """Hidden states [P, G, T, D] of G continuations of each prompt. The prompt is computed once."""
        P, G, T = inputs_PGT.shape
        U = prompt_PU.shape[1]
        tokens = jnp.concatenate([prompt_PU, inputs_PGT.reshape(P, G * T)], axis=1)
        own_positions = mask_PU.sum(-1, keepdims=True) + jnp.tile(jnp.arange(T), G)
        positions = jnp.concatenate([positions_of(mask_PU), own_positions], axis=1)
        hidden, _ = self._run(
            tokens, positions, lambda q, kv, _: attention.attend_prompts_and_rollouts(q, kv, mask_PU, G)
        )
        return hidden[:, U:].reshape(P, G, T, -1)

    def decode(
        self,
        token_S: jax.Array,
        position_S: jax.Array,
        length_S: jax.Array,
        own: KeysValues,
        prompts: KeysValues,
        seating: Seating,
    ) -> tuple[jax.Array, KeysValues]:
        """One token for each slot: its logits [S, V], and its keys and values for the cache."""

        def attend(q: jax.Array, new: KeysValues, cache: tuple[KeysValues, KeysValues]) -> jax.Array:
            return attention.attend_slots(q, new, *cache, length_S, seating)

        hidden, new = self._run(token_S[:, None], position_S[:, None], attend, (own, prompts))
        return self.logits(hidden[:, 0]), new

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32. Ids outside the support get probability 0, in the sampler and the trainer alike."""
        head_VD = self.weights["embed" if self.spec.tied_head else "head"].astype(self.dtype)
        with jax.named_scope("head"):
            logits = jnp.einsum("...d,vd->...v", hidden, head_VD, preferred_element_type=jnp.float32)
        if self.support < self.spec.vocab:
            logits = jnp.where(jnp.arange(self.spec.vocab) < self.support, logits, -1e30)
        return logits

    def _plain_pass(self, tokens_BT: jax.Array, mask_BT: jax.Array) -> tuple[jax.Array, KeysValues]:
        return self._run(
            tokens_BT, positions_of(mask_BT), lambda q, kv, _: attention.attend_causally(q, kv, mask_BT).out_BTKQH
        )

    def _run(
        self, tokens_BT: jax.Array, positions_BT: jax.Array, attend: Attend, cache: Any = None
    ) -> tuple[jax.Array, KeysValues]:
        spec, layout, dtype = self.spec, self.layout, self.dtype
        rotation = rope.rotation(spec, positions_BT)

        def layer(x_BTD: jax.Array, slices: tuple[Params, Any]) -> tuple[jax.Array, KeysValues]:
            w = {name: weight.astype(dtype) for name, weight in slices[0].items()}
            x_BTD = layout.constrain(x_BTD, "batch")
            with jax.named_scope("attention"):
                q, kv = _project_qkv(spec, w, _norm(spec, x_BTD, w["attention_norm"]), rotation)
                out_BTKQH = attend(q, kv, slices[1]).astype(dtype)
                x_BTD += jnp.einsum("btkqh,kqhd->btd", out_BTKQH, w["out"]) + w.get("out_bias", 0)
            with jax.named_scope("mlp"):
                both = jnp.einsum("btd,dgf->btgf", _norm(spec, x_BTD, w["mlp_norm"]), w["gate_up"])
                x_BTD += (jax.nn.silu(both[:, :, 0]) * both[:, :, 1]) @ w["down"]
            return x_BTD, kv

        stacked = {name.removeprefix("layer_"): w for name, w in self.weights.items() if name.startswith("layer_")}
        x_BTD = self.weights["embed"][tokens_BT].astype(dtype)
        x_BTD, kv = jax.lax.scan(
            jax.checkpoint(layer, prevent_cse=False) if self.remat else layer, x_BTD, (stacked, cache)
        )
        return _norm(spec, x_BTD, self.weights["final_norm"].astype(dtype)), kv


def _project_qkv(spec: ModelSpec, w: Params, x_BTD: jax.Array, rotation: rope.Rotation) -> tuple[jax.Array, KeysValues]:
    fused = jnp.einsum("btd,dkqh->btkqh", x_BTD, w["qkv"]) + w.get("qkv_bias", 0)
    q, k, v = jnp.split(fused, [spec.queries_per_kv, spec.queries_per_kv + 1], axis=3)
    if spec.qk_norm:
        q, k = _norm(spec, q, w["q_norm"]), _norm(spec, k, w["k_norm"])
    q, k = rope.rotate(q, rotation), rope.rotate(k, rotation)
    return q, KeysValues(k[:, :, :, 0].swapaxes(1, 2), v[:, :, :, 0].swapaxes(1, 2))


def _norm(spec: ModelSpec, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + spec.norm_epsilon)).astype(
        x.dtype
    ) * scale


def _initializer(name: str, spec: ModelSpec) -> Callable[..., jax.Array]:
    if name.endswith("norm"):
        return nn.initializers.ones
    return nn.initializers.zeros if name.endswith("bias") else nn.initializers.normal(spec.width**-0.5)
