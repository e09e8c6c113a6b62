"""The data and the teacher of the demo experiment. Its rows are bare, so that the experiment has them to prepare."""

import re
from typing import Any

from hintrl.demo.chain import LENGTH, WEAK
from hintrl.demo.chains import OPERATORS, STATE_DIGITS, random_chain, work_out
from hintrl.support.seeding import derive_rng

_QUESTION = re.compile(rf"^(\d{{{STATE_DIGITS}}})([{re.escape(OPERATORS)}]+)$", re.MULTILINE)
Rows = list[dict[str, Any]]


def train_rows() -> Rows:
    return _rows("train", [LENGTH] * 1000)


def test_rows() -> Rows:
    return _rows("test", [LENGTH] * 64)


def rows_by_length() -> Rows:
    """A row's level is the length of its chain."""
    return _rows("lengths", [2, 3, 4, LENGTH] * 16)


def teacher(message: str) -> str:
    """The cue if it is asked for a hint, and otherwise the worked solution."""
    ((state, operators),) = _QUESTION.findall(message)
    return WEAK if "hint" in message else work_out(state, operators)


def _rows(purpose: str, lengths: list[int]) -> Rows:
    rng = derive_rng("chain rows", purpose)
    chains = {chain.question: chain for chain in (random_chain(rng, length) for length in lengths)}
    return [{"question": x.question, "answer": x.answer, "level": len(x.operators)} for x in chains.values()]
