"""Traces a user's loss once, before any long work, for its mistakes and for what it reads."""

import dataclasses
from typing import Any

import jax

from hintrl.rl.inputs import loss_inputs
from hintrl.rl.objective import reward_advantages, token_losses
from hintrl.rl.settings import LossSettings
from hintrl.rl.terms import Scores, Terms, empty_terms

COSTLY = ("entropy_GT", "reference_log_probs_GT")


class _AnyName(dict[str, Any]):
    """Answers to every name, and so learns which are asked for."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


def traced(settings: LossSettings, rollouts: int, tokens: int) -> LossSettings:
    """The settings, with the costly inputs and the names of the data that the loss uses."""
    terms = jax.tree.map(lambda x: x[0], empty_terms(1, rollouts, tokens))
    zeros_GT = terms.old_log_probs_GT
    data_names: list[str] = []

    def loss(costly: list[jax.Array], terms: Terms) -> Any:
        advantages_G = reward_advantages(settings, terms.rewards_G, terms.hinted_G)
        scores = Scores(*[terms.old_log_probs_GT] * len(Scores._fields))
        data = _AnyName(terms.old_log_probs_GT)
        group = loss_inputs(settings, scores, terms).replace(data=data, **dict(zip(COSTLY, costly, strict=True)))
        result = token_losses(group)
        data_names.extend(sorted(data))
        return advantages_G, result

    program = jax.make_jaxpr(loss)([zeros_GT] * len(COSTLY), terms).jaxpr
    used = {id(variable) for equation in program.eqns for variable in equation.invars}
    used.update(map(id, program.outvars))
    reads = frozenset(name for name, variable in zip(COSTLY, program.invars, strict=False) if id(variable) in used)
    return dataclasses.replace(settings, reads=reads, data_names=tuple(data_names))
