"""The TPU programs lower for a TPU at every recipe's sizes. That needs no compiler, and checks the kernels' blocks."""

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import hintrl
from hintrl.commands.assembly import Blueprint
from hintrl.config.loading import recipes
from hintrl.configs.backbones.sizes import SIZES
from hintrl.model.spec import read_spec
from hintrl.parallel.layout import Layout
from hintrl.planning.memory import Job, programs_of
from hintrl.slices import find_slice


@pytest.mark.parametrize("name", [name for name in recipes() if hintrl.load_config(name).tpu])
def test_a_recipe_lowers_for_its_slice(name):
    config = hintrl.load_config(f"{name}:hint")
    tpu, spec = find_slice(config.tpu), read_spec(SIZES[config.model.path])
    shape, device = (tpu.chips // config.mesh.tensor, config.mesh.tensor), AbstractDevice(tpu.chip.kinds[0], 1, "tpu")
    mesh = AbstractMesh(shape, ("fsdp", "tensor"), (AxisType.Auto,) * 2, abstract_device=device)
    parts = Blueprint(config, spec, Layout(mesh), spec.vocab - 1, (0,))
    with jax.sharding.use_abstract_mesh(mesh):
        texts = {
            program.name: program.function.trace(*program.arguments).lower(lowering_platforms=("tpu",)).as_text()
            for program in programs_of(Job(parts.rule, parts.batcher(lambda prompt: ()), parts.sampler(), None))
        }
    assert texts["update"].count("@tpu_custom_call") >= 3  # splash, and the two kernels of its gradient
