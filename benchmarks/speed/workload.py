"""What every trainer is given, and how it reports. It imports nothing that a peer's environment lacks."""

import json
import math
import os
import random
import resource
import sys
import time

PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS, LEARNING_RATE = 4, 8, 100, 128, 1e-6
REAL_MEDIAN, REAL_CAP = 42, 256
_WORDS = "the cat sat on a mat and then ran to see what was in it for him".split()  # noqa: SIM905


def prompt(number: int) -> str:
    """99 words of one token each. With the blank line that follows, that is PROMPT_TOKENS."""
    return "So " + " ".join(random.Random(number).choices(_WORDS, k=PROMPT_TOKENS - 2))


def rewards(kind: str, group: int) -> list[float]:
    """Every group is mixed, but in a sparse step, where one in four is."""
    return [0.5 * (row % 2) if kind != "sparse" or group % 4 == 0 else 0.0 for row in range(GROUP)]


def real_lengths() -> list[int]:
    """One draw of the length model, group by group: a log-normal factor for the problem, and one for the rollout."""
    rng, lengths = random.Random(0), []
    for _ in range(PROMPTS):
        typical = REAL_MEDIAN * math.exp(rng.gauss(0, 0.45))
        lengths += [min(round(typical * math.exp(rng.gauss(0, 0.47))), REAL_CAP) for _ in range(GROUP)]
    return lengths


def lengths(kind: str) -> list[int]:
    return real_lengths() if kind == "real" else [NEW_TOKENS] * (PROMPTS * GROUP)


def by_group(lengths: list[int]) -> list[list[int]]:
    return [lengths[start : start + GROUP] for start in range(0, len(lengths), GROUP)]


def cap(kind: str) -> int:
    return REAL_CAP if kind == "real" else NEW_TOKENS


class Clock:
    """Reports each step of a run: one to warm up, and then `steps` of one kind."""

    def __init__(self, kind: str, steps: int) -> None:
        self.kind, self.labels = kind, ["warm-up"] + [kind] * steps
        self.done, self.started = 0, time.perf_counter()

    def tick(self, **figures: float) -> None:
        report(self.labels[self.done], **{"seconds": time.perf_counter() - self.started, **figures})
        self.done, self.started = self.done + 1, time.perf_counter()


def report(kind: str, **figures: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    since_launch = time.time() - float(os.environ.get("LAUNCHED_AT", "nan"))
    print("\nRESULT", json.dumps({"kind": kind, "host_gib": peak, "since_launch": since_launch, **figures}), flush=True)
