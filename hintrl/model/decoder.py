"""The decoder. Its entry points run the same layers, and differ in which keys a token sees."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from hintrl.model.attention import views
from hintrl.model.attention.interface import RESIDUALS, PackedKernel, PagedKernel
from hintrl.model.attention.plain import PlainPacked, PlainPaged
from hintrl.model.attention.views import Cache, CacheSizes, View
from hintrl.model.grouped.kernels import GroupedKernel, TileLoop
from hintrl.model.lora import Lora
from hintrl.model.matmul import full_precision, looked_up, matmul
from hintrl.model.parts.experts import Experts
from hintrl.model.parts.layer import Layer, Prepared
from hintrl.model.parts.weight import MATMULS, LayerWeights
from hintrl.model.recurrence.packed import Order
from hintrl.model.routes import ROUTES, Routing
from hintrl.model.spec import STACKED, ModelSpec, Params, Weight, is_in_layer, name_in_layer, unstacked
from hintrl.model.stacks import accumulating, share_of
from hintrl.parallel.layout import Layout

Caches = tuple[Cache, ...]  # one for each layer
Carried = tuple[jax.Array, Params]  # from layer to layer: the stream, and the stacks' taps
Routes = Any  # [B, T, R]: the routers' own choices, or None in a dense model
# (a layer's arrays, the stream, its cache, its routing) -> the stream, the cache and the routes after it
LayerFunction = Callable[[Params, jax.Array, Cache, Routing | None], tuple[jax.Array, Cache, Routes]]

# What a rematerialised layer keeps from its forward pass, beside its input.
REMAT_POLICIES = {
    "nothing": jax.checkpoint_policies.save_only_these_names(ROUTES),
    "attention": jax.checkpoint_policies.save_only_these_names(ROUTES, RESIDUALS),
    "products": jax.checkpoint_policies.save_only_these_names(ROUTES, RESIDUALS, MATMULS),
}


class Decoder(nn.Module):
    """A Flax module. Its params are one flat dict, in which each of the layers' weights is stacked on a first axis.

    It also takes the sampler's form of them, which has an array for each layer.
    """

    spec: ModelSpec
    layout: Layout
    support: int  # ids from here on are padding rows of the embedding, unknown to the tokenizer
    dtype: str = "float32"
    remat: bool = False
    remat_policy: str = "nothing"
    lora: Lora | None = None  # adapters apply where the params have them; without them it is the initial model
    packed_kernel: PackedKernel = PlainPacked()
    paged_kernel: PagedKernel = PlainPaged()
    grouped_kernel: GroupedKernel = TileLoop()

    @nn.compact
    def __call__(self, tokens_BT: jax.Array, mask_BT: jax.Array | None = None) -> jax.Array:
        """Float32 logits [B, T, V] of whole sequences. `mask_BT` is False at padding, which may be on either side.

        This is the plain pass, which the faster ones are tested against. `init` gives random params for it.
        """
        tokens_BT = jnp.asarray(tokens_BT)
        mask_BT = jnp.ones(tokens_BT.shape, bool) if mask_BT is None else jnp.asarray(mask_BT, bool)
        adapters = self.trained_weights() if self.is_initializing() else {}
        if not self._has_sampling_form():
            for name, weight in {**self.spec.weights(), **adapters}.items():
                self.param(name, weight.initial)
        with self.precision():
            hidden_BTD, _ = self._read(tokens_BT, views.Whole(mask_BT), Routing(mask_BT))
            return self.logits(self.head(), hidden_BTD)

    def read_packed(
        self, tokens_BT: jax.Array, positions_BT: jax.Array, places: Any, order: Order, routing: Routing
    ) -> tuple[jax.Array, Routes]:
        """Hidden states [B, T, D] of packed buffers, and routes. `places` are from the packed kernel's `lay_out`."""
        view = views.Packed(self.layout, self.packed_kernel, positions_BT, places, order)
        return self._read(tokens_BT, view, routing)

    def read_paged(
        self,
        tokens_BNT: jax.Array,
        positions_BNT: jax.Array,
        table_BNM: jax.Array,
        caches: Caches,
        page_tokens: int,
        entry_BN: jax.Array | None = None,
        routing: Routing | None = None,
    ) -> tuple[jax.Array, Caches, Routes]:
        """Hidden states [B, N * T, D] of tokens that continue the text in their pages, the caches, and routes.

        It takes the params that `placement` makes. The layers are unrolled, and each has arrays of its own, since a
        slice of a stacked weight or pool would be copied for every token.
        """
        view = views.Paged(self.layout, self.paged_kernel, positions_BNT, table_BNM, page_tokens, entry_BN)
        routing = routing or Routing(view.positions_BT >= 0)
        return self._unroll_layers(tokens_BNT.reshape(len(tokens_BNT), -1), view, caches, routing)

    def head(self) -> jax.Array:
        name = "embed" if self.spec.tied_head else "head"
        return self.layout.gathered(self.variables["params"][name].astype(self.dtype), self.weight(name).axes)

    @nn.nowrap
    def logits(self, head_VD: jax.Array, hidden: jax.Array) -> jax.Array:
        """Float32 logits. Ids outside the support get probability 0, in the sampler and the trainer alike."""
        with jax.named_scope("head"):
            logits = matmul(self.layout, hidden, head_VD, 1, jnp.float32)
        if self.support < self.spec.vocab:
            logits = jnp.where(jnp.arange(self.spec.vocab) < self.support, logits, -1e30)
        return logits

    @nn.nowrap
    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to trace any program that runs this model."""
        return full_precision(self.layout.platform, self.dtype)

    @nn.nowrap
    def for_decoding(self) -> "Decoder":
        return self.clone(layout=self.layout.for_decoding(), remat=False)

    @nn.nowrap
    def trained_weights(self) -> dict[str, Weight]:
        return self.lora.weights(self.spec) if self.lora else self.spec.weights()

    @nn.nowrap
    def weight(self, name: str) -> Weight:
        """The description of one of the params, trained or frozen."""
        return {**self.spec.weights(), **self.trained_weights()}[name]

    @nn.nowrap
    def shardings(self, names: Iterable[str]) -> dict[str, NamedSharding]:
        weights = {name: self.weight(name) for name in names}
        return {name: self.layout.sharding(weight.axes, weight.shape) for name, weight in weights.items()}

    @nn.nowrap
    def sharding_in_layer(self, name: str) -> NamedSharding:
        """The sharding of one layer's share of the stacked array `name`."""
        weight = unstacked(self.weight(name))
        return self.layout.sharding(weight.axes, weight.shape)

    @nn.nowrap
    def abstract_caches(self, pages: int, page_tokens: int, slots: int = 0) -> Caches:
        """Shapes and shardings alone, with so many pages of keys and so many recurrent states on each shard."""
        shards = views.row_shards(self.layout, self.spec.heads)
        sizes = CacheSizes(self.layout, self.paged_kernel, self.dtype, shards, slots, pages, page_tokens)
        return tuple(layer.mixer.cache(sizes) for layer in self.spec.layers)

    def _has_sampling_form(self) -> bool:
        return any(map(is_in_layer, self.variables.get("params", ())))

    def _read(self, tokens_BT: jax.Array, view: View, routing: Routing) -> tuple[jax.Array, Routes]:
        """Hidden states and routes, from the weights in either form: stacked, or layer by layer for sampling."""
        if not self._has_sampling_form():
            return self._scan_layers(tokens_BT, view, routing)
        hidden_BTD, _, live_BTR = self._unroll_layers(tokens_BT, view, (None,) * self.spec.depth, routing)
        return hidden_BTD, live_BTR

    def _unroll_layers(
        self, tokens_BT: jax.Array, view: View, caches: Caches, routing: Routing
    ) -> tuple[jax.Array, Caches, Routes]:
        # Under `jit`, layers that are alike are traced once.
        functions = {layer: jax.jit(function) for layer, function in self._layer_functions(view).items()}
        x_BTD = self._embed(tokens_BT)
        written = []
        chosen: list[jax.Array] = []
        for number, layer in enumerate(self.spec.layers):
            arrays = self._arrays_under(name_in_layer(STACKED, number))
            own_routing = routing.in_layer(len(chosen), layer.mlp.chosen) if isinstance(layer.mlp, Experts) else None
            x_BTD, cache, live_BTK = functions[layer](arrays, x_BTD, caches[number], own_routing)
            written.append(cache)
            if own_routing:
                chosen.append(live_BTK)
        return self._final_norm(x_BTD), tuple(written), jnp.concatenate(chosen, axis=-1) if chosen else None

    def _scan_layers(self, tokens_BT: jax.Array, view: View, routing: Routing) -> tuple[jax.Array, Routes]:
        """Hidden states and routes, from stacked weights. The layers' pattern is compiled once, and scanned.

        If the module is bound with "gradients" of some stacks, the backward pass adds to those.
        """
        functions = self._layer_functions(view)
        stacks = self._arrays_under(STACKED)
        period = self.spec.period
        turns, layers_left = divmod(self.spec.depth, period)

        def place_among(layers: Iterable[int], number: int, turn: jax.Array) -> jax.Array | None:
            """The place among `layers` of the one with that number in that turn of the pattern, if it is one."""
            in_pattern = [other for other in layers if other < period]
            return turn * len(in_pattern) + in_pattern.index(number) if number in in_pattern else None

        def run_layer(
            number: int, stacks: Params, turn: jax.Array, carried: Carried, own_routing: Routing | None
        ) -> tuple[Carried, Routes]:
            x_BTD, taps = carried[0], dict(carried[1])
            arrays = {}
            for name, stack in stacks.items():
                place = place_among(self.weight(STACKED + name).layers, number, turn)
                if place is not None:
                    arrays[name], taps[name] = share_of(stack, taps[name], place)
            x_BTD, _, live_BTK = functions[self.spec.layers[number]](arrays, x_BTD, None, own_routing)
            return (x_BTD, taps), live_BTK

        if self.remat:
            alone = period == 1  # in a scan's body, where XLA cannot undo the rematerialisation
            policy = REMAT_POLICIES[self.remat_policy]
            run_layer = jax.checkpoint(run_layer, prevent_cse=not alone, policy=policy, static_argnums=(0,))

        shape = self.spec.route_shape

        def run_pattern(layers: int, turn: jax.Array, so_far: tuple[Carried, Routes]) -> tuple[Carried, Routes]:
            carried, live_BTR = so_far
            for number in range(layers):
                place = place_among(self.spec.mixtures, number, turn)
                if place is None or not shape:
                    carried, _ = run_layer(number, stacks, turn, carried, None)
                    continue
                carried, live_BTK = run_layer(number, stacks, turn, carried, routing.in_layer(place, shape.chosen))
                live_BTR = jax.lax.dynamic_update_slice_in_dim(live_BTR, live_BTK, place * shape.chosen, axis=2)
            return carried, live_BTR

        no_routes = None
        if shape:
            no_routes = self.layout.constrain(jnp.zeros((*tokens_BT.shape, shape.width), shape.dtype), "batch")
        start = (self._embed(tokens_BT), stacks), no_routes
        so_far = jax.lax.fori_loop(0, turns, functools.partial(run_pattern, period), start)
        (x_BTD, taps), live_BTR = run_pattern(layers_left, jnp.int32(turns), so_far)
        earlier = self._arrays_under(STACKED, "gradients")
        return self._final_norm(accumulating(x_BTD, {name: taps[name] for name in earlier}, earlier)), live_BTR

    def _layer_functions(self, view: View) -> dict[Layer, LayerFunction]:
        """A function for each kind of layer, with all that follows from the view worked out once."""
        kinds = dict.fromkeys(self.spec.layers)
        return {layer: functools.partial(self._run_layer, layer, layer.mixer.prepare(view)) for layer in kinds}

    @nn.nowrap
    def _run_layer(
        self, layer: Layer, prepared: Prepared, arrays: Params, x_BTD: jax.Array, cache: Cache, routing: Routing | None
    ) -> tuple[jax.Array, Cache, Routes]:
        arrays = {name: self._ready(STACKED + name, array) for name, array in arrays.items()}
        weights = LayerWeights(arrays, self.layout, self.lora.scale if self.lora else 0.0, self.grouped_kernel)
        return layer(weights, self.layout.constrain(x_BTD, "batch"), prepared, cache, routing)

    @nn.nowrap
    def _ready(self, name: str, array: jax.Array) -> jax.Array:
        """One layer's share of the stacked array `name`, cast and then gathered, so that the fewest bytes travel."""
        axes = unstacked(self.weight(name)).axes
        array = self.layout.row_major(array.astype(self.dtype), axes)
        if not self.remat:  # every gathered layer would be kept for the backward pass
            return array
        return self.layout.gathered(array, axes)

    def _arrays_under(self, prefix: str, collection: str = "params") -> Params:
        arrays = self.variables.get(collection, {})
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    def _embed(self, tokens_BT: jax.Array) -> jax.Array:
        rows_BTD = looked_up(self.layout, self.variables["params"]["embed"], tokens_BT)
        return rows_BTD.astype(self.dtype) * self.spec.embed_scale

    def _final_norm(self, x_BTD: jax.Array) -> jax.Array:
        return self.spec.final_norm(self.variables["params"]["final_norm"].astype(self.dtype), x_BTD)
