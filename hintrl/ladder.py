"""Sizes are rounded up to a few fixed ones, because each new shape costs a compilation."""

MAX_RUNGS = 4
SHORTEST_LENGTH = 64


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def doubled(size: int, needed: int) -> int:
    """`size`, doubled until it is at least `needed`."""
    return size * next_power_of_two(-(-needed // size))


def rungs(largest: int, smallest: int, multiple: int = 1) -> list[int]:
    """`largest` and its halves down to `smallest`, in rising order."""
    halves = (-(-largest // 2**i) for i in range(MAX_RUNGS))
    return sorted({round_up(size, multiple) for size in halves if size >= min(smallest, largest)})


def length_rung(length: int, limit: int) -> int:
    """The padded length for `length` tokens, where `limit` is the most that are expected."""
    return next(rung for rung in rungs(doubled(limit, length), SHORTEST_LENGTH) if rung >= length)
