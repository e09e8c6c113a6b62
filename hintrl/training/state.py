"""The state that an update changes, and its form in a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

import jax

from hintrl.errors import HintRLError
from hintrl.model.decoder import Decoder
from hintrl.model.routes import RouteShape
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.rl.spec import LossSpec
from hintrl.support import storage
from hintrl.support.logs import activity
from hintrl.training.optimizer import Optimizer
from hintrl.training.policy import Policy
from hintrl.workdir import checkpoints
from hintrl.workdir.checkpoints import Items

GUIDE_ITEM = "teacher"


@dataclass(frozen=True)
class Rule:
    """All of an update that is not an array."""

    policy: Policy
    loss: LossSpec
    optimizer: Optimizer

    @property
    def replayed(self) -> RouteShape | None:
        """The shape of a token's routes, if the update replays them."""
        return self.policy.model.spec.route_shape if self.loss.replay_routes else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    rule: Rule = field(metadata={"static": True})
    params: Params  # those that are trained, in float32
    optimizer_state: Any
    initial: Params  # the first weights, if anything needs them: LoRA leaves them frozen, and KL refers to them
    guide: Params = field(default_factory=dict)  # for distillation: a second model, or a moving copy of `params`

    @property
    def weights(self) -> Params:
        """All of the model's weights, trained or not."""
        if any(map(_is_donated, self.params.values())):
            raise HintRLError(
                "This state was given to `update`, which reuses its memory. Use the state that it returned."
            )
        return {**self.initial, **self.params}

    @property
    def decoder(self) -> Decoder:
        """The Flax module. `state.decoder.apply({"params": state.weights}, tokens_BT)` gives logits."""
        return self.rule.policy.model

    def checkpoint_items(self) -> Items:
        return _items(self.rule, self.params, self.optimizer_state, self.guide)


def _is_donated(array: jax.Array) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.is_deleted()


@everywhere
def read_state(folder: storage.Path, step: int, rule: Rule) -> tuple[Params, Any, Params]:
    """The trained params, the optimiser's state and any moving guide, on the rule's mesh, whichever saved them."""
    like_params = rule.optimizer.abstract_params()
    like_state = rule.optimizer.abstract_state()
    with activity(f"Loading the checkpoint of step {step}"):
        found = checkpoints.read_items(folder, step, _items(rule, like_params, like_state, like_params))
    params = found.pop("params")
    guide = found.pop(GUIDE_ITEM, {})
    optimizer_state = jax.tree.unflatten(jax.tree.structure(like_state), jax.tree.leaves(found))
    return params, optimizer_state, guide


def _items(rule: Rule, params: Any, optimizer_state: Any, guide: Any) -> dict[str, Any]:
    items = {"params": params, **_optimizer_items(rule.optimizer, optimizer_state)}
    if rule.loss.guide_moves:
        items[GUIDE_ITEM] = guide
    return items


def _optimizer_items(optimizer: Optimizer, state: Any) -> dict[str, Any]:
    """The state's leaves, in their order. An optimiser that keeps nothing has no item."""
    if not optimizer.function:
        return {"adam": state[0]._asdict()}
    named = {}
    for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        named[f"{number:06}_{name}"] = leaf
    return {"optimizer": named} if named else {}
