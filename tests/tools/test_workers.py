"""Tools and environments in real worker processes, without a model."""

import asyncio
import enum
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager

import psutil
import pytest

import hintrl
from hintrl.messages import ToolCall
from hintrl.rollouts.environment import EnvironmentFault, World
from hintrl.rollouts.tasks import toolkit_of
from hintrl.text.calls import Turn

LIMIT = 1  # a test changes it, as a user's script might


@contextmanager
def toolkit_with(**keys):
    config = hintrl.load_config("base", {f"task.{key}": value for key, value in {"tool_seconds": 1, **keys}.items()})
    with closing(toolkit_of(config)) as toolkit:
        yield toolkit


def served(service):
    """Runs a service to its end, as the scheduler would."""
    value = None
    try:
        while True:
            work = service.send(value).work
            value = work.result() if isinstance(work, Future) else work.function([work.item])[0]
    except StopIteration as done:
        return done.value


def call(world, name, **arguments):
    reaction = served(world.react(Turn("", [ToolCall(name, json.dumps(arguments))])))
    return str(reaction.call_outcomes[0]), reaction.messages[0].content


def opened(toolkit, seed=0):
    world = World(toolkit)
    served(world.open({}, seed))
    return world


def run(code: str) -> str:
    """Evaluates an expression.

    Args:
        code: The expression.
    """
    return eval(code, {"os": os, "time": time, "limit": LIMIT, "asyncio": asyncio, "threading": threading})


async def later(code: str) -> str:
    """Evaluates an expression, and awaits it if it can.

    Args:
        code: The expression.
    """
    result = run(code)
    return await result if asyncio.iscoroutine(result) else result


STUCK = {
    "sleeps": ("run", "time.sleep(100)"),
    "spins": ("run", "any(False for _ in iter(int, 1))"),
    "holds the lock": ("run", "9**9**9"),
    "blocks the loop": ("later", "time.sleep(100)"),
    "awaits": ("later", "asyncio.sleep(100)"),
}
DEAF = "sum(range(10**13))"  # compiled code that never looks for a signal


@pytest.mark.parametrize("concurrency", [0, 1])
@pytest.mark.parametrize("how", STUCK)
def test_a_tool_that_is_stuck_costs_that_one_call(how, concurrency):
    with toolkit_with(tools=[run, later], concurrency=concurrency, tool_seconds=0.3) as toolkit:
        world = World(toolkit)
        assert call(world, STUCK[how][0], code=STUCK[how][1])[0] == "timed_out"
        assert call(world, "later", code="1 + 1") == call(world, "run", code="2") == ("answered", "2")


@pytest.mark.parametrize("concurrency", [0, 1])
def test_any_error_is_the_models_to_read(concurrency):
    with toolkit_with(tools=[run, later], concurrency=concurrency) as toolkit:
        world = World(toolkit)
        cancelled = "(_ for _ in ()).throw(asyncio.CancelledError)"
        for name in ("run", "later"):
            assert call(world, name, code=cancelled) == ("failed", "{'error': 'CancelledError'}")
        assert call(world, "run", code="{}[10**5000]") == ("failed", "{'error': 'KeyError'}")
        assert call(world, "run", code="10**5000")[0] == "failed"


def test_what_a_late_call_left_running_ends_with_its_episode():
    with toolkit_with(tools=run, concurrency=1, tool_seconds=0.3) as toolkit:
        world = World(toolkit)
        process = psutil.Process(int(call(world, "run", code="os.getpid()")[1]))
        spin = "threading.Thread(target=lambda: any(False for _ in iter(int, 1))).start(), time.sleep(100)"
        assert call(world, "run", code=spin)[0] == "timed_out"
        world.close()
        assert call(World(toolkit), "run", code="os.getpid()")[1] != str(process.pid)
        process.wait(10)


class Status(enum.Enum):
    OPEN = 1


class Ledger:
    """It holds what cannot be copied, and notes its life in the file that $LEDGER names."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self._note("made")

    def reset(self, seed):
        self.total = seed
        self.status = Status.OPEN

    def add(self, amount: int, code: str = "") -> int:
        """Adds an amount.

        Args:
            amount: How much.
            code: An expression to evaluate first.
        """
        self.total += amount + (run(code) if code else 0)
        return self.total

    def close(self):
        self._note("closed")

    async def _doubled(self):
        return 2 * self.total

    def _note(self, event):
        with open(os.environ["LEDGER"], "a") as file:
            print(event, file=file)


@pytest.fixture(autouse=True)
def events(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "events"))
    return lambda: (tmp_path / "events").read_text().split()


@pytest.mark.parametrize("concurrency", [0, 2])
def test_environments_are_pooled_and_reset_and_closed_at_the_end(events, concurrency):
    with toolkit_with(environment=Ledger, concurrency=concurrency) as toolkit:
        assert list(toolkit.tools) == ["add"]
        for seed in range(4):
            worlds = [opened(toolkit, seed) for _ in range(3)]
            assert [call(world, "add", amount=n)[1] for n, world in enumerate(worlds)] == [
                str(seed + n) for n in range(3)
            ]
            for world in worlds:
                world.close()
        assert events() == ["made"] * 3
    assert events() == ["made"] * 3 + ["closed"] * 3


@pytest.mark.parametrize("code, outcome", [(DEAF, "timed_out"), ("os._exit(1)", "failed")])
def test_the_environments_of_a_killed_worker_are_replayed(code, outcome):
    with toolkit_with(environment=Ledger, concurrency=1, tool_seconds=0.3) as toolkit:
        guilty, innocent, unrepeatable = (opened(toolkit, seed) for seed in (10, 20, 30))
        call(guilty, "add", amount=1)
        call(innocent, "add", amount=2)
        call(unrepeatable, "add", amount=0, code="os.getpid()")
        assert call(guilty, "add", amount=100, code=code)[0] == outcome
        assert innocent.environment.total == 22
        assert call(guilty, "add", amount=1) == ("answered", "12")
        with pytest.raises(EnvironmentFault, match="a replay gave other results"):
            call(unrepeatable, "add", amount=0)


def test_a_reward_function_reads_an_environment_as_if_it_were_at_hand():
    with toolkit_with(environment=Ledger) as toolkit:
        world = opened(toolkit, seed=7)
        ledger = world.environment
        assert isinstance(ledger, Ledger)
        assert ledger.status is Status.OPEN
        assert ledger.add(1) == ledger.total == 8
        assert ledger.database.execute("select 6 * 7").fetchone() == (42,)
        assert asyncio.run(ledger._doubled()) == 16
        assert not hasattr(ledger, "missing")
        world.close()
        with pytest.raises(hintrl.HintRLError, match="only until its episode is graded"):
            ledger.add(1)


def test_a_worker_sees_globals_as_they_were_at_the_start(monkeypatch):
    monkeypatch.setitem(globals(), "LIMIT", 5)
    with toolkit_with(tools=run) as toolkit:
        assert call(World(toolkit), "run", code="limit") == ("answered", "5")


FILE = """
import functools, os, sqlite3
HELD = {held}
MADE_IN = os.getpid()

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def own() -> str:
    "Says where its globals were made."
    return bool(HELD), MADE_IN == os.getpid(), fibonacci(80)
"""


@pytest.mark.parametrize("held, is_imported", [("[1]", False), ("sqlite3.connect(':memory:')", True)])
def test_a_file_whose_globals_cannot_be_copied_is_imported_by_each_worker_as_it_was(tmp_path, held, is_imported):
    (file := tmp_path / "mine.py").write_text(FILE.format(held=held))
    with toolkit_with(tools=f"{file}:own") as toolkit:
        file.write_text("raise ValueError")
        for world in (World(toolkit), World(toolkit)):
            assert call(world, "own") == ("answered", str((True, is_imported, 23416728348467685)))


def test_a_tool_that_can_be_neither_copied_nor_imported_runs_in_the_training_process(said):
    lock = threading.Lock()

    def where() -> int:
        """Gives its process."""
        with lock:
            return os.getpid()

    with toolkit_with(tools=where) as toolkit:
        assert call(World(toolkit), "where") == ("answered", str(os.getpid()))
    assert "take turns in the training process" in said.text


ORPHANS = f"""
import os, signal, threading
from tests.tools.test_workers import *
with toolkit_with(environment=Ledger, tool_seconds=1000) as toolkit:
    worlds = [opened(toolkit), opened(toolkit)]
    print(*(call(world, "add", amount=0, code="os.getpid()")[1] for world in worlds), flush=True)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGKILL]).start()
    call(worlds[0], "add", amount=0, code={DEAF!r})
"""


@pytest.mark.long
def test_no_worker_outlives_a_training_process_that_is_killed(events):
    done = subprocess.run([sys.executable, "-c", ORPHANS], stdout=subprocess.PIPE, text=True, timeout=120)
    assert done.returncode == -signal.SIGKILL
    assert not any(psutil.pid_exists(int(pid)) for pid in done.stdout.split())
    assert sorted(events()) == ["closed", "made", "made"]


def test_in_a_notebook_a_call_that_blocks_the_loop_does_not_hold_up_the_next():
    async def cell():
        with toolkit_with(tools=later, concurrency=0, tool_seconds=0.3) as toolkit:
            return [call(World(toolkit), "later", code=code)[0] for code in ("time.sleep(3)", "1")]

    assert asyncio.run(cell()) == ["timed_out", "answered"]


def test_a_notebooks_tool_whose_copy_does_not_load_runs_in_the_training_process(monkeypatch, said):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    held = Unloadable()

    def where() -> int:
        """Gives its process."""
        return held and os.getpid()

    monkeypatch.setattr("hintrl.tools.copies.is_users_file", lambda file: False)  # a notebook has no file of its own
    with toolkit_with(tools=where) as toolkit:
        assert call(World(toolkit), "where") == ("answered", str(os.getpid()))
    assert "take turns in the training process" in said.text
