"""Keeps the problems that are evaluated apart from those that are trained on."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ml_collections import ConfigDict

from hintrl.assembly.tasks import toolkit_of, training_data
from hintrl.data import audit
from hintrl.data.order import hold_out, row_key
from hintrl.errors import HintRLError
from hintrl.records import Problem
from hintrl.run.split import ProblemKeys, Split
from hintrl.run.supply import Stream
from hintrl.support.logs import log

LEAST_FREE_SHARE = 0.1  # of a generator's problems that are not evaluated; with fewer, a draw could run out of tries


def split_file(stream: Stream, config: ConfigDict, split: Split, key_of: ProblemKeys) -> tuple[Stream, list[Problem]]:
    """The stream without its held-out tenth, and that tenth."""
    reserved = split.held_out.get(stream.name, split.reserved)
    trained, held_out = hold_out(
        stream.problems,
        config.data.hold_out_cap,
        split.seed,
        row_key if config.task.environment else audit.problem_key,
        was_held_out=lambda problem: bool(reserved) and key_of(problem) in reserved,
        was_trained_on=lambda problem: key_of(problem) in split.trained,
    )
    source = config.data.train
    if not held_out:
        raise HintRLError(
            f"The run that model.path comes from trained on every problem of {source}, so none can be held out. "
            "Set data.eval."
        )
    if not trained and reserved:
        raise HintRLError(
            f"Every problem of {source} is held out by the run that model.path comes from. Set data.eval."
        )
    if not trained:
        raise HintRLError(f"{source} has one question, which leaves none to hold out. Set data.eval.")
    return replace(stream, problems=trained), held_out


def few_enough(stream: Stream, generated: Sequence[Problem], key_of: ProblemKeys) -> list[Problem]:
    """A generator's held-out problems. If they are most of all that it can give, a tenth of them, as of a file."""
    keys = set(map(key_of, generated)) - {""}
    if 2 * sum(key_of(problem) in keys for problem in stream.problems) <= len(stream.problems):
        return list(generated)
    return hold_out(generated, len(generated), 0, key_of)[1] if len(keys) > 1 else list(generated)


def without_evaluated(
    stream: Stream, config: ConfigDict, evaluated: Collection[str], key_of: ProblemKeys, has_begun: bool
) -> Stream:
    """The stream without the problems that have those keys. `has_begun` says that the run has trained already."""
    source = training_data(config)
    shared = [key_of(problem) in evaluated for problem in stream.problems]
    kept = [problem for problem, is_shared in zip(stream.problems, shared, strict=True) if not is_shared]
    needed = LEAST_FREE_SHARE * len(shared) if stream.generator else 1
    if len(kept) >= needed and stream.generator:
        return replace(stream, is_held_out=lambda problem: key_of(problem) in evaluated)
    if len(kept) >= needed:
        left = [
            f"problem {problem.id}" for problem, is_shared in zip(stream.problems, shared, strict=True) if is_shared
        ]
        audit.warn_listing(f"row(s) of {source} are evaluated, and so are not trained on", left)
        return replace(stream, problems=kept)

    if config.task.environment and (toolkit_of(config).takes_seed or len(set(map(key_of, stream.problems))) == 1):
        return stream  # the environment makes other problems from the same rows
    if has_begun:
        log.warning("This run began on the very problems that it is evaluated on, so its score is not a held-out one.")
        return stream
    how_many = "Nearly every" if kept else "Every"
    raise HintRLError(
        f"{how_many} problem of {source} is also evaluated, which leaves none to train on. Give data.eval other "
        "problems, or leave it empty to hold out a tenth."
    )
