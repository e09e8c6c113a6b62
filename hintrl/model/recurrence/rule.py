"""The gated delta rule (Yang et al., arXiv 2412.06464), a token at a time and a chunk at a time, in float32.

Each value head has a state S, of shape [H, E]. With a token's query q, key k, value v, and gates g and beta:

    S <- exp(g) S        u = beta (v - S^T k)        S <- S + k u^T        output = S^T q
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LENGTH_EPSILON = 1e-6


class StateHeads(NamedTuple):
    keys: int
    values_per_key: int
    key_width: int
    value_width: int
    taps: int  # how many tokens the convolution reads, the newest included

    @property
    def channels(self) -> int:
        """The channels of one key head: its query, its key, and then its values."""
        return 2 * self.key_width + self.values_per_key * self.value_width

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.keys, self.values_per_key, self.key_width, self.value_width


class Gates(NamedTuple):
    log_decay_TKQ: jax.Array  # g
    strength_TKQ: jax.Array  # beta


class Tokens(NamedTuple):
    q_TKH: jax.Array
    k_TKH: jax.Array
    v_TKQE: jax.Array
    gates: Gates


class Links(NamedTuple):
    """Which tokens and states each token goes on from. A chunk may hold parts of several sequences."""

    sees_NCC: jax.Array  # the tokens of its own sequence in the chunk, up to itself
    inherits_NCJ: jax.Array  # the state that the first of those starts from. With none, it starts from 0
    hands_on_NJC: jax.Array  # the token whose state goes to the next chunk. With none, the state stays as it is


def convolved(heads: StateHeads, filter_KXA: jax.Array, taps: Sequence[jax.Array], gates: Gates) -> Tokens:
    """The rule's inputs. `taps` are [T, K, X]: the projections of the tokens up to each one, oldest first."""
    weights = jnp.unstack(filter_KXA.astype(jnp.float32), axis=-1)
    terms = [_scaled(tap_TKX, weight_KX) for tap_TKX, weight_KX in zip(taps, weights, strict=True)]
    mixed_TKX = jax.nn.silu(sum(terms[1:], terms[0]))
    H = heads.key_width
    q_TKH, k_TKH, values = jnp.split(mixed_TKX, [H, 2 * H], axis=-1)
    v_TKQE = values.reshape(*values.shape[:-1], heads.values_per_key, heads.value_width)
    return Tokens(_unit(q_TKH) * H**-0.5, _unit(k_TKH), v_TKQE, gates)


def one_step(tokens: Tokens, state_TKQHE: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output [T, K, Q, E] and the next state, where each token has a state of its own.

    The output is taken from the old state too, so that the state is read twice and not three times.
    """
    q_TKH, k_TKH, v_TKQE, gates = tokens
    decay_TKQ1 = jnp.exp(gates.log_decay_TKQ)[..., None]
    readers_TK2H = jnp.stack([k_TKH, q_TKH], axis=2)
    read_TKQ2E = jnp.repeat(readers_TK2H[:, :, None], v_TKQE.shape[2], axis=2) @ state_TKQHE
    by_key_TKQE, by_query_TKQE = jnp.unstack(decay_TKQ1[..., None] * read_TKQ2E, axis=3)
    u_TKQE = gates.strength_TKQ[..., None] * (v_TKQE - by_key_TKQE)
    out_TKQE = by_query_TKQE + (q_TKH * k_TKH).sum(-1)[..., None, None] * u_TKQE
    written_TKQHE = k_TKH[:, :, None, :, None] * u_TKQE[..., None, :]
    return out_TKQE, decay_TKQ1[..., None] * state_TKQHE + written_TKQHE


def in_chunks(tokens: Tokens, links: Links, states_JKQHE: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output [T, K, Q, E], and the states [N, J, K, Q, H, E] after each chunk.

    With c the sum of g over the tokens that a token sees, D_ij = exp(c_i - c_j), and S the state that it inherits:

        U = (I + strictly_lower(diag(beta) (K K^T * D)))^-1 diag(beta) (V - diag(exp c) K S)
        O = diag(exp c) Q S + (Q K^T * D) U
        the state after token i = exp(c_i) S + sum over j of D_ij k_j u_j^T
    """
    N, C, _ = links.sees_NCC.shape

    def by_head(x_T: jax.Array) -> jax.Array:
        x_NC = x_T.reshape(N, C, *x_T.shape[1:])
        return jnp.moveaxis(x_NC, 1, -2)

    def gate_by_head(x_TKQ: jax.Array) -> jax.Array:
        return by_head(x_TKQ[..., None])[..., 0]

    q_NKCH, k_NKCH, v_NKQCE = map(by_head, tokens[:3])
    log_decay_NKQC, strength_NKQC = map(gate_by_head, tokens.gates)
    chunks = jax.vmap(_chunk)(q_NKCH, k_NKCH, v_NKQCE, log_decay_NKQC, strength_NKQC, links)
    _, passed = jax.lax.scan(jax.checkpoint(_pass_chunk, prevent_cse=False), states_JKQHE, chunks)
    out_NKQCE, states_NJKQHE = passed
    return jnp.moveaxis(out_NKQCE, -2, 1).reshape(tokens.v_TKQE.shape), states_NJKQHE


class _Chunk(NamedTuple):
    """All of a chunk's work that needs no state, and so is done for every chunk at once."""

    q_KCH: jax.Array
    k_KCH: jax.Array
    v_KQCE: jax.Array
    solver_KQCC: jax.Array  # gives U from what the inherited state leaves unexplained of V
    scores_KQCC: jax.Array  # Q K^T * D
    inherited_JKQC: jax.Array  # how much of each state is left at each token
    kept_JJKQ: jax.Array  # the same, at each token that hands a state on
    written_JKQC: jax.Array  # and D at those tokens


def _chunk(
    q_KCH: jax.Array,
    k_KCH: jax.Array,
    v_KQCE: jax.Array,
    log_decay_KQC: jax.Array,
    strength_KQC: jax.Array,
    links: Links,
) -> _Chunk:
    sees_CC, inherits_CJ, hands_on_JC = links
    _, J = inherits_CJ.shape
    # Not a running sum, in whose rounding one sequence would touch the next.
    summed_KQC = jnp.where(sees_CC, log_decay_KQC[..., None, :], 0).sum(-1)
    between_KQCC = summed_KQC[..., :, None] - summed_KQC[..., None, :]
    decay_KQCC = jnp.exp(jnp.where(sees_CC, between_KQCC, -jnp.inf))

    overlap_K1CC = jnp.einsum("kih,kjh->kij", k_KCH, k_KCH)[:, None]
    inverse_KQCC = _inverse(jnp.tril(strength_KQC[..., None] * overlap_K1CC * decay_KQCC, -1))

    inherited_JKQC = inherits_CJ.T[:, None, None, :] * jnp.exp(summed_KQC)
    stays_JJ = jnp.eye(J) * ~hands_on_JC.any(-1)
    kept_JJKQ = jnp.where(hands_on_JC[:, None, None, None, :], inherited_JKQC, 0).sum(-1)
    return _Chunk(
        q_KCH,
        k_KCH,
        v_KQCE,
        solver_KQCC=inverse_KQCC * strength_KQC[..., None, :],
        scores_KQCC=jnp.einsum("kih,kjh->kij", q_KCH, k_KCH)[:, None] * decay_KQCC,
        inherited_JKQC=inherited_JKQC,
        kept_JJKQ=kept_JJKQ + stays_JJ[..., None, None],
        written_JKQC=jnp.where(hands_on_JC[:, None, None, :, None], decay_KQCC, 0).sum(-2),
    )


@jax.custom_jvp
def _inverse(lower_CC: jax.Array) -> jax.Array:
    """(I + L)^-1 for a strictly lower triangular L, from the inverses of diagonal blocks that double in size.

    JAX's own solver can deadlock on a CPU: each device's thread waits for helpers from the pool that they fill.
    """
    C = lower_CC.shape[-1]
    row_C1, column_1C = np.ogrid[:C, :C]

    def joining_blocks_of(size: int) -> jax.Array:
        return jnp.where((row_C1 // size) ^ (column_1C // size) == 1, lower_CC, 0)

    inverse_CC = jnp.eye(C) - joining_blocks_of(1)
    for level in range(1, (C - 1).bit_length()):
        inverse_CC -= _between(inverse_CC, joining_blocks_of(2**level))
    return inverse_CC


@_inverse.defjvp
def _inverse_and_its_change(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse_CC = _inverse(*primals)
    return inverse_CC, -_between(inverse_CC, *tangents)


def _between(outer: jax.Array, inner: jax.Array) -> jax.Array:
    """outer @ inner @ outer, at a precision at which errors do not build up from one product to the next."""
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


def _pass_chunk(states_JKQHE: jax.Array, chunk: _Chunk) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The next states; and, to be stacked, the chunk's output and those states again."""
    states = jnp.unstack(states_JKQHE)

    def for_each_value_head(x_KCH: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x_KCH[:, None], (*chunk.v_KQCE.shape[:-1], x_KCH.shape[-1]))

    def read_by(x_KCH: jax.Array) -> jax.Array:
        x_KQCH = for_each_value_head(x_KCH)
        reads = []
        for inherited_KQC, state_KQHE in zip(chunk.inherited_JKQC, states, strict=True):
            reads.append(_scaled(x_KQCH @ state_KQHE, inherited_KQC[..., None]))
        return sum(reads[1:], reads[0])

    u_KQCE = chunk.solver_KQCC @ (chunk.v_KQCE - read_by(chunk.k_KCH))
    out_KQCE = read_by(chunk.q_KCH) + chunk.scores_KQCC @ u_KQCE

    k_KQHC = for_each_value_head(chunk.k_KCH).swapaxes(-1, -2)
    next_states = []
    for kept_JKQ, written_KQC in zip(chunk.kept_JJKQ, chunk.written_JKQC, strict=True):
        state_KQHE = k_KQHC @ _scaled(u_KQCE, written_KQC[..., None])
        for kept_KQ, old_KQHE in zip(kept_JKQ, states, strict=True):
            state_KQHE += _scaled(old_KQHE, kept_KQ[..., None, None])
        next_states.append(state_KQHE)
    next_JKQHE = jnp.stack(next_states)
    return next_JKQHE, (out_KQCE, next_JKQHE)


def _scaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    """An array times a factor that is broadcast explicitly.

    With an implicit broadcast, the factor's gradient is a sum that takes up to 70 times as long on a CPU.
    """
    return x * jnp.broadcast_to(factor, x.shape)


def _unit(x: jax.Array) -> jax.Array:
    return _scaled(x, jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + LENGTH_EPSILON))
