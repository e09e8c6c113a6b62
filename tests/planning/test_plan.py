"""`hintrl plan` without the compiler, and the simulation that it stands on."""

import math
import random
import re
import subprocess
import sys
from statistics import fmean

import pytest

import hintrl
from benchmarks.pod_steps import simulate
from hintrl import cli
from hintrl.commands.plan import _plan_of
from hintrl.config import recipes
from hintrl.methods.hint import hint
from hintrl.parallel.compiler_flags import Compiler
from hintrl.parallel.slices import find_slice
from hintrl.planning.absent import absent_run, run_on
from hintrl.planning.meshes import devices_here
from hintrl.planning.simulation import Simulation
from hintrl.planning.workload import Workload, measured
from tests.helpers import SHORT_RUN

SMALL = {"rollout.problems_per_step": 128, "rollout.max_new_tokens": 64, "data.eval_limit": 8}


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setattr(Compiler, "is_installed", False)


def test_the_command_gives_memory_hours_and_cost_and_starts_no_backend():
    code = """
import sys, jax._src.xla_bridge as bridge, hintrl.cli, hintrl.parallel.compiler_flags as flags
flags.Compiler.is_installed = False
status = hintrl.cli.main("plan --config=qwen2_5_3b:hint --hardware=v5e-16 --price=1.2".split())
sys.exit(status or bridge.backends_are_initialized())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "By estimate, it fits on v5e-16" in done.stdout, done.stderr
    found = re.search(r"782 steps take (\S+) to (\S+) hours: (\S+) to \S+ chip-hours, which cost (\S+) to", done.stdout)
    least, most, chip_hours, cost = (float(text.replace(",", "")) for text in found.groups())
    assert least < most
    assert (chip_hours, cost) == pytest.approx((16 * least, 1.2 * 16 * least), rel=0.02)


@pytest.mark.parametrize("name", [name for name in recipes() if hintrl.load_config(name).tpu])
def test_every_recipe_fits_its_slice_with_a_tenth_to_spare(name):
    config = hintrl.load_config(f"{name}:hint")
    tpu = find_slice(config.tpu)
    assert _plan_of(run_on(config, tpu), "", tpu.chip.memory, {}).free_share > 0.1


def test_a_7b_model_on_one_chip_gets_advice():
    plan = hintrl.plan("qwen2_5_7b", "v5e-1")
    assert not plan.fits
    assert plan.duration is None
    assert plan.advice.endswith("--hardware=v5e-32")


def test_retries_budgets_and_the_chip_change_the_time():
    def duration(method="grpo", tpu="v4-32", collapsed=0.5, **keys):
        return hintrl.plan(
            f"qwen2_5_3b:{method}", tpu, {**SMALL, **keys}, median_length=30, collapsed=collapsed
        ).duration

    plain = duration()
    assert plain.step_seconds < duration("hint").step_seconds < duration("sage").step_seconds
    assert duration(tpu="v5p-32").hours < plain.hours
    assert duration(max_hours=0.01).hours == (0.01, 0.01)
    assert 25 < duration(max_sampled_tokens=10**6).steps < 35
    with pytest.raises(hintrl.HintRLError, match="between 0 and 1"):
        duration(collapsed=30)


def needs_real_text(problem, context):
    group = yield hintrl.Sample(hintrl.Prompt(problem))
    return [group][int(group.rollouts[0].text)]


def test_a_method_that_cannot_run_on_stand_ins_is_named_in_the_assumptions():
    assert "suit the method. The method failed: ValueError" in str(hintrl.plan(f"colab:{__name__}:needs_real_text"))


def never_asks(problem, context):
    return [(yield hintrl.Sample(hintrl.Prompt(problem)))]


def test_the_plan_says_what_it_cannot_follow_of_a_users_method():
    left_out = hintrl.plan(f"colab:{__name__}:never_asks").duration.left_out
    assert left_out[1:] == ["any request that the method makes only for some text of a response"]


def test_gpus_are_planned(capsys):
    keys = [f"--config.{key}={value}" for key, value in SMALL.items()]
    assert cli.main(["plan", "--config=qwen2_5_3b", "--hardware=h100-8", *keys]) == 0
    printed = capsys.readouterr().out
    assert "fits on h100-8 (72.68 GiB a chip)" in printed  # 92% of 79
    assert re.search("matmuls +weights +cache +communication +launches +host", printed)
    assert float(re.search(r"sampling(?: +\S+){4} +(\S+)", printed)[1]) > 0


def test_the_parts_add_up_and_only_many_devices_communicate():
    def duration(hardware, **keys):
        return hintrl.plan("colab", overrides={**SMALL, **keys}, hardware=hardware).duration

    one = duration("a100-1")
    likeliest = one.sampling + one.update
    assert likeliest.total == pytest.approx(math.sqrt(math.prod(one.step_seconds)))
    assert one.step_seconds[1] <= 2 * one.step_seconds[0]
    assert likeliest.communication == 0
    assert min(likeliest.matmuls, likeliest.weights, likeliest.cache, likeliest.host) > 0
    assert duration("v5e-4", **{"mesh.tensor": 1}).sampling.communication == 0
    assert duration("v5e-4", **{"mesh.tensor": 2}).sampling.communication > 0


def test_the_median_is_recovered_from_a_mean_under_a_cap():
    rng, true = random.Random(5), Workload(700)
    mean = fmean(n for _ in range(3000) for n in true.draw(rng, true.typical(rng), 8, 1000))
    row = {
        "response/length": mean,
        "groups/problems": 10,
        "groups/collapsed": 4,
        "groups/rescued": 1,
        "groups/trained": 4,
    }
    found = measured([row], 1000)
    assert found.median_length == pytest.approx(700, rel=0.08)
    assert (found.collapsed, found.rescued, found.solved) == (0.4, 0.25, 0.5)


def test_a_simulation_like_a_real_run_does_as_much_work(demo_model, tmp_path):
    run, config = hintrl.train("demo:hint", tmp_path, SHORT_RUN), hintrl.load_config("demo:hint", SHORT_RUN)
    simulation = Simulation(config, absent_run(config, devices_here(), 2**33), measured(run.metrics, 12))
    simulation.train(hint, 3)
    assert simulation.policy.work.sampled == pytest.approx(sum(row["tokens/sampled"] for row in run.metrics), rel=0.1)
    assert "100% of groups collapse" in str(hintrl.plan(config, "cpu", like=tmp_path))


def test_a_pod_step_reads_what_it_needs_fills_its_pool_and_gains_from_looking_ahead():
    plain, ahead = simulate("qwen2_5_3b", steps=1), simulate("qwen2_5_3b", steps=2, look_ahead=1)
    assert plain.work.all_cache_needed / plain.work.all_cache_read > 0.5  # the kernel reads whole blocks of 1,024
    assert ahead.seconds < plain.seconds
    assert min(simulate("qwen2_5_3b", steps=1, pool_tokens=plain.pool_tokens // 10).work.fullness) > 0.8
