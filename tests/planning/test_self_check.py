"""What a run checks on its devices before it loads weights. Here the GPU's kernels stand in, through XLA's form."""

import json
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hintrl
from hintrl.model.attention import autotune, kernels, plain
from hintrl.model.attention.gpu import Cudnn, PageList
from hintrl.model.attention.interface import Heads
from hintrl.model.attention.tpu import Splash
from hintrl.model.attention.trials import PackedTrial, PagedTrial
from hintrl.model.grouped.gpu import Triton
from hintrl.model.grouped.kernels import TileLoop
from hintrl.parallel import allocators, compilations
from hintrl.planning import memory, self_check
from hintrl.workdir.models import ModelSource
from tests.helpers import SHORT_RUN
from tests.models import QWEN3_MOE, reference_logits, save_reference_model
from tests.planning.failing_kernels import Dying, Hanging

pytestmark = pytest.mark.slow

KEYS = {**SHORT_RUN, "model.attention": "cudnn", "steps": 1, "rollout.slots": 4, "rollout.problems_per_step": 2}
TRIAL = PagedTrial("cpu", Heads(2, 2, 8), "float32", True, 32)


@pytest.fixture(autouse=True)
def own_cache(demo_model, tmp_path, monkeypatch):
    """A patched kernel must neither find nor leave a traced program or a choice."""
    monkeypatch.setattr(autotune.storage, "cache_folder", lambda: tmp_path / "cache")
    jax.clear_caches()
    yield
    jax.clear_caches()


def warnings_in(said):
    return "\n".join(record.message for record in said.records if record.levelname == "WARNING")


def assert_right_log_probs(demo_model):
    model, state = hintrl.load_model("demo:hint", KEYS)
    problem = hintrl.read_data(model.config.data.train)[0]
    (group,) = model.sample(state, [problem], count=2)
    prompt, rollout = model._builder.prompter.tokens(hintrl.Prompt(problem)), group.rollouts[0]
    logits = reference_logits(demo_model, [[*prompt, *rollout.tokens]])[0, len(prompt) - 1 : -1]
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), list(rollout.tokens)]
    np.testing.assert_allclose(rollout.log_probs, expected, atol=1e-3)
    np.testing.assert_allclose(model.score(state, [(problem, rollout)])[0], expected, atol=1e-3)
    return model._builder.kernels


def test_a_kernel_that_is_wrong_and_one_that_raises_are_replaced_with_a_warning(demo_model, monkeypatch, said):
    def corrupts_neighbours(self, q_NTKQH, pool, plan, window, attend=PageList.attend):
        """As a kernel does that mishandles a finished row."""
        follows_finished_N = jnp.roll(plan.blocks.positions_NT[:, 0] < 0, 1)
        return jnp.where(follows_finished_N[:, None, None, None, None], 0, attend(self, q_NTKQH, pool, plan, window))

    def raises(*_):
        raise NotImplementedError("this card is too old")

    monkeypatch.setattr(PageList, "attend", corrupts_neighbours)
    monkeypatch.setattr(Cudnn, "attend", raises)
    assert assert_right_log_probs(demo_model) == kernels.plain_kernels("cpu")
    for part in ("disagrees with the plain form", "this card is too old", "Please report", "4 x 1 heads of 16"):
        assert part in warnings_in(said)


@pytest.mark.long
def test_a_kernel_that_fails_only_in_the_real_program_is_replaced_too(demo_model, monkeypatch, said):
    def only_in_the_trial(self, q_TKQH, *rest, attend=Cudnn.attend):
        assert len(q_TKQH) == 256, "no room in scalar memory"
        return attend(self, q_TKQH, *rest)

    monkeypatch.setattr(Cudnn, "attend", only_in_the_trial)
    used = assert_right_log_probs(demo_model)
    assert (type(used.packed), type(used.paged)) == (plain.PlainPacked, PageList)
    assert "failed in the update program (AssertionError: no room in scalar memory" in warnings_in(said)


@pytest.mark.long
@pytest.mark.parametrize("passes_its_trial", [False, True])
def test_a_kernel_for_experts_that_fails_is_replaced(tmp_path, monkeypatch, said, passes_its_trial):
    def raises(*_):
        raise NotImplementedError("too little shared memory")

    monkeypatch.setattr(Triton, "outer", raises)
    monkeypatch.setattr(Triton, "times", TileLoop().times)
    if passes_its_trial:
        monkeypatch.setattr(self_check, "fault_of", lambda *_: "")
    folder = save_reference_model(tmp_path / "model", "Qwen3Moe", **QWEN3_MOE)
    keys = {"model.path": folder, "model.attention": "cudnn", "prompt.max_tokens": 32, "rollout.max_new_tokens": 8}
    model, _ = hintrl.load_model("base", {**keys, "rollout.slots": 4, "mesh.fsdp": 1})
    assert model._builder.model.grouped_kernel == TileLoop()
    assert re.search("The experts' kernel .*too little shared memory", warnings_in(said))


@pytest.mark.parametrize(
    "kernel, seconds, fault",
    [
        (Dying(), 300, "ended with status -9"),
        pytest.param(Hanging(), 20, "no result within 20 s", marks=pytest.mark.long),
    ],
    ids=["dies", "hangs"],
)
def test_a_fused_kernel_that_dies_or_hangs_gives_way_to_the_list_of_pages(monkeypatch, said, kernel, seconds, fault):
    monkeypatch.setattr(autotune, "TRIAL_SECONDS", seconds)
    monkeypatch.setattr(autotune, "block_sizes_to_time", lambda kernel: [kernel])
    assert autotune.choose_kernel(kernel, [TRIAL]).kernel == PageList()
    assert fault in warnings_in(said)


def test_a_run_compiles_none_of_its_larger_programs_after_compiling_ahead(tmp_path, monkeypatch, said):
    held_up = []

    def note(event, seconds, fun_name="", **_):
        if event == compilations.COMPILING and threading.current_thread() is threading.main_thread():
            held_up.append(fun_name)

    monkeypatch.setattr(self_check, "SLOW_TO_COMPILE", 0)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        run = hintrl.train("demo:hint", tmp_path / "run", {**SHORT_RUN, "steps": 1})
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert run.metrics[1]["tokens/trained"] > 0
    assert "jit(cast)" in held_up
    assert not {"jit(prefill)", "jit(decode_chunk)", "jit(add_gradient)", "jit(apply_gradient)"} & set(held_up)
    assert re.search(r"Compiling program 1 of \d: decode of 8 rows", said.text)


def test_a_wrong_gradient_alone_is_found(monkeypatch):
    def without_key_gradient(self, q, k, *rest, attend=Cudnn.attend):
        return attend(self, q, jax.lax.stop_gradient(k), *rest)

    monkeypatch.setattr(Cudnn, "attend", without_key_gradient)
    trial = PackedTrial("cpu", Heads(1, 2, 8), "float32", False)
    assert autotune.choose_kernel(Cudnn("xla"), [trial]).kernel == plain.PlainPacked()


@pytest.mark.parametrize("kernel", [Cudnn("xla"), Splash(interpret=True)], ids=str)
def test_rounding_in_bfloat16_stays_well_within_the_tolerance(kernel):
    assert 0 < PackedTrial("cpu", Heads(1, 2, 64), "bfloat16", True).error(kernel) < autotune.MOST_ERROR["bfloat16"] / 3


def test_the_fastest_size_is_taken_and_cached_and_a_stored_one_wins(monkeypatch):
    timed = []

    def seconds(self, kernel):
        timed.append(kernel)
        return 1.0 if kernel.block == 512 else 2.0

    monkeypatch.setattr(PackedTrial, "seconds", seconds)
    monkeypatch.setattr(PackedTrial, "error", lambda *_: 0.0)
    trials = [PackedTrial("cpu", Heads(1, 2, 8), "float32", False)]
    first = autotune.choose_kernel(Splash(), trials)
    assert first.kernel == Splash(block=512)
    assert autotune.choose_kernel(Splash(), trials) == first
    stored = {**first.as_json(), "chosen": kernels.as_json(Splash(block=256))}
    assert autotune.choose_kernel(Splash(), trials, stored).kernel == Splash(block=256)
    assert len(timed) == 3
    assert autotune.choose_kernel(Splash(), trials, {**stored, "case": "another chip"}) == first


def test_a_run_stores_its_choice_and_gives_no_warning(tmp_path, said):
    hintrl.train("demo:hint", tmp_path / "run", KEYS)
    stored = json.loads((tmp_path / "run/config.json").read_text())["kernels"]
    assert {role: record["chosen"]["kernel"] for role, record in stored.items()} == {
        "packed": "Cudnn",
        "paged": "PageList",
    }
    assert len([attempt for attempt in stored["paged"]["attempts"] if attempt["seconds"]]) == 1
    assert "report" not in warnings_in(said)


@pytest.mark.parametrize("capacity, phase", [(10**6, "cast"), (1_700_000, "(prefill|decode|update)")])
def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_loaded(tmp_path, monkeypatch, capacity, phase):
    """The weights and Adam's state take 1.03 MB, and the gradient 0.34. Only the compiler knows the rest."""
    monkeypatch.setattr(memory, "capacity_here", lambda: capacity)
    monkeypatch.setattr(ModelSource, "load_params", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(hintrl.HintRLError, match=f"does not fit.*the {phase} phase"):
        hintrl.train("demo:hint", tmp_path / "run", {**KEYS, "optim.buffer_tokens": 256})


def test_a_program_that_copies_the_pool_is_warned_of(monkeypatch, said):
    def reads_the_old_pool(self, pool, *rest, write=PageList.write):
        """The write cannot be made in place, since the pool as it was is read after it."""
        written = write(self, pool, *rest)
        return written.at[0, 0, 0, 0].add(1e-30 * jnp.vdot(written, pool))

    monkeypatch.setattr(PageList, "write", reads_the_old_pool)
    hintrl.load_model("demo:hint", KEYS, trainable=False)
    assert "The decode program copies the KV cache's pool" in warnings_in(said)
    assert self_check.copies_array("%copy.3 = bf16[4,128,2,128]{3,1,2,0:T(8,128)(2,1)} copy(%pool)", 2**17)


@pytest.mark.parametrize("own", [{}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}])
def test_a_gpu_is_filled_to_92_percent_unless_the_user_has_chosen(monkeypatch, own):
    monkeypatch.setattr(allocators.os, "environ", dict(own))
    allocators.claim_gpu_memory()
    assert allocators.os.environ == (own or {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"})
