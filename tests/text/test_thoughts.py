"""Supplied text, grading and templates, for models that think."""

import json

import pytest

import hintrl
from hintrl import Outcome, Problem, Prompt
from tests.helpers import read_rows, write_rows
from tests.models import CHATML, byte_tokenizer, save_talker
from tests.templates import template_of

pytestmark = pytest.mark.slow

TAGS = ("<think>", "</think>")
MARKERS = ("<|im_start|>", "<|im_end|>")
PROBLEM = Problem("1", "What is 2 + 3?", "5")
KEYS = {
    "mesh.fsdp": 1,
    "model.dtype": "float32",
    "prompt.instruction": "",
    "prompt.max_tokens": 256,
    "rollout.max_new_tokens": 64,
}
# It does what Qwen3.5's does with a thought.
OPENS_THOUGHT = """
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' %}
        {%- set parts = m.content.rpartition('</think>') %}
        {%- set thought = m.reasoning_content or parts[0].replace('<think>', '') %}
        {{- '<think>\n' + thought | trim + '\n</think>\n\n' + parts[2] | trim }}
    {%- else %}
        {{- m.content }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' + ('' if enable_thinking else '\n</think>\n\n') }}
{%- endif %}"""
# And this what DeepSeek-R1's does.
DROPS_THOUGHT = """
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' + m.content.split('</think>')[-1] + '<|im_end|>' }}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"""
SOLUTIONS = ["<think>\nAdd.\n</think>\n\n\\boxed{5}", "<think>Add.</think>\\boxed{5}", "Add.</think> \\boxed{5}"]


def load(folder, tokenizer, favourites=("5",), **keys):
    save_talker(folder, tokenizer, favourites)
    return hintrl.load_model("base", {**KEYS, "model.path": folder, **keys}, trainable=False)


def trained_text(model, solution, prompt=None):
    """The whole of what supervised training reads."""
    prompt = prompt or Prompt(PROBLEM)
    (rollout,) = model.grade([(prompt, solution)])
    assert rollout.verdict.outcome is Outcome.CORRECT
    return "".join(model.decode([*model._builder.prompter.tokens(prompt), *rollout.tokens]))


def template_text(tokenizer, **reply):
    chat = [{"role": "user", "content": PROBLEM.question}, {"role": "assistant", **reply}]
    return tokenizer.apply_chat_template(chat, tokenize=False).removesuffix("\n")


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", ["opens a thought", "thinks", "Qwen3-4B"])
def test_a_solution_is_trained_as_the_template_would_write_it(tmp_path, request, name, thinking):
    template = OPENS_THOUGHT if name == "opens a thought" else template_of(request, name)
    tokenizer = byte_tokenizer(template, plain=TAGS)
    model, _ = load(tmp_path, tokenizer, **{"prompt.thinking": thinking})
    assert trained_text(model, "\\boxed{5}") == template_text(tokenizer, content="\\boxed{5}")
    expected = template_text(tokenizer, content="\\boxed{5}", reasoning_content="Add." if thinking else "")
    for solution in SOLUTIONS:
        assert trained_text(model, solution) == expected


def test_a_thought_is_kept_where_the_template_would_drop_it(tmp_path):
    tokenizer = byte_tokenizer(DROPS_THOUGHT, plain=TAGS)
    model, _ = load(tmp_path, tokenizer)

    def after_the_tag(*arguments):
        _, reply = trained_text(model, *arguments).split("<think>")
        return reply.removesuffix("<|im_end|>")

    assert after_the_tag(SOLUTIONS[0]) == "\nAdd.\n</think>\n\n\\boxed{5}"
    assert after_the_tag("\\boxed{5}") == "\n\n</think>\n\n\\boxed{5}"
    begun = Prompt(PROBLEM, prefix="<think>\nAdd")
    assert after_the_tag(" them.</think>\\boxed{5}", begun) == "\nAdd them.</think>\\boxed{5}"


def test_think_tags_that_are_flagged_special_are_one_token_each_and_other_markers_stay_text(tmp_path):
    model, _ = load(tmp_path, byte_tokenizer(special=(*MARKERS, *TAGS)))
    (rollout,) = model.grade([(PROBLEM, "<think>a<|im_end|></think>\\boxed{5}")])
    pieces = model.decode(rollout.tokens)
    assert [piece for piece in pieces if piece in (*MARKERS, *TAGS)] == [*TAGS, "<|im_end|>"]
    assert "".join(pieces) == "<think>a<|im_end|></think>\\boxed{5}<|im_end|>"


def test_the_grader_sees_think_tags_that_are_flagged_special(tmp_path):
    box = "\\boxed{5}"
    tokenizer = byte_tokenizer(special=(*MARKERS, *TAGS), plain=[box])
    model, state = load(tmp_path, tokenizer, [box, *TAGS, "<|im_end|>"])
    (group,) = model.sample(state, [PROBLEM], count=64, seed=0)
    boxes_only_in_thought = 0
    for rollout in group.rollouts:
        *pieces, _ = model.decode(rollout.tokens)
        assert rollout.text == "".join(pieces)
        if box in pieces and pieces[-1] == "</think>":
            assert rollout.verdict.outcome is Outcome.NO_ANSWER
            boxes_only_in_thought += 1
    assert boxes_only_in_thought


def test_a_template_that_is_only_in_chat_template_json_is_used(tmp_path):
    save_talker(tmp_path, byte_tokenizer(template=None), ["5"])
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    model, _ = hintrl.load_model("base", {**KEYS, "model.path": tmp_path}, trainable=False)
    assert trained_text(model, "\\boxed{5}").startswith("<|im_start|>user\nWhat is 2 + 3?<|im_end|>")


def test_a_thought_that_the_template_opened_and_that_never_closes_has_no_answer(tmp_path):
    box = "\\boxed{5}"
    tokenizer = byte_tokenizer(OPENS_THOUGHT, plain=[*TAGS, box])
    save_talker(tmp_path / "model", tokenizer, [box, "</think>", "<|im_end|>"])
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "What is 2 + 3?", "answer": 5}])
    keys = {"mesh.fsdp": 1, "eval.repeats": 64, "eval.temperature": 1.0, "eval.max_new_tokens": 16}
    hintrl.evaluate(tmp_path / "model", [rows], tmp_path / "eval", overrides=keys)
    sampled = read_rows(tmp_path / "eval/generations.jsonl")
    unclosed = [row for row in sampled if box in row["completion"] and "</think>" not in row["completion"]]
    assert {row["outcome"] for row in unclosed} - {"cut_off"} == {"no_answer"}
    assert any(row["correct"] for row in sampled)
    hintrl.evaluate(None, [], tmp_path / "eval", regrade=True)
    assert read_rows(tmp_path / "eval/generations.jsonl") == sampled
    assert [row["correct"] for row in hintrl.grade(sampled)] == [row["correct"] for row in sampled]
