"""A task's tools and its environment: loaded, checked, described for the prompt, and run under a deadline."""

import asyncio
import functools
import inspect
import json
import queue
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from hintrl.errors import HintRLError, first_line
from hintrl.grading.sandbox import Sandbox, bubblewrap_fault
from hintrl.keys import TaskSettings
from hintrl.records import Problem
from hintrl.rollouts.waits import OnMainThread, ToolWork
from hintrl.support.deadline import Overdue, deadline
from hintrl.support.logs import log
from hintrl.support.plugins import accepted_by, each_reference, load_function, users_code
from hintrl.text.templates import cut_middle

Work = Callable[[], Any]
Tool = Callable[..., Any]
NOT_TOOLS = ("reset", "get_reward", "respond")
PYTHON_TOOL = "python"
MOST_CHARACTERS = 2000  # of a result. A loop that prints would otherwise use up the episode's tokens


class Dispatcher:
    """Starts the work of `concurrency` episodes at once. At 0, they take turns on the main thread."""

    def __init__(self, concurrency: int) -> None:
        self.uses_main_thread = not concurrency
        self._places = threading.Semaphore(concurrency)

    def start(self, work: Work) -> ToolWork:
        if self.uses_main_thread:
            return ToolWork(OnMainThread(_do_each, work))
        future: Future = Future()

        def when_there_is_a_place() -> None:
            with self._places:
                _settle(future, work)

        _start_thread(when_there_is_a_place)
        return ToolWork(future)


class EpisodeThread:
    """Makes all the calls of one episode on one thread, since a database's connection, for one, demands that."""

    def __init__(self, seconds: float, uses_main_thread: bool) -> None:
        self._seconds = seconds
        self._uses_main_thread = uses_main_thread
        self._queue: queue.SimpleQueue[tuple[Future, Work] | None] | None = None

    def call(self, work: Work) -> Any:
        """What the work gives, awaited if it is async. Raises its error, or Overdue."""
        if self._uses_main_thread:
            with deadline(self._seconds):
                result = work()
        else:
            result = self._on_own_thread(work)
        if not inspect.isawaitable(result):
            return result
        outcome = self._within_deadline(asyncio.run_coroutine_threadsafe(_awaited(result), _loop()))
        if isinstance(outcome, SystemExit):
            raise outcome
        return outcome

    def close(self) -> None:
        if self._queue:
            self._queue.put(None)
        self._queue = None

    def _on_own_thread(self, work: Work) -> Any:
        if not self._queue:
            self._queue = queue.SimpleQueue()
            _start_thread(functools.partial(_serve, self._queue))
        future: Future = Future()
        self._queue.put((future, work))
        try:
            return self._within_deadline(future)
        except Overdue:
            self.close()  # a thread cannot be killed, so it is left behind, and the next call gets another
            raise

    def _within_deadline(self, future: Future) -> Any:
        if not futures.wait([future], self._seconds).done:
            future.cancel()
            raise Overdue
        return future.result()


def _do_each(works: Sequence[Work]) -> list[Any]:
    return [work() for work in works]


def _serve(works: queue.SimpleQueue[tuple[Future, Work] | None]) -> None:
    for future, work in iter(works.get, None):
        _settle(future, work)


def _settle(future: Future, work: Work) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # it would end the event loop
        return error


_LOOP_LOCK = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a semaphore or a client is bound to the loop that first used it."""
    with _LOOP_LOCK:
        return _running_loop()


@functools.cache
def _running_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    _start_thread(loop.run_forever)
    return loop


def _start_thread(target: Work) -> None:
    """A daemon, so that a tool which hangs cannot keep the process from ending."""
    threading.Thread(target=target, name="hintrl-tool", daemon=True).start()


class Toolkit:
    """What all the episodes of one task share. `sandbox` is where the Python tool runs."""

    def __init__(self, settings: TaskSettings, sandbox: Sandbox) -> None:
        self.settings = settings
        self.uses_sandbox = PYTHON_TOOL in each_reference(settings.tools)
        self._sandbox = sandbox
        self.dispatcher = Dispatcher(settings.concurrency)
        self._functions = [_load_tool(reference, sandbox) for reference in each_reference(settings.tools)]
        self.make_environment: Callable[[], Any] | None = None
        self._specimen = None  # an environment that is only looked at
        if settings.environment:
            self.make_environment = load_function(settings.environment, "task.environment")
            with users_code("task.environment"):
                self._specimen = self.make_environment()
            if not callable(getattr(self._specimen, "reset", None)):
                raise HintRLError(f"task.environment ({settings.environment}) must have a method reset(self, **row).")
        self.schemas = tuple(json.dumps(_schema_of(tool)) for tool in self.tools_with(self._specimen).values())

    @property
    def gives_reward(self) -> bool:
        return hasattr(self._specimen, "get_reward")

    @property
    def responds(self) -> bool:
        return hasattr(self._specimen, "respond")

    @property
    def takes_seed(self) -> bool:
        return self._specimen is not None and "seed" in inspect.signature(self._specimen.reset).parameters

    def tools_with(self, environment: Any) -> dict[str, Tool]:
        """The task's functions and the environment's public methods, by name."""
        members = inspect.getmembers(type(environment), inspect.isfunction)  # on an instance, properties would run
        names = [name for name, _ in members if not name.startswith("_") and name not in NOT_TOOLS]
        tools = [*self._functions, *(getattr(environment, name) for name in names)]
        repeated = [name for name, count in Counter(tool.__name__ for tool in tools).items() if count > 1]
        if repeated:
            raise HintRLError(f"Two tools are both called {repeated[0]}, so the model could not tell them apart.")
        return {tool.__name__: tool for tool in tools}

    def check(self, problems: Iterable[Problem]) -> None:
        """Refuses now what could not be played later, such as a `reset` that needs a column which the data lacks."""
        if self.uses_sandbox:
            self._sandbox.check()
            if bubblewrap_fault():
                log.warning("The Python tool runs without a sandbox, with your rights.")
        if self._specimen is None:
            return
        reset = self._specimen.reset
        for columns in {tuple(problem.columns): problem.columns for problem in problems}.values():
            try:
                inspect.signature(reset).bind(**reset_arguments(reset, columns, seed=0))
            except TypeError as error:
                raise HintRLError(
                    f"The reset of task.environment ({self.settings.environment}) cannot be called: {error}. "
                    f"A row has {', '.join(map(str, columns)) or 'no columns'}."
                ) from error


def reset_arguments(reset: Callable[..., Any], row: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The row's columns, as far as `reset` takes them, and the seed if it names one that the row does not have."""
    offered = {str(name): value for name, value in row.items()}
    if "seed" in inspect.signature(reset).parameters and offered.get("seed") is None:
        offered["seed"] = seed
    return accepted_by(reset, offered)


def _load_tool(reference: str, sandbox: Sandbox) -> Tool:
    if reference != PYTHON_TOOL:
        tool = load_function(reference, "task.tools")
        if not hasattr(tool, "__name__"):
            raise HintRLError(f"A tool needs a name and a docstring, so {reference} must be a function.")
        return tool
    return python_in(sandbox)


def _schema_of(tool: Tool) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # slow to import

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise HintRLError(
            f"The tool {tool.__name__} cannot be described to the model ({first_line(error)}). It needs type hints, "
            "and a docstring with each argument under `Args:`. A method that is no tool starts with an underscore."
        ) from error


def python_in(sandbox: Sandbox) -> Callable[[str], str]:
    """The Python tool, which runs in that sandbox. Its docstring is what the model reads."""

    def python(code: str) -> str:
        """Runs a Python program, and returns what it printed. Nothing is kept from one call to the next.

        Args:
            code: The whole program.
        """
        finished = sandbox.run({"kind": "stdin", "preamble": "", "code": code, "tests": ""})
        printed = cut_middle(finished.stdout.rstrip(), MOST_CHARACTERS)
        if not finished.completed:
            raise RuntimeError(f"{printed}\n{finished.error or 'The program was killed.'}".lstrip())
        return printed or "The program printed nothing."

    return python
