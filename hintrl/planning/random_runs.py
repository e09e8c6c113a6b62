"""Sampling and an update on random weights, by which `hintrl check` holds a device's numerics and speed to account."""

import functools
import math
import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.config import load_config, with_overrides
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.parallel.slices import CHIPS
from hintrl.planning import memory, meshes, self_check
from hintrl.planning.rates import Peak, peak_here
from hintrl.planning.run_spec import RunSpec
from hintrl.planning.workload import Workload
from hintrl.records import Group, Outcome, Problem, Prompt, Rollout, Verdict
from hintrl.sampling.jobs import Job
from hintrl.sampling.sampler import Sampler
from hintrl.support.tally import Tally
from hintrl.training.optimizer import initial_adapters, initial_state
from hintrl.training.scoring import score
from hintrl.training.state import TrainState
from hintrl.training.update import update

GROUP = 8
TRAINING_ROOM = 1.6  # times the trainer's own bytes. A device with less gets LoRA


class RandomStep(NamedTuple):
    """A model's sizes, as in its `config.json`, and the lengths of one step."""

    sizes: dict[str, Any]
    workload: Workload
    cap: int
    problems: int


class Speed(NamedTuple):
    tokens_a_second: float
    roofline_share: float

    def __str__(self) -> str:
        return f"{self.tokens_a_second:,.0f} tokens a second, {self.roofline_share:.0%} of the roofline"


def run_for(step: RandomStep, attention: str) -> RunSpec:
    """A run on this machine's devices, with checked kernels. Its stop token is outside the support."""
    keys = {
        "prompt.max_tokens": step.workload.prompt_length,
        "rollout.max_new_tokens": step.cap,
        "rollout.problems_per_step": step.problems,
        "optim.updates_per_batch": 1,
        "model.attention": attention,
    }
    config = load_config("base", keys)
    spec = read_spec(step.sizes)
    devices = meshes.devices_here()
    layout = devices.layout(meshes.configured_meshes(config, devices))
    run = RunSpec(config, spec, layout, memory.capacity_here(), spec.vocab - 1, stop_ids=(spec.vocab - 1,))
    if TRAINING_ROOM * memory.trainer_bytes(run.rule) > memory.USABLE * run.capacity:
        run = replace(run, config=with_overrides(config, {"lora.rank": 16}))
    run = self_check.with_chosen_kernels(meshes.with_chosen_meshes(run, devices, training=True), {})
    return self_check.precompiled(run, training=True)


def gaps_to_float32(run: RunSpec, step: RandomStep) -> tuple[float, float]:
    """How far the sampler's and the trainer's log-probs are from a plain pass in float32, in nats a token."""
    params = _random_weights(run.model, "float32")
    prompt = _jobs(run, step)[0].prompt
    sampler = Sampler(run.engine, run.paging(training=True))
    sampler.use(params)
    (rows,) = sampler.generate([Job(prompt, 2, step.cap, 1.0, 0)])
    sampler.release()
    scored = score(run.policy, run.packer, params, [(prompt, row.tokens) for row in rows])

    tokens_BT = np.array([[*prompt, *row.tokens] for row in rows])
    plain = Decoder(run.spec, run.layout, run.support)
    expected_BT = np.asarray(_plain_log_probs(plain, params, tokens_BT))[:, len(prompt) - 1 :]
    sampled_BT = np.array([row.log_probs for row in rows])
    return float(np.abs(sampled_BT - expected_BT).mean()), float(np.abs(np.array(scored) - expected_BT).mean())


def decoding_speed(run: RunSpec, step: RandomStep) -> Speed:
    jobs = _jobs(run, step)
    sampler = Sampler(run.engine, run.paging(training=True))
    sampler.use(_random_weights(run.model, run.dtype))

    def generate() -> None:
        sampler.clear()  # or the second time would find its prompts cached
        sampler.generate(jobs)

    seconds = _second_time(generate)
    sampler.release()

    spec = run.spec
    peak = _peak_of_all(run)
    lengths = np.array([job.limits for job in jobs]).reshape(-1, 1)
    live_T = (lengths > np.arange(lengths.max())).sum(0)
    weight_seconds = 2 * spec.weights_per_token * run.layout.for_decoding().batch_shards / peak.bandwidth
    matmul_seconds = np.maximum(2 * spec.weights_per_token * live_T / peak.flops, weight_seconds).sum()
    tokens_read = (lengths * (step.workload.prompt_length + lengths / 2)).sum()
    cache_seconds = tokens_read * 4 * len(spec.attentions) * spec.heads.kv * spec.heads.width / peak.bandwidth
    return Speed(lengths.sum() / seconds, (matmul_seconds + cache_seconds) / seconds)


def update_speed(run: RunSpec, step: RandomStep) -> tuple[Speed, float]:
    """The speed of an update on the whole mesh, and its gradient's norm."""
    model = run.model
    jobs = _jobs(run, step)
    weights = _random_weights(model, model.dtype if model.lora else "float32")
    params = initial_adapters(model, 0) if model.lora else weights
    state = TrainState(run.rule, params, initial_state(run.rule.optimizer, params), weights if model.lora else {})
    batcher = run.batcher(lambda prompt: tuple(jobs[int(prompt.problem.id)].prompt))
    groups = [_group_of(number, job, run.support) for number, job in enumerate(jobs)]
    norms = []

    def learn() -> None:
        nonlocal state
        (batch,) = batcher.batches(state, groups, 1, 1e-6, Tally())
        state, metrics = update(state, batch)
        norms.append(float(metrics["optim/grad_norm"]))

    seconds = _second_time(learn)
    tokens = sum(sum(job.limits) for job in jobs)
    flops = (4 if model.lora else 6) * run.spec.weights_per_token * (tokens + step.problems * len(jobs[0].prompt))
    return Speed(tokens / seconds, flops / _peak_of_all(run).flops / seconds), float(np.max(norms))


def _jobs(run: RunSpec, step: RandomStep) -> list[Job]:
    rng = random.Random(0)
    workload = step.workload
    jobs = []
    for number in range(step.problems):
        prompt = tuple(rng.choices(range(run.support), k=workload.prompt_length))
        jobs.append(Job(prompt, GROUP, workload.draw(rng, workload.typical(rng), GROUP, step.cap), 1.0, number))
    return jobs


def _group_of(number: int, job: Job, vocab: int) -> Group:
    """A mixed group with the job's lengths. Its old log-probs are those of a guess, which spares it a scoring pass."""
    prompt = Prompt(Problem(str(number), "", ""))
    rollouts = [
        Rollout(prompt, prompt, "", (row,) * length, (-math.log(vocab),) * length, Verdict(Outcome.WRONG), row % 2)
        for row, length in enumerate(job.limits)
    ]
    return Group(tuple(rollouts))


def _second_time(work: Callable[[], None]) -> float:
    """The seconds that the work takes once its programs are compiled."""
    work()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _peak_of_all(run: RunSpec) -> Peak:
    chip = next((chip for chip in CHIPS.values() if run.layout.device_kind in chip.kinds), None)
    one = Peak(chip.flops, chip.bandwidth) if chip else peak_here(run.model)
    return Peak(*(run.layout.mesh.size * rate for rate in one))


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_weights(model: Decoder, dtype: str) -> Params:
    weights = {}
    for number, (name, weight) in enumerate(model.spec.weights().items()):
        noise = 2 * model.spec.width**-0.5 * jax.random.normal(jax.random.key(number), weight.shape)
        weights[name] = ((weight.fill or 0) + noise).astype(dtype)
    return jax.lax.with_sharding_constraint(weights, model.shardings(weights))


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def _plain_log_probs(model: Decoder, params: Params, tokens_BT: jax.Array) -> jax.Array:
    log_probs_BTV = jax.nn.log_softmax(jnp.asarray(model.apply({"params": params}, tokens_BT[:, :-1])))
    return model.layout.constrain(jnp.take_along_axis(log_probs_BTV, tokens_BT[:, 1:, None], axis=-1)[..., 0])
