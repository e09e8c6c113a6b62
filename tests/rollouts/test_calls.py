"""Calls are read as chat templates spell them."""

import functools
import itertools
import json
import re
from contextlib import closing
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from hintrl.messages import Episode, Message, ToolCall
from hintrl.rollouts.environment import World
from hintrl.support.nesting import is_too_deep
from hintrl.text import calls
from hintrl.text.chat import ChatFormat
from hintrl.text.tokenizer import Tokenizer
from tests.helpers import ROOT, read_rows
from tests.models import byte_tokenizer
from tests.rollouts.tasks import CALL, CHATML, add
from tests.templates import LAST_THOUGHT, OWN, template_of, with_tools
from tests.tools.test_workers import served, toolkit_with

TOOLS = (json.dumps(get_json_schema(add)),)
VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text('a é"\\\n{}'), st.lists, max_leaves=4)


@pytest.fixture(
    scope="module", params=["Qwen2.5-7B-Instruct", "Qwen3-4B", "tagged JSON", "thinks", "bare JSON", "no tools"]
)
def chat(request):
    name = request.param
    template = CHATML if name == "no tools" else template_of(request, name)
    chat = ChatFormat(Tokenizer(byte_tokenizer(template)), use_template=True, thinking=False)
    assert bool(chat.own_syntax) == (name != "no tools")
    return chat


@given(arguments=st.dictionaries(st.text("ab", min_size=1), VALUES, max_size=3))
def test_a_call_that_the_template_spells_is_read_back(chat, arguments):
    call = ToolCall("add", json.dumps(arguments))
    assert list(chat.read(chat.spell(Message("assistant", calls=(call,))), TOOLS).attempts) == [call]


def test_a_template_that_spells_parameters_in_tags_is_read_in_that_syntax(request):
    tokenizer = Tokenizer(byte_tokenizer(template_of(request, "tagged parameters")))
    chat = ChatFormat(tokenizer, use_template=True, thinking=False)
    call = ToolCall("add", '{"a": 2, "b": 3}')
    spelt = chat.spell(Message("assistant", calls=(call,)))
    assert "<parameter=b>\n3\n</parameter>" in spelt
    assert list(chat.read(spelt, TOOLS).attempts) == [call]


def test_parameters_in_tags_take_their_types_from_the_schema():
    text = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=c>\n3\n</parameter>\n</function>\n"
    turn = calls.tagged_parameters(f"Sure.\n{text}</tool_call>", [get_json_schema(add)])
    assert turn == ("Sure.", [ToolCall("add", '{"a": 2, "c": "3"}')])


def test_a_call_inside_a_thought_is_not_made():
    chat = ChatFormat(Tokenizer(byte_tokenizer()), use_template=True, thinking=True)
    assert not chat.read(f"<think>{CALL}</think>No need.", TOOLS).attempts
    assert not chat.read(f"<think>{CALL}", TOOLS).attempts
    assert len(chat.read(f"<think>{CALL}</think>{CALL}", TOOLS).attempts) == 1


def find(city: str, district: str | None = None, limit: int = 5, exact: bool = False) -> str:
    """Finds places.

    Args:
        city: Where.
        district: Where in it.
        limit: How many.
        exact: Whether the name must match.
    """
    return repr((city, district, limit, exact))


def note(text: str) -> str:
    """Notes a text.

    Args:
        text: Any.
    """
    return text


OPENING = "<think>\n"
TEMPLATES = {
    "Qwen3": OWN["thinks"],
    "Qwen3.5": with_tools("tagged parameters", LAST_THOUGHT, OPENING),
    "Llama 3.2": OWN["bare JSON"],
}
ERROR = "error"
RESULTS = {
    "thought_never_closed_answer": [],
    "thought_never_closed_call": [],
    "numbers_as_strings": ["5"],
    "false_as_a_string": ["('Oslo', None, 5, False)"],
    "integer_with_leading_zeros": ["15"],
    "none_for_optional_text": ["('Oslo', None, 5, False)"],
    "empty_integer": [ERROR],
    "parameter_not_closed": [ERROR],
    "last_parameter_not_closed": [ERROR],
    "two_functions_in_one_block": ["3", "30"],
    "closing_tag_in_a_value": ["a </parameter> b"],
    "call_tag_in_a_json_string": ["it ends with </tool_call> here"],
    "think_tag_in_a_json_string": ["s.split('</think>')"],
    "json_answer_is_no_call": [],
    "calls_with_semicolons": ["5", "7"],
}


@functools.cache
def chat_of(model):
    return ChatFormat(Tokenizer(byte_tokenizer(TEMPLATES[model])), use_template=True, thinking=True)


@pytest.fixture(scope="module")
def toolkit():
    with toolkit_with(tools=[add, find, note]) as toolkit:
        yield toolkit


@pytest.mark.parametrize("case", read_rows(ROOT / "tests/cases/turns.jsonl"), ids=lambda case: case["kind"])
def test_a_turn_makes_the_calls_that_it_means(toolkit, case):
    turn = chat_of(case["template"]).read(case["turn"], toolkit.schemas)
    with closing(World(toolkit)) as world:
        reaction = served(world.react(turn))
    pairs = zip(reaction.messages, reaction.call_outcomes, strict=True)
    assert [x.content if outcome == "answered" else ERROR for x, outcome in pairs] == RESULTS[case["kind"]]


ODD_VALUES = [
    "{(0, 0): 1}",
    "0x" + "f" * 5000,
    "9" * 5000,
    "NaN",
    "1e999",
    "[" * 500 + "]" * 500,
    '"\\ud800"',
    "{1}",
    "1j",
]
PIECES = [
    *ODD_VALUES,
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<function=add>", "</function>", "<parameter=a>", "\n"),
    *(
        "</parameter>",
        '{"name": "add", "arguments": {"a": ',
        '{"name": ',
        "}",
        "}}",
        "1",
        '"',
        "[",
        "; ",
        "hintrl0mark",
    ),
]
CALL_FORMS = [
    '<tool_call>{"name": "add", "arguments": {"a": %s}}</tool_call>',
    '<tool_call>{"name": %s}</tool_call>',
    '{"name": "add", "parameters": {"a": %s}}',
    "<tool_call><function=add><parameter=a>%s</parameter></function></tool_call>",
]


def assert_harmless(model, text):
    """Whatever is read can be stored as strict JSON, shown, and answered."""
    chat = chat_of(model)
    turn = chat.read(text, TOOLS)
    episode = Episode(messages=(turn.message,))
    stored = json.dumps(episode.as_dict(), allow_nan=False, ensure_ascii=False).encode()
    assert Episode.from_dict(json.loads(stored)).as_text() == episode.as_text()
    assert not is_too_deep(json.loads(stored))
    for call in turn.message.calls:
        assert chat.joint(0, [Message("tool", "5", name=call.name)]) == chat.joint(0, [Message("tool", "5")])
    return turn


@pytest.mark.parametrize("model", TEMPLATES)
def test_a_value_that_json_cannot_hold_does_no_harm(model):
    for form, value in itertools.product(CALL_FORMS, ODD_VALUES):
        assert_harmless(model, ("</think>" if model == "Qwen3.5" else "") + form % value)


@settings(max_examples=300)
@given(st.sampled_from(list(TEMPLATES)), st.sampled_from(["%s", *CALL_FORMS]), st.lists(st.sampled_from(PIECES)))
def test_no_text_that_a_model_writes_does_harm(model, form, pieces):
    assert_harmless(model, ("</think>" if model == "Qwen3.5" else "") + form % "".join(pieces))


def test_smollm3_gets_its_own_templates_list_of_tools():
    folder = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=["tok*", "*.jinja"])
    tokenizer = Tokenizer.load(Path(folder))
    chat = ChatFormat(tokenizer, use_template=True, thinking=False)
    call = ToolCall("add", '{"a": 2, "b": 3}')
    written = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
    assert chat.spell(Message("assistant", calls=(call,))) == written
    assert chat.read(written, TOOLS).attempts == [call]

    end = tokenizer.turn_end_id()
    ours = [*chat.prompt([Message("user", "Add.")], TOOLS), *tokenizer.encode_response(written), end]
    ours += chat.joint(end, [Message("tool", "5", name="add")])
    turns = [{"role": role, "content": x} for role, x in [("user", "Add."), ("assistant", written), ("tool", "5")]]
    options = {"add_generation_prompt": True, "enable_thinking": False, "tokenize": False}
    theirs = tokenizer.inner.apply_chat_template(turns, tools=[add], **options)
    assert ours == tokenizer.encode(re.sub("Today Date: .*", "Today Date: 26 July 2024", theirs))
