"""SAGE's comparison (arXiv 2602.03143). docs/methods/sage.md says where ours differs.

hintrl experiment sage:qwen3_4b --out runs/sage --dry_run
"""

from ml_collections import ConfigDict

from hintrl.configs import experiments

# The FLOPs of the paper's steps of GRPO, as `hintrl plan` estimates them.
MODELS = {
    "llama3_2_3b_instruct": ("Llama-3.2-3B-Instruct", 1.1e19),
    "qwen2_5_7b_instruct": ("Qwen2.5-7B-Instruct", 2.3e19),
    "qwen3_4b": ("Qwen3-4B-Instruct", 1.7e19),
}
# The averages of its table 1, in and out of distribution, for each of those models.
PUBLISHED = {
    "untrained": [(17.8, 22.5), (37.8, 46.7), (65.8, 64.3)],
    "SFT": [(8.2, 15.2), (23.2, 22.5), (41.5, 41.0)],
    "GRPO": [(21.9, 33.1), (41.1, 47.4), (68.7, 64.5)],
    "LUFFY": [(14.7, 21.4), (41.7, 48.6), (60.6, 39.3)],
    "Scaf-GRPO": [(21.5, 31.0), (41.0, 47.5), (68.5, 63.2)],
    "SAGE-light": [(23.0, 33.2), (41.9, 47.7), (68.9, 64.5)],
    "SAGE": [(23.9, 34.0), (42.3, 48.6), (70.0, 65.2)],
}


def get_config(recipe: str = "llama3_2_3b_instruct") -> ConfigDict:
    experiments.check_recipe(recipe, MODELS)
    model, flops = MODELS[recipe]
    config = ConfigDict(convert_dict=False)
    config.title = "SAGE against its baselines"
    config.recipe = recipe
    config.overrides = {"max_flops": flops, "teacher.model": experiments.TEACHER}

    config.write = ["scaffold"]
    config.arms = {
        **{method: method for method in ("grpo", "reroll", "sage", "sage_light", "luffy", "scaf_grpo")},
        "sft": experiments.SFT,
        "sft_then_grpo": [experiments.SFT, "grpo"],
    }
    config.rates = experiments.RATES
    config.trial_share = experiments.TRIAL_SHARE

    config.tasks = ["aime24", "aime25", "amc23", "math500", "minerva", "olympiad", "gpqa_d", "mmlu_pro"]
    config.task_config = {"default": {"temperature": 0.6, "top_p": 0.95, "repeats": 16}}
    config.published = {}
    for method, by_model in PUBLISHED.items():
        inside, outside = by_model[list(MODELS).index(recipe)]
        figures = {"in distribution": inside, "out of distribution": outside}
        config.published[f"{method}, {model} (arXiv 2602.03143)"] = figures
    return config
