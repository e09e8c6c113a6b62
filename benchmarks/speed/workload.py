"""What every trainer is given, and how it reports. It imports nothing that a peer's environment lacks."""

import json
import math
import random
import resource
import statistics
import sys
import time

PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS, LEARNING_RATE = 4, 8, 100, 128, 1e-6
RAGGED_PROMPTS, RAGGED_CAP = 16, 256
_WORDS = "the cat sat on a mat and then ran to see what was in it for him".split()  # noqa: SIM905


def prompt(number: int) -> str:
    """99 words of one token each. With the blank line that follows, that is PROMPT_TOKENS."""
    return "So " + " ".join(random.Random(number).choices(_WORDS, k=PROMPT_TOKENS - 2))


def rewards(kind: str, group: int) -> list[float]:
    """Dense: every group is mixed. Sparse: one in four is."""
    return [0.5 * (row % 2) if kind != "sparse" or group % 4 == 0 else 0.0 for row in range(GROUP)]


def ragged_lengths() -> list[int]:
    """Evenly spaced quantiles of a log-normal with median 32, shuffled. Three reach the cap."""
    count, normal = RAGGED_PROMPTS * GROUP, statistics.NormalDist(math.log(32), 1.05)
    lengths = [min(round(math.exp(normal.inv_cdf((n + 0.5) / count))), RAGGED_CAP) for n in range(count)]
    return random.Random(0).sample(lengths, count)


class Clock:
    """Reports each step of a run: one to warm up, then `steps` that are dense and sparse in turn."""

    def __init__(self, steps: int, kinds: tuple[str, ...] = ("dense", "sparse"), warm_up: bool = True) -> None:
        self.kinds = ["warm-up"] * warm_up + [kinds[step % len(kinds)] for step in range(steps)]
        self.done, self.started = 0, time.perf_counter()

    @property
    def kind(self) -> str:
        return self.kinds[min(self.done, len(self.kinds) - 1)]

    def tick(self, **figures: float) -> None:
        report(self.kind, **{"seconds": time.perf_counter() - self.started, **figures})
        self.done, self.started = self.done + 1, time.perf_counter()


def report(kind: str, **figures: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print("\nRESULT", json.dumps({"kind": kind, "host_gib": peak, **figures}), flush=True)
