"""Every stage of an experiment, with a tiny model that learns to write out its steps. It needs no download.

hintrl experiment demo --out runs/experiment
"""

from ml_collections import ConfigDict

ROWS = "hintrl.demo.chain_rows"


def get_config() -> ConfigDict:
    config = ConfigDict(convert_dict=False)
    config.title = "Hints against their baselines, on chains of substitutions"
    config.recipe = "demo_chain"
    config.overrides = {
        "max_flops": 1e10,
        "data.train": f"{ROWS}:train_rows",
        "teacher.model": f"{ROWS}:teacher",
        "eval.every_steps": 2,
        "transcripts.every_steps": 4,
    }

    config.select = {"max_pass_rate": 0.5}
    config.write = ["solution", "meta"]
    config.arms = {
        "grpo": "grpo",
        "reroll": "reroll",
        "hint_joined": "hint_joined",
        "sft_then_grpo": [{"method": "sft", "share": 0.25}, "grpo"],
    }
    config.rates = [1e-4, 3e-4]

    config.tasks = [f"chains={ROWS}:test_rows", f"lengths={ROWS}:rows_by_length"]
    config.task_config = {"default": {"temperature": 1.0, "repeats": 8}}
    return config
