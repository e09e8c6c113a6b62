"""One decoder for Llama, Qwen2 and Qwen3, and its Hugging Face files.

Array names end in their axes, here and in `sampling` and `rl`:

    L  layers             D  model width          F  MLP width            V  vocabulary
    K  key/value heads    Q  query heads per K    H  head width           B  any batch
    P  prompts            U  prompt (key) tokens  G  rollouts of a prompt T  response (query) tokens
    S  decode slots       C  tokens of a chunk    N  blocks of tokens     W  pairs of blocks computed at once
"""
