"""Traces a user's loss once, before any long work, for its mistakes and for what it reads."""

import dataclasses
from typing import Any

import jax

from hintrl.rl.objective import loss_inputs, token_losses
from hintrl.rl.settings import LossSettings
from hintrl.rl.terms import Scores, empty_terms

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
    terms, names = jax.tree.map(lambda x: x[0], empty_terms(1, rollouts, tokens)), []

    def loss(costly: list[jax.Array], terms: Any) -> Any:
        group = loss_inputs(settings, Scores(*[terms.old_log_probs_GT] * len(Scores._fields)), terms)
        data = _AnyName(terms.old_log_probs_GT)
        result = token_losses(group.replace(data=data, **dict(zip(COSTLY, costly, strict=True))))
        names.extend(sorted(data))
        return result

    program = jax.make_jaxpr(loss)([terms.old_log_probs_GT] * len(COSTLY), terms).jaxpr
    used = {id(variable) for step in program.eqns for variable in step.invars} | set(map(id, program.outvars))
    reads = frozenset(name for name, variable in zip(COSTLY, program.invars, strict=False) if id(variable) in used)
    return dataclasses.replace(settings, reads=reads, data_names=tuple(names))
