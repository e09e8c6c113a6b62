"""The decoder. Its entry points share one stack of layers and differ only in what attention sees."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding

from hintrl.model import attention, packed, paged, rope
from hintrl.model.attention import KeysValues, Layer
from hintrl.model.lora import Lora
from hintrl.model.products import product
from hintrl.model.spec import INPUT_AXES, ModelSpec, Params, Weight
from hintrl.parallel.layout import Layout

# (queries, their keys and values, the layer, a pool) -> attention's output, and the pool
Attend = Callable[[jax.Array, KeysValues, Layer, paged.Pool], tuple[jax.Array, paged.Pool]]
# What a rematerialised layer keeps from its forward pass, beside its input.
REMAT_POLICIES = {
    "nothing": None,
    "attention": jax.checkpoint_policies.save_only_these_names(packed.RESIDUALS),
    "products": jax.checkpoint_policies.save_only_these_names(packed.RESIDUALS, "product"),
}


def positions_of(mask_BT: jax.Array) -> jax.Array:
    """Padding, on either side, takes no position."""
    return jnp.maximum(jnp.cumsum(mask_BT, axis=-1) - 1, 0)


class Decoder(nn.Module):
    spec: ModelSpec
    layout: Layout
    support: int  # ids from here on are padding rows of the embedding, unknown to the tokenizer
    dtype: str = "float32"
    remat: bool = False
    remat_policy: str = "nothing"
    splash: bool = False
    paged_kernel: bool = False
    lora: Lora | None = None  # adapters apply where the params have them; without them it is the initial model
    cudnn: bool = False

    @nn.nowrap
    def trained_weights(self) -> dict[str, Weight]:
        return self.lora.weights(self.spec) if self.lora else self.spec.weights()

    @nn.nowrap
    def shardings(self, names: Iterable[str]) -> dict[str, NamedSharding]:
        table = {**self.spec.weights(), **self.trained_weights()}
        return {name: self.layout.sharding(table[name].axes, table[name].shape) for name in names}

    def setup(self) -> None:
        self.weights = {
            name: self.param(name, _initializer(name, self.spec), weight.shape)
            for name, weight in {**self.spec.weights(), **self.trained_weights()}.items()
            if "_lora_" not in name or self.has_variable("params", name)
        }

    def __call__(self, tokens_BT: jax.Array, mask_BT: jax.Array) -> jax.Array:
        """Logits of whole sequences: the plain pass, which the faster ones are tested against."""

        def attend(q: jax.Array, kv: KeysValues, layer: Layer, _: Any) -> tuple[jax.Array, paged.Pool]:
            return attention.attend_causally(q, kv, mask_BT, layer.choose(self.spec.window, mask_BT.shape[1])), ()

        return self.logits(self.head(), self._run(tokens_BT, positions_of(mask_BT), attend)[0])

    def read_packed(self, tokens_BT: jax.Array, positions_BT: jax.Array, spans: packed.Spans) -> jax.Array:
        """Hidden states [B, T, D] of packed buffers."""
        kind = "splash" if self.splash else "cudnn" if self.cudnn else "plain"
        attend = packed.attention(self.layout, kind, spans, self.spec.window)
        return self._run(tokens_BT, positions_BT, lambda q, kv, layer, _: (attend(q, kv, layer), ()))[0]

    def read_paged(
        self, tokens_BNT: jax.Array, positions_BNT: jax.Array, table_BNM: jax.Array, pool: paged.Pool
    ) -> tuple[jax.Array, paged.Pool]:
        """Hidden states [B, N * T, D] of tokens that continue the text in their pages, and the pool with them in it."""
        attend = paged.attention(self.spec, self.layout, self.paged_kernel, pool, positions_BNT, table_BNM)
        B = len(tokens_BNT)
        return self._run(tokens_BNT.reshape(B, -1), positions_BNT.reshape(B, -1), attend, pool)

    def head(self) -> jax.Array:
        return self.weights["embed" if self.spec.tied_head else "head"].astype(self.dtype)

    @nn.nowrap
    def logits(self, head_VD: jax.Array, hidden: jax.Array) -> jax.Array:
        """Float32. Ids outside the support get probability 0, in the sampler and the trainer alike."""
        with jax.named_scope("head"):
            logits = product(self.layout, hidden, head_VD, 1, jnp.float32)
        if self.support < self.spec.vocab:
            logits = jnp.where(jnp.arange(self.spec.vocab) < self.support, logits, -1e30)
        return logits

    def _run(
        self, tokens_BT: jax.Array, positions_BT: jax.Array, attend: Attend, pool: paged.Pool = ()
    ) -> tuple[jax.Array, paged.Pool]:
        spec, layout, dtype, lora = self.spec, self.layout, self.dtype, self.lora
        rotations = [one.rotation(spec.head_width, positions_BT) for one in (spec.window_rope, spec.rope)]
        activation = jax.nn.gelu if spec.gelu else jax.nn.silu

        def layer(carried: tuple[jax.Array, paged.Pool], slices: tuple[Params, Layer]) -> tuple[Any, None]:
            w = {name: x.view(dtype) if x.dtype == jnp.uint16 else x.astype(dtype) for name, x in slices[0].items()}
            times = functools.partial(_times, layout, w, lora)
            x_BTD, pool = layout.constrain(carried[0], "batch"), carried[1]

            def added(name: str, y_BTD: jax.Array) -> jax.Array:
                return _norm(spec, y_BTD, w[f"{name}_out_norm"]) if spec.output_norms else y_BTD

            with jax.named_scope("attention"):
                rotation = slices[1].choose(*rotations)
                q, kv = _split_qkv(spec, w, times("qkv", _norm(spec, x_BTD, w["attention_norm"])), rotation)
                attended, pool = attend(q, kv, slices[1], pool)
                x_BTD += added("attention", times("out", attended.astype(dtype)))
            with jax.named_scope("mlp"):
                gate, up = jnp.unstack(times("gate_up", _norm(spec, x_BTD, w["mlp_norm"])), axis=2)
                x_BTD += added("mlp", times("down", activation(gate) * up))
            return (x_BTD, pool), None

        if self.remat:
            layer = jax.checkpoint(layer, prevent_cse=False, policy=REMAT_POLICIES[self.remat_policy])
        stacked = {name.removeprefix("layer_"): w for name, w in self.weights.items() if name.startswith("layer_")}
        x_BTD = self.weights["embed"][tokens_BT].astype(dtype) * spec.embed_scale
        numbers = jnp.arange(spec.layers)
        layers = Layer(numbers, jnp.isin(numbers, jnp.array(spec.windowed_layers)) if spec.window else None)
        (x_BTD, pool), _ = jax.lax.scan(layer, (x_BTD, pool), (stacked, layers))
        return _norm(spec, x_BTD, self.weights["final_norm"].astype(dtype)), pool


def _times(layout: Layout, w: Params, lora: Lora | None, name: str, x: jax.Array) -> jax.Array:
    """x times one of a layer's matrices, with its bias and its adapter."""
    y = checkpoint_name(product(layout, x, w[name], INPUT_AXES[name]), "product")
    if lora and f"{name}_lora_a" in w:
        narrow = product(layout, x, w[f"{name}_lora_a"], INPUT_AXES[name])
        y += product(layout, lora.scale * narrow, w[f"{name}_lora_b"], 1)
    return y + w[f"{name}_bias"] if f"{name}_bias" in w else y


def _split_qkv(spec: ModelSpec, w: Params, fused: jax.Array, rotation: rope.Rotation) -> tuple[jax.Array, KeysValues]:
    q, k, v = jnp.split(fused, [spec.queries_per_kv, spec.queries_per_kv + 1], axis=3)
    if spec.qk_norm:
        q, k = _norm(spec, q, w["q_norm"]), _norm(spec, k, w["k_norm"])
    q, k = rope.rotate(q * spec.query_scale, rotation), rope.rotate(k, rotation)
    return q, KeysValues(k[:, :, :, 0].swapaxes(1, 2), v[:, :, :, 0].swapaxes(1, 2))


def _norm(spec: ModelSpec, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + spec.norm_epsilon)
    if spec.norm_offset:  # in bfloat16, adding it would round the weight away
        return (normed * (spec.norm_offset + scale.astype(jnp.float32))).astype(x.dtype)
    return normed.astype(x.dtype) * scale


def _initializer(name: str, spec: ModelSpec) -> Callable[..., jax.Array]:
    if name.endswith("norm"):
        return nn.initializers.ones
    return nn.initializers.zeros if name.endswith("bias") else nn.initializers.normal(spec.width**-0.5)
