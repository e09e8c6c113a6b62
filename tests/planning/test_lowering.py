"""Every recipe's programs lower for its chip. That needs no compiler, and checks the kernels' blocks and tables."""

import json
import math
import re
from unittest import mock

import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import hintrl
from hintrl.config import recipes
from hintrl.model.attention.tpu import MOST_TABLE_ENTRIES
from hintrl.parallel.layout import Layout, make_layout
from hintrl.parallel.slices import GIB, find_slice
from hintrl.planning.absent import absent_run, run_on
from hintrl.planning.meshes import Devices
from hintrl.planning.phases import lower_phase, phases
from tests.helpers import long_except

pytestmark = pytest.mark.slow

TWIN = "qwen2_5_math_7b"
RECIPES = [name for name in recipes() if hintrl.load_config(name).tpu.startswith("v") and name != TWIN]
ALWAYS_LOWERED = ("colab", "qwen2_5_7b", "qwen3_5_4b")
GEMMA = {"model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 14}


def lowered(run, *names):
    mesh = run.rule.policy.model.layout.mesh
    return {phase.name: lower_phase(phase, mesh) for phase in phases(run) if phase.name in names or not names}


class GpuLayout(Layout):
    """cuDNN's call cannot be lowered for an abstract mesh, so this one has a CPU in the GPU's place."""

    platform = "gpu"


def on_a_gpu(config, *names):
    """JAX asks the card and cuDNN for their versions as it lowers. These are an A100's."""
    one_gpu = Devices("GPU", 1, False, None, lambda _: GpuLayout(make_layout(1).mesh))
    run = absent_run(config, one_gpu, 22 * GIB)
    with (
        mock.patch.object(cudnn, "check_cudnn_version", lambda: 91500),
        mock.patch.object(cudnn, "check_compute_capability", lambda wanted: float(wanted) <= 8),
    ):
        traced = {p.name: p.function.trace(*p.arguments) for p in phases(run) if p.name in names or not names}
        return {name: program.lower(lowering_platforms=("cuda",)).as_text() for name, program in traced.items()}


def shapes_in(text, dtype=r"\w+"):
    return {tuple(map(int, shape.split("x"))) for shape in re.findall(rf"tensor<([\dx]+\d)x{dtype}>", text)}


def assert_no_square_array(text, buffer, mlp_width=0):
    """A mask would be of ints or booleans. Only the MLP has such an array that wide, inside JAX's own sigmoid."""
    for shape in shapes_in(text, r"u?i\d+"):
        assert sum(buffer <= size <= 2 * buffer and size != mlp_width for size in shape) < 2, shape
    assert not [shape for shape in shapes_in(text) if shape.count(buffer) > 1]


@pytest.mark.parametrize("name", long_except(RECIPES, *ALWAYS_LOWERED))
def test_a_recipe_lowers_for_its_slice_through_both_kernels(name):
    config = hintrl.load_config(f"{name}:hint")
    run = run_on(config, find_slice(config.tpu))
    texts = lowered(run)
    assert "ragged_paged_attention" in texts["prefill"]
    assert "ragged_paged_attention" in texts["decode"]
    assert texts["update"].count("@tpu_custom_call") >= 3  # splash, and the two kernels of its gradient
    assert_no_square_array(texts["update"], run.batcher.packer.sizes[-1])


def test_a_cap_of_32768_tokens_overflows_no_table():
    config = hintrl.load_config("llama3_2_3b_instruct", {"rollout.max_new_tokens": 32768})
    run = run_on(config, find_slice("v6e-16"))
    texts = lowered(run, "decode", "update")
    assert run.sampler.paging.slots * run.sampler.paging.table_width() > MOST_TABLE_ENTRIES
    kernels = "\n".join(line for text in texts.values() for line in text.splitlines() if "@tpu_custom_call" in line)
    page_tables = [shape for shape in shapes_in(kernels, "i32") if shape[-1] == run.sampler.paging.table_width()]
    assert 0 < max(map(math.prod, page_tables)) <= MOST_TABLE_ENTRIES
    assert 0 < max(map(max, shapes_in(kernels, "i8"))) <= 128  # splash's entries are numbers of blocks


@pytest.mark.long
def test_a_model_with_windows_lowers_through_the_kernels_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**GEMMA, "sliding_window": 512}))
    config = hintrl.load_config("colab", {"model.path": tmp_path})
    texts = lowered(run_on(config, find_slice("v6e-1")), "decode", "update")
    assert texts["decode"].count("@tpu_custom_call") == 2  # with the window, and without
    assert "@tpu_custom_call" in texts["update"]


def test_the_gpu_recipe_lowers_for_cuda_with_cudnn_and_no_loop_inside_a_token():
    texts = on_a_gpu(hintrl.load_config("gpu:hint"))
    assert texts["decode"].count("stablehlo.while") == 1  # over the chunk's tokens
    assert "__cudnn$fmhaSoftmaxBackward" in texts["update"]
    assert set(re.findall(r"mask_type\W+22: \W+22(\w+)", texts["update"])) == {"PADDING_CAUSAL"}
    assert_no_square_array(texts["update"], 4096, mlp_width=4864)


@pytest.mark.parametrize("device", ["tpu", "gpu"])
def test_float32_means_float32_products(tmp_path, device):
    (tmp_path / "config.json").write_text(json.dumps({**GEMMA, "num_hidden_layers": 1, "vocab_size": 512}))
    config = hintrl.load_config("colab", {"model.path": tmp_path, "model.dtype": "float32"})
    names = "prefill", "decode", "update"
    texts = on_a_gpu(config, *names) if device == "gpu" else lowered(run_on(config, find_slice("v5e-1")), *names)
    for name, text in texts.items():
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert len(products) >= 3, name
        assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


def test_the_plan_writes_the_programs_without_the_compiler(tmp_path):
    hintrl.plan("demo", "v5e-1", {"model.path": "Qwen/Qwen2.5-0.5B", "lora.rank": 4}, hlo=tmp_path / "hlo")
    names = {file.name for file in tmp_path.glob("hlo/*.txt")}
    assert names == {"cast.txt", "prefill.txt", "decode.txt", "update.txt", "optimizer.txt"}
    assert "splash" in (tmp_path / "hlo/update.txt").read_text()
    (tmp_path / "hlo/update.txt").write_text("My notes.")
    with pytest.raises(hintrl.HintRLError, match="was edited"):
        hintrl.plan("demo", "v5e-1", {"model.path": "Qwen/Qwen2.5-0.5B", "lora.rank": 4}, hlo=tmp_path / "hlo")


def test_a_second_model_is_counted_and_its_update_lowers():
    keys = {"loss.teacher_model": "Qwen/Qwen2.5-7B", "loss.divergence": "jensen_shannon"}
    plain = run_on(hintrl.load_config("qwen2_5_3b:grpo"), find_slice("v5e-16"))
    taught = run_on(hintrl.load_config("qwen2_5_3b:distil", keys), find_slice("v5e-16"))
    assert "@tpu_custom_call" in lowered(taught, "update")["update"]
    without, with_teacher = (next(p.resident for p in phases(run) if p.name == "update") for run in (plain, taught))
    assert with_teacher - without == pytest.approx(7.6e9 * 2 / 16, rel=0.02)
