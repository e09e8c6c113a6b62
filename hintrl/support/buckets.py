"""Bucketed shapes: sizes are rounded up to a few fixed ones, because each new shape costs a compilation."""

from typing import Any


def ceil_div(size: Any, each: int) -> Any:
    """How many parts of `each` it takes to hold `size`, which is a whole number or an array of them."""
    return -(-size // each)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def doubled(size: int, needed: int) -> int:
    """`size`, doubled until it is at least `needed`."""
    return size * next_power_of_two(ceil_div(needed, size))


def halvings(largest: int, smallest: int, most: int) -> list[int]:
    """`largest` and its halves down to `smallest`, in rising order: `most` sizes or fewer."""
    halves = (ceil_div(largest, 2**i) for i in range(most))
    return sorted({size for size in halves if size >= min(smallest, largest)})
