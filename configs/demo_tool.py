"""A tiny model learns to call a tool, which at first it does only after a hint. It needs no download.

    hintrl train --config=demo_tool:hint_distil --workdir=runs/tool
    hintrl train --config=demo_tool:grpo --workdir=runs/tool-grpo

Expect `eval/accuracy` to climb from 0 to about 1 with `hint_distil`, and to stay at 0 with `grpo`.
"""

from ml_collections import ConfigDict

from hintrl.configs import demo


def get_config(method: str = "hint_distil") -> ConfigDict:
    config = demo.get_config(method)
    config.steps = 60

    demo.set_model(config, "hintrl.demo.lookup_warmup:model_folder")
    config.data.train = "hintrl.demo.lookup:problem"
    config.data.eval = ""
    config.data.hold_out_cap = 200
    config.task.tools = "hintrl.demo.lookup:lookup"
    config.task.max_turns = 2

    config.teacher.model = "hintrl.demo.lookup:teacher"
    demo.use_stored_levels(config)

    config.rollout.problems_per_step = 16
    config.rollout.max_new_tokens = 24

    config.optim.learning_rate = 1e-3

    config.eval.every_steps = 10
    return config
