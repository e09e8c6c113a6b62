"""Traces a user's loss once, before any long work, for its mistakes and for what it reads."""

import dataclasses
from typing import Any

import jax

from hintrl.rl.inputs import loss_inputs
from hintrl.rl.objective import reward_advantages, token_losses
from hintrl.rl.spec import LossSpec
from hintrl.rl.terms import Scores, Terms, empty_terms

COSTLY = ("entropy_GT", "reference_log_probs_GT")


class _AnyName(dict[str, Any]):
    """Stands for `group.data`, and learns which names are read. `has_all` is its answer to `in` and to `get`."""

    def __init__(self, value: Any, has_all: bool) -> None:
        self.value = value
        self.has_all = has_all
        self.asked: set[Any] = set()
        self.read: set[str] = set()

    def __missing__(self, name: str) -> Any:
        self.read.add(name)
        return self.value

    def __contains__(self, name: object) -> bool:
        self.asked.add(name)
        return self.has_all

    def __bool__(self) -> bool:
        return self.has_all

    def get(self, name: str, default: Any = None) -> Any:
        return self.value if name in self else default


def traced(settings: LossSpec, rollouts: int, tokens: int) -> LossSpec:
    """The settings, with the costly inputs and the names of the data that the loss uses, with data or without."""
    terms = jax.tree.map(lambda x: x[0], empty_terms(1, rollouts, tokens))
    with_data = _AnyName(terms.old_log_probs_GT, has_all=True)
    without_data = _AnyName(terms.old_log_probs_GT, has_all=False)
    reads = _costly_inputs(settings, terms, with_data) | _costly_inputs(settings, terms, without_data)
    optional = with_data.asked | without_data.asked
    return dataclasses.replace(
        settings,
        reads=reads,
        data_names=tuple(sorted(without_data.read | (with_data.read - optional))),
        optional_data_names=tuple(sorted(optional)),
    )


def _costly_inputs(settings: LossSpec, terms: Terms, data: _AnyName) -> frozenset[str]:
    def loss(costly: list[jax.Array], terms: Terms) -> Any:
        advantages_G = reward_advantages(settings, terms.rewards_G, terms.hinted_G)
        scores = Scores(*[terms.old_log_probs_GT] * len(Scores._fields))
        group = loss_inputs(settings, scores, terms).replace(data=data, **dict(zip(COSTLY, costly, strict=True)))
        return advantages_G, token_losses(group)

    program = jax.make_jaxpr(loss)([terms.old_log_probs_GT] * len(COSTLY), terms).jaxpr
    used = {id(variable) for equation in program.eqns for variable in equation.invars}
    used.update(map(id, program.outvars))
    return frozenset(name for name, variable in zip(COSTLY, program.invars, strict=False) if id(variable) in used)
