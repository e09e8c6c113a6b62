"""Whole runs whose tools misbehave, or hold a session on a real server."""

import signal
import socket
import threading
import time

import pytest

import hintrl
from hintrl.workdir.checkpoints import saved_steps
from tests.helpers import read_rows, start, train_arguments, wait_until, write_rows
from tests.rollouts.tasks import CALL, END, KEYS, talker

STUCK = '''
import os

def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if os.path.exists({metrics!r}) and open({metrics!r}).read().count("\\n") > 1:
        open({marker!r}, "w").close()
        return {work}
    return a + b
'''


@pytest.mark.parametrize(
    "concurrency, work", [(2, "sum(range(10**13))"), pytest.param(0, "9**9**9", marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_a_stop_is_heard_however_many_calls_are_stuck(tmp_path, concurrency, work):
    marker = tmp_path / "stuck"
    paths = {"metrics": str(tmp_path / "run/metrics.jsonl"), "marker": str(marker)}
    (tmp_path / "mine.py").write_text(STUCK.format(work=work, **paths))
    keys = {
        **KEYS,
        "model.path": talker(tmp_path / "model", [CALL, END]),
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": 5} for n in range(4)]),
        "task.tools": f"{tmp_path}/mine.py:add",
        "task.tool_seconds": 10_000,
        "task.concurrency": concurrency,
        "task.max_turns": 2,
    }
    process = start(*train_arguments("base:grpo", tmp_path / "run", keys))
    try:
        wait_until(marker.exists, process)
        process.send_signal(signal.SIGTERM)
        _, said = process.communicate(timeout=120)  # the workers hold its pipes too, so they have all ended
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGTERM, said
    assert saved_steps(tmp_path / "run/checkpoints") == [1]


SESSIONS = 8


@pytest.fixture
def game_server():
    import uvicorn
    from openenv.core import create_fastapi_app

    from docs.examples.openenv_game import Clue, Guess, GuessingGame

    class Game(GuessingGame):
        SUPPORTS_CONCURRENT_SESSIONS = True

    app = create_fastapi_app(Game, Guess, Clue, max_concurrent_envs=SESSIONS)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=[[listening]])
        thread.start()
        while not server.started:
            time.sleep(0.05)
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.mark.long
def test_an_openenv_server_needs_only_one_steps_sessions(tmp_path, game_server):
    from openenv.core import GenericEnvClient

    class Player:
        def __init__(self):
            self.client = GenericEnvClient(game_server).sync()
            self.client.connect()

        def reset(self, seed):
            return self.client.reset(seed=seed).observation["text"]

        def get_reward(self):
            return self.client.step({"number": 5}).reward

        def close(self):
            self.client.close()

    keys = {
        **KEYS,
        "model.path": talker(tmp_path / "model", [END]),
        "task.environment": Player,
        "rollout.group_size": SESSIONS // KEYS["rollout.problems_per_step"],
        "data.eval_limit": 3 * SESSIONS,
    }
    for steps in (6, 7):  # the second run needs the first one's sessions
        hintrl.train("base:grpo", tmp_path / "run", {**keys, "steps": steps})
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert [row["outcome/checker_error"] for row in rows[1:]] == [0] * 7
    assert rows[0]["eval/checker_error"] == rows[-1]["eval/checker_error"] == 0
