"""The wait that a teacher of 2 s a call adds to a step of `demo:mentor`, with 1 and with 16 of 16 groups collapsed."""

import statistics
import tempfile
import time

import hintrl
from hintrl.demo import cipher, cipher_teacher

ROWS = cipher.train_rows()[:16]


def slow_teacher(message: str, seed: int) -> str:
    time.sleep(2)
    return cipher_teacher.teacher(message, seed)


def rows() -> list[dict]:
    return ROWS


def one_fails(completions: list[str], question: list[str]) -> list[bool]:
    return [word != ROWS[0]["question"] for word in question]


def all_fail(completions: list[str]) -> list[bool]:
    return [False] * len(completions)


def seconds(reward: str, teacher: str) -> float:
    keys = {"steps": 4, "rollout.problems_per_step": 16, "data.train": "__main__:rows", "teacher.model": teacher}
    with tempfile.TemporaryDirectory() as workdir:
        run = hintrl.train("demo:mentor", workdir, {**keys, "reward.function": f"__main__:{reward}"})
    return statistics.median(row["time/step"] for row in run.metrics[2:])


def main() -> None:
    one, all_ = (
        seconds(reward, "__main__:slow_teacher") - seconds(reward, "hintrl.demo.cipher_teacher:teacher")
        for reward in ("one_fails", "all_fail")
    )
    print(f"1 collapsed group adds {one:.2f} s, and 16 add {all_:.2f} s: {all_ / one:.2f} times.")


if __name__ == "__main__":
    main()
