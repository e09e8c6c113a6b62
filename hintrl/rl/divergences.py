"""Divergences over the vocabulary, between a student's next-token distribution S and a teacher's T."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

KINDS = ("forward", "reverse", "jensen_shannon")
MOST_LOG_MASS = -1e-7  # of the top tokens, so that the tail's log stays finite


def divergence(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    kind: str = "forward",
    mix: float = 0.5,
    top_k: int = 0,
    entry_cap: float = 0.0,
) -> jax.Array:
    """A divergence between two distributions, over the last axis of their logits. The teacher gets no gradient.

    forward         KL(T || S)
        reverse         KL(S || T)
        jensen_shannon  (1 - mix) KL(S || M) + mix KL(T || M),  M = (1 - mix) S + mix T

    `top_k` first reduces both to the student's likeliest tokens and one bucket for the rest (SDPO, arXiv 2601.20802).
    `entry_cap` limits each entry's term, so the sum can be negative (OPSD, arXiv 2601.18734).
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    student = jax.nn.log_softmax(jnp.asarray(student_logits))
    teacher = jax.lax.stop_gradient(jax.nn.log_softmax(jnp.asarray(teacher_logits)))
    if 0 < top_k < student.shape[-1]:
        top = jax.lax.top_k(jax.lax.stop_gradient(student), top_k)[1]
        student, teacher = (_with_tail(jnp.take_along_axis(x, top, axis=-1)) for x in (student, teacher))
    if kind == "jensen_shannon":
        middle = jnp.logaddexp(student + jnp.log1p(-mix), teacher + jnp.log(mix))
        terms = (1 - mix) * _kl_terms(student, middle) + mix * _kl_terms(teacher, middle)
    else:
        terms = _kl_terms(teacher, student) if kind == "forward" else _kl_terms(student, teacher)
    return (jnp.minimum(terms, entry_cap) if entry_cap else terms).sum(-1)


def _kl_terms(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    return jnp.exp(log_p) * (log_p - log_q)


def _with_tail(log_probs: jax.Array) -> jax.Array:
    log_mass = jnp.minimum(jax.nn.logsumexp(log_probs, axis=-1, keepdims=True), MOST_LOG_MASS)
    return jnp.concatenate([log_probs, jnp.log(-jnp.expm1(log_mass))], axis=-1)
