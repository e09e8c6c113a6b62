"""What XLA's GPU compiler makes of the programs. It needs no GPU, only the plug-in that tests/run.sh installs."""

import json
import re
import sys
from pathlib import Path

import pytest

import hintrl
from benchmarks import gpu_programs
from benchmarks.hlo import Program
from benchmarks.program_faults import faults_in
from hintrl.parallel.compiler_flags import COMPILERS
from hintrl.parallel.slices import find_slice
from hintrl.planning.absent import run_on
from tests.helpers import long_except

pytestmark = pytest.mark.slow

SIZES = {
    **{"model_type": "qwen2", "hidden_size": 1280, "intermediate_size": 3328, "num_hidden_layers": 3},
    **{"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 9600},
    "max_position_embeddings": 4096,
}
KEYS = {"prompt.max_tokens": 128, "rollout.max_new_tokens": 2048, "rollout.slots": 48, "optim.buffer_tokens": 4096}
TWO_KINDS = ["sliding_attention", "full_attention"]
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 7, "sliding_window": 512, "layer_types": (TWO_KINDS * 4)[:7]}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
# The hardware, the method, and what differs in the model and in the config.
CASES = {
    "eight H100s": ("h100-8", "grpo", {}, {}),
    "A100s, with tensor in the update": ("a100-4", "grpo", {}, {"mesh.tensor": 2}),
    "LoRA": ("h100-2", "grpo", {}, {"lora.rank": 8}),
    "Gemma, whose pattern leaves a layer over": ("h100-8", "grpo", GEMMA, {}),
    "Qwen3.5": ("h100-2", "grpo", {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "head_dim": 256}, {}),
    "experts": ("h100-8", "grpo", EXPERTS, {}),
    "distillation on 32 cards": ("h100-32", "hint_distil", {}, {}),
}


@pytest.fixture
def plug_in(monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "gpu-compiler"))
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    if not COMPILERS["gpu"].is_installed:
        pytest.skip("JAX's CUDA plug-in is not installed, so GPU programs were lowered but not compiled")


@pytest.mark.parametrize("case", long_except(list(CASES), "eight H100s"))
def test_no_program_gathers_logits_or_copies_the_cache_or_a_weight(plug_in, tmp_path, monkeypatch, case):
    hardware, method, sizes, keys = CASES[case]
    (tmp_path / "config.json").write_text(json.dumps({**SIZES, **sizes}))
    config = hintrl.load_config(f"qwen2_5_3b:{method}", {**KEYS, **keys, "model.path": tmp_path})
    config.rollout.problems_per_step = 32
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}/dump --xla_dump_hlo_module_re=jit_decode_chunk")
    plan = hintrl.plan(config, hardware, hlo=tmp_path / "hlo", median_length=20)
    assert plan.fits
    assert not any(phase["estimated"] for phase in plan.phases)

    texts = {file.stem: file.read_text() for file in tmp_path.glob("hlo/*.txt")}
    assert faults_in(run_on(config, find_slice(hardware)), texts) == []
    assert ("mosaic_gpu" in texts["decode"]) == hardware.startswith("h100")
    assert "__cudnn$fmha" in texts["update"]
    if case == "experts":  # three passes, and most of a fourth that is recomputed
        run = run_on(config, find_slice(hardware))
        assert 1 < gpu_programs.compiled_flops(run, texts["update"]) / gpu_programs.needed_flops(run) < 1.3 * 4 / 3
    loops = [line for line in texts["prefill"].splitlines() if " while(" in line]
    assert [line for line in loops if "known_trip_count" not in line] == []

    (thunks,) = tmp_path.glob("dump/*thunk_sequence_after_thunk_passes.txt")
    in_a_token = re.search(r"\n  body:\n((?:    .*\n)+)", thunks.read_text())[1]
    assert re.findall(r"(?m)^    \d+: (\w+)", in_a_token) == ["kCommandBuffer"]  # one CUDA graph


@pytest.mark.long
def test_the_recipes_keep_their_memory_bytes_and_share_of_the_peak(plug_in, tmp_path):
    for name in ("gpu", "qwen2_5_7b_h100"):
        found = gpu_programs.measure(name, tmp_path)
        assert found.faults == []
        assert found.planned_peak == pytest.approx(found.peak, rel=0.15)
        assert found.planned_kernels == pytest.approx(found.kernels, rel=0.15)
        assert 1 < found.bytes_over_minimum <= 1.5
    assert found.update_shares[0] >= 0.4


def test_without_the_plug_in_the_plan_is_an_estimate_and_writes_no_programs(tmp_path):
    if COMPILERS["gpu"].is_installed:
        pytest.skip("this environment has the plug-in itself")
    with pytest.raises(hintrl.HintRLError, match="gpu-compiler"):
        hintrl.plan("gpu", "h100-1", hlo=tmp_path)


FAULTY = """
%body (state: (bf16[3,2,3328,160])) -> (bf16[3,2,3328,160]) {
  %state = (bf16[3,2,3328,160]{3,2,1,0}) parameter(0)
  %logits = f32[1,1024,9600]{2,1,0} parameter(1)
  %gathered = f32[8,1024,9600]{2,1,0} all-gather(%logits), dimensions={0}
  %head = bf16[9600,1280]{1,0} all-gather(%logits), dimensions={1}
}

ENTRY %main () -> () {
  %stack = f32[3,2,3328,160]{3,2,1,0} parameter(0)
  %twice = f32[160,3,2,3328]{3,2,1,0} transpose(%stack), dimensions={3,0,1,2}
  %pool = bf16[40,1,64,256]{3,2,1,0} parameter(1)
  %again = bf16[40,1,64,256]{3,2,1,0} copy(%pool)
  %matrix = bf16[1280,832]{1,0} parameter(2)
  %joined = bf16[1288,832]{1,0} concatenate(%matrix, %matrix), dimensions={0}
  %loop = (bf16[3,2,3328,160]{3,2,1,0}) while(%stack), condition=%none, body=%body
}
"""


def test_each_kind_of_fault_is_found_in_a_program_that_has_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES))
    keys = {**KEYS, "model.path": tmp_path, "rollout.pool_tokens": 40 * 64, "mesh.decode_tensor": 4}
    run = run_on(hintrl.load_config("qwen2_5_3b", keys), find_slice("h100-8"))
    assert set(faults_in(run, dict.fromkeys(("update", "prefill", "decode"), FAULTY))) >= {
        "update: all-gather of f32[8, 1024, 9600], 2 time(s)",
        "update: all-gather of bf16[9600, 1280], 2 time(s)",
        "update: transpose makes f32[160, 3, 2, 3328]",
        "prefill: copy copies a pool",
        "decode: all-gather of the logits",
        "decode: concatenate copies the weight bf16[1280, 832]",
    }


def test_a_kernel_is_priced_by_what_it_touches():
    program = Program("""
%writes (pool: f32[100,8], source: f32[50,8]) -> f32[100,8] {
  %pool = f32[100,8]{1,0} parameter(0)
  %source = f32[50,8]{1,0} parameter(1)
  %doubled = f32[50,8]{1,0} negate(%source)
  %rows = f32[2,8]{1,0} slice(%doubled), slice={[0:2], [0:8]}
  ROOT %written = f32[100,8]{1,0} dynamic-update-slice(%pool, %rows)
}

ENTRY %main () -> () {
  %a = f32[100,8]{1,0} parameter(0)
  %b = f32[50,8]{1,0} parameter(1)
  %write = f32[100,8]{1,0} fusion(%a, %b), kind=kLoop, calls=%writes
  %product = f32[100,50]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={1}
}
""")
    prices = [(program.bytes_moved(kernel), program.flops(kernel)) for kernel, _ in program.runs()]
    assert prices == [pytest.approx((2 * 2 * 8 * 4, 0)), (4 * (800 + 400 + 5000), 2 * 100 * 50 * 8)]
