"""What an attention kernel does. There are two kinds: one for the update's buffers, and one for the KV cache.

A kernel sees one device's share of the heads and of the tokens. It is a frozen dataclass, whose fields are its block
sizes. It scales the scores by H ** -0.5 itself. A window of 0 is none.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

RESIDUALS = "attention"  # the name by which a rematerialisation policy keeps a kernel's output


class Heads(NamedTuple):
    kv: int
    queries_per_kv: int
    width: int


class Span(NamedTuple):
    """Where a row lies in a buffer. Its own tokens see its prompt, which other rows may share."""

    prompt: range
    own: range

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.own)

    @property
    def places(self) -> np.ndarray:
        """The places of the prompt's tokens, and then of the row's own."""
        return np.concatenate([np.arange(part.start, part.stop) for part in self])

    def write(self, buffer_T: np.ndarray, values: np.ndarray) -> None:
        """Puts one value in each of its places."""
        buffer_T[self.prompt.start : self.prompt.stop] = values[: len(self.prompt)]
        buffer_T[self.own.start : self.own.stop] = values[len(self.prompt) :]


class Footprint(NamedTuple):
    """What a buffer's rows would take if each had a copy of its prompt."""

    rows: int = 0
    longest: int = 0  # on any shard of the pass, since all have one shape
    tokens: int = 0

    def with_row(self, tokens: int) -> "Footprint":
        return Footprint(self.rows + 1, max(self.longest, tokens), self.tokens + tokens)


class PackedKernel(abc.ABC):
    """Causal attention in a buffer of rows that lie end to end, with its gradient."""

    def holds(self, size: int, footprint: Footprint) -> bool:
        """Whether those rows may share a buffer of `size` tokens. One row always may."""
        return True

    def gathered_tokens(self, size: int) -> int:
        """How many places it copies a buffer's queries into, for an estimate of memory."""
        return 0

    @abc.abstractmethod
    def lay_out(self, size: int, spans_by_shard: Sequence[Sequence[Span]]) -> Any:
        """The rows' places, as numpy arrays whose first axis is the shard. This runs on the host."""

    def plan(self, places: Any, window: int) -> Any:
        """What `attend` needs of one buffer's places. It is worked out once, for all layers."""
        return places

    @abc.abstractmethod
    def attend(self, q_TKQH: jax.Array, k_TKH: jax.Array, v_TKH: jax.Array, plan: Any, window: int) -> jax.Array:
        """The output, in the shape of the queries. That of padding is finite."""


class Blocks(NamedTuple):
    """N blocks of T tokens, each of which continues the text in its row's pages. Position -1 is padding.

    In decoding a block is one token. In prefill it is a whole page.
    """

    positions_NT: Any
    table_NM: Any

    def written_at(self, pages: int, page_tokens: int) -> tuple[jax.Array, jax.Array]:
        """Each block's page, and its first token's place there. Padding gets a page beyond the pool's end."""
        first_N = self.positions_NT[:, 0]
        page_N = jnp.take_along_axis(self.table_NM, first_N[:, None] // page_tokens, axis=1, mode="clip")[:, 0]
        return jnp.where(first_N >= 0, page_N, pages), first_N % page_tokens


class PagedKernel(abc.ABC):
    """Causal attention over one layer's pool of pages, for prefill and decoding."""

    def sized_for(self, blocks: int, pages: int) -> Self:
        """The kernel for a call in which a shard's `blocks` blocks read at most `pages` pages in all."""
        return self

    def tokens_read_at_once(self, page_tokens: int) -> int:
        """A row's reads are rounded up to this."""
        return page_tokens

    def pages_at_once(self, heads: Heads, page_tokens: int) -> int:
        """How many pages it copies out of the pool at a time."""
        return 0

    @abc.abstractmethod
    def page_shape(self, heads: Heads, page_tokens: int) -> tuple[int, ...]:
        """A pool is an array of such pages."""

    @abc.abstractmethod
    def write(self, pool: jax.Array, k_NTKH: jax.Array, v_NTKH: jax.Array, blocks: Blocks) -> jax.Array:
        """The pool, with the blocks' keys and values in their pages."""

    @abc.abstractmethod
    def plan(self, blocks: Blocks, heads: Heads, page_tokens: int, window: int) -> Any:
        """What `attend` needs of the blocks. It is worked out once, for all layers."""

    @abc.abstractmethod
    def attend(self, q_NTKQH: jax.Array, pool: jax.Array, plan: Any, window: int) -> jax.Array:
        """The output, in the shape of the queries, from a pool that has their own keys already."""
