"""Where the steps of a worked solution end."""

import re

from hintrl.errors import HintRLError
from hintrl.text.answers import after_thinking

_LINE = r"\S.*"
_SENTENCE = r"\S.*?(?:(?<!^\d)[.!?](?=\s)|[。！？]|$)"  # the point of "1. Add" ends none


def check_step_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise HintRLError(f"method.step_pattern is not a regular expression: {error}.") from error


def openings(solution: str, pattern: str = "") -> list[str]:
    """The solution up to the end of each of its steps.

    A step is a match of `pattern`. Without one it is a line or, where there is only one line, a sentence.
    """
    text = after_thinking(solution).strip()
    pattern = pattern or (_LINE if "\n" in text else _SENTENCE)
    return [text[: step.end()].rstrip() for step in re.finditer(pattern, text) if step[0].strip()]


def without_calculator_marks(solution: str) -> str:
    """The solution without GSM8K's `<<48/2=24>>`, which a model that reads them copies into its hints."""
    return re.sub(r"<<[\d .,+\-*/()]+=[\d .,+\-/e]+>>", "", solution)
