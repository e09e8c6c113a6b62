"""Distillation's *guide*: the weights that score a taught rollout, which the config names as `loss.teacher`.

The code calls them the guide, to tell them from the teacher that writes hints.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.rl.divergences import divergence
from hintrl.rl.spec import LossSpec


@dataclass(frozen=True)
class Guide:
    model: Decoder
    loss: LossSpec

    def weights(self, student: Params, initial: Params, own: Params) -> Params:
        """The guide's weights. `own` are a second model's, or a moving copy of those that are trained."""
        match self.loss.teacher:
            case "initial":
                return initial
            case "current":
                return student
            case "model":
                return own
        return {**student, **own}  # under LoRA, only the adapters are its own

    def rate_after(self, step: int) -> float:
        """How far a moving guide goes toward the student, once this step's last update is made."""
        if self.loss.teacher == "average":
            return self.loss.teacher_rate
        is_renewed = self.loss.teacher == "copy" and step % self.loss.teacher_every_steps == 0
        return float(is_renewed)

    def divergence(self, student_logits: jax.Array, guide_logits: jax.Array) -> jax.Array:
        if not self.loss.distils:
            return jnp.zeros(student_logits.shape[:-1])
        if student_logits.shape != guide_logits.shape:  # two models may pad one vocabulary differently
            student_logits = student_logits[..., : self.model.support]
            guide_logits = guide_logits[..., : self.model.support]
        return divergence(
            student_logits,
            guide_logits,
            kind=self.loss.divergence,
            mix=self.loss.divergence_mix,
            top_k=self.loss.divergence_top_k,
            entry_cap=self.loss.divergence_entry_cap,
        )


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def copy_of(model: Decoder, params: Params) -> Params:
    return jax.lax.with_sharding_constraint(jax.tree.map(jnp.copy, params), model.shardings(params))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def follow(model: Decoder, guide: Params, student: Params, rate: float) -> Params:
    """The guide's weights, `rate` of the way toward the student's."""
    mixed = jax.tree.map(lambda old, new: (1 - rate) * old + rate * new, guide, student)
    return jax.lax.with_sharding_constraint(mixed, model.shardings(mixed))
