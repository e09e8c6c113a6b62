"""Tools, environments and models for the tests of episodes."""

import hintrl
from tests.models import byte_tokenizer, save_talker

CHATML = (  # it knows nothing of tools
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
END = "<|im_end|>"
CALL = '<tool_call>\n{"arguments":{"b":3,  "a":2}, "name":"add"}\n</tool_call>'  # no template would spell it so
BROKEN_CALL = "<tool_call>add(2, 3)</tool_call>"
TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
PROBLEM = hintrl.Problem("1", "What is 2 + 3?", "5", hints=("add them",))
KEYS = {
    "mesh.fsdp": 1,
    "model.dtype": "float32",
    "model.remat": False,
    "prompt.instruction": "",
    "prompt.max_tokens": 1024,
    "rollout.max_new_tokens": 512,
    "rollout.problems_per_step": 2,
    "rollout.slots": 8,
    "optim.buffer_tokens": 1536,
    "optim.updates_per_batch": 1,
}


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def talker(folder, favourites=(CALL, "5", END), template=CHATML, **config):
    tokenizer = byte_tokenizer(template, plain=(*TAGS, CALL, BROKEN_CALL))
    return save_talker(folder, tokenizer, favourites, max_position_embeddings=2048, **config)


def load(folder, trainable=False, **keys):
    """`keys` have two underscores for a dot."""
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return hintrl.load_model("base", {**KEYS, "model.path": str(folder), **keys}, trainable=trainable)
