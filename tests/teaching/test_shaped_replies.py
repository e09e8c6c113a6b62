"""Replies that are held to a shape, or cut at a sentence."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import Ask, HintRLError, Prompt, Sample
from hintrl.rollouts.model_teacher import ModelTeacher
from hintrl.sampling.jobs import Completion
from hintrl.teaching.parsing import LEVEL_KEYS, json_objects, parse_levels, whole_sentences
from hintrl.teaching.teacher import CUT_OFF, Query, Reply
from hintrl.text.thoughts import ThoughtFrame
from hintrl.text.tokenizer import Tokenizer
from tests.helpers import read_rows, write_rows
from tests.models import byte_tokenizer, reference_logits, save_reference_model
from tests.servers import completion, serve

LABELS = ("HIGH", "LOW")


@pytest.mark.parametrize(
    "text, kept",
    [
        ("Add them. Then div", "Add them."),
        ("Is it even? Halve it. And", "Is it even? Halve it."),
        ("Halve it.", "Halve it."),
        ("Halve it. That gives 3.", "Halve it."),  # 3.5, perhaps
        ("It is 3.5 or so", ""),
        ("Do this:\n1. Add.\n2. Sub", "Do this:\n1. Add."),
        ("Try one, e.g. the", ""),
        ("Use $n$. Then $n! + m", "Use $n$."),
        (r"Count. See \( n! \cdot", "Count."),
        ("Each is $5. Both are $10. So", "Each is $5. Both are $10."),
        ("Take $2x$. Take $3! + 1$ and", "Take $2x$."),
        ("Loop. ```python\n# Sum. \nx", "Loop."),
        ('It says "each." So', 'It says "each."'),
    ],
)
def test_a_reply_is_cut_at_its_last_whole_sentence(text, kept):
    assert whole_sentences(text) == kept


@pytest.mark.parametrize(
    "reply, choices, text",
    [
        (Reply("**High**, I think"), LABELS, "HIGH**, I think"),
        (Reply("<think>HIGH?</think>Rating: LOW. Not HIGH."), LABELS, "LOW. Not HIGH."),
        (Reply("LOW: it is too", CUT_OFF), LABELS, "LOW"),
        (Reply("It is HIGHLY vague, and low"), LABELS, None),
        (Reply("<think>Add. Then", CUT_OFF), (), None),
        (Reply("Add. Then", "it was filtered"), (), None),
    ],
)
def test_what_is_left_of_a_reply(reply, choices, text):
    cleaned = reply.cleaned(choices, shorten=True)
    assert (None if cleaned.failure else cleaned.text) == text


def forced(values, finished=True):
    """The reply of a model that writes `values` under the keys."""
    tokenizer = SimpleNamespace(encode_response=lambda text: list(text.encode()), decode=None)
    sampler = SimpleNamespace(
        engine=SimpleNamespace(model=SimpleNamespace(spec=SimpleNamespace(context=999))),
        text_of=lambda completion, decode, stops: stops.trim(completion.text),
    )
    chat = SimpleNamespace(thought_frame=ThoughtFrame())
    prompter = SimpleNamespace(tokenizer=tokenizer, chat=chat, message_tokens=lambda message: ())
    service, prompts = ModelTeacher(sampler, prompter, 99).reply(Query("?", 0, 30, 0, LEVEL_KEYS), 0), []
    with pytest.raises(StopIteration) as done:
        wait = next(service)
        for value in values:
            prompts.append(bytes(wait.job.prompt).decode())
            written = Completion([0], ends_in_stop_id=finished)
            written.text = value
            wait = service.send([written])
    return done.value.value, prompts


def test_the_model_writes_only_the_text():
    reply, prompts = forced([r'Use \frac{a}{b}.", "x": 1', 'The "sum" of \\\\pi"', "Add.\n\nMore"])
    assert parse_levels(reply.text) == [r"Use \frac{a}{b}.", r'The "sum" of \pi', "Add."]
    assert prompts[:2] == ['{"level_1": "', r'{"level_1": "Use \frac{a}{b}.", "level_2": "']
    cut, _ = forced(["Add. Then", "No end", "Go."], finished=False)
    assert parse_levels(cut.text) == ["Add.", "No end", "Go."]
    assert cut.shortened
    assert not cut.failure


@given(st.lists(st.text('aun\\{}",:.\n '), min_size=3, max_size=3), st.booleans())
def test_whatever_it_writes_is_an_object_with_the_keys(values, finished):
    assert list(LEVEL_KEYS) in map(list, json_objects(forced(values, finished)[0].text))


@hintrl.method()
def choose(problem, context):
    yield [Ask(problem.question, choices=LABELS, max_tokens=2), Ask(problem.question, 0, 3, keys=["k"])]
    return [(yield Sample(Prompt(problem)))]


def run(tmp_path, method, **keys):
    model = save_reference_model(tmp_path / "model", max_position_embeddings=2048)
    rows = [{"question": "Which?" * n + x, "answer": 987} for n, x in enumerate("abcdef")]
    rows = write_rows(tmp_path / "rows.jsonl", rows)
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"question": "Why?", "answer": 987}])
    keys |= {"model.path": model, "data.train": rows, "data.eval": held_out, "steps": 1, "model.dtype": "float32"}
    keys |= {"rollout.max_new_tokens": 2, "rollout.problems_per_step": 6, "rollout.group_size": 2, "mesh.fsdp": 1}
    keys |= {"transcripts.problems": 6, "prompt.max_tokens": 512}
    row = hintrl.train("cpu", tmp_path / "run", keys, method=method).metrics[1]
    return row, read_rows(tmp_path / "run/transcripts/000001.jsonl")


def test_a_choice_and_a_forced_key_follow_transformers_logits(tmp_path):
    tokenizer, chosen = Tokenizer(byte_tokenizer()), set()
    for record in run(tmp_path, choose)[1]:
        verdict, written = (event["reply"] for event in record["events"][:2])
        tokens = tokenizer.encode(f"<|im_start|>user\n{record['question']}<|im_end|>\n<|im_start|>assistant")
        logits = reference_logits(tmp_path / "model", [tokens])[0, -1]
        likelier = max(LABELS, key=lambda label: logits[tokenizer.encode(label)[0]])
        assert verdict.startswith(likelier)
        chosen.add(likelier)
        tokens += tokenizer.encode('{"k": "')
        for _ in range(3):
            tokens.append(int(np.argmax(reference_logits(tmp_path / "model", [tokens])[0, -1, : tokenizer.size])))
        assert json.loads(written, strict=False) == {"k": tokenizer.decode(tokens[-3:]).strip()}
    assert chosen == set(LABELS)


def test_a_model_that_knows_no_json_gets_usable_levels_from_the_answer_alone(tmp_path):
    row, records = run(tmp_path, "sage", **{"method.free_attempts": 1, "method.max_hint_tokens": 12})
    assert (row["method/parse_rate"], row["method/usable_rate"], row["hints/used/level_3"]) == (0.5, 1, 6)
    assert (row["groups/gradient_chance"], row["problems/never_solved"]) == (0, 1)
    assert all("The answer is 987." in record["events"][1]["message"] for record in records)


def test_a_long_winded_teacher_is_shortened_and_has_not_failed(tmp_path):
    def answer(message):
        return completion("HIGH, since it" if "HIGH" in message else "Read it again. Then you", "length")

    with serve(answer) as server:
        row, records = run(tmp_path, "mentor", **{"teacher.url": server.url})
    assert (row["teacher/calls"], row["teacher/shortened"], row["teacher/failures"]) == (18, 18, 0)
    assert {record["events"][-1]["hint"] for record in records} == {"Read it again."}


@pytest.mark.parametrize("shape", [{"keys": "ab"}, {"choices": ["a", ""]}, {"keys": ["a"], "choices": ["b", "c"]}])
def test_a_shape_that_cannot_be_is_refused(shape):
    with pytest.raises(HintRLError, match="keys"):
        Ask("?", **shape)
