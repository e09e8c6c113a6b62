"""A tiny model unlearns six wrong habits, one after the other, as its hints fade. It needs no download.

    hintrl train --config=demo_long_habit:mfc --workdir=runs/fading

Expect `method/frontier` to fall from 6 toward 0, and `eval/accuracy` to rise only late in the run.
"""

from ml_collections import ConfigDict

from hintrl.configs import demo
from hintrl.demo import chain_examples, long_habit


def get_config(method: str = "mfc") -> ConfigDict:
    config = demo.get_config(method, {**chain_examples.OPTIONS, **long_habit.OPTIONS})
    config.steps = 200

    demo.set_model(config, "hintrl.demo.long_habit:model_folder")
    config.data.train = "hintrl.demo.long_habit:train_rows"
    config.data.eval = "hintrl.demo.long_habit:eval_rows"
    config.reward.function = "hintrl.demo.chains:reward"

    config.teacher.model = "hintrl.demo.long_habit:teacher"
    demo.use_stored_levels(config)

    config.prompt.max_tokens = 40
    config.rollout.problems_per_step = 8
    config.rollout.max_new_tokens = 28
    config.rollout.slots = 64
    return config
