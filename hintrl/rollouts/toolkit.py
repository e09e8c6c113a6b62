"""A task's tools and its environment: loaded, checked, and described for the prompt."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hintrl.errors import HintRLError, first_line
from hintrl.grading.sandbox import Sandbox, bubblewrap_fault
from hintrl.keys import TaskSettings
from hintrl.records import Problem
from hintrl.rollouts.tool_threads import Dispatcher
from hintrl.support.logs import log
from hintrl.support.plugins import accepted_by, each_reference, load_function, users_code
from hintrl.text.templates import cut_middle

Tool = Callable[..., Any]
NOT_TOOLS = ("reset", "get_reward", "respond")
PYTHON_TOOL = "python"
MOST_CHARACTERS = 2000  # of a result. A loop that prints would otherwise use up the episode's tokens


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
