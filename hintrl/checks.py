"""Refuses a config that cannot work, before any long work. The bounds of each key are in `keys.py`."""

from ml_collections import ConfigDict

from hintrl.config import flatten, method_of, mixed_sources, trained_sources, weight_of
from hintrl.data.benchmarks import named_sets
from hintrl.data.generated import is_generated
from hintrl.errors import HintRLError
from hintrl.keys import KEYS, MIX_WEIGHT, has_role
from hintrl.methods.declarations import declaration_of
from hintrl.rollouts.tasks import training_data
from hintrl.support.logs import log
from hintrl.support.options import Option, Role
from hintrl.support.plugins import each_reference, load_function


def check_config(config: ConfigDict, required: str = "model.path data.train") -> None:
    """Raises HintRLError for the first fault. `required` names the keys that the command needs set."""
    _check_values(config, required.replace("data.train", "") if config.mix else required)
    for name, source in mixed_sources(config).items():
        try:
            MIX_WEIGHT.check("its weight", weight_of(config, name))
            _check_values(source, required)
        except HintRLError as error:
            raise HintRLError(f"In the source mix.{name}: {error}") from error
    _check_keys_have_effect(config, reads_training_data="data.train" in required)
    if config.optim.updates_per_batch > config.rollout.problems_per_step:
        raise HintRLError(
            f"optim.updates_per_batch ({config.optim.updates_per_batch}) exceeds rollout.problems_per_step "
            f"({config.rollout.problems_per_step}): each update needs a whole group of its own."
        )
    if config.loss.teacher == "model" and not config.loss.teacher_model:
        raise HintRLError("This loss learns from a second model. Name it with --config.loss.teacher_model=...")


def _check_values(config: ConfigDict, required: str) -> None:
    values = {**flatten(config), "data.train": training_data(config)}
    for name, option in {**KEYS, **_declared_options(config)}.items():
        if name in values:
            option.check(name, values[name])
    for name in required.split():
        if not values[name]:
            raise HintRLError(f"{name} must be set. Pass --config.{name}=...")
    functions = each_reference(config.reward.function)
    if config.reward.weights and len(config.reward.weights) != len(functions):
        raise HintRLError(
            f"reward.weights has {len(config.reward.weights)} weight(s), for {len(functions)} in reward.function."
        )


def _declared_options(config: ConfigDict) -> dict[str, Option]:
    """The options of the config's method and loss, by their keys."""
    functions = {"method": method_of(config)}
    if config.loss.function:
        functions["loss.options"] = load_function(config.loss.function, "loss.function")
    return {
        f"{section}.{name}": option
        for section, function in functions.items()
        for name, option in declaration_of(function).options.items()
    }


def _check_keys_have_effect(config: ConfigDict, reads_training_data: bool) -> None:
    values = flatten(config)
    for name, option in KEYS.items():
        may_be_inherited = not reads_training_data and has_role(name, Role.INHERITED)  # and so may what it depends on
        is_changed = values[name] != option.default
        if option.only_if and is_changed and not may_be_inherited and not option.only_if[1](values):
            raise HintRLError(f"{name} has no effect unless {option.only_if[0]}.")
    for source in trained_sources(config).values() if reads_training_data else ():
        read = [source.data.train, *named_sets([source.data.eval]).values()]
        is_its_own = not config.mix or source.data.options != config.data.options
        if source.data.options and is_its_own and not any(map(is_generated, read)):
            raise HintRLError(f"data.options are for a source that generates its problems. {read[0]} does not.")


def warn_of_idle_settings(config: ConfigDict) -> None:
    loss = config.loss
    drifts = config.optim.updates_per_batch > 1 and config.optim.learning_rate > 0
    if (
        loss.affinity_lambda
        and not (loss.gate or loss.function)
        and loss.hinted_old_log_probs == "rescored"
        and not drifts
    ):
        log.warning(
            "AAPO's gate is constant under this config: old log-probs are rescored with the weights that are being "
            "trained, so Affinity is 1. Set optim.updates_per_batch to 2 or more, or use the method hint_is."
        )
    trained_on = [source.data.train for source in trained_sources(config).values()]
    if config.data.train and config.data.train not in trained_on:
        log.info("The mix takes the place of data.train (%s), which is not trained on.", config.data.train)
    if loss.token_loss and loss.clip:
        log.warning("loss.token_loss replaces the clipped loss, so nothing is clipped. loss.function can add to it.")
