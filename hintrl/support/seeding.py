"""Randomness is derived from names, so there is no generator state to save and no order to depend on."""

import hashlib
import json
import random


def derive_seed(*names: float | str) -> int:
    """A 64-bit number fixed by `names`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(json.dumps(names).encode(), digest_size=8).digest())


def derive_rng(*names: int | str) -> random.Random:
    return random.Random(derive_seed(*names))
