"""Generated problems, mixes of sources, and the state that they share with methods."""

import functools
import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import HintRLError, Outcome, Problem
from hintrl.builder import open_grader
from hintrl.checks import check_config
from hintrl.data.generated import generator_for
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings
from hintrl.methods.grpo import grpo
from hintrl.records import Response
from hintrl.support.run_state import RunState, merged, snapshot_of
from hintrl.training.data_loader import DataLoader, ProblemStream
from hintrl.training.problems import load_problems

ROWS = "hintrl.demo.cipher:train_rows"


def sums(seed, most=1000):
    a, b = random.Random(seed).choices(range(most), k=2)
    return {"question": f"{a} + {b}", "answer": a + b}


def loaded(**keys):
    config = hintrl.load_config("base", {"model.path": "any", **{k.replace("__", "."): x for k, x in keys.items()}})
    check_config(config)
    return config, load_problems(config, grpo)


def drawn(problems, count, seed=0, start=0):
    return [one.problem for one in DataLoader(problems.streams, seed).take(start, count, {})]


def test_a_generator_gives_fresh_problems_and_never_a_held_out_one():
    _, problems = loaded(data__train=sums, data__options={"most": 8}, data__hold_out_cap=10)
    held_out = {problem.question for problem in problems.sets["held_out"].problems}
    trained = drawn(problems, 200)
    assert len({problem.id for problem in trained}) == 200
    assert len({problem.question for problem in trained}) > 40
    assert not held_out & {problem.question for problem in trained}
    assert drawn(problems, 50, start=150) == trained[150:] != drawn(problems, 50, seed=1, start=150)


def test_a_generator_that_ignores_its_seed_is_warned_of(said):
    loaded(data__train=lambda seed: sums(random.random()))
    assert "gave two problems for one seed" in said.text


@given(weights=st.lists(st.floats(0.01, 50), min_size=1, max_size=4), start=st.integers(0, 300))
def test_any_stretch_of_a_mix_has_each_source_in_its_share(weights, start):
    names = "abcd"[: len(weights)]
    files = {name: [Problem(f"{name}{n}", "?", "!", source=name) for n in range(7)] for name in names}
    supply = DataLoader(
        [ProblemStream(files[name], name, weight) for name, weight in zip(names, weights, strict=True)], seed=3
    )
    whole = [one.problem for one in supply.take(0, start + 40, {})]
    assert [one.problem for one in supply.take(start, 40, {})] == whole[start:]
    counts = Counter(problem.source for problem in whole[start:])
    for name, weight in zip(names, weights, strict=True):
        assert counts[name] == pytest.approx(40 * weight / sum(weights), abs=2.5)
        own = [problem for problem in whole if problem.source == name]
        alone = DataLoader([ProblemStream(files[name], name)], seed=3).take(0, len(own), {})
        assert own == [one.problem for one in alone]


def test_each_source_of_a_mix_has_its_own_grader_and_its_own_evaluation_set():
    config, problems = loaded(
        mix__cipher__data__train=ROWS,
        mix__cipher__reward__grader="exact",
        mix__sums__data__train=sums,
        mix__long__data__train=sums,
        mix__long__reward__function=lambda completions: [float(len(text) > 9) for text in completions],
    )
    assert list(problems.sets) == ["cipher", "long", "sums"]
    with open_grader(config) as grader:
        correct = {}
        for problem in drawn(problems, 3):
            responses = [Response(problem.answer), Response(f"\\boxed{{{problem.answer}}}"), Response("x" * 10)]
            (verdicts,) = grader.of(problem).grade_all([(problem, responses)])
            correct[problem.source] = [verdict.correct for verdict in verdicts]
    assert correct == {"cipher": [True, False, False], "sums": [False, True, False], "long": [False, True, True]}


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"mix__a__data__train": ROWS, "mix__a__weight": 0}, r"mix\.a: its weight must be"),
        ({"mix__a__weight": 1}, r"In the source mix\.a: .*data\.train"),
        ({"mix__a__data__trian": ROWS}, r"cannot set data\.trian for itself.*data\.train"),
        ({"mix__a": ROWS}, r"A source is set as in"),
        ({"data__train": ROWS, "data__options": {"most": 3}}, "for a source that generates"),
        ({"data__train": ROWS, "task__max_turns": 3}, r"has no effect unless task\.tools"),
        ({"data__train": sums, "data__options": {"least": 3}}, "unexpected keyword argument 'least'"),
        ({"data__train": lambda seed: [sums(seed)]}, "must return one row as a dict"),
        ({"data__train": lambda seed=0: sums(seed)}, "takes `seed` with no default"),
        ({"data__train": "reasoning-gym:count_down"}, "no generator count_down.*countdown"),
        ({"data__train": "reasoning-gym:countdown", "data__options": {"size": 3}}, r"data\.options"),
    ],
)
def test_a_source_that_is_set_wrongly_is_refused(keys, message):
    with pytest.raises(HintRLError, match=message):
        loaded(**keys)


def test_reasoning_gym_judges_its_own_problems():
    """A countdown has many solutions, which no comparison with the gold would accept."""
    import reasoning_gym

    options = {"min_numbers": 3, "max_numbers": 3}
    config, problems = loaded(data__train="reasoning-gym:countdown", data__options=options, data__hold_out_cap=2)
    theirs = reasoning_gym.create_dataset("countdown", **options)
    with open_grader(config) as grader:
        for problem in drawn(problems, 3):
            assert len(problem.columns["metadata"]["numbers"]) == 3
            for answer, wrapping in itertools.product(
                [f"({problem.answer})", "1 + 1"], ["\\boxed{%s}", "<answer>%s</answer>"]
            ):
                verdict = grader.grade(problem, Response(wrapping % answer))
                assert verdict.reward == theirs.score_answer(answer, problem.columns)
                assert verdict.correct == (answer != "1 + 1")
        assert grader.grade(problem, Response("No idea.")).outcome is Outcome.NO_ANSWER


def test_reads_see_the_steps_start_and_changes_merge_in_the_problems_order():
    state = {"count": 1, "recent": [0], "by_level": {"1": 2}}
    first, second = RunState(snapshot_of(state)), RunState(snapshot_of(state))
    for view, number in ((second, 2), (first, 1)):  # the second problem finishes first
        view.add("count", number)
        view.add("recent", [number], keep=2)
        view.add("by_level", {number: 1})
        view.set("last", number)
    assert dict(first) == dict(snapshot_of(state))
    assert merged(state, [first, second]) == {"count": 4, "recent": [1, 2], "by_level": {"1": 3, "2": 1}, "last": 2}
    with pytest.raises(TypeError):
        first["by_level"]["1"] = 0


@pytest.mark.parametrize(
    "value, message", [({1, 2}, "it has a set"), (float("nan"), "JSON"), ("a", "cannot add a str")]
)
def test_what_the_state_cannot_hold_is_refused_on_the_users_line(value, message):
    with pytest.raises(HintRLError, match=message):
        RunState().add("name", value)


@pytest.mark.parametrize("name", ["gsm_symbolic", "acre", "list_functions", "word_ladder"])
def test_a_generator_that_draws_its_items_in_advance_gives_a_problem_for_each_seed(name):
    generator = generator_for(f"reasoning-gym:{name}")
    problems = generator.dataset(4).problems
    assert len({problem.question for problem in problems}) == 4
    assert generator.dataset(4).problems == problems
    with Grader(RewardSettings(workers=1)) as grader:
        assert all(grader.grade(p, Response(f"<answer>{p.answer}</answer>")).correct for p in problems)


def nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), 1)


def deep_row(seed):
    return {"question": "Why?", "answer": 1, "more": nested(5000)}


def circular_rows():
    row = {"question": "Why?", "answer": 1}
    row["more"] = [row, row]
    return [row]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"task.tools": "python", "task.tool_seconds": 1e10}, "task.tool_seconds must be at most 86,400"),
        ({"reward.timeout_seconds": 1e10}, "must be at most 86,400"),
        ({"data.eval_limit": 10**9}, "would have to generate 1,000,000,000 problems"),
        ({"data.options": nested(5000)}, "nested deeper than the limit"),
        ({"data.options": '{"a":' * 5000 + "1" + "}" * 5000}, "data.options must be a JSON object of at most 64"),
        ({"data.train": deep_row}, "nested deeper than the limit"),
        ({"data.train": circular_rows}, "nested deeper than the limit"),
    ],
)
def test_an_absurd_value_is_refused_at_once(tmp_path, keys, message):
    with pytest.raises(HintRLError, match=message):
        hintrl.train("base:grpo", tmp_path, {"model.path": "none", "data.train": "hintrl.demo.lookup:problem", **keys})
