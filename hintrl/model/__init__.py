"""One decoder for all the `families`, and its Hugging Face files.

Array names end in their axes, here and in `sampling` and `rl`:

    L  layers             D  model width          F  MLP width            V  vocabulary
    K  key/value heads    Q  query heads per K    H  head width           B  shards, or any batch
    P  groups, or pages   G  rollouts of a group  T  (query) tokens       U  key tokens, of a block or a page
    S  decode slots       C  a chunk              M  pages of a row       N  blocks of tokens
    R  rows               W  pairs of blocks that are computed at once
"""
