"""The one tool that hintrl ships: Python, in the sandbox that grades code."""

from collections.abc import Callable

from hintrl.grading.sandbox import Sandbox
from hintrl.text.templates import cut_middle

NAME = "python"
MOST_CHARACTERS = 2000  # of a result. A loop that prints would otherwise use up the episode's tokens


def python_in(sandbox: Sandbox) -> Callable[[str], str]:
    """The tool. Its docstring is what the model reads."""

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
