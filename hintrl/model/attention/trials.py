"""Small cases, at a model's own head sizes, on which a kernel is held to the plain one and timed.

They run on one device of this host, so no other host takes part.
"""

import abc
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.attention.interface import Blocks, Heads, PackedKernel, PagedKernel, Span
from hintrl.model.attention.kernels import Kernel, plain_kernels
from hintrl.model.matmul import full_precision

TIMINGS = 3


class Sizes(NamedTuple):
    buffer_tokens: int
    slots: int
    row_tokens: int
    decode_calls: int  # that are timed together, since one is shorter than its dispatch


# On a CPU, the other devices' kernels run in an interpreter.
ON_CPU = Sizes(buffer_tokens=256, slots=4, row_tokens=96, decode_calls=1)
ON_ACCELERATOR = Sizes(buffer_tokens=4096, slots=32, row_tokens=2048, decode_calls=16)


@dataclass(frozen=True)
class Trial(abc.ABC):
    platform: str
    heads: Heads  # on one device
    dtype: str
    windowed: bool

    @property
    def sizes(self) -> Sizes:
        return ON_CPU if self.platform == "cpu" else ON_ACCELERATOR

    def error(self, kernel: Kernel) -> float:
        """How far its worst token is from the plain kernel's in float32, as a share of a token's size."""
        errors = []
        for window, expected in self._expected.items():
            found = self._results(kernel, self.dtype, window)
            errors += [_worst_token(*pair) for pair in zip(found, expected, strict=True)]
        return float(np.max(errors))  # NaN, if any is

    @abc.abstractmethod
    def seconds(self, kernel: Any) -> float:
        """The time of one call, as a layer would make it."""

    @property
    @abc.abstractmethod
    def plain(self) -> Kernel: ...

    @abc.abstractmethod
    def _results(self, kernel: Any, dtype: str, window: int) -> list[np.ndarray]:
        """Arrays whose first axis is the token."""

    @functools.cached_property
    def _expected(self) -> dict[int, list[np.ndarray]]:
        """The plain kernel's results, by window.

        The model's own may be longer than these rows, so a shorter one stands for it.
        """
        windows = [0, self.sizes.row_tokens // 4 + 3] if self.windowed else [0]
        return {window: self._results(self.plain, "float32", window) for window in windows}

    def _random(self, seed: int, dtype: str, *shape: int) -> jax.Array:
        """The same numbers in any dtype. Their spread lets a few keys dominate, so that one wrong key shows."""
        return (1.5 * jax.random.normal(jax.random.key(seed), shape)).astype(self.dtype).astype(dtype)


@dataclass(frozen=True)
class PackedTrial(Trial):
    """Two shared prompts, rows of unlike lengths, and padding. It checks the gradients too."""

    @property
    def plain(self) -> PackedKernel:
        return plain_kernels(self.platform).packed

    def seconds(self, kernel: PackedKernel) -> float:
        return _best_seconds(self._call(kernel, self.dtype, 0))

    def _results(self, kernel: PackedKernel, dtype: str, window: int) -> list[np.ndarray]:
        out_TKQH, gradients = self._call(kernel, dtype, window)()
        return [_on_host(x) for x in (out_TKQH * self._is_real_T[:, None, None, None], *gradients)]

    def _call(self, kernel: PackedKernel, dtype: str, window: int) -> Callable[[], Any]:
        T = self.sizes.buffer_tokens
        K, Q, H = self.heads
        inputs = self._random(0, dtype, T, K, Q, H), self._random(1, dtype, T, K, H), self._random(2, dtype, T, K, H)
        d_out_TKQH = self._random(3, dtype, T, K, Q, H) * self._is_real_T[:, None, None, None]
        places = jax.tree.map(lambda x: jnp.asarray(x[0]), kernel.lay_out(T, [self._spans]))
        return functools.partial(_packed_with_gradients, self.platform, kernel, window, inputs, places, d_out_TKQH)

    @property
    def _spans(self) -> list[Span]:
        """The rows' spans as the packer lays them out: responses first, and then prompts."""
        T = self.sizes.buffer_tokens
        ends = [round(share * T) for share in (0, 0.3, 0.32, 0.5, 0.62, 0.77, 0.81, 0.87)]
        pieces = [range(start, end) for start, end in itertools.pairwise(ends)]
        *rows, first_prompt, second_prompt = pieces
        return [Span(first_prompt if number < 3 else second_prompt, row) for number, row in enumerate(rows)]

    @property
    def _is_real_T(self) -> np.ndarray:
        return np.arange(self.sizes.buffer_tokens) < self._spans[-1].prompt.stop


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _packed_with_gradients(
    platform: str, kernel: PackedKernel, window: int, inputs: tuple[jax.Array, ...], places: Any, d_out: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    with full_precision(platform, d_out.dtype):
        plan = kernel.plan(places, window)
        out, backward = jax.vjp(lambda q, k, v: kernel.attend(q, k, v, plan, window), *inputs)
        return out, backward(d_out)


@dataclass(frozen=True)
class PagedTrial(Trial):
    """Rows of unlike lengths on shuffled pages, with a finished one in mid-batch. It checks prefill and decoding."""

    page_tokens: int

    @property
    def plain(self) -> PagedKernel:
        return plain_kernels(self.platform).paged

    def seconds(self, kernel: PagedKernel) -> float:
        calls = self.sizes.decode_calls
        return _best_seconds(self._call(kernel, self.dtype, 0, self._decoding, calls)) / calls

    def _results(self, kernel: PagedKernel, dtype: str, window: int) -> list[np.ndarray]:
        results = []
        for blocks in (self._prefilling, self._decoding):
            out_NTKQH = _on_host(self._call(kernel, dtype, window, blocks, 1)())
            is_real_NT111 = (blocks.positions_NT >= 0)[..., None, None, None]
            results.append((out_NTKQH * is_real_NT111).reshape(-1, *self.heads))  # a NaN in padding still shows
        return results

    def _call(self, kernel: PagedKernel, dtype: str, window: int, blocks: Blocks, calls: int) -> Callable[[], Any]:
        K, Q, H = self.heads
        N, T = blocks.positions_NT.shape
        pages = self._table_SM.size
        cached = [self._random(seed, dtype, pages, self.page_tokens, K, H) for seed in (0, 1)]
        pool = _filled_pool(kernel, self.heads, *cached)
        new = (
            self._random(2, dtype, N, T, K, Q, H),
            self._random(3, dtype, N, T, K, H),
            self._random(4, dtype, N, T, K, H),
        )
        sized = kernel.sized_for(N, int((blocks.positions_NT[:, 0] // self.page_tokens + 1).sum()))
        pool = jax.jit(sized.write, donate_argnums=0)(pool, *new[1:], blocks)
        static = self.platform, sized, self.page_tokens, window, calls
        return functools.partial(_attend_to_pages, *static, new[0], pool, jax.device_put(blocks))

    @property
    def _table_SM(self) -> np.ndarray:
        pages = self.sizes.slots * (self.sizes.row_tokens // self.page_tokens)
        return np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(self.sizes.slots, -1)

    @property
    def _decoding(self) -> Blocks:
        positions_S = np.linspace(self.sizes.row_tokens - 1, 0, self.sizes.slots).astype(np.int32)
        positions_S[1] = -1
        return Blocks(positions_S[:, None], self._table_SM)

    @property
    def _prefilling(self) -> Blocks:
        """A row's last page, padding, a first page, and a second page that is half filled."""
        U = self.page_tokens
        start_N1 = np.array([[self.sizes.row_tokens - U], [0], [0], [U]], np.int32)
        filled_N1 = np.array([[U], [0], [U], [U // 2]])
        place_U = np.arange(U, dtype=np.int32)
        return Blocks(np.where(place_U < filled_N1, start_N1 + place_U, -1), self._table_SM[:4])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _filled_pool(kernel: PagedKernel, heads: Heads, k_PUKH: jax.Array, v_PUKH: jax.Array) -> jax.Array:
    P, U, _, _ = k_PUKH.shape
    one_page_each = Blocks(jnp.broadcast_to(jnp.arange(U), (P, U)), jnp.arange(P)[:, None])
    return kernel.write(jnp.zeros((P, *kernel.page_shape(heads, U)), k_PUKH.dtype), k_PUKH, v_PUKH, one_page_each)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _attend_to_pages(
    platform: str,
    kernel: PagedKernel,
    page_tokens: int,
    window: int,
    calls: int,
    q_NTKQH: jax.Array,
    pool: jax.Array,
    blocks: Blocks,
) -> jax.Array:
    """Attends to the pages several times, for timing.

    Each call's output is the next one's query, so that none can be left out.
    """
    with full_precision(platform, q_NTKQH.dtype):
        plan = kernel.plan(blocks, Heads(*q_NTKQH.shape[2:]), page_tokens, window)
        return jax.lax.fori_loop(0, calls, lambda _, q: kernel.attend(q, pool, plan, window), q_NTKQH)


def _best_seconds(call: Callable[[], Any]) -> float:
    jax.block_until_ready(call())  # it may compile
    times = []
    for _ in range(TIMINGS):
        started = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - started)
    return min(times)


def _on_host(array: jax.Array) -> np.ndarray:
    return np.asarray(array).astype(np.float32)


def _worst_token(found: np.ndarray, expected: np.ndarray) -> float:
    """A token that is smaller than most is measured against a typical one, since its rounding errors are not."""
    distance_T = np.linalg.norm((found - expected).reshape(len(found), -1), axis=1)
    size_T = np.linalg.norm(expected.reshape(len(expected), -1), axis=1)
    typical = np.sqrt(np.mean(size_T**2))
    return np.max(distance_T / np.maximum(size_T, typical))
