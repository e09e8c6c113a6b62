"""Rows that hold chats, and supervised training on them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers

import hintrl
from hintrl import HintRLError, Prompt
from hintrl.data.reader import read_dataset
from hintrl.messages import Message
from hintrl.methods.sft import reference_of
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import kept_from_start
from tests.helpers import write_rows
from tests.models import reference_logits
from tests.rollouts.tasks import KEYS, add, load, talker
from tests.templates import template_of

LAYOUTS = Path(__file__).parents[1] / "cases/layouts"
WORKED = "Add them: \\boxed{5}."


def chat(*turns):
    """Each turn is its role's initial and its text."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.mark.parametrize(
    "name, columns, question, answer, solution",
    [
        ("alpaca", "", "Add the numbers.\n\n4, 9", "13", "13"),
        ("alpaca", "question=instruction", "Add the numbers.\n\n4, 9", "13", "13"),
        ("messages", "", "What is 2 + 3?", "5", WORKED),
        ("prompt_completion", "", "What is 2 + 3?", "5", WORKED),
        ("sharegpt_only", "", "What is 2 + 3?", "5", WORKED),
        ("sharegpt", "solution=conversations", "What is 2 + 3?", "5", WORKED),
        ("messages_no_box", "", "Name a red fruit.", "", "A ripe cherry is a red fruit."),
        ("typed_parts", "", "What is 2 + 3?", "5", "Add them.\n\\boxed{5}"),
        ("typed_parts_prompt", "", "What is 2 + 3?", "5", None),
        ("ends_with_user_or_tool", "solution=messages", "What is 2 + 3?", "5", "I will use the calculator."),
        (
            "reasoning_content",
            "solution=messages",
            "What is 2 + 3?",
            "5",
            "<think>\nStart at 2 and count 3 more.\n</think>\n\n\\boxed{5}",
        ),
    ],
)
def test_a_layout_is_read_as_it_is(name, columns, question, answer, solution):
    first = hintrl.read_data(LAYOUTS / f"{name}.jsonl", columns=columns)[0]
    assert (first.question, first.answer, first.solution) == (question, answer, solution)


def test_a_prompt_keeps_its_system_message_and_its_earlier_turns(tmp_path):
    prompt = chat("s Be brief.", "u Think of 2.", "a Done.", "u Add 3.")
    (problem,) = hintrl.read_data(write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "answer": 5}]))
    folder = talker(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for system, expected in (("", prompt), ("Be slow.", chat("s Be slow.") + prompt[1:])):
        prompter = load(folder, prompt__system=system)[0]._builder.prompter
        ids = tokenizer.apply_chat_template(expected, add_generation_prompt=True, return_dict=False)
        assert list(prompter.tokens(Prompt(problem))) == ids


def test_a_stored_run_keeps_ignoring_a_rows_system_message(tmp_path):
    keys = hintrl.config.flatten(hintrl.load_config("base:sft"))
    Workdir(tmp_path).write_record(keys, {})
    record = json.loads((tmp_path / "config.json").read_text())
    record["config"] = {key: x for key, x in record["config"].items() if key not in ("data.chats", "data.supervised")}
    record["defaults"] = 3
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert kept_from_start(Workdir(tmp_path), keys, ()) == {"data.chats": False, "data.supervised": False}

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": chat("s Be brief.", "u Add 2 and 3."), "answer": 5}])
    assert read_dataset(str(rows), chats=False).problems[0].history == ()
    assert read_dataset(str(rows)).problems[0].history == (Message("system", "Be brief."),)


@pytest.mark.parametrize(
    "row, message",
    [
        ({"messages": [{"role": "narrator", "content": "Once"}]}, "unknown role narrator"),
        ({"messages": chat("a Hello.")}, "no user turn"),
        ({"messages": chat("u Hello.")}, "neither a reply nor an answer"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
        ({"messages": [*chat("u Hi."), {"role": "assistant", "tool_calls": [{"name": 3}]}]}, "needs a name"),
    ],
)
def test_a_chat_that_cannot_be_used_is_set_aside_with_its_reason(tmp_path, row, message):
    rows = write_rows(tmp_path / "rows.jsonl", [row, {"messages": chat("u Hi.", "a Hello.")}])
    dataset = read_dataset(str(rows), supervised=True)
    assert len(dataset.problems) == 1
    assert message in dataset.set_aside[0]


@pytest.mark.parametrize("name", ["tagged JSON", "tagged parameters", "bare JSON", "Qwen2.5-7B-Instruct"])
def test_a_supervised_chat_with_calls_has_the_templates_own_ids(tmp_path, request, name):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    messages = [
        *chat("s Be brief.", "u What is 2 + 3?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "5"},
        *chat("a It is 5.", "u Sure?", "a Yes."),
    ]
    tools = [transformers.utils.get_json_schema(add)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "tools": tools}])
    (problem,) = read_dataset(str(rows), supervised=True).problems
    folder = talker(tmp_path / "model", template=template_of(request, name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    actor = load(folder)[0]._actor
    supplied = actor.ids_of(reference_of(problem))
    text = tokenizer.decode([*actor.prompter.tokens(Prompt(problem)), *supplied.tokens])
    assert text + "\n" == tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    trained = tokenizer.decode(np.array(supplied.tokens)[list(supplied.loss_mask)])
    assert trained.split("<|im_end|>")[1:] == ["It is 5.", "Yes.", ""]


@pytest.mark.slow
def test_sft_trains_on_every_reply_and_reports_a_held_out_loss(tmp_path, said):
    turns = chat("u Name a fruit.", "a A fig.", "u Another?", "a A plum is one too.")
    similar = chat("u Name one fruit.", "a A fig.", "u One more?", "a A plum is one too.")
    long = chat("u Go on.", "a " + "and on " * 200)
    folder = talker(tmp_path / "model")
    keys = {
        **KEYS,
        "model.path": folder,
        "data.train": write_rows(tmp_path / "train.jsonl", [{"messages": similar}, {"messages": long}]),
        "data.eval": write_rows(tmp_path / "eval.jsonl", [{"messages": turns}]),
        "steps": 2,
        "optim.learning_rate": 0.01,
    }
    run = hintrl.train("base:sft", tmp_path / "run", keys)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pieces = [
        "<|im_start|>user\nName a fruit.<|im_end|>\n<|im_start|>assistant\n",
        "A fig.<|im_end|>",
        "\n<|im_start|>user\nAnother?<|im_end|>\n<|im_start|>assistant\n",
        "A plum is one too.<|im_end|>",
    ]
    ids = [tokenizer.encode(piece) for piece in pieces]
    tokens = np.concatenate(ids)
    is_reply = np.concatenate([[number % 2 == 1] * len(piece) for number, piece in enumerate(ids)])
    log_probs = np.asarray(jax.nn.log_softmax(reference_logits(folder, [tokens])[0]))
    expected = -log_probs[np.arange(len(tokens) - 1), tokens[1:]][is_reply[1:]].mean()
    assert run.metrics[0]["eval/loss"] == pytest.approx(expected, abs=1e-4)
    assert run.metrics[2]["eval/loss"] < expected
    assert run.metrics[1]["tokens/trained"] == is_reply.sum() * KEYS["rollout.problems_per_step"]
    assert "problem 2: its solution is longer than rollout.max_new_tokens" in said.text

    # A held-out prompt may pass prompt.max_tokens. Only one that passes the model's context is left out.
    held_out = [turns, chat("u " + "and on " * 50_000, "a No.")]
    short = {
        "data.train": write_rows(tmp_path / "short.jsonl", [{"messages": chat("u Hi", "a Hello.")}]),
        "data.eval": write_rows(tmp_path / "long.jsonl", [{"messages": messages} for messages in held_out]),
        "prompt.max_tokens": len(ids[0]) - 1,
        "steps": 1,
    }
    first = hintrl.train("base:sft", tmp_path / "short", {**keys, **short}).metrics[0]
    assert first["eval/loss"] == pytest.approx(expected, abs=1e-4)
    assert first["eval/loss_too_long"] == 1
    assert "Held-out loss" in str(run)

    with pytest.raises(HintRLError, match="no usable problem"):
        hintrl.train("base:grpo", tmp_path / "other", keys)


def test_a_short_solution_is_imitated_too_though_it_also_stands_for_the_answer(tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("question,solution\nOne?,It is 22.\nTwo?,We add them up to get 23.\n")
    problems = read_dataset(str(rows), supervised=True).problems
    assert [problem.solution for problem in problems] == ["It is 22.", "We add them up to get 23."]
