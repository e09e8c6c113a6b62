"""SAGE's comparison (arXiv 2602.03143). docs/methods/sage.md says where ours differs.

hintrl experiment sage:qwen3_4b --out runs/sage --dry_run
"""

from ml_collections import ConfigDict

from hintrl.configs import experiments

# The FLOPs of the paper's steps of GRPO, as `hintrl plan` estimates them, and the published averages of GRPO and SAGE.
MODELS = {
    "llama3_2_3b_instruct": ("Llama-3.2-3B-Instruct", 1.1e19, 21.9, 23.9),
    "qwen2_5_7b_instruct": ("Qwen2.5-7B-Instruct", 2.3e19, 41.1, 42.3),
    "qwen3_4b": ("Qwen3-4B-Instruct", 1.7e19, 68.7, 70.0),
}


def get_config(recipe: str = "llama3_2_3b_instruct") -> ConfigDict:
    experiments.check_recipe(recipe, MODELS)
    model, flops, *averages = MODELS[recipe]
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
    config.published = {
        f"{method}, {model} (arXiv 2602.03143)": {"in distribution": average}
        for method, average in zip(("GRPO", "SAGE"), averages, strict=True)
    }
    return config
