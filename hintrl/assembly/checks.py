"""Refuses a config that cannot work, before any long work."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.loading import flatten
from hintrl.assembly.tasks import all_sources, mixed_sources, plays_episodes, trained_sources, training_data, weight_of
from hintrl.configs import base
from hintrl.data.benchmarks import named_sets
from hintrl.data.generated import is_generated
from hintrl.data.layouts import ANSWER_KINDS
from hintrl.errors import HintRLError
from hintrl.support.logs import log
from hintrl.support.plugins import each_reference

CHOICES = {
    "model.dtype": ("float32", "bfloat16", "auto"),
    "model.remat_policy": ("nothing", "attention", "products"),
    "model.attention": ("auto", "plain", "splash", "cudnn"),
    "prompt.hint_position": ("before", "after"),
    "data.answer_kind": ANSWER_KINDS,
    "reward.grader": ("auto", "exact"),
    "reward.extract": ("boxed", "last_number"),
    "loss.ratio": ("token", "sequence"),
    "loss.aggregation": ("sequence", "token", "constant", "sum"),
    "loss.objective": ("ppo", "cispo"),
    "loss.teacher": ("none", "initial", "current", "average", "copy", "model"),
    "loss.divergence": ("forward", "reverse", "jensen_shannon", "none"),
    "loss.hinted_old_log_probs": ("rescored", "sampler"),
    "optim.decay": ("none", "linear", "cosine"),
}
RETIRED = {
    "rollout.prefill_batch": "rollout.pool_tokens",
    "optim.micro_batch_groups": "optim.buffer_tokens",
    "optim.micro_batch_rows": "optim.buffer_tokens",
}
EPISODE_KEYS = ("task.max_turns", "task.tool_seconds", "task.concurrency", "task.wait_tokens")
SHARE_OPTIONS = ("_share", "raise_at", "lower_above")
ADAM_KEYS = ("optim.beta1", "optim.beta2", "optim.epsilon", "optim.weight_decay")
IDLE_UNLESS: list[tuple[str, str, Callable[[ConfigDict], bool]]] = [
    ("loss.teacher_rate", "loss.teacher is average", lambda loss: loss.teacher == "average"),
    ("loss.teacher_every_steps", "loss.teacher is copy", lambda loss: loss.teacher == "copy"),
    ("loss.teacher_model", "loss.teacher is model", lambda loss: loss.teacher == "model"),
    ("loss.divergence_mix", "loss.divergence is jensen_shannon", lambda loss: loss.divergence == "jensen_shannon"),
    ("loss.dual_clip", "loss.objective is ppo", lambda loss: loss.objective == "ppo"),
    (
        "loss.divergence_weight loss.divergence_top_k loss.divergence_entry_cap",
        "loss.teacher and loss.divergence are set",
        lambda loss: "none" not in (loss.teacher, loss.divergence),
    ),
]
# Every other number must be finite and not negative.
RULES: list[tuple[str, Callable[[Any], bool], str]] = [
    ("at least 2: a rollout's advantage comes from the others in its group", lambda x: x >= 2, "rollout.group_size"),
    (
        "above 0",
        lambda x: x > 0,
        """steps data.hold_out_cap prompt.max_tokens rollout.problems_per_step rollout.max_new_tokens
        rollout.temperature rollout.prefill_batch rollout.chunk_tokens reward.timeout_seconds
        optim.epsilon optim.updates_per_batch optim.micro_batch_groups optim.logit_chunk optim.max_skipped_updates
        eval.repeats checkpoint.keep_last reward.code_seconds reward.code_memory_mib rollout.max_rounds
        rollout.max_requests loss.shaping_gamma teacher.max_tokens teacher.max_prompt_tokens teacher.concurrency
        reward.function_seconds teacher.deadline_seconds teacher.max_failed_steps teacher.slots lora.alpha
        loss.teacher_every_steps reward.wait_tokens task.max_turns task.tool_seconds task.wait_tokens""",
    ),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, "rollout.top_p loss.teacher_rate"),
    ("between 0 and 1", lambda x: 0 < x < 1, "loss.affinity_epsilon loss.divergence_mix"),
    (
        "at most 65,536",
        lambda x: x <= 2**16,
        """rollout.chunk_tokens rollout.slots teacher.slots rollout.group_size eval.repeats lora.rank reward.workers
        teacher.concurrency task.concurrency""",
    ),
    ("at most 1,048,576", lambda x: x <= 2**20, "optim.buffer_tokens rollout.problems_per_step"),
    ("at most 268,435,456", lambda x: x <= 2**28, "rollout.pool_tokens"),
    ("finite", lambda x: x is None or math.isfinite(x), "reward.correct_at"),
    (
        "a list of finite numbers",
        lambda xs: all(type(x) in (int, float) and math.isfinite(x) for x in xs),
        "reward.weights",
    ),
    ("0 or 1", lambda x: x in (0, 1), "rollout.look_ahead"),
    ("below 1", lambda x: x < 1, "optim.beta1 optim.beta2"),
    ("at most 1", lambda x: x <= 1, "optim.warmup_fraction optim.final_fraction loss.clip_low"),
    ("0 (off) or at least 1", lambda x: x == 0 or x >= 1, "loss.gap_weight_cap loss.dual_clip"),
    ("a list of token ids", lambda xs: all(type(x) is int and x >= 0 for x in xs), "rollout.stop_ids"),
    (
        "a list of quoted strings, none empty",
        lambda xs: all(isinstance(x, str) and x for x in xs),
        "rollout.stop_strings",
    ),
    (
        "a template with {question} and {hint}",
        lambda x: "{question}" in x and "{hint}" in x,
        "prompt.hint_after prompt.hint_before",
    ),
]


def check_config(config: ConfigDict, required: str = "model.path data.train") -> None:
    """`required` names the inputs that the command reads from the config."""
    _check_keys(config, required.replace("data.train", "") if config.mix else required)
    for name, source in mixed_sources(config).items():
        try:
            if not 0 < weight_of(config, name) < math.inf:
                raise HintRLError(f"its weight must be finite and above 0. It is {weight_of(config, name)}.")
            _check_keys(source, required)
        except HintRLError as error:
            raise HintRLError(f"In the source mix.{name}: {error}") from error
    if "data.train" in required:
        _check_task_keys_act(config)


def _check_task_keys_act(config: ConfigDict) -> None:
    unread = _changed(config, EPISODE_KEYS)
    if unread and not any(map(plays_episodes, all_sources(config).values())):
        raise HintRLError(f"{unread[0]} has no effect unless task.tools or task.environment is set.")
    for source in trained_sources(config).values():
        read = [source.data.train, *named_sets([source.data.eval]).values()]
        is_its_own = not config.mix or source.data.options != config.data.options
        if source.data.options and is_its_own and not any(map(is_generated, read)):
            raise HintRLError(f"data.options are for a source that generates its problems. {read[0]} does not.")


def _check_keys(config: ConfigDict, required: str) -> None:
    values = {**flatten(config), "data.train": training_data(config)}
    _check_teacher(config.teacher)
    for key in ("teacher.extra_body", "model.rope_scaling", "data.options"):
        if not _is_json_object(values[key]):
            raise HintRLError(f"{key} must be a JSON object.")
    for key, choices in CHOICES.items():
        if values[key] not in choices:
            raise HintRLError(f"{key} must be one of {', '.join(choices)}, not {values[key]!r}.")
    for wanted, holds, keys in [*RULES, ("set", bool, required)]:
        for key in keys.split():
            if not holds(values[key]):
                found = f"It is {values[key]!r}." if values[key] != "" else f"Pass --config.{key}=..."
                raise HintRLError(f"{key} must be {wanted}. {found}")
    for key, value in values.items():
        if (
            isinstance(value, int | float)
            and not key.startswith(("method.", "loss.options.", "reward.correct_at", "mix."))
            and not 0 <= value < math.inf
        ):
            raise HintRLError(f"{key} must be finite and not negative. It is {value}.")
    if config.method_function.startswith("hintrl."):
        _check_preset_options(config.method.to_dict())

    functions = each_reference(config.reward.function)
    if config.reward.weights and len(config.reward.weights) != len(functions):
        raise HintRLError(
            f"reward.weights has {len(config.reward.weights)} weight(s), for {len(functions)} in reward.function."
        )
    if config.optim.updates_per_batch > config.rollout.problems_per_step:
        raise HintRLError(
            f"optim.updates_per_batch ({config.optim.updates_per_batch}) exceeds rollout.problems_per_step "
            f"({config.rollout.problems_per_step}): each update needs a whole group of its own."
        )
    if config.loss.gate and not config.loss.affinity_lambda:
        raise HintRLError("loss.gate is raised to the power loss.affinity_lambda, which is 0. Set that to 1.")
    if config.loss.teacher == "model" and not config.loss.teacher_model:
        raise HintRLError("This loss learns from a second model. Name it with --config.loss.teacher_model=...")
    for keys, needed, holds in IDLE_UNLESS:
        if (unread := _changed(config, keys.split())) and not holds(config.loss):
            raise HintRLError(f"{unread[0]} has no effect unless {needed}.")
    if config.optim.final_fraction and config.optim.decay == "none":
        raise HintRLError("optim.final_fraction is where the decay leads. Set optim.decay to linear or cosine.")
    if config.optim.function and (unread := _changed(config, ADAM_KEYS)):
        raise HintRLError(f"{unread[0]} is AdamW's, which optim.function replaces. Set it in that function, not here.")


def _check_preset_options(options: Mapping[str, Any]) -> None:
    """A user's own method may give a negative number a meaning. None of the presets does."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if name.endswith(SHARE_OPTIONS) and not 0 <= value <= 1:
            raise HintRLError(f"method.{name} must be between 0 and 1. It is {value}.")
        if not 0 <= value < math.inf:
            raise HintRLError(f"method.{name} must be finite and not negative. It is {value}.")
    if options.get("samples") == 0:
        raise HintRLError("method.samples must be at least 1.")


def warn_of_retired_keys(config: ConfigDict) -> None:
    for key in _changed(config, RETIRED):
        log.warning("%s is retired. Its successor is %s.", key, RETIRED[key])


def _changed(config: ConfigDict, keys: Iterable[str]) -> list[str]:
    defaults = base.get_config()
    return [key for key in keys if config[key] != defaults[key]]


def _check_teacher(teacher: ConfigDict) -> None:
    """No message here repeats a value, which might hold a key."""
    if teacher.url and not re.fullmatch(r"https?://[^\s@?#]+", teacher.url):
        raise HintRLError(
            "teacher.url must start with http:// or https://, and hold no password or query: the config is stored. "
            "Put the key in the environment variable that teacher.api_key_env names."
        )
    if teacher.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", teacher.api_key_env):
        raise HintRLError("teacher.api_key_env must be the name of an environment variable, in capitals, not a key.")


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text or "{}"), dict)
    except ValueError:
        return False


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
