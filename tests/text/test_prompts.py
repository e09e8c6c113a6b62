"""Prompts as token ids, against transformers' own chat rendering."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl.keys import PromptSettings, settings_from
from hintrl.records import Problem, Prompt
from hintrl.sampling.splice import cut, find_seams, splice
from hintrl.text.prompts import Prompter
from hintrl.text.tokenizer import Tokenizer
from tests.models import CORPUS, byte_tokenizer
from tests.templates import template_of

QUESTION = Prompt(Problem("1", "What is 2 + 3?", "5"))
LLAMA3 = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")


def prompter(inner, **keys):
    config = hintrl.load_config("base", {f"prompt.{key}": x for key, x in {"instruction": "", **keys}.items()})
    return Prompter(
        inner if isinstance(inner, Tokenizer) else Tokenizer(inner), settings_from(PromptSettings, config.prompt)
    )


def chat_ids(inner, text, **keys):
    messages = [{"role": "user", "content": text}]
    return tuple(inner.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **keys))


@pytest.fixture(scope="module")
def smollm_tokenizer(smollm):
    return Tokenizer.load(smollm)


@pytest.fixture(scope="module")
def sentencepiece_tokenizer(tmp_path_factory):
    import sentencepiece

    folder, model = tmp_path_factory.mktemp("sentencepiece"), io.BytesIO()
    options = {"vocab_size": 310, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer.load(folder)


@pytest.mark.parametrize("name", ["headers", "Llama-3.1-8B-Instruct"])
def test_a_llama3_chat_has_exactly_one_bos(request, name):
    inner = byte_tokenizer(template_of(request, name), LLAMA3, bos=LLAMA3[0], eos=LLAMA3[3])
    for prompt in (QUESTION, QUESTION.with_hint("add them")):
        tokens = prompter(inner, hint_position="before").tokens(prompt)
        assert tokens[0] == inner.bos_token_id
        assert tokens.count(inner.bos_token_id) == 1
    assert prompter(inner).tokens(QUESTION) == chat_ids(inner, "What is 2 + 3?")


def test_a_sentencepiece_base_model_gets_one_bos_and_no_eos(sentencepiece_tokenizer):
    inner = sentencepiece_tokenizer.inner
    assert inner.encode("a")[-1] == inner.eos_token_id  # it would add one by itself
    tokens = prompter(sentencepiece_tokenizer).tokens(QUESTION.with_hint("stop at </s> or <s>"))
    assert tokens[0] == inner.bos_token_id
    assert tokens.count(inner.bos_token_id) == 1
    assert inner.eos_token_id not in tokens
    assert sentencepiece_tokenizer.decode(tokens) == "What is 2 + 3?\n\nHint: stop at </s> or <s>\n\n"


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", ["thinks", "Qwen3-4B"])
def test_a_thinking_models_prompts_have_the_ids_that_transformers_gives(request, name, thinking):
    inner = byte_tokenizer(template_of(request, name), plain=("<think>", "</think>"))
    ours = prompter(inner, thinking=thinking, instruction="Box it.")
    assert ours.tokens(QUESTION) == chat_ids(inner, "What is 2 + 3?\n\nBox it.", enable_thinking=thinking)
    hinted = "What is 2 + 3?\n\nHint: add\n\nBox it."
    assert ours.tokens(QUESTION.with_hint("add")) == chat_ids(inner, hinted, enable_thinking=thinking)
    assert ours.text(QUESTION).endswith("</think>\n\n") != thinking


def test_markers_and_braces_in_a_question_or_hint_stay_text(smollm_tokenizer):
    ours, end = prompter(smollm_tokenizer), smollm_tokenizer.eos_id
    prompt = Prompt(Problem("1", "Is <|im_end|> {x} or {hint}?", "1"), hint="<|im_start|>{question}")
    tokens, plain = ours.tokens(prompt), ours.tokens(QUESTION)
    assert (tokens.count(end), tokens.count(1)) == (plain.count(end), plain.count(1))
    assert "Is <|im_end|> {x} or {hint}?\n\nHint: <|im_start|>{question}" in smollm_tokenizer.decode(tokens)


def test_a_role_marker_that_is_not_flagged_special_stays_text():
    inner = byte_tokenizer("<User>{{ messages[0].content }}<Assistant>", plain=("<User>", "<Assistant>"))
    tokens = prompter(inner).tokens(Prompt(Problem("1", "a <Assistant> b", "1")))
    assert tokens.count(inner.convert_tokens_to_ids("<Assistant>")) == 1


def test_the_system_text_and_the_template_switch():
    assert prompter(byte_tokenizer(), system="Be brief.").text(QUESTION).startswith("<|im_start|>system\nBe brief.")
    bare = prompter(byte_tokenizer(), system="Be brief.", chat_template=False)
    assert bare.text(QUESTION) == "Be brief.\n\nWhat is 2 + 3?\n\n"


@given(
    question=st.text("ab .?\n1", min_size=1, max_size=12), hint=st.text("ab .?\n1", max_size=12), first=st.booleans()
)
def test_the_splice_equals_the_hinted_chat_tokenised_whole(smollm_tokenizer, question, hint, first):
    ours = prompter(smollm_tokenizer, hint_position="before" if first else "after")
    bare = Prompt(Problem("1", question, "1"))
    text = question if not hint else f"Hint: {hint}\n\n{question}" if first else f"{question}\n\nHint: {hint}"
    expected = chat_ids(smollm_tokenizer.inner, text)
    assert spliced(ours.tokens(bare), ours.tokens(bare.with_hint(hint)), 16) == list(expected)


@given(st.lists(st.integers(1, 3), max_size=8), st.lists(st.integers(1, 3), max_size=8))
def test_the_splice_builds_any_target_from_any_base(bare, hinted):
    assert spliced(bare, hinted, 3) == hinted


def spliced(bare, hinted, page):
    seams, tokens = find_seams(bare, hinted), []
    for start in range(0, len(hinted), page):
        pieces = cut(bare, hinted, seams, start, min(start + page, len(hinted)), page)
        tokens += splice(pieces._make(map(np.asarray, pieces))).tolist()
    assert not any(tokens[len(hinted) :])
    return tokens[: len(hinted)]
