"""hintrl on the workload: ours.py MODEL real|dense|sparse|hints|raggedness|caps|decode|peak STEPS DTYPE"""

import math
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import workload as w

import hintrl
from hintrl.builder import builder_for
from hintrl.model.spec import name_in_layer
from hintrl.records import Group, Outcome, Problem, Prompt, Response, Rollout, Verdict
from hintrl.rollouts import actor
from hintrl.sampling.engine import Engine
from hintrl.sampling.jobs import Job
from hintrl.sampling.sampler import Sampler
from hintrl.support.tally import Tally
from hintrl.training.optimizer import initial_state
from hintrl.training.state import TrainState
from hintrl.training.update import update

KEYS = {
    "prompt.chat_template": False,
    "prompt.instruction": "",
    "prompt.max_tokens": w.PROMPT_TOKENS,
    "optim.learning_rate": w.LEARNING_RATE,
    "optim.updates_per_batch": 1,
}
DECODED_TOKENS = 32
RAGGED_GROUP = [5, 15, 25, 40, 55, 80, 130, 250]
QUIET = {"data.eval_limit": 1, "eval.every_steps": 0, "eval.max_new_tokens": 1, "checkpoint.every_minutes": 0}
clock, tries = w.Clock("", 0), Counter[tuple[int, int]]()


def rows() -> list[dict[str, Any]]:
    return [
        {"question": w.prompt(n), "answer": "x", "n": n, "hint": "Think.", "solution": "y"} for n in range(w.PROMPTS)
    ]


def held_out() -> list[dict[str, Any]]:
    """A problem of its own, since one that is evaluated is not trained on."""
    return [{"question": w.prompt(w.PROMPTS), "answer": "x", "n": 0}]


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
            assert clock.kind != "real" or row["tokens/sampled"] == sum(w.real_lengths())
            memory = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30
            phases = {"sample": row["time/sample"], "update": row["time/update"], "tokens": row["tokens/sampled"]}
            clock.tick(seconds=row["time/step"], device_gib=memory, **phases)

    data = {"data.train": "__main__:rows", "data.eval": "__main__:held_out", "rollout.problems_per_step": w.PROMPTS}
    keys = {
        **KEYS,
        **QUIET,
        **data,
        "model.path": model,
        "model.dtype": sys.argv[4],
        "rollout.max_new_tokens": w.cap(clock.kind),
        "steps": len(clock.labels),
        "reward.function": "__main__:reward",
        **keys,
    }
    with tempfile.TemporaryDirectory() as workdir:
        hintrl.train(f"cpu:{method}", workdir, keys, on_step=tick)


def steps(model: str, count: int) -> None:
    """Each row ends at its scripted length, which plays no part in how it is scheduled."""
    submit = Sampler.submit
    lengths = w.by_group(w.lengths(sys.argv[2]))
    prompter = builder_for(hintrl.load_config("cpu", {**KEYS, "model.path": model})).prompter
    numbers = {prompter.tokens(Prompt(Problem("", w.prompt(n), ""))): n for n in range(w.PROMPTS)}
    assert {len(prompt) for prompt in numbers} == {w.PROMPT_TOKENS}

    def scripted(sampler: Sampler, job: Job) -> None:
        if job.count == w.GROUP:
            object.__setattr__(job, "max_new_tokens", lengths[numbers[tuple(job.prompt)]])
        submit(sampler, job)

    Sampler.submit = scripted  # type: ignore[method-assign, assignment]
    train(model, "grpo", w.Clock(sys.argv[2], count), {})


def hints(model: str, repeats: int) -> None:
    # Else no row at the cap could be correct.
    actor.Response = lambda text, cut_off, tokens: Response(text, False, tokens)  # type: ignore[assignment, misc]
    keys = {"prompt.max_tokens": 128, "reward.function": "__main__:first_try_collapses"}
    for method in ("grpo", "hint", "sage"):
        tries.clear()
        own = {"method.parser": "__main__:any_levels"} if method == "sage" else {}
        train(model, method, w.Clock(method, repeats), {**keys, **own})


def raggedness(model: str, count: int) -> None:
    """The update alone, on lengths from 5 to 250 and on even ones with as many tokens."""
    parts = builder_for(hintrl.load_config("cpu", {**KEYS, "model.path": model, "rollout.max_new_tokens": w.REAL_CAP}))
    params, batcher = parts.source.load_params(parts.layout), parts.batcher(parts.prompter.tokens)
    state = TrainState(parts.rule, params, initial_state(parts.rule.optimizer, params), {})

    def group(number: int, lengths: list[int]) -> Group:
        prompt, verdict = Prompt(Problem("", w.prompt(number), "")), Verdict(Outcome.WRONG)
        return Group(
            tuple(Rollout(prompt, prompt, "", (9,) * n, (-9.0,) * n, verdict, g % 2) for g, n in enumerate(lengths))
        )

    for warm in [False] + [True] * count:
        for kind, lengths in (("ragged", RAGGED_GROUP), ("even", [sum(RAGGED_GROUP) // w.GROUP] * w.GROUP)):
            started, groups = time.perf_counter(), [group(number, lengths) for number in range(w.PROMPTS)]
            (batch,) = batcher.batches(state, groups, 1, w.LEARNING_RATE, Tally())
            state = jax.block_until_ready(update(state, batch)[0])
            w.report(kind if warm else "warm-up", seconds=time.perf_counter() - started)


def caps(model: str, count: int) -> None:
    """Sampling alone: the real step's responses, cut at 48 tokens, under a cap of 64 and of 4,096."""
    lengths = w.by_group([min(length, 48) for length in w.real_lengths()])
    samplers = {}
    for cap in (64, 4096):
        parts = builder_for(hintrl.load_config("cpu", {**KEYS, "model.path": model, "rollout.max_new_tokens": cap}))
        samplers[f"cap {cap}"] = Sampler(parts.engine, parts.paging())
    params = parts.source.load_params(parts.layout)
    prompts = [parts.prompter.tokens(Prompt(Problem("", w.prompt(n), ""))) for n in range(w.PROMPTS)]
    for warm in [False] + [True] * count:
        for kind, sampler in samplers.items():
            started = time.perf_counter()
            sampler.use(params)
            sampler.generate(Job(x, w.GROUP, lengths[n], 1.0, n) for n, x in enumerate(prompts))
            sampler.release()
            w.report(kind if warm else "warm-up", seconds=time.perf_counter() - started)


def decode(model: str, repeats: int) -> None:
    """A decode step of 32 rows, from the 9th to the 32nd token after their prompts, in turn with its products."""
    keys = {**KEYS, "model.path": model, "model.dtype": sys.argv[4], "rollout.max_new_tokens": w.REAL_CAP}
    parts = builder_for(hintrl.load_config("cpu", keys))
    sampler = Sampler(parts.engine, parts.paging())
    sampler.use(parts.load_weights())
    prompts = [parts.prompter.tokens(Prompt(Problem("", w.prompt(n), ""))) for n in range(w.PROMPTS)]
    chunk = sampler.engine.rule.chunk
    multiply = products_alone(sampler.engine, w.PROMPTS * w.GROUP)

    def seconds(action: Callable[[], Any]) -> float:
        started = time.perf_counter()
        jax.block_until_ready(action())
        return time.perf_counter() - started

    for kind in ["warm-up"] + ["decode"] * repeats:
        sampler.clear()
        for number, prompt in enumerate(prompts):
            sampler.submit(Job(prompt, w.GROUP, w.REAL_CAP, 1.0, number))
        sampler.advance()  # it prefills too, so it is not timed
        steps, products = [], []
        for _ in range(DECODED_TOKENS // chunk - 1):
            steps.append(seconds(sampler.advance) / chunk)
            products += [seconds(multiply) for _ in range(chunk)]
        w.report(kind, seconds=statistics.fmean(steps), products=statistics.fmean(products))


def products_alone(engine: Engine, rows: int) -> Callable[[], Any]:
    """Each layer's four products and the head's, with float32 results, in the form that is fastest on a CPU."""
    spec = engine.model.spec
    inputs = {name_in_layer(name, n): m.inputs for name, m in spec.matrices().items() for n in m.layers}
    inputs["embed" if spec.tied_head else "head"] = 1
    shapes = {name: (-1, math.prod(engine.params[name].shape[-axes:])) for name, axes in inputs.items()}
    columns = {width: jnp.ones((width, rows), engine.model.dtype) for _, width in shapes.values()}

    @jax.jit
    def multiply(params: dict[str, jax.Array], columns: dict[int, jax.Array]) -> list[jax.Array]:
        matrices = [params[name].reshape(shape) for name, shape in shapes.items()]
        return [jnp.dot(matrix, columns[matrix.shape[1]], preferred_element_type=jnp.float32) for matrix in matrices]

    return lambda: multiply(engine.params, columns)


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
        task.__name__: task for task in (hints, raggedness, caps, decode, peak)
    }
    tasks.get(sys.argv[2], steps)(sys.argv[1], int(sys.argv[3]))
