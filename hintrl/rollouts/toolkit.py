"""A task's tools and its environment: loaded, checked, and described for the prompt."""

import functools
import inspect
import json
import types
import typing
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hintrl.errors import HintRLError, first_line
from hintrl.grading.sandbox import Sandbox, bubblewrap_fault
from hintrl.keys import TaskSettings
from hintrl.records import Problem
from hintrl.support.logs import log
from hintrl.support.plugins import accepted_by, each_reference, load_function, users_code
from hintrl.text.templates import cut_middle
from hintrl.tools.pool import Pool
from hintrl.tools.runner import TaskCode, close_environment

Tool = Callable[..., Any]
NOT_TOOLS = ("reset", "get_reward", "respond", "close")
PYTHON_TOOL = "python"
MOST_CHARACTERS = 2000  # of a result. A loop that prints would otherwise use up the episode's tokens


class Toolkit:
    """What all the episodes of one task share. Close it after use.

    `sandbox` is where the Python tool runs, and `episodes_per_step` is how many environments a step of training needs.
    """

    def __init__(self, settings: TaskSettings, sandbox: Sandbox, episodes_per_step: int) -> None:
        self.settings = settings
        self.episodes_per_step = episodes_per_step
        self.uses_sandbox = PYTHON_TOOL in each_reference(settings.tools)
        self._sandbox = sandbox
        self._pool: Pool | None = None
        self.environment_class: Any = None
        make_environment = None
        if settings.environment:
            make_environment = load_function(settings.environment, "task.environment")
            self.environment_class = _class_made_by(make_environment)
            if not callable(getattr(self.environment_class, "reset", None)):
                raise HintRLError(f"task.environment ({settings.environment}) must have a method reset(self, **row).")
        functions = [_load_tool(reference, sandbox) for reference in each_reference(settings.tools)]
        self.tools = _by_name([*functions, *_public_methods(self.environment_class)])
        self.schemas = tuple(json.dumps(_schema_of(tool)) for tool in self.tools.values())
        type_hints = {name: _type_hints(tool) for name, tool in self.tools.items()}
        self.code = TaskCode(_by_name(functions), make_environment, type_hints)

    @property
    def gives_reward(self) -> bool:
        return hasattr(self.environment_class, "get_reward")

    @property
    def responds(self) -> bool:
        return hasattr(self.environment_class, "respond")

    @property
    def takes_seed(self) -> bool:
        return bool(self.environment_class) and "seed" in inspect.signature(self.environment_class.reset).parameters

    @property
    def pool(self) -> Pool:
        """The workers and their environments. They start at the first use, with the user's code as it then is."""
        if not self._pool:
            self._pool = Pool(self.code, self.settings.concurrency, self.settings.tool_seconds)
            weakref.finalize(self, self._pool.close)
        return self._pool

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None

    def reset_arguments(self, row: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """The row's columns, as far as `reset` takes them, and the seed if it names one that the row does not have."""
        offered = {str(name): value for name, value in row.items()}
        if self.takes_seed and offered.get("seed") is None:
            offered["seed"] = seed
        return accepted_by(_method(self.environment_class, "reset"), offered)

    def check(self, problems: Iterable[Problem]) -> None:
        """Refuses now what could not be played later, such as a `reset` that needs a column which the data lacks."""
        if self.uses_sandbox:
            self._sandbox.check()
            if bubblewrap_fault():
                log.warning("The Python tool runs without a sandbox, with your rights.")
        if not self.environment_class:
            return
        signature = inspect.signature(_method(self.environment_class, "reset"))
        for columns in {tuple(problem.columns): problem.columns for problem in problems}.values():
            try:
                signature.bind(**self.reset_arguments(columns, seed=0))
            except TypeError as error:
                raise HintRLError(
                    f"The reset of task.environment ({self.settings.environment}) cannot be called: {error}. "
                    f"A row has {', '.join(map(str, columns)) or 'no columns'}."
                ) from error


@functools.lru_cache(maxsize=16)
def _class_made_by(factory: Callable[[], Any]) -> type:
    """An environment's class. If the factory is a function, that takes making one, which is closed at once."""
    if isinstance(factory, type):
        return factory
    with users_code("task.environment"):
        environment = factory()
        close_environment(environment)
    return type(environment)


def _public_methods(environment_class: type | None) -> list[Tool]:
    members = inspect.getmembers(environment_class, inspect.isfunction)
    return [
        _method(environment_class, name) for name, _ in members if not name.startswith("_") and name not in NOT_TOOLS
    ]


def _method(owner: Any, name: str) -> Tool:
    """A class's method with the signature that it has on an instance. It is only for looking at."""
    is_plain = inspect.isfunction(inspect.getattr_static(owner, name))
    return types.MethodType(getattr(owner, name), owner) if is_plain else getattr(owner, name)


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    repeated = [name for name, count in Counter(tool.__name__ for tool in tools).items() if count > 1]
    if repeated:
        raise HintRLError(f"Two tools are both called {repeated[0]}, so the model could not tell them apart.")
    return {tool.__name__: tool for tool in tools}


def _type_hints(tool: Tool) -> dict[str, Any]:
    hints = typing.get_type_hints(tool, include_extras=True)
    return {name: hints[name] for name in inspect.signature(tool).parameters if name in hints}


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
        finished = sandbox.run({"kind": "stdin", "code": code})
        printed = cut_middle(finished.stdout.rstrip(), MOST_CHARACTERS)
        if not finished.completed:
            raise RuntimeError(f"{printed}\n{finished.error or 'The program was killed.'}".lstrip())
        return printed or "The program printed nothing."

    return python
