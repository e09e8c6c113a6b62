"""Calls are read as chat templates spell them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from hintrl.messages import Episode, Message, ToolCall
from hintrl.text import calls
from hintrl.text.chat import ChatFormat
from hintrl.text.tokenizer import Tokenizer
from tests.models import byte_tokenizer
from tests.rollouts.tasks import CALL, CHATML, add
from tests.templates import template_of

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


@given(
    st.lists(st.sampled_from(["<tool_call>", "</tool_call>", "{", "}", '"name"', ":", '"add"', "<function=a>", "["]))
)
def test_no_text_makes_a_reader_fail(pieces):
    for syntax in calls.SYNTAXES:
        turn = syntax("".join(pieces), [get_json_schema(add)])
        episode = Episode(messages=(turn.message,))
        assert Episode.from_dict(json.loads(json.dumps(episode.as_dict()))) == episode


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
