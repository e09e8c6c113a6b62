"""The TPU programs lower for a TPU at every recipe's sizes. That needs no compiler, and checks the kernels' blocks."""

import jax
import pytest

import hintrl
from hintrl.assembly.loading import recipes
from hintrl.commands.plan import run_on
from hintrl.parallel.slices import find_slice
from hintrl.planning.phases import phases

RECIPES = [name for name in recipes() if hintrl.load_config(name).tpu and name != "qwen2_5_math_7b"]  # a twin


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_lowers_for_v5e_and_v6e(name):
    """Every program for its own slice, and decoding for the other chip too."""
    config, texts = hintrl.load_config(f"{name}:hint"), {}
    for chip in ("v5e", "v6e"):
        tpu = find_slice(chip + config.tpu[3:])
        run = run_on(config, tpu)
        with jax.sharding.use_abstract_mesh(run.rule.policy.model.layout.mesh):
            for phase in (phase for phase in phases(run) if tpu.name == config.tpu or phase.name == "decode"):
                texts[phase.name] = phase.function.trace(*phase.arguments).lower(lowering_platforms=("tpu",)).as_text()
        assert ("@tpu_custom_call" in texts["decode"]) == (run.rule.policy.model.spec.head_width == 128)
    assert texts["update"].count("@tpu_custom_call") >= 3  # splash, and the two kernels of its gradient


def test_a_second_model_is_counted_and_its_update_lowers():
    keys, tpu = {"loss.teacher_model": "Qwen/Qwen2.5-7B", "loss.divergence": "jensen_shannon"}, find_slice("v5e-16")
    runs = [run_on(hintrl.load_config(f"qwen2_5_3b:{name}", x), tpu) for name, x in (("grpo", {}), ("distil", keys))]
    with jax.sharding.use_abstract_mesh(runs[1].rule.policy.model.layout.mesh):
        plain, taught = (next(phase for phase in phases(run) if phase.name == "update") for run in runs)
        assert taught.function.trace(*taught.arguments).lower(lowering_platforms=("tpu",))
    assert taught.resident - plain.resident == pytest.approx(7.6e9 * 2 / 16, rel=0.02)
