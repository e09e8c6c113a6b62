"""HINT's comparison (arXiv 2510.09388). docs/methods/hint.md says where ours differs.

hintrl experiment hint:qwen2_5_7b --out runs/hint --dry_run
"""

from ml_collections import ConfigDict

from hintrl.configs import experiments

# The FLOPs of the paper's steps of GRPO, as `hintrl plan` estimates them, and the published averages of GRPO and HINT.
MODELS = {
    "qwen2_5_3b": ("Qwen2.5-3B", 1.2e19, (29.0, 42.2), (33.8, 44.9)),
    "qwen2_5_7b": ("Qwen2.5-7B", 2.8e19, (39.9, 55.1), (42.9, 57.3)),
    "llama3_1_8b": ("Llama-3.1-8B", 2.6e19, (10.6, 43.1), (12.8, 48.2)),
}


def get_config(recipe: str = "qwen2_5_3b") -> ConfigDict:
    experiments.check_recipe(recipe, MODELS)
    model, flops, *averages = MODELS[recipe]
    config = ConfigDict(convert_dict=False)
    config.title = "HINT against its baselines"
    config.recipe = recipe
    config.overrides = {"max_flops": flops, "teacher.model": experiments.TEACHER}

    config.select = {"max_pass_rate": 0.5}
    config.write = ["solution", "meta"]
    config.arms = {
        **{method: method for method in ("grpo", "reroll", "hint", "luffy", "ghpo", "questa", "bread")},
        "sft": experiments.SFT,
        "sft_then_grpo": [experiments.SFT, "grpo"],
    }
    config.rates = experiments.RATES
    config.trial_share = experiments.TRIAL_SHARE

    config.tasks = ["aime24", "math500", "minerva", "olympiad", "arc_c", "gpqa_d", "mmlu_pro"]
    config.task_config = {"default": {"temperature": 0.6, "max_new_tokens": 32000}, "aime24": {"repeats": 32}}
    config.published = {
        f"{method}, {model} (arXiv 2510.09388)": {"in distribution": inside, "out of distribution": outside}
        for method, (inside, outside) in zip(("GRPO", "HINT"), averages, strict=True)
    }
    return config
