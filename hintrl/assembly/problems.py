"""Loads the problems that a config names, and checks them against its method and its limits."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ml_collections import ConfigDict

from hintrl.assembly.loading import flatten
from hintrl.assembly.tasks import plays_episodes, reading_of, trained_sources, training_data, weight_of
from hintrl.assembly.teachers import require_teacher
from hintrl.data import audit
from hintrl.data.benchmarks import named_sets, read_named
from hintrl.data.earlier import earlier_readings
from hintrl.data.generated import Generator, generator_for
from hintrl.data.order import fingerprint, hold_out, row_key
from hintrl.errors import HintRLError
from hintrl.grading import self_test
from hintrl.grading.grader import Grader
from hintrl.interface.method import Method, needs_of
from hintrl.records import Problem, Prompt
from hintrl.run.supply import Stream, in_source
from hintrl.support import ladder
from hintrl.support.logs import log, progress
from hintrl.support.plugins import load_function
from hintrl.support.seeding import derive_seed
from hintrl.text.prompts import Prompter

HELD_OUT = "held_out"
SAMPLED_PROBLEMS = 64  # of a generator, for the checks at the start and for `context.problems`
TESTED_ANSWERS = 64
TEST_SECONDS = 5
# What a method may need: the column that holds it, and the kind of `hintrl hints` that writes it.
_COLUMNS = {
    "hints": ("abstract_hint", "meta"),
    "solution": ("solution", "solution"),
    "levels": ("level_1 (with level_2 and level_3)", "levels"),
    "tiers": ("knowledge_components_parts (with the planning and solution tiers)", "scaffold"),
}


class EvaluationSet(NamedTuple):
    problems: list[Problem]
    generated: str = ""  # the fingerprint of its generator, if it has one


@dataclass(frozen=True)
class RunProblems:
    streams: list[Stream]
    sets: dict[str, EvaluationSet]

    @property
    def all(self) -> list[Problem]:
        """Of a generator, only a sample."""
        trained = [problem for stream in self.streams for problem in stream.problems]
        return trained + [problem for evaluated in self.sets.values() for problem in evaluated.problems]

    @property
    def fingerprints(self) -> dict[str, str]:
        trained = [(one.problems, one.generator.fingerprint if one.generator else "") for one in self.streams]
        return {"data.train": _fingerprint(trained), "data.eval": _fingerprint(list(self.sets.values()))}


def load_problems(config: ConfigDict, method: Method) -> RunProblems:
    """Each source has an evaluation set of its own. Beside a mix, the run's `data.eval` adds further ones."""
    streams = []
    sets: dict[str, EvaluationSet] = {}
    for stream, source in zip(load_streams(config, method), trained_sources(config).values(), strict=True):
        stream, its_sets = _with_evaluation(stream, source)
        streams.append(stream)
        sets.update(its_sets)
    for name, evaluated in _read_sets(config, "").items() if config.mix else ():
        if name in sets:
            raise HintRLError(f"A set of data.eval and a source of the mix are both called {name}. Rename one.")
        sets[name] = evaluated
    return RunProblems([_avoiding(stream, sets, config) for stream in streams], sets)


def load_streams(config: ConfigDict, method: Method) -> list[Stream]:
    """The sources, with nothing held out."""
    streams = [_read_stream(name, source, weight_of(config, name)) for name, source in trained_sources(config).items()]
    _check_needs(config, method, [problem for stream in streams for problem in stream.problems])
    return streams


def _read_stream(name: str, config: ConfigDict, weight: float) -> Stream:
    reading = reading_of(config)
    generator = generator_for(training_data(config), **reading)
    if generator:
        dataset = generator.dataset(SAMPLED_PROBLEMS, purpose="sample")
        _warn_if_unrepeatable(generator, dataset.problems)
    else:
        dataset = read_named(config.data.train, config.data.root, **reading)
    audit.report(dataset, has_environment=bool(config.task.environment))
    problems = [in_source(problem, name) for problem in dataset.problems]
    return Stream(problems, name, weight, generator)


def _warn_if_unrepeatable(generator: Generator, sample: Sequence[Problem]) -> None:
    again = generator.dataset(int(sample[0].id), purpose="sample").problems
    if again[0] != sample[0]:
        log.warning(
            "%s gave two problems for one seed, so no run on it can be repeated or resumed exactly. "
            "Draw only from random.Random(seed).",
            generator.source,
        )


def _with_evaluation(stream: Stream, config: ConfigDict) -> tuple[Stream, dict[str, EvaluationSet]]:
    """The stream without what is held out of it, and its evaluation sets."""
    data = config.data
    sets = _read_sets(config, stream.name)
    if sets:
        return stream, sets
    name = stream.name or HELD_OUT
    if stream.generator:
        generated = stream.generator.dataset(data.eval_limit or data.hold_out_cap).problems
        problems = [in_source(problem, stream.name) for problem in generated]
        return stream, {name: EvaluationSet(problems, stream.generator.fingerprint)}

    key_of = row_key if config.task.environment else audit.problem_key
    trained, held_out = hold_out(stream.problems, data.hold_out_cap, config.seed, key_of)
    if not trained:
        raise HintRLError(f"{data.train} has one question, which leaves none to hold out. Set data.eval.")
    return replace(stream, problems=trained), {name: EvaluationSet(held_out[: data.eval_limit or None])}


def _read_sets(config: ConfigDict, source: str) -> dict[str, EvaluationSet]:
    """Those that `data.eval` names. A source's only one takes its name."""
    data = config.data
    named = named_sets([data.eval])
    sets = {}
    for name, place in named.items():
        count = data.eval_limit or data.hold_out_cap
        dataset = read_named(place, data.root, strict_columns=False, generated=count, **reading_of(config))
        audit.report(dataset, has_environment=bool(config.task.environment))
        problems = [in_source(problem, source) for problem in dataset.problems[: data.eval_limit or None]]
        if source:
            name = source if len(named) == 1 else f"{source}_{name}"
        sets[name] = EvaluationSet(problems, dataset.generated)
    return sets


def _avoiding(stream: Stream, sets: dict[str, EvaluationSet], config: ConfigDict) -> Stream:
    """A generator is kept from giving what is evaluated. A file that holds some of that gets a warning."""
    if trained_sources(config)[stream.name].task.environment:  # equal questions may be different problems there
        return stream
    if stream.generator:
        keys = {audit.problem_key(problem) for evaluated in sets.values() for problem in evaluated.problems}
        return replace(stream, held_out=keys)
    for name, evaluated in sets.items():
        if name != HELD_OUT:
            shared = audit.overlap(stream.problems, evaluated.problems)
            audit.warn_listing(f"problem(s) of {name} are also trained on", shared)
    return stream


def _fingerprint(parts: Sequence[tuple[Sequence[Problem], str]]) -> str:
    """Of some problems, each with the fingerprint of its generator if it has one."""
    stored = fingerprint([problem for problems, generated in parts if not generated for problem in problems])
    generators = [f"{len(problems)} {generated}" for problems, generated in parts if generated]
    if not generators:
        return stored
    return f"{stored.partition(',')[0]} and {len(generators)} generator(s), {derive_seed(stored, *generators):016x}"


def earlier_fingerprints(config: ConfigDict) -> Iterator[dict[str, str]]:
    """Those that the training and the evaluation problems had, under each way in which they were once read."""
    if config.mix or config.task.environment:  # no earlier release had either
        return
    data = config.data
    readings = [earlier_readings(data.train, data.root, **reading_of(config))]
    for source in named_sets([data.eval]).values():
        readings.append(earlier_readings(source, data.root, strict_columns=False, **reading_of(config)))
    for problems, *sets in itertools.product(*readings):
        if not sets:
            problems, *sets = hold_out(problems, data.hold_out_cap, config.seed)
        evaluated = [problem for some in sets for problem in some[: data.eval_limit or None]]
        yield {"data.train": fingerprint(problems), "data.eval": fingerprint(evaluated)}


def warn_of_wrong_verdicts(grader: Grader, problems: Sequence[Problem]) -> None:
    """Each grader's test of itself, on a sample. A user's reward is never called."""
    for own in dict.fromkeys(map(grader.of, problems)):
        if own.settings.function or own.has_environment:
            continue
        its_problems = [problem for problem in problems if grader.of(problem) is own]
        sample = its_problems[:: ladder.parts(len(its_problems), TESTED_ANSWERS)]
        heading = f"of {len(sample)} sampled answers fail the grader's test; `hintrl data --check` tests all"
        audit.warn_listing(f"{heading}. {self_test.ADVICE}", self_test.faults_of(own, sample, TEST_SECONDS))


def load_all_problems(configs: Sequence[ConfigDict]) -> list[Problem]:
    """Reads and checks what these runs will, once for those that agree."""
    deciding = ("data.", "method", "teacher.", "reward.function", "task.", "mix.")
    distinct = {str([x for key, x in flatten(c).items() if key.startswith(deciding)]): c for c in configs}
    problems: list[Problem] = []
    for config in distinct.values():
        problems += load_problems(config, load_function(config.method_function, "The method")).all
    return problems


def stream_within_limit(stream: Stream, prompter: Prompter, config: ConfigDict) -> Stream:
    source = training_data(trained_sources(config)[stream.name])
    problems = within_limit(stream.problems, prompter, source)
    return replace(stream, problems=problems, fits=lambda problem: prompter.fits(Prompt(problem)))


def within_limit(problems: Sequence[Problem], prompter: Prompter, source: str) -> list[Problem]:
    """Sets aside the questions that are too long. Cutting one would change the problem."""
    limit = prompter.settings.max_tokens
    distinct = {_as_shown(problem): problem for problem in problems}
    measured = {key: prompter.fits(Prompt(p)) for key, p in progress(distinct.items(), "measuring prompts", "prompt")}
    fits = [measured[_as_shown(problem)] for problem in problems]
    if not any(fits):
        raise HintRLError(f"Every prompt from {source} is longer than prompt.max_tokens ({limit}).")
    too_long = [problem.id for problem, ok in zip(problems, fits, strict=True) if not ok]
    reasons = [f"problem {name}: longer than prompt.max_tokens ({limit})" for name in too_long]
    audit.warn_listing(f"row(s) of {source} are set aside", reasons)
    return [problem for problem, ok in zip(problems, fits, strict=True) if ok]


def _as_shown(problem: Problem) -> tuple[object, ...]:
    """All that its bare prompt depends on, within one source."""
    instruction = bool(problem.choices), bool(problem.tests), bool(problem.replies)
    return problem.question, problem.history, problem.tools, instruction


def _check_needs(config: ConfigDict, method: Method, problems: Sequence[Problem]) -> None:
    needs = needs_of(method, config.method.to_dict())
    if "single_turn" in needs:  # first, since nothing else is worth supplying then
        _require_single_turn(config)
    for need in needs:
        if need == "teacher":
            require_teacher(config)
        elif need != "single_turn":
            _require_column(config, need, problems)


def _require_single_turn(config: ConfigDict) -> None:
    if any(map(plays_episodes, trained_sources(config).values())):
        raise HintRLError(
            f"The method {config.method_name} works on single responses only, since it forces, supplies or splits "
            "their text. With task.tools or task.environment a rollout is an episode. Choose another, such as hint."
        )


def _require_column(config: ConfigDict, need: str, problems: Sequence[Problem]) -> None:
    column, kind = _COLUMNS[need]
    lacking = sum(not (getattr(problem, need) or (need == "solution" and problem.replies)) for problem in problems)
    if lacking == len(problems):
        sources = [training_data(source) for source in trained_sources(config).values()]
        raise HintRLError(
            f"The method {config.method_name} needs the column {column}, and no row of {' or '.join(sources)} has "
            f"it. This writes it: hintrl hints {sources[0]} --kind {kind} --teacher TEACHER --out FILE"
        )
    if lacking:
        log.warning("%d of %d problems have no %s, so they are trained without.", lacking, len(problems), column)
