"""Sets aside, at the start, the rows that a run could not train on as they are. Cutting one would change it."""

from collections.abc import Sequence
from dataclasses import replace

from ml_collections import ConfigDict

from hintrl.config import method_of, trained_sources
from hintrl.data import audit
from hintrl.grading.grader import Grader
from hintrl.grading.self_test import why_unanswerable
from hintrl.methods.declarations import needs_of
from hintrl.methods.requests import Grade
from hintrl.methods.sft import reference_of
from hintrl.records import Outcome, Problem, Prompt, Response
from hintrl.rollouts.supplied import supplied_ids
from hintrl.rollouts.tasks import training_data
from hintrl.support.logs import progress
from hintrl.text.prompts import Prompter
from hintrl.training.data_loader import ProblemStream

GRADED_AT_ONCE = 64
SPARE_TOKENS = 16  # for the end of a turn and an empty thought, beside a token for each byte


def usable_stream(
    stream: ProblemStream, config: ConfigDict, prompter: Prompter, end_token: int, grader: Grader
) -> ProblemStream:
    """The stream without the rows that do not suit the template, the limits on length, the grader or the method."""
    needs = needs_of(method_of(config), config.method.to_dict())

    def fault_of(problem: Problem) -> str:
        return (
            prompter.why_refused(problem)
            or _why_too_long(prompter, end_token, config.rollout.max_new_tokens, needs, problem)
            or ("" if config.data.supervised else why_unanswerable(grader, problem))
        )

    distinct = {_as_shown(problem): problem for problem in stream.problems}
    faults = {key: fault_of(p) for key, p in progress(distinct.items(), "measuring rows", "row")}
    if "correct_solution" in needs and not stream.generator:
        graded = {key: p for key, p in distinct.items() if not faults[key] and _is_graded_at_start(p, grader)}
        faults.update(zip(graded, _faults_of_solutions(list(graded.values()), grader), strict=True))
    kept, _ = audit.without_faults(stream.problems, lambda p: faults[_as_shown(p)], _source_of(stream, config))
    return replace(stream, problems=kept, fault_of=fault_of)


def usable_set(name: str, problems: Sequence[Problem], prompter: Prompter, grader: Grader) -> list[Problem]:
    """The problems of an evaluation set that can be shown to the model, and answered."""

    def fault_of(problem: Problem) -> str:
        return prompter.why_refused(problem) or why_unanswerable(grader, problem)

    return audit.without_faults(problems, fault_of, name)[0]


def _why_too_long(prompter: Prompter, end_token: int, cap: int, needs: Sequence[str], problem: Problem) -> str:
    """Which limit the row's question or its needed solution passes, or "" if neither does."""
    if not prompter.fits(Prompt(problem)):
        return f"longer than prompt.max_tokens ({prompter.settings.max_tokens})"
    reference = reference_of(problem) if "whole_solution" in needs else None
    if "correct_solution" in needs and problem.solution:
        reference = Grade(Prompt(problem), problem.solution)
    if not reference:
        return ""
    surely_fits = isinstance(reference.text, str) and len(reference.text.encode(errors="replace")) + SPARE_TOKENS <= cap
    if surely_fits or not supplied_ids(prompter, reference, end_token, cap).is_cut:  # tokenising is the slow part
        return ""
    return f"its solution is longer than rollout.max_new_tokens ({cap})"


def _is_graded_at_start(problem: Problem, grader: Grader) -> bool:
    """Whether its solution is. A judge's calls cost too much for every row, so the method asks when it needs to."""
    return bool(problem.solution) and grader.can_judge_text(problem) and not grader.of(problem).judge


def _faults_of_solutions(problems: Sequence[Problem], grader: Grader) -> list[str]:
    """A checker's own failure says nothing of a solution, and may not happen again, so such a row stays."""
    faults = []
    for start in progress(range(0, len(problems), GRADED_AT_ONCE), "grading solutions", "batch"):
        batch = problems[start : start + GRADED_AT_ONCE]
        for (verdict,) in grader.of(batch[0]).grade_all([(p, [Response(p.solution or "")]) for p in batch]):
            is_wrong = verdict.outcome in (Outcome.WRONG, Outcome.NO_ANSWER)
            faults.append(f"its solution is graded {verdict.outcome}" if is_wrong else "")
    return faults


def _source_of(stream: ProblemStream, config: ConfigDict) -> str:
    return training_data(trained_sources(config)[stream.name])


def _as_shown(problem: Problem) -> tuple[object, ...]:
    """All that a problem's faults depend on, within one source."""
    instruction = bool(problem.choices), bool(problem.tests)
    return (
        problem.question,
        problem.history,
        problem.tools,
        instruction,
        problem.answer,
        problem.aliases,
        problem.solution,
        problem.replies,
    )
