"""The time model, against published runs, XLA's own collectives and numbers worked by hand."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import collectives, published_runs
from hintrl.configs.backbones.sizes import SIZES
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.parallel.layout import make_layout
from hintrl.parallel.slices import find_slice
from hintrl.planning import memory
from hintrl.planning.rates import ON_GPU, ON_TPU
from hintrl.planning.traffic import Collective, seconds
from tests.helpers import ROOT


@pytest.mark.parametrize("run", published_runs.RUNS, ids=lambda run: run.name)
def test_a_published_run_lies_within_a_range_that_is_at_most_twofold(run):
    assert ON_TPU.spread**2 <= 2
    assert run.predicted() / ON_TPU.spread < run.measured < run.predicted() * ON_TPU.spread


def test_the_shares_are_the_best_fit_and_some_decoding_is_held_out():
    on_tpu, on_gpu = published_runs.fitted_shares()
    assert on_tpu == pytest.approx(ON_TPU, abs=0.01)
    assert on_gpu == pytest.approx(ON_GPU, abs=0.01)
    assert any(run.name.startswith("decode") and not run.is_fitted for run in published_runs.RUNS)


@pytest.mark.parametrize(
    "hardware, collective, expected",
    [
        ("v5e-16", Collective(1, 45e9, 4), 3 / 4 + 3e-6),  # one side, which does not wrap
        ("v5e-16", Collective(1, 45e9, 16), 15 / 16 / 2 + 6e-6),  # both sides
        ("v5e-256", Collective(1, 45e9, 16), 15 / 16 / 2 + 8e-6),  # one side, both ways round
        ("v6e-4", Collective(5, 0, 4, rounds=2), 5 * 2 * 2e-6),
        ("h100-8", Collective(1, 450e9, 8), 7 / 8 + 5e-6),
        ("h100-16", Collective(1, 50e9, 2, stride=8), 1 / 2 + 20e-6),  # one GPU on each machine
        ("h100-8", Collective(1, 450e9, 1), 0),
    ],
)
def test_a_collective_takes_what_its_links_allow(hardware, collective, expected):
    assert seconds([collective], find_slice(hardware)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.long
@pytest.mark.slow
def test_the_planned_bytes_are_those_that_xla_emits_on_sixteen_devices():
    command = [sys.executable, "-m", "benchmarks.collectives", *list(collectives.CASES)[:3]]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "16"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    differences = [float(text) for text in re.findall(r"([+-][\d.]+)%", done.stdout)]
    assert len(differences) == 9, done.stderr
    assert max(map(abs, differences)) < 20, done.stdout


def test_the_state_and_the_cache_of_qwen3_5_4b_are_those_worked_by_hand():
    spec = read_spec(SIZES["Qwen/Qwen3.5-4B"])
    model = Decoder(spec, make_layout(1), spec.vocab, "bfloat16").for_decoding()
    matrices = 24 * 32 * 128 * 128 * 4
    recent_tokens = 24 * 3 * (16 + 16 + 32) * 128 * 4
    assert memory.state_bytes(model, 512) == 512 * (matrices + recent_tokens)
    assert memory.bytes_of(model.abstract_caches(1, 128)) == 128 * 32 * 1024
