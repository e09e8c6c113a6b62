"""A tiny model learns an episode of five turns, from corrections of single turns. It needs no download.

    hintrl train --config=demo_quest:hint_sd --workdir=runs/quest

Expect `eval/accuracy` to climb from 0 to about 1 with `hint_sd`, and to stay at 0 with a hint at the start.
"""

from ml_collections import ConfigDict

from hintrl.configs import demo
from hintrl.demo import quest


def get_config(method: str = "hint_sd") -> ConfigDict:
    config = demo.get_config(method, quest.OPTIONS)
    config.steps = 80

    demo.set_model(config, "hintrl.demo.quest:model_folder")
    config.data.train = "hintrl.demo.quest:problem"
    config.data.eval = ""
    config.data.hold_out_cap = 200
    config.task.environment = "hintrl.demo.quest:Quest"
    config.task.max_turns = len(quest.ROOMS)
    config.task.concurrency = 0  # it is quicker than a message to a worker

    config.teacher.model = "hintrl.demo.quest:teacher"
    demo.use_stored_levels(config)

    config.prompt.max_tokens = 8
    config.rollout.problems_per_step = 8
    config.rollout.max_new_tokens = 24
    config.rollout.slots = 64

    config.optim.learning_rate = 1e-3

    config.eval.every_steps = 10
    return config
