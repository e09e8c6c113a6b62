"""`hintrl check`, at the tiny sizes that a CPU gets."""

import os
import subprocess
import sys

import pytest

import hintrl
from hintrl.commands import check
from hintrl.planning import random_runs


@pytest.mark.long
def test_the_check_passes_without_a_network_or_torch(demo_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None")
    variables = {"JAX_NUM_CPU_DEVICES": "2", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "hintrl", "check", "--attention=cudnn"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    _, block, _ = done.stdout.split("```")
    assert block.endswith("PASS\n")
    assert [line for line in block.splitlines() if line.endswith(":")] == ["numerics:", "small:", "demo:", "large:"]
    assert block.count("of the roofline") == 2
    assert block.count(" ms (chosen)") == 2


def test_a_part_that_raises_fails_the_check_and_the_next_still_runs(monkeypatch):
    def raises(*_):
        raise RuntimeError("the card fell off the bus")

    monkeypatch.setattr(random_runs, "run_for", raises)
    found = hintrl.check(["large", "numerics"])
    assert found.has_failed
    assert "  RuntimeError: the card fell off the bus (FAILED)" in found.lines
    assert found.lines.index("numerics:") < found.lines.index("large:")
    assert str(found).endswith("FAIL\n```")


@pytest.mark.long
def test_a_part_that_hangs_still_ends_with_the_block():
    hanging = """
import threading
from hintrl.commands import check
check.PART_SECONDS = 1
check.PARTS["small"] = lambda _: threading.Event().wait()
check.check(["small"])
"""
    done = subprocess.run([sys.executable, "-c", hanging], capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert done.stdout.endswith("small:\n  no end after 1 s (FAILED)\nFAIL\n```\n")


def test_an_unknown_part_is_refused_with_the_nearest():
    with pytest.raises(hintrl.HintRLError, match="Did you mean numerics"):
        check.check(["numeric"])
