"""A tiny model unlearns wrong habits, from hints that models write. It needs no download.

    hintrl train --config=demo_habit:sage --workdir=runs/habit
    hintrl train --config=demo_habit:mentor --workdir=runs/habit-mentor

Expect `eval/accuracy` to climb from 0 to about 1 with hints, and to stay at 0 with `grpo`.
"""

from ml_collections import ConfigDict

from hintrl.configs import demo, demo_chain


def get_config(method: str = "sage") -> ConfigDict:
    config = demo_chain.get_config(method)
    config.steps = 80

    demo.set_model(config, "hintrl.demo.habit:model_folder")
    config.data.train = "hintrl.demo.habit:problem"

    config.prompt.max_tokens = 24
    config.rollout.max_new_tokens = 16
    return config
