"""A tiny model learns a secret table from hints. It needs no download.

    hintrl train --config=demo:hint --workdir=runs/hint
    hintrl train --config=demo:grpo --workdir=runs/grpo

Expect `eval/accuracy` to climb from 0 to about 1 with hints, and to stay at 0 without.
"""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from hintrl.configs import base
from hintrl.demo import cipher_teacher


def get_config(method: str = "hint", options: Mapping[str, Any] | None = None) -> ConfigDict:
    """`options` are those of a recipe that builds on this one, by preset."""
    config = base.get_config(method)
    config.steps = 300

    set_model(config, "hintrl.demo.warmup:model_folder")
    config.model.dtype = "float32"
    config.model.remat = False
    config.data.train = "hintrl.demo.cipher:train_rows"
    config.data.eval = "hintrl.demo.cipher:eval_rows"
    config.reward.grader = "exact"

    config.teacher.model = "hintrl.demo.cipher_teacher:teacher"
    base.set_options(config, {**cipher_teacher.OPTIONS, **(options or {})})

    config.prompt.instruction = ""
    config.prompt.hint_after = "{question}[{hint}]"
    config.prompt.hint_before = "[{hint}]{question}"
    config.prompt.max_tokens = 20

    config.rollout.problems_per_step = 32  # with fewer, sage_light locks onto wrong digits by chance
    config.rollout.max_new_tokens = 12
    config.rollout.slots = 256

    config.optim.learning_rate = 3e-4

    config.eval.every_steps = 25
    config.checkpoint.every_steps = 100
    config.transcripts.every_steps = 10
    return config


def set_model(config: ConfigDict, path: str) -> None:
    config.model.path = path
    if config.loss.teacher == "model":  # it knows no more than the student: name a trained workdir in its place
        config.loss.teacher_model = path


def use_stored_levels(config: ConfigDict) -> None:
    """Has SAGE read its levels from the rows, for a model that cannot write them."""
    if "stored" in config.method:
        config.method.stored = True
