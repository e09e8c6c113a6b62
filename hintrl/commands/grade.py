"""`hintrl grade`"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from hintrl.commands.flags import AnswerKind, AnswerLists, Flag, KeyFlags
from hintrl.config import load_config
from hintrl.data.columns import Fields, Unusable, as_messages, as_text
from hintrl.data.formats import numbered_and_checked
from hintrl.data.layouts import Reading, to_problem
from hintrl.data.reader import informed_by, located, read_rows
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.keys import KEYS, RewardSettings
from hintrl.records import Problem, Response, Verdict
from hintrl.support import storage
from hintrl.support.logs import log, show_logs

Pairs = Sequence[tuple[Problem, Response]]


def grade(
    source: Annotated[storage.Name | Iterable[Mapping[str, Any]], Flag("JSON lines, or -", "FILE", positional=True)],
    extract: Annotated[str, Flag("where the answer is", "boxed|stated|last_number")] = "boxed",
    unsafe_code: Annotated[bool, Flag("where the sandbox does not work, run code without it")] = False,
    answer_kind: AnswerKind = "auto",
    answer_lists: AnswerLists = "auto",
    overrides: Annotated[Mapping[str, Any] | None, KeyFlags(judge="reward.judge", rubric="reward.rubric")] = None,
) -> list[dict[str, Any]]:
    """Grades each row's `completion` against its `answer`, options or tests. `source` is a file, or the rows.

    With `reward.judge` among the `overrides`, that judge grades them, and rows need no answer.
    """
    show_logs()
    KEYS["reward.extract"].check("extract", extract)
    # As a chat, a row would take its solution and its answer from the completion that is to be graded.
    reading = Reading(answer_kind, answer_lists, chats=False, needs_answer=not overrides)
    notes: list[str] = []
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        rows = list(read_rows(os.fspath(source), {}, "", notes))
    else:
        name = "the rows"
        rows = list(numbered_and_checked(source, name))
    reading = informed_by(rows, {}, reading)
    pairs = [_pair(name, place, row, reading) for place, row in rows]
    for note in notes:
        log.warning("%s: %s.", name, note)
    if not pairs:
        raise HintRLError(f"{name} holds no rows.")

    verdicts = _judged(pairs, overrides) if overrides else _graded(pairs, extract, unsafe_code)
    counts = Counter(verdict.outcome for verdict in verdicts)
    log.info("%d graded: %s.", len(verdicts), ", ".join(f"{n} {outcome}" for outcome, n in counts.most_common()))
    return list(map(Verdict.as_dict, verdicts))


def _graded(pairs: Pairs, extract: str, unsafe_code: bool) -> list[Verdict]:
    with Grader(RewardSettings(extract=extract, unsafe_code=unsafe_code)) as grader:
        grader.check(problem for problem, _ in pairs)
        return list(grader.threads.map(lambda pair: grader.grade(*pair), pairs))


def _judged(pairs: Pairs, overrides: Mapping[str, Any]) -> list[Verdict]:
    from hintrl.builder import open_grader  # these start JAX, which the built-in graders do not need
    from hintrl.checks import check_config
    from hintrl.rollouts.judge import grade_stored

    config = load_config("base", {"model.dtype": "auto", **overrides})
    check_config(config, required="reward.judge")
    unread = [key for key in overrides if not key.startswith(("reward.", "judge.", "mesh.", "model.dtype"))]
    if unread:
        raise HintRLError(f"{unread[0]} has no effect on grading.")
    with open_grader(config) as grader:
        grader.check(problem for problem, _ in pairs)
        return [verdict for (verdict,) in grade_stored(grader, [(problem, [said]) for problem, said in pairs])]


def _pair(source: str, place: str, row: Mapping[str, Any], reading: Reading) -> tuple[Problem, Response]:
    with located(source, place):
        fields = Fields(row, {})
        if "completion" not in fields:
            raise HintRLError(f"{source}, {place}: the row has no completion. It has {', '.join(row)}.")
        try:
            problem = to_problem(fields, place, f"{source}, {place}", reading)
        except Unusable as reason:  # leaving it out would shift every later verdict by a line
            raise HintRLError(f"{source}, {place}: {reason}.") from reason
        text = fields["completion"]
        if messages := as_messages(text):
            text = messages[-1]["content"]
        cut_off, only_thought = (as_text(fields[name]).lower() in ("true", "1") for name in ("cut_off", "only_thought"))
    return problem, Response(text if isinstance(text, str) else as_text(text), cut_off, only_thought=only_thought)
