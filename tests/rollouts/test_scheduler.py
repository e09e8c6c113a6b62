"""Methods run by the scheduler, on the demo's model."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import hintrl
from hintrl import Ask, Grade, HintRLError, Outcome, Problem, Prompt, Sample
from hintrl.builder import builder_for
from hintrl.data.reader import read_dataset
from hintrl.demo import cipher
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings
from hintrl.methods.controls import reroll
from hintrl.methods.declarations import declaration_of
from hintrl.methods.hint import hint
from hintrl.records import Verdict
from hintrl.rollouts.hint_service import calling
from hintrl.support.plugins import Passed
from hintrl.teaching.teacher import Reply
from tests.helpers import SHORT_RUN
from tests.models import save_reference_model

PROBLEMS = read_dataset("hintrl.demo.cipher:train_rows").problems[:6]


def make_actor(grader, recipe="demo", **overrides):
    parts = builder_for(hintrl.load_config(recipe, {**SHORT_RUN, **overrides}))
    actor = parts.actor(grader)
    actor.sampler.use(parts.source.load_params(parts.layout))
    return actor


@pytest.fixture
def actor(demo_model):
    with Grader(RewardSettings("exact", workers=4)) as grader:
        yield make_actor(grader)


def run(actor, method, problems=PROBLEMS):
    options = SimpleNamespace(**declaration_of(method).options)
    visits = [actor.visit(problem, [0], options=options) for problem in problems]
    actor.scheduler().run(method, visits)
    return visits


def test_only_collapsed_groups_are_sampled_again(actor, monkeypatch):
    easy = {problem.id for problem in PROBLEMS[::2]}
    monkeypatch.setattr(Grader, "grade", lambda _, p, r: Verdict(Outcome.CORRECT if p.id in easy else Outcome.WRONG))
    visits = run(actor, hint)
    assert [len(visit.sampled) for visit in visits] == [1, 2] * 3
    for visit in visits:
        tokens = sum(len(r.tokens) for group in visit.sampled for r in group.rollouts)
        assert visit.context.tally.values()["tokens/sampled"] == tokens


def test_a_re_roll_differs_from_the_first_try(actor):
    first, second = ([r.tokens for r in group.rollouts] for group in run(actor, reroll)[0].sampled)
    assert len({*first, *second}) == 16


def test_results_do_not_depend_on_how_long_grading_takes(actor, monkeypatch):
    expected, grade = [visit.exchanges for visit in run(actor, hint)], Grader.grade
    delays = random.Random(0)
    monkeypatch.setattr(Grader, "grade", lambda *a: (time.sleep(delays.random() ** 8 / 20), grade(*a))[1])
    assert [visit.exchanges for visit in run(actor, hint)] == expected


def staggered(problem, context):
    """The groups end at different chunks, since four slots serve them in turn."""
    return [(yield Sample(Prompt(problem), 4))]


@pytest.mark.parametrize("kind", ["grader", "function", "async function"])
def test_decoding_goes_on_while_a_verdict_is_made(demo_model, monkeypatch, kind):
    """The first verdict waits for the last group to be decoded. That would never come if decoding waited for it."""
    decoded, waited = threading.Event(), []

    def reward(completions):
        assert threading.current_thread() is threading.main_thread()
        waited.append(decoded.wait(20))
        return [0] * len(completions)

    async def async_reward(completions):
        return reward(completions)

    function = {"grader": "", "function": Passed(reward), "async function": Passed(async_reward)}[kind]
    monkeypatch.setattr(Grader, "grade", lambda *_: (waited.append(decoded.wait(20)), Verdict(Outcome.WRONG))[1])
    with Grader(RewardSettings("exact", function=function)) as grader:
        actor = make_actor(grader, **{"rollout.slots": 4})
        advance = actor.sampler.advance
        actor.sampler.advance = lambda: (advance(), actor.sampler.busy or decoded.set())[0]
        run(actor, staggered)
    assert waited
    assert all(waited)


def test_a_verdict_is_taken_up_after_its_fixed_number_of_tokens(demo_model):
    def retry_beside_a_long_queue(problem, context):
        yield Sample(Prompt(problem), 1 if problem is PROBLEMS[0] else 100)
        return [(yield Sample(Prompt(problem), 1))]

    with Grader(RewardSettings("exact")) as grader:
        actor = make_actor(grader, **{"reward.wait_tokens": 48})
        submit, advance, chunks, submitted_at = actor.sampler.submit, actor.sampler.advance, [], []
        actor.sampler.submit = lambda job: (submitted_at.append(len(chunks)), submit(job))
        actor.sampler.advance = lambda: (chunks.append(1), advance())[1]
        run(actor, retry_beside_a_long_queue, PROBLEMS[:2])
    assert submitted_at[:3] == [0, 0, 1 + 48 // 16]


def test_a_retry_joins_the_running_batch_at_the_same_chunk_however_slow_its_teacher_is(demo_model):
    def ask_then_retry(problem, context):
        if problem is PROBLEMS[0]:
            return [(yield Sample(Prompt(problem), 200))]
        hint = yield Ask("?")
        return [(yield Sample(Prompt(problem, hint + (yield Ask("?")))))]

    def arrivals(seconds):
        """For each job, the chunks that had been decoded when it came."""
        plain, delays, found = make_actor(grader, **{"teacher.wait_tokens": 32}), random.Random(0), []
        teacher = SimpleNamespace(
            submit=lambda _: pool.submit(lambda: time.sleep(seconds * delays.random()) or Reply("a1"))
        )
        actor = replace(plain, hint_service=replace(plain.hint_service, teacher=calling(teacher)))
        submit, advance, chunks = actor.sampler.submit, actor.sampler.advance, []
        actor.sampler.submit = lambda job: (found.append((job.seed, len(chunks))), submit(job))
        actor.sampler.advance = lambda: (chunks.append(1), advance())[1]
        run(actor, ask_then_retry)
        assert len(chunks) > 25
        return found

    with Grader(RewardSettings("exact")) as grader, ThreadPoolExecutor(8) as pool:
        quick = arrivals(0)
        assert [chunk for _, chunk in quick] == [0, 2, 2, 2, 2, 2]
        assert arrivals(0.3) == quick


def test_a_list_of_requests_is_answered_in_its_order(actor):
    def mixed(problem, context):
        bare, answer = Prompt(problem), problem.answer
        assert (yield []) == []
        requests = [
            Sample(bare.with_prefix(answer[:9]), 40),
            Grade(bare, answer),
            Grade(bare, answer * 2),
            Ask(f"?{answer}", 0.0, 24),
        ]
        group, right, long, levels = yield requests
        assert len(group.rollouts) == 40
        assert 0 < group.accuracy < 0.5
        assert all(r.correct == (r.text == answer[9]) and len(r.tokens) <= 3 for r in group.rollouts)
        assert right.correct
        assert right.supplied
        assert right.tokens[-1] == actor.end_token
        assert long.outcome is Outcome.CUT_OFF
        assert len(long.tokens) == 12
        assert levels == "|".join(answer[: 2 * n] for n in cipher.LEVEL_ENTRIES)
        return [group]

    assert run(actor, mixed, PROBLEMS[:1])[0].groups


def test_a_hint_that_does_not_fit_is_skipped_and_counted(tmp_path):
    model = save_reference_model(tmp_path, max_position_embeddings=1024)
    keys = {"model.path": model, "prompt.max_tokens": 512, "prompt.instruction": "", "rollout.max_new_tokens": 4}
    with Grader(RewardSettings("exact")) as grader:
        actor = make_actor(grader, "cpu", **keys)
        prompter = actor.prompter
        problem = Problem("1", "z" * (500 - len(prompter.tokens(Prompt(Problem("", "", ""))))), "5", hints=("z" * 60,))
        assert len(prompter.tokens(Prompt(problem))) == 500
        skipped, used = run(actor, hint, [problem, replace(problem, hints=("z",))])
    assert {r.sampled_under for r in skipped.groups[0].rollouts} == {Prompt(problem)}
    assert skipped.context.tally.values().items() >= {"tokens/sampled": 32, "hints/too_long": 1}.items()
    assert used.groups[0].hinted


def not_a_generator(problem, context):
    return []


def yields_a_prompt(problem, context):
    yield Prompt(problem)


def returns_a_bare_group(problem, context):
    return (yield Sample(Prompt(problem)))


@pytest.mark.parametrize(
    "method, message",
    [
        (not_a_generator, "must be a generator"),
        (yields_a_prompt, "not Prompt"),
        (returns_a_bare_group, "list of groups"),
    ],
)
def test_a_faulty_method_is_told_what_is_expected(actor, method, message):
    with pytest.raises(HintRLError, match=message):
        run(actor, method)
    assert not actor.sampler.busy
