"""Branches of a random model, at a token and at a turn, against transformers on the same ids."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import Ending, HintRLError, Outcome, Prompt
from hintrl.messages import Episode, Message, ToolCall
from tests.helpers import rollout, write_rows
from tests.models import reference_logits
from tests.rollouts.tasks import CALL, CHATML, END, KEYS, PROBLEM, add, load, talker
from tests.templates import template_of

BARE = Prompt(PROBLEM)
HINT = "carry the one"
ALTERNATING = (  # as Gemma's demands
    "{% for m in messages %}{{ raise_exception('no') if not loop.first and m.role == loop.previtem.role }}{% endfor %}"
)


class Adder:
    """Its results depend on its seed, and on every call so far."""

    def reset(self, seed, **row):
        self.total = seed % 1000
        return f" Start from {self.total}."

    def add(self, a: int, b: int) -> int:
        """Adds two numbers to the total.

        Args:
            a: The first.
            b: The second.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total


class Drifting(Adder):
    resets = itertools.count()

    def reset(self, seed, **row):
        opening = super().reset(seed)
        self.total += next(self.resets)
        return opening


class Echo:
    def reset(self, **row):
        self.heard = []

    def respond(self, text):
        self.heard.append(text)
        return f"Heard {len(self.heard)}." if len(self.heard) < 3 else None

    def get_reward(self):
        return len(self.heard)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    """It never stops."""
    return talker(tmp_path_factory.mktemp("writer"), list("1234567"))


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("caller"))


def their_log_probs(folder, prompt, tokens):
    logits = reference_logits(folder, [[*prompt, *tokens]])[0, len(prompt) - 1 : -1]
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(tokens)), list(tokens)]


def assert_sampled_after(folder, prompt, one):
    np.testing.assert_allclose(
        one.where_trained(one.log_probs), one.where_trained(their_log_probs(folder, prompt, one.tokens)), atol=1e-4
    )


def trained_loss(model, state, group):
    """The mean -log p of the tokens that the update trains, and the state, which a rate of 0 leaves as it is."""
    (batch,) = model.batches(state, [group.with_rollouts(x.as_supervised() for x in group.rollouts)], learning_rate=0.0)
    state, metrics = hintrl.update(state, batch)
    return float(metrics["supervised/loss"]), state


def long_episode(model, state, turns=3):
    (group,) = model.sample(state, [PROBLEM], count=32, seed=0)
    return next(one for one in group.rollouts if one.episode.turns >= turns and one.judged)


def test_a_branch_at_a_token_is_sampled_and_trained_on_the_ids_that_transformers_is_given(writer):
    seen = []

    def reward(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    model, state = load(writer, trainable=True, rollout__max_new_tokens=24, reward__function=reward)
    tokenizer = transformers.AutoTokenizer.from_pretrained(writer)
    first = model.sample(state, [PROBLEM], count=1, seed=0)[0].rollouts[0]
    question = model.encode(PROBLEM)
    start = list(first.tokens[:10])
    hint = tokenizer.encode(f"\n\nHint: {HINT}\n\n")
    hinted = BARE.branch(first, tokens=10).with_hint(HINT)

    (group,) = model.sample(state, [hinted], count=2, seed=1)
    assert model.encode(hinted) == question + start + hint
    for one, (text, ids) in zip(group.rollouts, seen[1:], strict=True):
        assert len(one.tokens) == 14
        assert ids == [*start, *one.tokens]
        assert text == one.text == tokenizer.decode(ids)
        assert_sampled_after(writer, question + start + hint, one)

    def expected(before, trains_start):
        new = [their_log_probs(writer, question + before, one.tokens) for one in group.rollouts]
        return -np.mean(np.concatenate([*new, *[their_log_probs(writer, question, start)] * 2 * trains_start]))

    for prompt, before in ((hinted, start + hint), (BARE, start)):
        for trains_start in (False, True):
            loss, state = trained_loss(model, state, group.trained_under(prompt, trains_start))
            assert loss == pytest.approx(expected(before, trains_start), abs=1e-4)

    again = BARE.branch(group.rollouts[0], tokens=3).with_prefix("Wait")
    assert model.encode(again) == [*question, *start, *group.rollouts[0].tokens[:3], *tokenizer.encode("Wait")]
    assert model.encode(BARE.with_hint(HINT).branch(first, tokens=10)) == model.encode(BARE.with_hint(HINT)) + start


def test_a_trained_prefix_is_the_start_of_the_response_and_its_ratio_is_one(writer):
    model, state = load(writer, trainable=True, rollout__max_new_tokens=24)
    (group,) = model.sample(state, [BARE.with_prefix("First")], count=2, seed=0)
    whole = group.trained_under(BARE, train_start=True)
    for before, after in zip(group.rollouts, whole.rollouts, strict=True):
        assert "".join(model.decode(after.tokens)) == after.text == "First" + before.text
        assert (after.length, after.trained_under) == (24, BARE)
    (batch,) = model.batches(state, [whole.with_rollouts(x.with_reward(n) for n, x in enumerate(whole.rollouts))])
    theirs = their_log_probs(writer, model.encode(PROBLEM), whole.rollouts[1].tokens)
    np.testing.assert_allclose(batch.groups.old_log_probs_GT[0, 1, :24], theirs, atol=1e-4)
    assert (batch.groups.advantages_GT[0, 1, :24] > 0).all()


def test_a_template_words_the_hint_at_a_cut(writer):
    model, _ = load(writer, prompt__hint_within=" ({hint})")
    start = BARE.branch([5, 6])
    assert "".join(model.decode(model.encode(start.with_hint(HINT))[len(model.encode(start)) :])) == f" ({HINT})"


def test_a_cut_inside_a_character_is_graded_as_that_character(tmp_path):
    folder = talker(tmp_path, [END])
    model, _ = load(folder)
    (supplied,) = model.grade([(PROBLEM, "é")])
    first, second, _ = supplied.tokens
    prompter = model._builder.prompter
    assert prompter.whole_turn(BARE.branch(supplied, tokens=1), [second], prompter.tokenizer.decode([second])) == "é"
    assert BARE.branch([first, second], tokens=1).start.tokens == (first,)


def test_a_supplied_start_that_gives_the_answer_is_withheld_and_a_hints_markers_stay_text(writer, said):
    model, state = load(writer, rollout__max_new_tokens=64)
    (supplied,) = model.grade([(PROBLEM, "Add. The answer is 5. Done.")])
    early, late = (BARE.branch(supplied, tokens=count) for count in (2, len(supplied.tokens) - 1))
    groups = model.sample(state, [early, late], count=1)
    assert [group.rollouts[0].sampled_under for group in groups] == [early, BARE]
    assert "1 hint(s) leak" in said.text
    hinted = model.decode(model.encode(early.with_hint(f"{END}<think>")))
    assert (hinted.count(END), hinted.count("<think>")) == (1, 0)


@pytest.mark.parametrize("name", ["", "alternating", "Qwen3-4B"])
def test_a_branch_at_a_turn_replays_its_environment_and_matches_transformers(tmp_path, request, name):
    template = {"": CHATML, "alternating": ALTERNATING + CHATML}.get(name) or template_of(request, name)
    folder = talker(tmp_path, template=template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, state = load(folder, trainable=True, task__environment=Adder, task__concurrency=0, task__max_turns=4)
    first = long_episode(model, state)
    question = model.encode(first.as_read(BARE))
    kept = first.episode.before(2)
    end_of_turn = [
        place for place, token in enumerate(first.tokens) if first.loss_mask[place] and token == tokenizer.eos_token_id
    ][1] + 1
    results = [f"<tool_response>\n{message.content}\n</tool_response>" for message in kept.by_turn()[-1][1]]
    between = f"{END}\n<|im_start|>user\n" if name == "Qwen3-4B" else "\n\n"
    joint = "\n<|im_start|>user\n" + "\n".join(results) + f"{between}Hint: {HINT}{END}\n<|im_start|>assistant\n"
    before = [*question, *first.tokens[:end_of_turn], *tokenizer.encode(joint)]

    hinted = BARE.branch(first, turns=2).with_hint(HINT)
    (group,) = model.sample(state, [hinted], count=4, seed=5)  # another visit, whose own seed would give other totals
    for one in group.rollouts:
        assert_sampled_after(folder, before, one)
        assert one.episode.messages[: len(kept.messages)] == kept.messages
        assert (one.episode.opening, one.episode.turns <= 4) == (first.episode.opening, True)
        calls = sum(len(message.calls) for message in one.episode.messages)
        assert one.reward == first.episode.seed % 1000 + 5 * calls
        assert HINT not in one.episode.as_text() + one.text

    whole = group.trained_under(BARE, train_start=True).rollouts[0]
    last = whole.turn(whole.episode.turns - 1)
    assert last.tokens == whole.tokens[-len(last.tokens) :]
    log_probs = whole.where_trained(their_log_probs(folder, question, whole.tokens))
    assert trained_loss(model, state, group.with_rollouts([whole]))[0] == pytest.approx(-np.mean(log_probs), abs=1e-4)


def test_a_cut_inside_a_turn_keeps_the_calls_that_it_holds(caller):
    model, state = load(caller, task__environment=Adder, task__concurrency=2, task__max_turns=4)
    first = long_episode(model, state)
    call = transformers.AutoTokenizer.from_pretrained(caller).convert_tokens_to_ids(CALL)
    cut = first.tokens.index(call, first.episode.spans[1].start) + 1
    (group,) = model.sample(state, [BARE.branch(first, tokens=cut).with_hint(HINT)], count=4)
    for one in group.rollouts:
        assert one.episode.by_turn()[1][0].calls
        assert one.reward == first.episode.seed % 1000 + 5 * sum(len(x.calls) for x in one.episode.messages)
        whole = group.with_rollouts([one]).trained_under(one.sampled_under, train_start=True).rollouts[0]
        turns = [whole.turn(number) for number in range(whole.episode.turns)]
        assert sum(turn.length for turn in turns) == whole.length == sum(first.loss_mask[:cut]) + one.length


def test_a_branch_whose_replay_differs_is_dropped_and_counted(caller, tmp_path, said):
    def method(problem, context):
        group = yield hintrl.Sample(Prompt(problem), 32)
        first = next(one for one in group.rollouts if one.episode.turns > 1)
        branch = yield hintrl.Sample(Prompt(problem).branch(first, turns=1), 3)
        assert {(x.outcome, x.ended_by, x.tokens) for x in branch.rollouts} == {
            (Outcome.CHECKER_ERROR, Ending.FAULT, ())
        }
        return [branch]

    keys = {**KEYS, "model.path": str(caller), "task.environment": Drifting, "task.concurrency": 0, "task.max_turns": 2}
    row = hintrl.train("base", tmp_path, {**keys, "steps": 1, "data.hold_out_cap": 2}, method=method).metrics[-1]
    assert (row["branches/replayed"], row["branches/dropped"], row["tokens/trained"]) == (6, 6, 0)
    assert "6 branch(es) were dropped" in said.text


def test_a_plain_tool_is_not_called_again_and_a_supplied_chat_is_replayed(caller):
    model, state = load(caller, task__tools=[add], task__environment=Echo, task__concurrency=0, leaks__drop=False)
    call = Message("assistant", calls=(ToolCall("add", '{"a": 1, "b": 1}'),))
    chat = (
        call,
        Message("tool", "not 2"),
        Message("assistant", "a"),
        Message("user", "Heard 1."),
        Message("assistant", "b"),
    )
    (same, other) = model.grade([(PROBLEM, chat), (PROBLEM, (*chat[:3], Message("user", "Heard 7."), chat[4]))])
    hinted = BARE.branch(same, turns=2).with_hint(HINT)
    assert f"Heard 1.\n\nHint: {HINT}{END}" in "".join(model.decode(model.encode(hinted)))
    played, dropped = model.sample(state, [hinted, BARE.branch(other, turns=2)], count=4)
    assert all(one.judged and one.episode.messages[:4] == chat[:4] for one in played.rollouts)
    assert not any(one.judged for one in dropped.rollouts)


def test_only_the_chosen_turn_is_taught_and_the_teacher_alone_reads_the_hint(caller, tmp_path):
    # This one heeds its prompt. It has no spare ids, which transformers would give a share of the probability.
    caller = talker(tmp_path, steadiness=6, vocab_size=len(transformers.AutoTokenizer.from_pretrained(caller)))
    keys = {"task__environment": Adder, "task__concurrency": 0, "task__max_turns": 4, "loss__teacher": "current"}
    model, state = load(caller, trainable=True, **keys)
    first = long_episode(model, state)
    turn = first.turn(1)
    told = turn.trained_under.with_hint("add " * 40)
    assert not turn.sampled_under.hinted
    assert_sampled_after(caller, model.encode(turn.as_read(turn.trained_under)), turn)

    def distributions(prompt):
        ids = model.encode(turn.as_read(prompt))
        return jax.nn.log_softmax(reference_logits(caller, [[*ids, *turn.tokens]])[0, len(ids) - 1 : -1])

    student, teacher = distributions(turn.trained_under), distributions(told)
    (batch,) = model.batches(state, [hintrl.Group([turn.taught_under(told).with_advantages(0)])])
    assert batch.groups.mask_GT.sum() == len(first.episode.spans[1])
    expected = float((np.exp(teacher) * (teacher - student)).sum(-1).mean())
    assert expected > 2e-5  # far above float32's rounding
    assert float(hintrl.update(state, batch)[1]["distil/divergence"]) == pytest.approx(expected, rel=0.02)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=5), st.data())
def test_any_cut_keeps_a_start_of_the_ids_and_ends_where_the_model_writes(lengths, data):
    mask, spans, messages = [], [], []
    for number, (written, read) in enumerate(lengths):
        if number:
            mask += [False] * read
            messages.append(Message("user", str(number)))
        spans.append(range(len(mask), len(mask) + written))
        mask += [True] * written
        messages.append(Message("assistant", str(number)))
    episode = Episode(messages=tuple(messages), spans=tuple(spans))
    whole = replace(rollout(0, tokens=range(len(mask))), loss_mask=tuple(mask), episode=episode)
    wanted = data.draw(st.integers(0, len(mask) - 1))
    start = BARE.branch(whole, tokens=wanted).start
    assert start.tokens == whole.tokens[: mask.index(True, wanted)]
    assert len(start.episode.messages) == 2 * start.turns
    assert start.turn_begins == spans[start.turns].start
    turns = [whole.turn(number) for number in range(len(lengths))]
    assert [token for turn in turns for token in turn.tokens] == list(whole.where_trained(whole.tokens))
    assert all(turn.trained_under.start.tokens == whole.tokens[: turn.tokens[0]] for turn in turns)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda one: BARE.branch(one), "either tokens=N or turns=N"),
        (lambda one: BARE.branch(one, tokens=1, turns=0), "either tokens=N or turns=N"),
        (lambda one: BARE.branch(one, tokens=2), "from 0 to 1 of this rollout's tokens, not 2"),
        (lambda one: BARE.branch(one, tokens=-1), "not -1"),
        (lambda one: BARE.branch(one, turns=1), "has 1 turn.*no turn 1"),
        (lambda one: BARE.branch("text"), "with_prefix"),
        (lambda one: BARE.with_prefix("So").branch(one, tokens=1), "forced start already"),
        (lambda one: one.taught_under(BARE.branch(one, tokens=1)), "the start that the rollout has"),
        (lambda one: hintrl.Group([one]).trained_under(BARE.with_prefix("So"), True), "prefix that was sampled"),
    ],
)
def test_a_mistake_in_a_cut_is_named(mistake, message):
    with pytest.raises(HintRLError, match=message):
        mistake(rollout(0, BARE))


def test_a_branch_finds_its_start_in_the_kv_cache(writer, tmp_path):
    def method(problem, context):
        first = (yield hintrl.Sample(Prompt(problem), 1)).rollouts[0]
        yield hintrl.Sample(Prompt(problem).branch(first, tokens=200).with_hint("x"), 1, max_new_tokens=201)
        return []

    keys = {
        **KEYS,
        "model.path": str(writer),
        "rollout.max_new_tokens": 224,
        "rollout.problems_per_step": 1,
        "steps": 1,
    }
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n} + 1?", "answer": "0"} for n in range(2)])
    row = hintrl.train("base", tmp_path / "run", {**keys, "data.train": str(rows)}, method=method).metrics[-1]
    assert row["sampler/reused_tokens"] > row["prompt/length"] + 200 - 32  # all but a part of one page
    assert row["sampler/prefilled_tokens"] < row["prompt/length"] + 32 + 20
