"""Teachers that think, against a server that answers as vLLM does for a template that opens `<think>`."""

import json

import pytest

import hintrl
from tests.helpers import read_rows, write_rows
from tests.models import byte_tokenizer, save_talker
from tests.servers import serve
from tests.text.test_thoughts import OPENS_THOUGHT, TAGS

HINT = "Add sevens."
PROMPT_TOKENS = 50


def like_vllm(thought_tokens, parser_field="", context=100_000, greeting_tokens=20):
    """A word is a token. Without a reasoning parser, the thought is part of the content, and bears no opening tag."""

    def answer(request):
        limit = request.get("max_tokens") or request.get("max_completion_tokens") or context - PROMPT_TOKENS
        if PROMPT_TOKENS + limit > context:
            cause = f"'max_tokens' or 'max_completion_tokens' is too large. The maximum context length is {context}."
            return 400, json.dumps({"error": {"message": cause}})
        is_about_a_problem = "times 7" in request["messages"][0]["content"]
        words = ["Hm."] * (thought_tokens if is_about_a_problem else greeting_tokens) + ["</think>", *HINT.split()]
        message = {"content": " ".join(words[:limit])}
        if parser_field:
            thought, _, spoken = message["content"].partition("</think>")
            message = {parser_field: thought, "content": spoken or None}
        choice = {"message": message, "finish_reason": "length" if len(words) > limit else "stop"}
        return 200, json.dumps({"choices": [choice], "usage": {"completion_tokens": len(words[:limit])}})

    return answer


def write_hint(tmp_path, teacher, **keys):
    """The hint, or None, and the counts."""
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "What is 2 times 7?", "answer": 14}])
    keys = {f"teacher.{key}": value for key, value in keys.items()}
    written = hintrl.write_hints(rows, tmp_path / "out.jsonl", teacher, overrides=keys)
    return read_rows(written.out)[0].get("abstract_hint"), written.counts


@pytest.mark.parametrize("greeting_tokens", [20, 3000])
def test_a_thought_that_is_cut_off_is_a_failed_call_and_not_the_hint(tmp_path, greeting_tokens):
    with serve(check=like_vllm(50_000, greeting_tokens=greeting_tokens)) as server:
        hint, counts = write_hint(tmp_path, server.url)
    assert hint is None
    assert counts["teacher/failures"] == counts["teacher/calls"] > 0


@pytest.mark.parametrize("context", [100_000, 16_384])
@pytest.mark.parametrize("parser_field", ["", "reasoning_content", "reasoning"])
def test_a_long_thought_gives_its_hint(tmp_path, parser_field, context):
    with serve(check=like_vllm(5000, parser_field, context)) as server:
        hint, counts = write_hint(tmp_path, server.url)
    assert hint == HINT
    assert not counts["teacher/failures"]
    assert not counts["teacher/retries"]


@pytest.mark.parametrize("allowance, expected", [(3000, None), (6000, HINT)])
def test_the_allowance_for_thinking_is_a_key(tmp_path, allowance, expected):
    with serve(check=like_vllm(5000, "reasoning")) as server:
        assert write_hint(tmp_path, server.url, thinking_tokens=allowance, max_tokens=100)[0] == expected
    assert server.requests[-1]["max_tokens"] == allowance + 100


def test_a_teacher_that_does_not_think_gets_no_allowance(tmp_path):
    with serve() as server:
        write_hint(tmp_path, server.url, max_tokens=100)
    assert server.requests[-1]["max_tokens"] == 100


@pytest.mark.slow
def test_a_local_teachers_thought_that_is_cut_off_is_not_the_hint(tmp_path):
    tokenizer = byte_tokenizer(OPENS_THOUGHT, plain=(*TAGS, "Hm. "))
    teacher = save_talker(tmp_path / "model", tokenizer, ["Hm. "], max_position_embeddings=2048)
    hint, counts = write_hint(tmp_path, str(teacher), thinking=True, max_tokens=8)
    assert hint is None
    assert counts["teacher/failures"] > 0
