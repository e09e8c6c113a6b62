"""hintrl on the workload: ours.py MODEL steps|ragged|hints|tenfold|peak REPEATS"""

import statistics
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import workload as w

import hintrl
from hintrl.commands.assembly import assemble
from hintrl.records import Problem, Prompt
from hintrl.sampling.sampler import Completion, Job, Sampler
from hintrl.tally import Tally

KEYS = {
    "prompt.chat_template": False,
    "prompt.instruction": "",
    "prompt.max_tokens": w.PROMPT_TOKENS,
    "rollout.max_new_tokens": w.NEW_TOKENS,
    "optim.learning_rate": w.LEARNING_RATE,
    "optim.updates_per_batch": 1,
}
QUIET = {"data.eval_limit": 1, "eval.every_steps": 0, "eval.max_new_tokens": 1, "checkpoint.every_minutes": 0}
clock, tries, problems = w.Clock(0), Counter[tuple[int, int]](), w.PROMPTS


def rows() -> list[dict[str, Any]]:
    return [
        {"question": w.prompt(n), "answer": "x", "n": n, "hint": "Think.", "solution": "y"} for n in range(problems)
    ]


def reward(completions: list[str], n: list[int]) -> list[float]:
    return w.rewards(clock.kind, n[0])[: len(completions)]


def first_try_collapses(completions: list[str], n: list[int]) -> list[float]:
    """For one problem in four. Any second try is mixed."""
    tries[clock.done, n[0]] += len(completions) > 1
    return [float(row % 2 and (n[0] % 4 > 0 or tries[clock.done, n[0]] > 1)) for row in range(len(completions))]


def any_levels(reply: str) -> list[str]:
    return ["Look.", "Think.", "Add."]


def train(model: str, method: str, new_clock: w.Clock, keys: dict[str, Any]) -> None:
    global clock
    clock = new_clock

    def tick(row: dict[str, float]) -> None:
        if row["step"]:
            memory = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30
            phases = {"sample": row["time/sample"], "update": row["time/update"], "tokens": row["tokens/sampled"]}
            clock.tick(seconds=row["time/step"], device_gib=memory, **phases)

    data = {"data.train": "__main__:rows", "data.eval": "__main__:rows", "rollout.problems_per_step": problems}
    keys = {
        **KEYS,
        **QUIET,
        **data,
        "model.path": model,
        "steps": len(clock.kinds),
        "reward.function": "__main__:reward",
        **keys,
    }
    with tempfile.TemporaryDirectory() as workdir:
        hintrl.train(f"cpu:{method}", workdir, keys, on_step=tick)


def steps(model: str, repeats: int) -> None:
    train(model, "grpo", w.Clock(repeats), {})


def tenfold(model: str, repeats: int) -> None:
    """Its programs are in the compilation cache by now, so it needs no step to warm up."""
    global problems
    problems = 10 * w.PROMPTS
    train(model, "grpo", w.Clock(repeats, ("tenfold",), warm_up=False), {})


def hints(model: str, repeats: int) -> None:
    Completion.finished = True  # type: ignore[method-assign, assignment]  # else no row at the cap could be correct
    keys = {"prompt.max_tokens": 128, "reward.function": "__main__:first_try_collapses"}
    for method in ("grpo", "hint", "sage"):
        tries.clear()
        own = {"method.parser": "__main__:any_levels"} if method == "sage" else {}
        train(model, method, w.Clock(repeats, (method,)), {**keys, **own})


class ScriptedLengths(Sampler):
    """Each row ends at its scripted length, which plays no part in how it is scheduled."""

    def _seat_rows(self, run: Any, free_slots: deque[int]) -> None:
        first, before = run.job.seed * w.GROUP + len(run.completions), set(run.slots)
        super()._seat_rows(run, free_slots)
        for row, slot in enumerate((slot for slot in run.slots if slot not in before), first):
            self._rows.limit_S[slot] = LENGTHS[row]


LENGTHS = w.ragged_lengths()


def ragged(model: str, repeats: int) -> None:
    parts = assemble(hintrl.load_config("cpu", {**KEYS, "model.path": model, "rollout.max_new_tokens": w.RAGGED_CAP}))
    plain = parts.sampler()
    sampler = ScriptedLengths(plain.model, plain.settings)
    sampler.use(parts.source.load_params(parts.layout))
    prompts = [parts.prompter.tokens(Prompt(Problem("", w.prompt(n), ""))) for n in range(w.RAGGED_PROMPTS)]
    assert {len(prompt) for prompt in prompts} == {w.PROMPT_TOKENS}
    for kind in ("warm-up", *["ragged"] * repeats):
        started, sampler.tally = time.perf_counter(), Tally()
        groups = sampler.generate(Job(prompt, w.GROUP, w.RAGGED_CAP, 1.0, n) for n, prompt in enumerate(prompts))
        assert [len(row.tokens) for group in groups for row in group] == LENGTHS
        w.report(kind, seconds=time.perf_counter() - started, live=sampler.tally.values()["sampler/live_share"])


def peak(model: str, repeats: int) -> None:
    """XLA's best float32 matrix product on this device."""
    rates = []
    for size in (1024, 2048, 4096):
        x, product = jnp.ones((size, size)), jax.jit(jnp.matmul)
        times = []
        for _ in range(6):
            started = time.perf_counter()
            product(x, x).block_until_ready()
            times.append(time.perf_counter() - started)
        rates.append(2 * size**3 / statistics.median(times[1:]))
    w.report("peak", flops=max(rates) * jax.device_count())


if __name__ == "__main__":
    tasks: dict[str, Callable[[str, int], None]] = {
        task.__name__: task for task in (steps, tenfold, hints, ragged, peak)
    }
    tasks[sys.argv[2]](sys.argv[1], int(sys.argv[3]))
