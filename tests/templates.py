"""Small chat templates of our own, one for each syntax that hintrl reads, and the real ones where they are at hand."""

import json

TOOLS = "{% if tools %}<|im_start|>system\nYou may call: {{ tools | tojson }}<|im_end|>\n{% endif %}"
RESULT = "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response><|im_end|>\n"
CALLS = {
    "tagged JSON": "<tool_call>\n{{ {'name': call.name, 'arguments': call.arguments} | tojson }}\n</tool_call>",
    "tagged parameters": (
        "<tool_call>\n<function={{ call.name }}>\n{% for name, value in call.arguments.items() %}"
        "<parameter={{ name }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>"
    ),
    "bare JSON": "{{ {'name': call.name, 'parameters': call.arguments} | tojson }}",
}
# Only the last turn keeps its thought, and the model opens the block by itself.
LAST_THOUGHT = (
    "{% set parts = m.content.rpartition('</think>') %}"
    "{% set thought = m.reasoning_content or parts[0].replace('<think>', '') %}"
    "{{ '<think>\n' + thought | trim + '\n</think>\n\n' if loop.last }}{{ parts[2] | trim }}"
)
NO_THOUGHT = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
HEADERS = (  # it writes its own BOS
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
    "<|eot_id|>{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}"
)


def with_tools(syntax, reply="{{ m.content }}", opening=""):
    return (
        TOOLS
        + "{% for m in messages %}{% if m.role == 'tool' %}"
        + RESULT
        + "{% else %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        + reply
        + "{% else %}{{ m.content }}{% endif %}{% for call in (m.tool_calls or []) | map(attribute='function') %}"
        + CALLS[syntax]
        + "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% endif %}"
    )


OWN = {
    **{syntax: with_tools(syntax) for syntax in CALLS},
    "thinks": with_tools("tagged JSON", LAST_THOUGHT, NO_THOUGHT),
    "headers": HEADERS,
}


def template_of(request, name):
    """One of ours, or that model's own, without which the test is skipped."""
    if name in OWN:
        return OWN[name]
    folder = request.getfixturevalue("shared_data") / "model_configs" / name
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
