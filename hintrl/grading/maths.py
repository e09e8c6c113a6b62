"""Whether two maths answers are equal. It can run for ever, so it is called in a worker process."""

from math_verify import parse, verify


def equal(gold: str, answer: str) -> bool:
    # Unboxed, many golds do not parse. The pool holds the deadline, so the library's own is off.
    parsed_gold, parsed_answer = (parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (gold, answer))
    return verify(parsed_gold, parsed_answer, timeout_seconds=None)
