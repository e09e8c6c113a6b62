"""The sampler's side on the devices: the weights, the pool, and the jitted programs that fill and read it.

A row's last token is never prefilled. Decoding feeds it, so a new row needs no logits and starts like any other step.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model import paged
from hintrl.model.decoder import Decoder
from hintrl.model.paged import Pool
from hintrl.model.placement import place_for
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.sampling.choice import Choice, choose, held_to
from hintrl.sampling.splice import Pieces, splice


@dataclass(frozen=True)
class DecodeRule:
    chunk: int
    top_k: int
    top_p: float
    stop_ids: tuple[int, ...]


class Windows(NamedTuple):
    """Pages to prefill, N on each shard: their text, their positions, and the tables of their rows."""

    pieces: Pieces
    start_BN: Any
    end_BN: Any
    table_BNM: Any


class Slots(NamedTuple):
    """The rows that are being decoded, S on each shard. The host owns this, and sends it with each chunk."""

    token_BS: Any  # the next to feed
    position_BS: Any  # of that token
    written_BS: Any  # response tokens so far
    limit_BS: Any  # of those; 0 in an empty slot
    temperature_BS: Any
    key_BS2: Any
    table_BSM: Any
    choices_BSK: Any


class Engine:
    def __init__(self, model: Decoder, rule: DecodeRule) -> None:
        self.model, self.rule = model, rule
        self.params: Params = {}
        self._pool: Pool = ()

    def use(self, params: Params) -> None:
        self.params = {}  # so that two copies never exist at once
        self.params = place_for(self.model, params)

    def allocate(self, pages: int, page_tokens: int) -> None:
        self._pool = ()
        self._pool = empty_pool(self.model, pages, page_tokens) if pages else ()

    def prefill(self, windows: Windows) -> None:
        self._pool = prefill(self.model, self.params, self._pool, windows)

    def copy(self, source_BC: Any, target_BC: Any) -> None:
        self._pool = copy_pages(self.model, self._pool, source_BC, target_BC)

    def decode(self, slots: Slots) -> tuple[Any, Choice]:
        """How many tokens each slot gained, and those as a Choice of [C, B, S]."""
        self._pool, *results = decode_chunk(self.model, self.rule, self.params, self._pool, slots)
        return jax.device_get(tuple(results))


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_pool(model: Decoder, pages: int, page_tokens: int) -> Pool:
    like = paged.abstract_pool(model.spec, model.layout, model.dtype, pages, page_tokens)
    return _placed(model, tuple(jnp.zeros(x.shape, x.dtype) for x in like))


@everywhere
@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(model: Decoder, params: Params, pool: Pool, windows: Windows) -> Pool:
    tokens_BNU = splice(windows.pieces)
    positions_BNU = windows.start_BN[..., None] + jnp.arange(tokens_BNU.shape[-1])
    positions_BNU = jnp.where(positions_BNU < windows.end_BN[..., None], positions_BNU, -1)
    _, pool = model.apply({"params": params}, tokens_BNU, positions_BNU, windows.table_BNM, pool, method="read_paged")
    return _placed(model, pool)


@everywhere
@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(model: Decoder, pool: Pool, source_BC: jax.Array, target_BC: jax.Array) -> Pool:
    return _placed(model, paged.copy_pages(model.spec, model.layout, pool, source_BC, target_BC))


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def decode_chunk(
    model: Decoder, rule: DecodeRule, params: Params, pool: Pool, slots: Slots
) -> tuple[Pool, jax.Array, Choice]:
    """Up to `rule.chunk` tokens for each row. It ends early when every row has."""
    apply, shape = functools.partial(model.apply, {"params": params}), slots.token_BS.shape
    State = tuple[jax.Array, Pool, jax.Array, jax.Array, jax.Array, Choice]

    def step(state: State) -> State:
        i, pool, live_BS, token_BS, gained_BS, chosen = state
        position_BS = jnp.where(live_BS, slots.position_BS + i, -1)
        hidden, pool = apply(token_BS[..., None], position_BS[..., None], slots.table_BSM, pool, method="read_paged")
        logits_SV = model.logits(apply(method="head"), hidden.reshape(live_BS.size, -1))
        uniform_S2 = jax.vmap(_uniform_pair)(slots.key_BS2.reshape(-1, 2), slots.written_BS.ravel() + i)
        choice = choose(logits_SV, uniform_S2, slots.temperature_BS.ravel(), rule.top_k, rule.top_p)
        choice = held_to(slots.choices_BSK.reshape(live_BS.size, -1), logits_SV, choice)
        chosen = Choice(*(past.at[i].set(x.reshape(shape)) for past, x in zip(chosen, choice, strict=True)))
        token_BS, gained_BS = choice.token.reshape(shape), gained_BS + live_BS
        stopped_BS = jnp.isin(token_BS, jnp.array(rule.stop_ids, jnp.int32))
        return (
            i + 1,
            pool,
            live_BS & ~stopped_BS & (slots.written_BS + gained_BS < slots.limit_BS),
            token_BS,
            gained_BS,
            chosen,
        )

    nothing = Choice(*(jnp.zeros((rule.chunk, *shape), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32)))
    start = jnp.int32(0), pool, slots.limit_BS > 0, slots.token_BS, jnp.zeros(shape, jnp.int32), nothing
    _, pool, _, _, gained_BS, chosen = jax.lax.while_loop(
        lambda state: (state[0] < rule.chunk) & state[2].any(), step, start
    )
    return _placed(model, pool), model.layout.constrain(gained_BS), jax.tree.map(model.layout.constrain, chosen)


def _uniform_pair(key: jax.Array, position: jax.Array) -> jax.Array:
    """Depends on the row's key and position alone, not on its slot or chunk."""
    return jax.random.uniform(jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position), (2,))


def _placed(model: Decoder, pool: Pool) -> Pool:
    return tuple(model.layout.constrain(x, "batch", "kv_heads") for x in pool)
