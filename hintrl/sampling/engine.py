"""The sampler's side on the devices: the weights, the caches, and the jitted programs that fill and read them.

A row's last token is never prefilled. Decoding feeds it, so a new row needs no logits and starts like any other step.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model import placement
from hintrl.model.attention import views
from hintrl.model.attention.views import Cache
from hintrl.model.decoder import Caches, Decoder, Routes
from hintrl.model.recurrence.cached import States
from hintrl.model.recurrence.views import seated, stored
from hintrl.model.routes import Routing
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.parallel.layout import Layout
from hintrl.sampling.inputs import Prefills, Slots
from hintrl.sampling.next_token import Choice, choose, held_to
from hintrl.sampling.splice import splice
from hintrl.support import buckets


@dataclass(frozen=True)
class DecodeRule:
    chunk: int
    top_k: int
    top_p: float
    stop_ids: tuple[int, ...]


class Decoded(NamedTuple):
    gained_BS: Any  # how many tokens each slot gained
    chosen_CBS: Choice
    routes_CBSR: Any = None  # of the token that was fed at each step, in a model with experts


class Engine:
    def __init__(self, model: Decoder, rule: DecodeRule) -> None:
        self.model = model
        self.rule = rule
        self.params: Params = {}
        self._caches: Caches = ()
        self._page_tokens = 0

    def use(self, params: Params) -> None:
        self.params = {}  # so that two copies never exist at once
        self.params = placement.place_for(self.model, params)

    def allocate(self, pages: int, page_tokens: int, slots: int) -> None:
        self._caches = ()  # likewise
        self._page_tokens = page_tokens
        if pages:
            self._caches = empty_caches(self.model, pages, page_tokens, slots)

    def prefill(self, prefills: Prefills) -> Routes:
        """Gives the routes [B, N, U, R] that the pages were computed with. They stay on the devices until read."""
        model = sized_for(self.model, buckets.ceil_div(prefills.end_BN, self._page_tokens))
        self._caches, routes_BNUR = prefill(model, self.params, self._caches, prefills)
        return routes_BNUR

    def copy(self, source_BC: Any, target_BC: Any) -> None:
        self._caches = copy_pages(self.model, self._caches, source_BC, target_BC)

    def decode(self, slots: Slots, with_routes: bool = False) -> Decoded:
        steps_BS = np.minimum(slots.limit_BS - slots.written_BS, self.rule.chunk)
        model = sized_for(self.model, buckets.ceil_div(slots.position_BS + steps_BS, self._page_tokens))
        self._caches, decoded = decode_chunk(model, self.rule, self._page_tokens, self.params, self._caches, slots)
        return jax.device_get(decoded if with_routes else decoded._replace(routes_CBSR=None))


def sized_for(model: Decoder, pages_BN: np.ndarray) -> Decoder:
    """The model, with its paged kernel sized for blocks that each read so many pages."""
    kernel = model.paged_kernel.sized_for(pages_BN.shape[1], int(pages_BN.sum(-1).max()))
    return model.clone(paged_kernel=kernel)


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def empty_caches(model: Decoder, pages: int, page_tokens: int, slots: int) -> Caches:
    shapes = model.abstract_caches(pages, page_tokens, slots)
    return _placed(model, jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes))


@everywhere
@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(model: Decoder, params: Params, caches: Caches, prefills: Prefills) -> tuple[Caches, Routes]:
    """The caches, with a page written for each of the prefills, and those pages' routes."""
    tokens_BNU = splice(prefills.pieces)
    page_tokens = tokens_BNU.shape[-1]
    positions_BNU = prefills.start_BN[..., None] + jnp.arange(page_tokens)
    positions_BNU = jnp.where(positions_BNU < prefills.end_BN[..., None], positions_BNU, -1)
    bound = model.bind({"params": params})
    routing = None
    if model.spec.route_shape:
        is_given_BNU = jnp.arange(page_tokens) < prefills.given_BN[..., None]
        by_page = positions_BNU >= 0, is_given_BNU, prefills.routes_BNUR
        routing = Routing(*(jax.lax.collapse(x_BNU, 1, 3) for x_BNU in by_page))
    with model.precision():
        _, caches, live_BTR = bound.read_paged(
            tokens_BNU, positions_BNU, prefills.table_BNM, caches, page_tokens, prefills.entry_BN, routing
        )
    routes_BNUR = model.layout.constrain(routing.taken(live_BTR).reshape(*tokens_BNU.shape, -1)) if routing else None
    return _placed(model, caches), routes_BNUR


@everywhere
@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(model: Decoder, caches: Caches, source_BC: jax.Array, target_BC: jax.Array) -> Caches:
    def copied(cache: Cache) -> Cache:
        if isinstance(cache, States):
            return cache
        return views.copy_pages(model.layout, model.spec.heads, cache, source_BC, target_BC)

    return _placed(model, tuple(map(copied, caches)))


class _Loop(NamedTuple):
    step: jax.Array
    caches: Caches
    live_BS: jax.Array
    token_BS: jax.Array  # the next to feed
    decoded: Decoded


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def decode_chunk(
    model: Decoder, rule: DecodeRule, page_tokens: int, params: Params, caches: Caches, slots: Slots
) -> tuple[Caches, Decoded]:
    """Up to `rule.chunk` tokens for each row. It ends early when every row has."""

    def unfinished(loop: _Loop) -> jax.Array:
        return (loop.step < rule.chunk) & loop.live_BS.any()

    def one_token(loop: _Loop) -> _Loop:
        position_BS = model.layout.constrain(jnp.where(loop.live_BS, slots.position_BS + loop.step, -1), "batch")
        bound = model.bind({"params": params})
        hidden_BSD, caches, routes_BSR = bound.read_paged(
            loop.token_BS[..., None], position_BS[..., None], slots.table_BSM, loop.caches, page_tokens
        )
        logits_SV = model.logits(bound.head(), hidden_BSD.reshape(position_BS.size, -1))
        choice_BS = _choose_for(model.layout, slots, loop.step, rule, logits_SV)

        so_far = loop.decoded.chosen_CBS, loop.decoded.routes_CBSR
        by_step = jax.tree.map(lambda past, new: past.at[loop.step].set(new), so_far, (choice_BS, routes_BSR))
        gained_BS = loop.decoded.gained_BS + loop.live_BS
        stopped_BS = jnp.isin(choice_BS.token, jnp.array(rule.stop_ids, jnp.int32))
        has_room_BS = slots.written_BS + gained_BS < slots.limit_BS
        live_BS = loop.live_BS & ~stopped_BS & has_room_BS
        return _Loop(loop.step + 1, caches, live_BS, choice_BS.token, Decoded(gained_BS, *by_step))

    shape = rule.chunk, *slots.token_BS.shape
    nothing_CBS = Choice(token=jnp.zeros(shape, jnp.int32), log_prob=jnp.zeros(shape), entropy=jnp.zeros(shape))
    nothing = Decoded(jnp.zeros_like(slots.token_BS), nothing_CBS)
    if routes := model.spec.route_shape:
        no_routes_CBSR = model.layout.constrain(jnp.zeros((*shape, routes.width), routes.dtype), None, "batch")
        nothing = nothing._replace(routes_CBSR=no_routes_CBSR)
    start = _Loop(
        jnp.int32(0), _with_states_by_slot(model.layout, caches, slots), slots.limit_BS > 0, slots.token_BS, nothing
    )
    with model.precision():
        end = jax.lax.while_loop(unfinished, one_token, start)
    return _placed(model, _with_states_stored(caches, end.caches)), jax.tree.map(model.layout.constrain, end.decoded)


def _with_states_by_slot(layout: Layout, caches: Caches, slots: Slots) -> Caches:
    """Rows change slots between chunks. Their recurrent states follow them once a chunk, and not for every token."""
    has_state_BS = slots.position_BS > 0
    return tuple(
        seated(layout, cache, slots.entry_BS, has_state_BS) if isinstance(cache, States) else cache for cache in caches
    )


def _with_states_stored(before: Caches, after: Caches) -> Caches:
    return tuple(stored(old, new) if isinstance(new, States) else new for old, new in zip(before, after, strict=True))


def _choose_for(layout: Layout, slots: Slots, step: jax.Array, rule: DecodeRule, logits_SV: jax.Array) -> Choice:
    """A choice [B, S] from the logits of all shards' slots.

    Each device chooses for some of the rows. Left alone, XLA would gather every row's logits on all of them.
    """

    def on_device(
        logits_SV: jax.Array, key_S2: jax.Array, position_S: jax.Array, temperature_S: jax.Array, choices_SK: jax.Array
    ) -> Choice:
        uniform_S2 = jax.vmap(_uniform_pair)(key_S2, position_S)
        choice_S = choose(logits_SV, uniform_S2, temperature_S, rule.top_k, rule.top_p)
        return held_to(choices_SK, logits_SV, choice_S)

    def by_slot(x_S: jax.Array) -> jax.Array:
        return layout.constrain(layout.constrain(x_S, "batch").reshape(slots.token_BS.shape), "batch")

    S = len(logits_SV)
    by_row = layout.sharding(("rows",), (S,)).spec
    choice_S = jax.shard_map(on_device, mesh=layout.mesh, in_specs=by_row, out_specs=by_row, check_vma=False)(
        layout.constrain(logits_SV, "batch", "vocab"),
        slots.key_BS2.reshape(S, 2),
        slots.written_BS.ravel() + step,
        slots.temperature_BS.ravel(),
        slots.choices_BSK.reshape(S, -1),
    )
    return jax.tree.map(by_slot, choice_S)


def _uniform_pair(key_data: jax.Array, position: jax.Array) -> jax.Array:
    """Two numbers that depend on the row's key and position alone, not on its slot or chunk."""
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return jax.random.uniform(jax.random.fold_in(key, position), (2,))


def _placed(model: Decoder, caches: Caches) -> Caches:
    shardings = jax.tree.map(lambda like: like.sharding, model.abstract_caches(1, 1, 1))
    return jax.lax.with_sharding_constraint(caches, shardings)
