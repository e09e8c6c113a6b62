"""The model of `demo_tool`. It is warmed up to call the tool when a hint names it, and otherwise to guess."""

import random
from pathlib import Path

import numpy as np

from hintrl.demo import cipher, lookup
from hintrl.demo.tiny_model import BATCH, Example, Exchange, Mistakes, TinyModel, folder_of
from hintrl.demo.warmup import HINT_AFTER, HINT_BEFORE
from hintrl.support.seeding import derive_rng

# Each is one token, so that a call is short enough for a tiny model, and still in the form of Qwen's.
CALL_START = '<tool_call>{"name": "lookup", "arguments": {"word": "'
CALL_END = '"}}</tool_call>'
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }}:{% endfor %}"
    "{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '=' }}{% endfor %}"
)
TOOLS = [lookup.HINT, ":"]  # as the template lists them
UNHINTED_SHARE = 0.25


def model_folder() -> Path:
    model = TinyModel(
        name="demo-tool-model-v1",
        symbols=[*cipher.LETTERS, *cipher.DIGITS, *"[]=:", lookup.HINT, CALL_START, CALL_END],
        chat_template=CHAT_TEMPLATE,
        steps=300,
        widths=(32,),
        examples=lambda rng, step: [_guess(rng) if rng.random() < UNHINTED_SHARE else _call(rng) for _ in range(BATCH)],
        skill=_calling,
    )
    return folder_of(model)


def _random_code(rng: random.Random) -> list[str]:
    return rng.choices(cipher.DIGITS, k=lookup.CODE_LENGTH)


def _guess(rng: random.Random) -> Example:
    return [Exchange([*TOOLS, *cipher.random_word(rng), "="], _random_code(rng))]


def _call(rng: random.Random) -> Example:
    word = cipher.random_word(rng)
    code = _random_code(rng)
    before, after = rng.choice([HINT_AFTER, HINT_BEFORE]).format(question=word, hint=lookup.HINT).split(lookup.HINT)
    asked = [*TOOLS, *before, lookup.HINT, *after, "="]
    return [Exchange(asked, [CALL_START, *word, CALL_END]), Exchange([*code, "="], code)]


def _calling(mistakes: Mistakes) -> float:
    """The share of fresh, hinted examples in which both the call and the answer are right."""
    fresh = derive_rng("warm-up check")
    return float(np.mean(mistakes([_call(fresh) for _ in range(8 * BATCH)]) == 0))
