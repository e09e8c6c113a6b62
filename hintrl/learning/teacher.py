"""The weights that a taught rollout is scored with, and how they follow the student's."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.rl.divergences import divergence
from hintrl.rl.settings import LossSettings


@dataclass(frozen=True)
class Teaching:
    model: Decoder
    loss: LossSettings

    def weights(self, student: Params, initial: Params, own: Params) -> Params:
        """`own` are a second model's, or a moving copy of the weights that are trained."""
        return {"initial": initial, "current": student, "model": own}.get(self.loss.teacher, {**student, **own})

    def rate_after(self, step: int) -> float:
        """How far a moving teacher goes toward the student, once this step's last update is made."""
        if self.loss.teacher == "copy":
            return float(step % self.loss.teacher_every_steps == 0)
        return self.loss.teacher_rate if self.loss.teacher == "average" else 0.0

    def divergence(self, student_logits: jax.Array, teacher_logits: jax.Array) -> jax.Array:
        loss = self.loss
        if loss.divergence == "none":
            return jnp.zeros(student_logits.shape[:-1])
        if student_logits.shape != teacher_logits.shape:  # two models may pad one vocabulary differently
            student_logits, teacher_logits = (x[..., : self.model.support] for x in (student_logits, teacher_logits))
        keys = {"mix": loss.divergence_mix, "top_k": loss.divergence_top_k, "entry_cap": loss.divergence_entry_cap}
        return divergence(student_logits, teacher_logits, kind=loss.divergence, **keys)  # type: ignore[arg-type]


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def copy_of(model: Decoder, params: Params) -> Params:
    return jax.lax.with_sharding_constraint(jax.tree.map(jnp.copy, params), model.shardings(params))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def moved(model: Decoder, teacher: Params, params: Params, rate: float) -> Params:
    mixed = jax.tree.map(lambda old, new: (1 - rate) * old + rate * new, teacher, params)
    return jax.lax.with_sharding_constraint(mixed, model.shardings(mixed))
