"""Loads the problems that a config names, checks that they suit its method, and holds some out for evaluation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ml_collections import ConfigDict

from hintrl.config import flatten, plays_episodes, trained_sources, weight_of
from hintrl.data import audit
from hintrl.data.benchmarks import named_sets, read_named
from hintrl.data.generated import Generator, GymGenerator, generator_for
from hintrl.data.order import fingerprint, hold_out, row_key
from hintrl.data.reader import RowReader
from hintrl.errors import HintRLError
from hintrl.grading import self_test
from hintrl.grading.grader import Grader
from hintrl.methods.declarations import needs_of
from hintrl.methods.requests import Method
from hintrl.records import Problem
from hintrl.rollouts.hint_service import require_teacher
from hintrl.rollouts.tasks import check_rewards, reading_of, toolkit_of, training_data
from hintrl.support import buckets
from hintrl.support.logs import log
from hintrl.support.seeding import derive_seed
from hintrl.training.data_loader import ProblemStream, in_source
from hintrl.workdir.identity import EVALUATED_ROWS, JUDGES, TRAINED_ROWS, columns_read, problem_digest, rows_digest
from hintrl.workdir.split import ProblemKeys, Split

HELD_OUT = "held_out"
SAMPLED_PROBLEMS = 64  # of a generator, for the checks at the start and for `context.problems`
TESTED_ANSWERS = 64
TEST_SECONDS = 5
# What a method may need: the column that holds it, and the kind of `hintrl hints` that writes it.
COLUMNS = {
    "hints": ("abstract_hint", "meta"),
    "solution": ("solution", "solution"),
    "levels": ("level_1 (with level_2 and level_3)", "levels"),
    "tiers": ("knowledge_components_parts (with the planning and solution tiers)", "scaffold"),
}
LEAST_FREE_SHARE = 0.1  # of a generator's problems that are not evaluated; with fewer, a draw could run out of tries


class EvaluationSet(NamedTuple):
    problems: list[Problem]
    generated: str = ""  # the fingerprint of its generator, if it has one


@dataclass(frozen=True)
class RunProblems:
    streams: list[ProblemStream]
    sets: dict[str, EvaluationSet]
    split: Split  # with what is held out of each file
    fingerprints: dict[str, str]  # of the sources as they were read, by the keys that name them

    @property
    def all(self) -> list[Problem]:
        """Every problem that is trained on or evaluated. A generator gives only a sample."""
        trained = [problem for stream in self.streams for problem in stream.problems]
        return trained + [problem for evaluated in self.sets.values() for problem in evaluated.problems]

    def digests(self, config: ConfigDict) -> dict[str, str]:
        """The digests of the rows, with every column that the user's code reads.

        A generator is known by the problems it gives.
        """
        flat = flatten(config)
        trained = []
        for stream in self.streams:
            columns = columns_read(flat, stream.name, [*JUDGES, "method_function"])
            trained += [problem_digest(problem, columns) for problem in stream.problems if stream.is_repeatable]
        unrepeatable = {
            stream.generator.fingerprint for stream in self.streams if stream.generator and not stream.is_repeatable
        }
        evaluated = []
        for problems, generated in self.sets.values():
            columns = columns_read(flat, problems[0].source, JUDGES)
            is_known_by_name = generated in unrepeatable or problems[0].scorer
            evaluated.append(
                rows_digest(generated if is_known_by_name else problem_digest(p, columns) for p in problems)
            )
        return {TRAINED_ROWS: rows_digest(trained), EVALUATED_ROWS: "; ".join(sorted(evaluated))}


def load_problems(
    config: ConfigDict,
    method: Method,
    split: Split | None = None,
    has_begun: bool = False,
    read_row: RowReader | None = None,
) -> RunProblems:
    """A run's problems, to train on and to evaluate.

    Each source has an evaluation set of its own. Beside a mix, the run's `data.eval` adds further ones.
    `split` is that of the run, if it `has_begun`, or else of the one that it starts from. `read_row` is as in
    `read_dataset`.
    """
    split = split or Split()
    key_of = ProblemKeys(flatten(config))
    sources = trained_sources(config)
    streams = []
    sets: dict[str, EvaluationSet] = {}
    held_out = {}
    for stream in load_streams(config, method, read_row):
        source = sources[stream.name]
        its_sets = _read_sets(source, stream.name, read_row)
        if not its_sets:
            stream, problems = _hold_out(stream, source, split, key_of)
            generated = stream.generator.fingerprint if stream.generator else ""
            its_sets = {stream.name or HELD_OUT: EvaluationSet(problems[: source.data.eval_limit or None], generated)}
            held_out[stream.name] = problems
        streams.append(stream)
        sets.update(its_sets)
    for name, evaluated in _read_sets(config, "", read_row).items() if config.mix else ():
        if name in sets:
            raise HintRLError(f"A set of data.eval and a source of the mix are both called {name}. Rename one.")
        sets[name] = evaluated
    trained = [(one.problems, one.generator.fingerprint if one.generator else "") for one in streams]
    fingerprints = {"data.train": _fingerprint(trained), "data.eval": _fingerprint(list(sets.values()))}

    for stream in streams:
        if stream.generator and stream.name in held_out:
            held_out[stream.name] = _few_enough(stream, held_out[stream.name], key_of)
            sets[stream.name or HELD_OUT] = EvaluationSet(held_out[stream.name], stream.generator.fingerprint)
    held_out_keys = {name: key_of.of_all(problems) for name, problems in held_out.items()}
    evaluated_keys = key_of.of_all(problem for one in sets.values() for problem in one.problems)
    keys = evaluated_keys.union(*held_out_keys.values(), split.benchmarked)
    streams = [_without_evaluated(stream, sources[stream.name], keys, key_of, has_begun) for stream in streams]
    return RunProblems(streams, sets, replace(split, held_out=held_out_keys), fingerprints)


def load_streams(config: ConfigDict, method: Method, read_row: RowReader | None = None) -> list[ProblemStream]:
    """The sources, with nothing held out."""
    check_rewards(config)
    streams = [
        _read_stream(name, source, weight_of(config, name), read_row)
        for name, source in trained_sources(config).items()
    ]
    check_needs(config, method, [problem for stream in streams for problem in stream.problems])
    return streams


def _read_stream(name: str, config: ConfigDict, weight: float, read_row: RowReader | None) -> ProblemStream:
    reading = reading_of(config)
    generator = generator_for(training_data(config), **reading)
    if generator:
        dataset = generator.dataset(SAMPLED_PROBLEMS, purpose="sample")
    else:
        dataset = read_named(config.data.train, config.data.root, read_row=read_row, **reading)
    audit.report(dataset, has_environment=bool(config.task.environment))
    problems = [in_source(problem, name) for problem in dataset.problems]
    return ProblemStream(
        problems, name, weight, generator, not generator or _is_repeatable(generator, dataset.problems)
    )


def _is_repeatable(generator: Generator, sample: Sequence[Problem]) -> bool:
    again = generator.dataset(int(sample[-1].id), purpose="sample").problems
    if again != sample:
        log.warning(
            "%s gave two problems for one seed, so no run on it can be repeated or resumed exactly. "
            "Draw only from random.Random(seed).",
            generator.source,
        )
    # Some of reasoning-gym's problems differ from one process to the next.
    return again == sample and not isinstance(generator, GymGenerator)


def _hold_out(
    stream: ProblemStream, config: ConfigDict, split: Split, key_of: ProblemKeys
) -> tuple[ProblemStream, list[Problem]]:
    """The stream without what is held out of it, and those problems."""
    if not stream.generator:
        return _split_file(stream, config, split, key_of)
    generated = stream.generator.dataset(config.data.eval_limit or config.data.hold_out_cap).problems
    return stream, [in_source(problem, stream.name) for problem in generated]


def _read_sets(config: ConfigDict, source: str, read_row: RowReader | None) -> dict[str, EvaluationSet]:
    """The sets that `data.eval` names. A source's only one takes its name."""
    data = config.data
    named = named_sets([data.eval])
    sets = {}
    for name, place in named.items():
        count = data.eval_limit or data.hold_out_cap
        dataset = read_named(
            place, data.root, strict_columns=False, generated=count, read_row=read_row, **reading_of(config)
        )
        audit.report(dataset, has_environment=bool(config.task.environment))
        problems = [in_source(problem, source) for problem in dataset.problems[: data.eval_limit or None]]
        if source:
            name = source if len(named) == 1 else f"{source}_{name}"
        sets[name] = EvaluationSet(problems, dataset.generated)
    return sets


def _fingerprint(parts: Sequence[tuple[Sequence[Problem], str]]) -> str:
    """The fingerprint of some problems, each with that of its generator if it has one."""
    stored = fingerprint([problem for problems, generated in parts if not generated for problem in problems])
    generators = [f"{len(problems)} {generated}" for problems, generated in parts if generated]
    if not generators:
        return stored
    return f"{stored.partition(',')[0]} and {len(generators)} generator(s), {derive_seed(stored, *generators):016x}"


def warn_of_wrong_verdicts(grader: Grader, problems: Sequence[Problem]) -> None:
    """Runs each grader's test of itself, on a sample. A user's reward is never called."""
    for own in dict.fromkeys(map(grader.of, problems)):
        if not own.is_built_in:
            continue
        its_problems = [problem for problem in problems if grader.of(problem) is own]
        sample = its_problems[:: buckets.ceil_div(len(its_problems), TESTED_ANSWERS)]
        heading = f"of {len(sample)} sampled answers fail the grader's test; `hintrl data --check` tests all"
        audit.warn_listing(f"{heading}. {self_test.ADVICE}", self_test.faults_of(own, sample, TEST_SECONDS))


def check_needs(config: ConfigDict, method: Method, problems: Sequence[Problem], coming: Collection[str] = ()) -> None:
    """Refuses a method that lacks what it needs. `coming` are kinds of `hintrl hints` that are yet to be written."""
    needs = needs_of(method, config.method.to_dict())
    if "single_turn" in needs:  # first, since nothing else is worth supplying then
        _require_single_turn(config)
    for need in needs:
        if need == "teacher":
            require_teacher(config)
        elif need in COLUMNS and COLUMNS[need][1] not in coming:
            _require_column(config, need, problems)


def _require_single_turn(config: ConfigDict) -> None:
    if any(map(plays_episodes, trained_sources(config).values())):
        raise HintRLError(
            f"The method {config.method_name} works on single responses only, since it forces, supplies or splits "
            "their text. With task.tools or task.environment a rollout is an episode. Choose another, such as hint."
        )


def _require_column(config: ConfigDict, need: str, problems: Sequence[Problem]) -> None:
    column, kind = COLUMNS[need]
    lacking = sum(not (getattr(problem, need) or (need == "solution" and problem.replies)) for problem in problems)
    if lacking == len(problems):
        sources = [training_data(source) for source in trained_sources(config).values()]
        raise HintRLError(
            f"The method {config.method_name} needs the column {column}, and no row of {' or '.join(sources)} has "
            f"it. This writes it: hintrl hints {sources[0]} --kind {kind} --teacher TEACHER --out FILE"
        )
    if lacking:
        log.warning("%d of %d problems have no %s, so they are trained without.", lacking, len(problems), column)


def _split_file(
    stream: ProblemStream, config: ConfigDict, split: Split, key_of: ProblemKeys
) -> tuple[ProblemStream, list[Problem]]:
    """The stream without its held-out tenth, and that tenth."""
    reserved = split.held_out.get(stream.name, split.reserved)
    question_key = audit.first_question_key if split.by_first_question else audit.problem_key
    trained, held_out = hold_out(
        stream.problems,
        config.data.hold_out_cap,
        split.seed,
        row_key if config.task.environment else question_key,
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


def _few_enough(stream: ProblemStream, generated: Sequence[Problem], key_of: ProblemKeys) -> list[Problem]:
    """A generator's held-out problems. If they are most of all that it can give, a tenth of them, as of a file."""
    keys = key_of.of_all(generated)
    if 2 * sum(key_of(problem) in keys for problem in stream.problems) <= len(stream.problems):
        return list(generated)
    return hold_out(generated, len(generated), 0, key_of)[1] if len(keys) > 1 else list(generated)


def _without_evaluated(
    stream: ProblemStream, config: ConfigDict, evaluated: Collection[str], key_of: ProblemKeys, has_begun: bool
) -> ProblemStream:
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
        "problems, or leave it empty to hold out a tenth. The tasks of a sweep or an experiment must have others too."
    )
