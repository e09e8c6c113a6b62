"""Two real processes on loopback, with two devices each. The update and decoding have different meshes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import hintrl
from hintrl.parallel.hosts import _bind_address
from hintrl.workdir.checkpoints import saved_steps
from tests.helpers import ROOT, SHORT_RUN, long_except, metrics_of, read_rows, steps_logged, wait_until, weights_of
from tests.models import QWEN3_MOE
from tests.rollouts import mixed
from tests.training.test_routes import keys_of_a_run

# A large epsilon keeps Adam from blowing a rounding up into a whole step.
KEYS = {**SHORT_RUN, "steps": 2, "rollout.problems_per_step": 4, "data.eval_limit": 8, "optim.epsilon": 1e-4}
SHARDED = {
    **KEYS,
    "mesh.fsdp": 4,
    "mesh.tensor": 1,
    "mesh.decode_tensor": 2,
    "rollout.slots": 4,
    "rollout.pool_tokens": 96,
}

OWN_LOOP = """
def scaled(factor):
    return lambda group: factor * hintrl.rl.builtin_loss(group)[0]
# Two lambdas have one name, and so have two closures. Were one taken for the other, the loss would differ.
hooks = {"loss.gate": lambda ratio, *_: 0.5 + 0 * ratio.sum(), "loss.advantage": lambda rewards, _: rewards - 0.25}
model, state = hintrl.load_model("demo:hint", {**KEYS, **hooks, "loss.function": scaled(2)})
hintrl.load_config("demo:hint", {"loss.function": scaled(-7)})
problems = hintrl.read_data(model.config.data.train)[:4]
for step in (1, 2):
    groups = model.sample(state, [hintrl.Prompt(problem, problem.hints[0]) for problem in problems])
    for batch in model.batches(state, groups, step):
        state, metrics = hintrl.update(state=state, batch=batch)
model.save(state, "../own", step)
print("scored", model.score(state, [(problems[0], problems[0].answer)])[0].sum(), float(metrics["loss"]))
"""

pytestmark = pytest.mark.usefixtures("demo_model")


@pytest.fixture
def hosts(tmp_path):
    started = []

    def start(code):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        for index in "01":
            (tmp_path / index).mkdir(exist_ok=True)
            cluster = {"HINTRL_COORDINATOR": f"127.0.0.1:{port}", "HINTRL_PROCESSES": "2", "HINTRL_PROCESS": index}
            started.append(
                subprocess.Popen(
                    [sys.executable, "-c", f"import hintrl\nKEYS = {SHARDED!r}\n{code}"],
                    env={**os.environ, **cluster, "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)},
                    cwd=tmp_path / index,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def assert_close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), weights_of(first), weights_of(second))
    for ours, theirs in zip(metrics_of(first), metrics_of(second), strict=True):
        compared = [name for name in ours if not name.startswith(("sampler/", "update/"))]
        assert [ours[name] for name in compared] == pytest.approx([theirs[name] for name in compared], abs=2e-3)


@pytest.mark.long
def test_after_sigterm_on_two_hosts_one_resumes_and_equals_an_unbroken_run(hosts, tmp_path):
    processes = hosts(
        """
try:
    hintrl.train("demo:hint", "not-shared", KEYS)
except hintrl.HintRLError as error:
    print(error)
print("stopped by", hintrl.train("demo:hint", "../stopped", {**KEYS, "steps": 10_000}).stopped_by)
"""
    )
    wait_until(lambda: steps_logged(tmp_path / "stopped") >= 2, processes[0], 500)
    processes[1].send_signal(signal.SIGTERM)
    for process in processes:
        out, err = process.communicate(timeout=120)
        assert process.returncode == 0, err
        assert "do not share the workdir" in out
        assert "stopped by 15" in out
    assert "hint-free accuracy" not in err  # only process 0 logs

    keys = {**KEYS, "steps": steps_logged(tmp_path / "stopped") + 1}
    assert saved_steps(tmp_path / "stopped/checkpoints")[-1] == keys["steps"] - 1
    for name in ("stopped", "unbroken"):
        hintrl.train("demo:hint", tmp_path / name, keys)
    assert_close(tmp_path / "stopped", tmp_path / "unbroken")


@pytest.mark.long
def test_on_two_hosts_mentor_an_export_an_evaluation_and_a_users_loop_equal_one(hosts, tmp_path, monkeypatch):
    processes = hosts(
        """
hintrl.train("demo:mentor", "../two", {**KEYS, "transcripts.by_token": True})
hintrl.export("../two", "../export")
mesh = {"mesh.fsdp": 2, "mesh.tensor": 2, "rollout.slots": 4}
print(hintrl.evaluate("../two", ["hintrl.demo.cipher:eval_rows"], "../eval", limit=8, overrides=mesh))
print(hintrl.report("../two", "../report.html", figures="none", score=True))
"""
        + OWN_LOOP
    )
    for process in processes:
        out, err = process.communicate(timeout=500)
        assert process.returncode == 0, err
        assert "eval_rows" in out
        assert "scored -" in out
        assert "The report is" in out
    assert '"scored"' in (tmp_path / "report.html").read_text()

    assert_close(tmp_path / "two", hintrl.train("demo:mentor", tmp_path / "one-mentor", KEYS).workdir)
    jax.tree.map(np.testing.assert_array_equal, weights_of(tmp_path / "export"), weights_of(tmp_path / "two"))
    assert len(read_rows(tmp_path / "eval/generations.jsonl")) == 8

    (tmp_path / "one/0").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "one/0")
    exec(OWN_LOOP, {"hintrl": hintrl, "KEYS": KEYS, "__name__": __name__})
    ours, theirs = weights_of(tmp_path / "own"), weights_of(tmp_path / "one/own")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), ours, theirs)


@pytest.mark.long
@pytest.mark.usefixtures("tool_model")
def test_on_two_hosts_a_run_with_tools_a_mix_and_a_curriculum_equals_one_on_one(hosts, tmp_path):
    keys = {**mixed.KEYS, "steps": 4, "eval.every_steps": 2, "optim.buffer_tokens": 48, "rollout.pool_tokens": 256}
    resumed = f"""
for steps in (2, 4):
    hintrl.train({mixed.CONFIG!r}, "../two", {{**KEYS, **{keys!r}, "steps": steps}})
"""
    for process in hosts(resumed):
        _, err = process.communicate(timeout=500)
        assert process.returncode == 0, err
    one = hintrl.train(mixed.CONFIG, tmp_path / "one", {**KEYS, **keys})
    assert one.metrics[-1]["method/length"] > one.metrics[1]["method/length"]
    assert_close(tmp_path / "two", one.workdir)


@pytest.mark.long
def test_on_two_hosts_a_mixture_of_experts_equals_one_on_one(hosts, tmp_path):
    keys = {**keys_of_a_run(tmp_path, "Qwen3Moe", QWEN3_MOE), "steps": 2, "optim.epsilon": 1e-4}
    mesh = {"mesh.fsdp": 4, "mesh.tensor": 1, "mesh.decode_tensor": 2}
    spelt = json.dumps({**keys, **mesh}, default=str)
    for process in hosts(f"import json\nhintrl.train('base:hint_joined', '../two', json.loads({spelt!r}))"):
        _, err = process.communicate(timeout=500)
        assert process.returncode == 0, err
    one = hintrl.train("base:hint_joined", tmp_path / "one", keys)
    assert one.metrics[-1]["optim/weight_change"] > 0
    assert_close(tmp_path / "two", one.workdir)


@pytest.mark.long
def test_a_host_waits_for_a_process_0_that_is_busy_for_longer_than_a_first_collective_would(hosts):
    busy = "import time\nprint(hintrl.parallel.hosts.command(lambda: time.sleep(35) or 'downloaded')())"
    for process in hosts(f"import hintrl.parallel.hosts\n{busy}"):
        out, err = process.communicate(timeout=200)
        assert "downloaded" in out, err


@pytest.mark.parametrize(
    "address, bound",
    [("127.0.0.1:9", "127.0.0.1:9"), ("[::1]:9", "[::1]:9"), ("localhost:9", "localhost:9"), ("gpu-07:9", None)],
)
def test_the_coordinator_binds_to_an_address_but_not_to_a_host_name(address, bound):
    assert _bind_address(address) == bound


@pytest.mark.parametrize("victim", long_except([0, 1], 0))
def test_after_sigkill_the_other_host_ends(hosts, tmp_path, victim):
    processes = hosts('hintrl.train("demo:hint", "../run", {**KEYS, "steps": 10_000})')
    wait_until(lambda: steps_logged(tmp_path / "run") >= 0, processes[0])
    processes[victim].kill()
    _, err = processes[1 - victim].communicate(timeout=90)
    status = processes[1 - victim].returncode
    restarted_on = re.search(r"--restart-on-exit-codes=(\S+)", (ROOT / "docs/tpu.md").read_text())[1].split(",")
    for code in (status, processes[victim].wait()):
        assert str(128 - code if code < 0 else code) in restarted_on, err
