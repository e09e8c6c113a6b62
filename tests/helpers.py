"""Builders for the parts that tests put together."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import hintrl
from hintrl.keys import settings_from
from hintrl.methods.declarations import declaration_of
from hintrl.methods.requests import Context
from hintrl.model.attention.views import row_shards
from hintrl.parallel.layout import make_layout
from hintrl.planning.run_spec import loss_spec
from hintrl.records import Group, Outcome, Problem, Prompt, Rollout, Verdict
from hintrl.sampling.engine import DecodeRule, Engine
from hintrl.sampling.inputs import Paging
from hintrl.sampling.sampler import Sampler
from hintrl.support.seeding import derive_rng
from hintrl.support.tally import Tally
from hintrl.training.batches import Batcher
from hintrl.training.optimizer import Optimizer, initial_state
from hintrl.training.packing import Packer
from hintrl.training.policy import Policy
from hintrl.training.state import Rule, TrainState
from hintrl.training.update import update
from hintrl.workdir.models import open_model

ROOT = Path(__file__).parents[1]
PROBLEM = Problem("p", "3 4 5", "7", "first this, then that", ("6 7",))
BARE = Prompt(PROBLEM)
# Rounding differs between CPUs, and gives the demo another course on each. A letter may stay wrong for long, which
# costs 4 words in 10. So tests of learning ask only for this much, which a guess reaches once in 100,000 words.
LEARNT = 0.25
LEARNING_SEED = int(os.environ.get("HINTRL_TEST_SEED", 0))
SHORT_RUN = {
    "mesh.fsdp": 1,
    "steps": 3,
    "rollout.problems_per_step": 12,
    "rollout.slots": 8,
    "optim.buffer_tokens": 32,  # no row fits a smaller size, so the update compiles once
    "transcripts.every_steps": 1,
}


def loss_with(**keys):
    return loss_spec(hintrl.load_config("base", {f"loss.{key}": value for key, value in keys.items()}))


def make_sampler(model, params, stop_strings=None, stop_ids=(2,), top_p=1.0, chunk=4, slots=8, pages=160, page=4):
    paging = Paging(row_shards(model.layout, model.spec.heads), slots, pages, page, 3, 32)
    sampler = Sampler(Engine(model, DecodeRule(chunk, 0, top_p, stop_ids)), paging, stop_strings)
    sampler.use(params)
    return sampler


class NumberPrompter:
    """A question or a hint such as "3 4 5" stands for those token ids."""

    def tokens(self, prompt):
        return tuple(map(int, f"{prompt.problem.question} {prompt.hint or ''} 1 {prompt.prefix}".split()))


def make_state(model, params, temperature=1.0, chunk=1024, initial=None, function=None, optim=None, **loss):
    optimizer = settings_from(Optimizer, hintrl.load_config("base", optim).optim, model=model, function=function)
    params = jax.device_put(jax.device_get(params), model.shardings(params))  # a copy, since the update donates it
    rule = Rule(Policy(model, temperature, chunk), loss_with(**loss), optimizer)
    return TrainState(rule, params, initial_state(optimizer, params), initial or {})


def make_batches(state, groups, updates=1, learning_rate=1.0, buffer=256, tally=None, step=0):
    model = state.rule.policy.model
    packer = Packer(model.layout.batch_shards, buffer, 24, model.packed_kernel)
    batcher = Batcher(packer, NumberPrompter().tokens, 4, 8, 16)
    return batcher.batches(state, groups, updates, learning_rate, tally or Tally(), step)


def learn(state, groups, updates=1, learning_rate=1.0, buffer=256):
    """The next state, and the metrics."""
    tally = Tally()
    for batch in make_batches(state, groups, updates, learning_rate, buffer, tally):
        state, metrics = update(state, batch)
        for name, mean in jax.device_get(metrics).items():
            tally.pool(name, mean)
    return state, tally.values()


DESCENT = {"function": optax.sgd, "optim": {"optim.max_grad_norm": 0}}  # a step of size 1 subtracts the gradient


def gradient(model, params, groups, buffer=256, **keys):
    """The gradient of one update from all the groups, and its metrics."""
    state, metrics = learn(make_state(model, params, **DESCENT, **keys), groups, buffer=buffer)
    return jax.tree.map(np.subtract, *jax.device_get((params, state.params))), metrics


def assert_trees_close(first, second, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=1e-3), first, second)


def rollout(outcome, prompt=BARE, text="", tokens=(5, 2), log_probs=None, reward=None):
    verdict = Verdict(Outcome({1: "correct", 0: "wrong"}.get(outcome, outcome)))
    log_probs = (-1.0,) * len(tokens) if log_probs is None else tuple(log_probs)
    return Rollout(
        prompt, prompt, text, tuple(tokens), log_probs, verdict, verdict.reward if reward is None else reward
    )


def group_of(outcomes, prompt=BARE):
    rollouts = tuple(rollout(outcome, prompt, text=f"attempt {i}") for i, outcome in enumerate(outcomes))
    return Group(rollouts, collapsed=1 not in outcomes)


def play(method, replies, problem=PROBLEM, step=1, memory=None, problems=(), group_size=4, **options):
    """Runs a method against scripted replies. A list of 0s and 1s answers a Sample. Returns what happened."""
    of_context = {name: options.pop(name) for name in ("drops_leaks", "run_state") if name in options}
    options = SimpleNamespace(**{**declaration_of(method).defaults, **options})
    memory = {} if memory is None else memory
    context = Context(step, 100, group_size, 100, options, derive_rng(0), memory, problems or [problem], **of_context)
    steps, replies, asked = method(problem, context), list(replies), []

    def answer(request):
        asked.append(request)
        reply = replies.pop(0)
        if isinstance(request, hintrl.Sample) and isinstance(reply, list):
            assert len(reply) == (request.count or context.group_size)
            return group_of(reply, request.prompt)
        return reply(request) if callable(reply) else reply

    try:
        request = next(steps)
        while True:
            request = steps.send([answer(r) for r in request] if isinstance(request, list) else answer(request))
    except StopIteration as done:
        assert not replies, "the method did not ask for every scripted reply"
        trained = [r for group in done.value for r in group.rollouts]
        return SimpleNamespace(asked=asked, groups=done.value, trained=trained, metrics=context.tally.values())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics_of(workdir):
    """The rows without their timings."""
    rows = read_rows(workdir / "metrics.jsonl")
    return [{key: x for key, x in row.items() if not key.startswith("time/")} for row in rows]


def weights_of(name):
    return jax.device_get(open_model(str(name)).load_params(make_layout(1)))


def assert_same_run(first, second):
    assert metrics_of(first) == metrics_of(second)
    jax.tree.map(np.testing.assert_array_equal, weights_of(first), weights_of(second))
    texts = [{path.name: path.read_text() for path in (run / "transcripts").iterdir()} for run in (first, second)]
    assert texts[0] == texts[1]


def train_arguments(config, workdir, overrides):
    return ["train", f"--config={config}", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in overrides.items())]


def start(*arguments, env=None, **options):
    command = [sys.executable, "-m", "hintrl", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, **(env or {})}, **{**pipes, **options})


def wait_until(condition, process, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(process.communicate()[1])
        time.sleep(0.005)


def steps_logged(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_text().count("\n") - 1 if path.exists() else -1


def long_except(cases, *short):
    """The cases, for `parametrize`. All but the `short` ones run only with --long."""
    return [case if case in short else _long(case) for case in cases]


def _long(case):
    return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long)


def column(table, name):
    """A column of a report's table, by method."""
    return {row[0]: row[table[0].index(name)] for row in table[1:]}
