"""The experiments that `hintrl experiment` knows by name, and what the papers' ones share."""

from collections.abc import Collection

from hintrl.errors import HintRLError, suggest

RATES = (5e-7, 1e-6, 2e-6)  # around the papers' own
TRIAL_SHARE = 0.1
TEACHER = "Qwen/Qwen3-32B"  # MENTOR's. It runs on the same chips, unless teacher.url names its server
# An SFT step costs about a seventh of a GRPO step, so this share is about two epochs. The whole budget would be dozens.
SFT = {"method": "sft", "share": 0.03, "optim.learning_rate": 1e-5}


def check_recipe(recipe: str, known: Collection[str]) -> None:
    if recipe not in known:
        raise HintRLError(f"The paper has no recipe {recipe}. {suggest(recipe, known)}")
