"""SmolLM2-135M-Instruct on a CPU, with your own problems. It shows the real path; it will not make a strong model.

hintrl train --config=cpu:hint_distil --workdir=runs/cpu --config.data.train=problems.jsonl
"""

from ml_collections import ConfigDict

from hintrl.configs import base
from hintrl.teaching import wording


def get_config(method: str = "grpo") -> ConfigDict:
    config = base.get_config(method)
    config.steps = 20

    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.model.dtype = "auto"
    config.model.remat_policy = "products"  # on a CPU, recomputing the rest is as quick as storing it
    config.data.hold_out_cap = 32
    config.reward.extract = "last_number"  # so small a model rarely boxes

    config.prompt.instruction = "Answer briefly, and end with the final number."
    config.prompt.max_tokens = 384

    config.rollout.problems_per_step = 4
    config.rollout.max_new_tokens = 128
    config.rollout.chunk_tokens = 8

    config.teacher.max_tokens = 320  # MENTOR's teacher solves the problem before it diagnoses
    config.teacher.max_prompt_tokens = 1536
    config.teacher.slots = 8
    if "max_hint_tokens" in config.method:
        config.method.max_hint_tokens = 128
    if "free_attempts" in config.method:
        config.method.free_attempts = 0  # so small a model seldom writes the JSON unaided
    plain_hints = {"write_template": wording.PLAIN_HINT, "parser": "hintrl.teaching.parsing:parse_plain_hint"}
    base.set_options(config, {"hatch": plain_hints})  # nor does it write the tags

    config.optim.learning_rate = 1e-5
    config.optim.logit_chunk = 1152  # a whole buffer: a second chunk costs another gradient of the head

    config.eval.every_steps = 10
    config.checkpoint.every_steps = 10
    config.checkpoint.keep_last = 1
    return config
