"""Rows that hold chats, and supervised training on them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers

import hintrl
from hintrl import HintRLError, Prompt, cli
from hintrl.data.reader import read_dataset
from hintrl.keys import PromptSettings
from hintrl.messages import Message
from hintrl.methods.sft import reference_of
from hintrl.rollouts.supplied import supplied_ids
from hintrl.text.prompts import Prompter
from hintrl.text.tokenizer import Tokenizer
from hintrl.workdir.files import Workdir
from hintrl.workdir.resume import kept_from_start
from tests.helpers import write_rows
from tests.models import byte_tokenizer, reference_logits
from tests.rollouts.tasks import CHATML, END, KEYS, TAGS, add, load, talker
from tests.templates import LAST_THOUGHT, NO_THOUGHT, template_of, with_tools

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
        ({"messages": [*chat("u Hi."), {"content": "Hello."}]}, "a turn with no role"),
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


def read(name, **how):
    return read_dataset(str(next(LAYOUTS.glob(f"{name}.*"))), **how)


def call_of(name, **arguments):
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


def schema_of(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def result(text):
    return {"role": "tool", "content": text}


DEPTH = [schema_of("depth", "lake")]
ASKED = {"role": "user", "content": "How deep is Mere?"}
LOOKED_UP = [ASKED, call_of("depth", lake="Mere"), result("60"), *chat("a It is 60 m deep.")]
THOUGHT = {"role": "assistant", "content": "No, it is not prime.", "reasoning_content": "7 times 13 is 91."}
BOTH = {**call_of("depth"), "tool_calls": [call_of("depth", lake=x)["tool_calls"][0] for x in ("Mere", "Tarn")]}
# Each file's first chat as it was meant, in the form that templates take, and its tools.
MEANT = {
    "masked_turn": (chat("u Spell cat.", "a K-A-T is how it goes.", "u Try again.", "a C-A-T is how it goes."), None),
    "reasoning_fields": ([*chat("u Is 91 prime, by reasoning?"), THOUGHT], None),
    "reasoning_part": ([*chat("u Is 91 prime?"), THOUGHT], None),
    "parts_with_value": (chat("u Name a lake.", "a The Mere is a lake."), None),
    "results_out_of_order": (
        [
            *chat("u How deep are Mere and Tarn?"),
            BOTH,
            result("60"),
            result("4"),
            *chat("a Mere has 60 m, and Tarn has 4 m."),
        ],
        DEPTH,
    ),
    "nulls_from_arrow": (LOOKED_UP, DEPTH),
    "function_call_role": (LOOKED_UP, DEPTH),
    "tool_call_role": (LOOKED_UP, DEPTH),
    "function_call_field": ([ASKED, {**LOOKED_UP[1], "content": "I will look that up."}], DEPTH),
    "result_already_in_tags": (LOOKED_UP, None),
    "late_system_turn": (
        chat(
            "u Greet me.",
            "a Good day to you, friend.",
            "s From now on, be curt.",
            "u Again.",
            "a Good day, and that is all.",
        ),
        None,
    ),
}


def as_trained(template, problem, thinking=True):
    """The tokenizer, the ids of a chat's row, and the text that takes a loss."""
    tokenizer = byte_tokenizer(template, plain=TAGS)
    prompter = Prompter(Tokenizer(tokenizer), PromptSettings(thinking=thinking))
    request = reference_of(problem)
    supplied = supplied_ids(prompter, request, tokenizer.convert_tokens_to_ids(END), room=10_000)
    trained = tokenizer.decode(np.array(supplied.tokens)[list(supplied.loss_mask)])
    return tokenizer, [*prompter.tokens(request.prompt), *supplied.tokens], trained


@pytest.mark.parametrize("name", MEANT)
def test_sft_trains_on_what_the_template_gives_for_the_chat_that_was_meant(request, name):
    problem = read(name, supervised=True).problems[0]
    tokenizer, ids, _ = as_trained(template_of(request, "Qwen3-4B"), problem)
    messages, tools = MEANT[name]
    assert ids == tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)[:-1]  # but its last newline


@pytest.mark.parametrize("opening, thinking", [("<think>\n", True), ("", True), (NO_THOUGHT, False)])
def test_a_reply_before_the_users_last_turn_has_no_thought_where_the_template_gives_none(tmp_path, opening, thinking):
    messages = [*chat("u Is 91 prime?"), THOUGHT, *chat("u And 7?", "a Yes.")]
    (problem,) = read_dataset(
        str(write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])), supervised=True
    ).problems
    tokenizer, ids, _ = as_trained(with_tools("tagged JSON", LAST_THOUGHT, opening), problem, thinking)
    assert tokenizer.decode(ids) + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_masked_reply_is_only_context(tmp_path):
    problems = read("masked_turn", supervised=True).problems
    assert [as_trained(CHATML, problem)[2] for problem in problems] == [f"C-A-T is how it goes.{END}"] * 5
    rows = [
        {"prompt": LOOKED_UP[:3], "completion": LOOKED_UP[3:]},
        {"messages": [ASKED, {"role": "assistant", "content": "\\boxed{6}", "weight": 0}]},
        {"messages": [ASKED, {"role": "assistant", "content": "Deep.", "weight": 0.5}]},
    ]
    dataset = read_dataset(str(write_rows(tmp_path / "rows.jsonl", rows)), supervised=True)
    assert [as_trained(CHATML, problem)[2] for problem in dataset.problems] == [f"It is 60 m deep.{END}"]
    assert "line 3: a reply has a weight other than 0 or 1" in dataset.set_aside[1]


def test_rows_for_rl_are_read_as_they_were_meant():
    (problem,) = read("rl_tools_column").problems
    assert list(map(json.loads, problem.tools)) == DEPTH
    first, second = read("options_as_records").problems
    assert first.question.endswith("(A) slate\n(B) granite")
    assert second.choices == (("A", "chalk"), ("B", "granite"))
    (problem,) = read("target_in_a_mapping").problems
    assert (problem.answer, problem.aliases) == ("mercury", ("quicksilver",))
    assert read("prompt_is_only_imports").problems[0].question == "Write Solution.total, which adds up a list."
    assert hintrl.grade(LAYOUTS / "prompt_is_only_imports.jsonl")[0]["correct"]
    for name, reason in [
        ("rl_prompt_ends_in_a_result", "ends in a tool's result"),
        ("options_but_no_question", "question is empty"),
    ]:
        with pytest.raises(HintRLError, match=f"line 1: .*{reason}"):
            read(name)


def test_the_data_command_shows_what_a_method_would_read(capsys):
    def shown(*flags):
        assert cli.main(["data", str(LAYOUTS / "sft_with_one_short_reply.jsonl"), *flags]) == 0
        return len(capsys.readouterr().out.splitlines())

    assert (shown(), shown("--method=sft"), shown("--method=grpo")) == (1, 3, 1)


@pytest.mark.slow
def test_sft_on_chats_that_begin_alike_sets_aside_what_the_template_refuses(tmp_path, said):
    strict = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Too late.') }}{% endfor %}" + CHATML
    rows = [{"messages": chat("u Hi.", "a Hello.", f"u Say {n}.", f"a {n}")} for n in range(10)]
    late = {"id": "late", "messages": MEANT["late_system_turn"][0]}
    keys = {**KEYS, "model.path": talker(tmp_path / "model", template=strict), "steps": 1}
    run = hintrl.train(
        "base:sft", tmp_path / "run", {**keys, "data.train": write_rows(tmp_path / "rows.jsonl", [*rows, late])}
    )
    assert "problem late: the model's chat template refused" in said.text
    assert "9 problems to train on and 1 held out" in said.text
    assert "--- supplied: ungraded\n" in (run.workdir / "transcripts/000001.txt").read_text()

    rows = [{"prompt": late["messages"][:-1], "answer": 1}, {"prompt": chat("u One?"), "answer": 1}]
    small = {"mesh.fsdp": 1, "eval.max_new_tokens": 4}
    file = write_rows(tmp_path / "asked.jsonl", rows)
    sampled = hintrl.evaluate(keys["model.path"], [file], tmp_path / "eval", overrides=small).tasks["asked"]
    assert sampled["set_aside"][0].startswith("problem 1: the model's chat template refused")
    assert hintrl.evaluate(None, [], tmp_path / "eval", regrade=True).tasks["asked"] == sampled


def test_a_reply_is_text_with_its_thought_however_its_column_holds_it():
    problems = read("replies_in_a_column", supervised=True).problems
    assert [problem.solution for problem in problems] == ["<think>\nTry 7.\n</think>\n\nIt is not prime."] * 3
