"""MENTOR's comparison (arXiv 2610.13594). docs/methods/mentor.md says where ours differs.

hintrl experiment mentor:qwen3_4b --out runs/mentor --dry_run
"""

from ml_collections import ConfigDict

from hintrl.configs import experiments

# The FLOPs of the recipe's steps of GRPO, as `hintrl plan` estimates them.
FLOPS = {
    "r1_distill_qwen_1_5b": 1.8e19,
    "llama3_2_3b_instruct": 1.1e19,
    "qwen2_5_math_7b": 2.8e19,
    "qwen3_4b": 1.7e19,
}
SOURCE = "arXiv 2610.13594, at second hand"
PUBLISHED = {
    "r1_distill_qwen_1_5b": {
        f"baseline, R1-Distill-Qwen-1.5B ({SOURCE})": {"in distribution": 38.57},
        f"MENTOR, R1-Distill-Qwen-1.5B ({SOURCE})": {"in distribution": 52.16},
    },
    "llama3_2_3b_instruct": {
        f"baseline, Llama-3.2-3B-Instruct ({SOURCE})": {"in distribution": 18.57},
        f"MENTOR, Llama-3.2-3B-Instruct ({SOURCE})": {"in distribution": 33.11},
    },
}


def get_config(recipe: str = "r1_distill_qwen_1_5b") -> ConfigDict:
    experiments.check_recipe(recipe, FLOPS)
    config = ConfigDict(convert_dict=False)
    config.title = "MENTOR against its baselines"
    config.recipe = recipe
    config.overrides = {"max_flops": FLOPS[recipe], "teacher.model": experiments.TEACHER}

    config.write = ["solution"]
    config.arms = {
        **{method: method for method in ("grpo", "reroll", "mentor", "critique_grpo", "srpo")},
        "sft_then_grpo": [experiments.SFT, "grpo"],
    }
    config.rates = experiments.RATES
    config.trial_share = experiments.TRIAL_SHARE

    maths = ["aime24", "aime25", "amc23", "math500", "minerva", "olympiad", "gaokao"]
    config.tasks = [*maths, "humaneval", "mbpp", "bigcodebench", "livecodebench", "mmlu"]
    config.task_config = {"default": {"temperature": 0.6, "repeats": 8}}
    config.published = PUBLISHED.get(recipe, {})
    return config
