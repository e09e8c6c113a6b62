"""Log-probs of given tokens, computed a chunk at a time so that the logits never exist all at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def chunked_log_probs(
    head: Callable[[jax.Array], jax.Array],
    hidden_PGTD: jax.Array,
    targets_PGT: jax.Array,
    temperature: float,
    chunk: int,
    with_entropy: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Log-probs and entropies (zeros unless asked for), `chunk` tokens of each prompt's rollouts at a time."""
    P, G, T = targets_PGT.shape

    def score(inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        hidden, targets = inputs
        logits = head(hidden) / temperature
        normaliser = jax.nn.logsumexp(logits, axis=-1)
        # A masked sum, unlike a gather, stays local when the vocabulary is sharded.
        picked = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
        if not with_entropy:
            return picked - normaliser, jnp.zeros_like(normaliser)
        log_probs = logits - normaliser[..., None]
        return picked - normaliser, -(jnp.exp(log_probs) * log_probs).sum(-1)

    if chunk >= G * T:
        return score((hidden_PGTD, targets_PGT))
    count = -(-G * T // chunk)
    chunk = -(-G * T // count)

    def into_chunks(x: jax.Array) -> jax.Array:
        x = x.reshape(P, G * T, *x.shape[3:])
        x = jnp.pad(x, [(0, 0), (0, count * chunk - G * T)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(P, count, chunk, *x.shape[2:]).swapaxes(0, 1)

    scored = jax.lax.map(jax.checkpoint(score, prevent_cse=False), (into_chunks(hidden_PGTD), into_chunks(targets_PGT)))
    log_probs, entropy = (x.swapaxes(0, 1).reshape(P, -1)[:, : G * T].reshape(P, G, T) for x in scored)
    return log_probs, entropy
