"""A tiny model learns to write out its steps, which at first it does only after a hint. It needs no download.

    hintrl train --config=demo_chain:hint --workdir=runs/chain
    hintrl train --config=demo_chain:hint_joined --workdir=runs/strong --config.data.options='{"hints": "strong"}'

Expect `eval/accuracy` to climb from 0 to about 1. With strong hints, `hint` stays at 0.
"""

from ml_collections import ConfigDict

from hintrl.config import method_of
from hintrl.configs import demo
from hintrl.demo import chain_examples, chain_teacher
from hintrl.methods.declarations import needs_of
from hintrl.methods.mentor import NO_DIAGNOSIS
from hintrl.text.templates import fill

_ONE_ATTEMPT = {"failures": "{text}", "diagnosis": NO_DIAGNOSIS}
_SAGE = {
    "write_template": chain_examples.WRITE_LEVELS,
    "parser": "hintrl.demo.chain_examples:parse_levels",
    "max_hint_tokens": 28,
}
OPTIONS = {
    **chain_examples.OPTIONS,
    "hint_sd": {"correct_template": fill(chain_teacher.OPTIONS["draft_template"], **_ONE_ATTEMPT)},
    "sage": _SAGE,
    "sage_light": _SAGE,
    "mentor": chain_teacher.OPTIONS,
    "hatch": {
        "write_template": chain_examples.WRITE_HINT,
        "parser": "hintrl.teaching.parsing:parse_plain_hint",
        "max_hint_tokens": 24,
        "hint_temperature": 1.0,
    },
}


def get_config(method: str = "hint") -> ConfigDict:
    config = demo.get_config(method, OPTIONS)
    config.steps = 40

    demo.set_model(config, "hintrl.demo.chain:model_folder")
    config.data.train = "hintrl.demo.chain:problem"
    config.data.eval = ""
    config.data.hold_out_cap = 200
    config.reward.function = "hintrl.demo.chains:reward"

    # It takes minutes to warm up, so only a method that declares the need gets it.
    needs = needs_of(method_of(config), config.method.to_dict())
    config.teacher.model = "hintrl.demo.chain_teacher:model_folder" if "teacher" in needs else ""
    config.teacher.max_tokens = 32
    config.teacher.slots = 8
    config.teacher.max_failed_steps = 100  # late in a run, a step may make one call, which this teacher may garble

    config.prompt.max_tokens = 32
    config.rollout.problems_per_step = 8
    config.rollout.max_new_tokens = 24
    config.rollout.slots = 64

    config.eval.every_steps = 5
    return config
