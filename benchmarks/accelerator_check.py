"""Checks the numerics and the speed of this machine's TPU or GPU. It needs no network. On a pod, run it on every host.

    python benchmarks/accelerator_check.py [--workdir gs://BUCKET/new] [--tiny]

It checks and times the attention kernels, holds the fast path to float32, trains the demo, and times random weights at
the sizes of Qwen2.5-0.5B and 3B. No model is started that could end after 20 minutes, at the pace of those before it.
It ends with one block of text, which says all that it found.
"""

import argparse
import functools
import importlib.util
import logging
import multiprocessing
import random
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hintrl
from hintrl.configs.backbones.sizes import MEDIAN_LENGTHS, SIZES
from hintrl.errors import first_line
from hintrl.model.attention.autotune import describe_device
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.model.spec import Params
from hintrl.parallel import hosts
from hintrl.parallel.layout import make_layout
from hintrl.parallel.slices import CHIPS
from hintrl.planning import memory, self_check
from hintrl.planning.rates import Peak, peak_here
from hintrl.planning.run_spec import RunSpec
from hintrl.planning.workload import Workload
from hintrl.records import Group, Outcome, Problem, Prompt, Rollout, Verdict
from hintrl.sampling.jobs import Job
from hintrl.sampling.sampler import Sampler
from hintrl.support.logs import log, show_logs
from hintrl.support.tally import Tally
from hintrl.training.optimizer import initial_adapters, initial_state
from hintrl.training.scoring import score
from hintrl.training.state import TrainState
from hintrl.training.update import update
from hintrl.workdir.files import versions

MODELS = {"Qwen/Qwen2.5-0.5B": 640, "Qwen/Qwen2.5-3B": 3000}  # with their recipes' caps
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 256}
GROUP = 8
SECONDS = 1200
LEARNT = 0.25  # rounding decides when the demo gets further; a guess is right once in 100,000
MOST_MEAN_GAP = 0.1  # nats a token; bfloat16 gives a few hundredths, and a wrong mask gives several tenths

findings: list[str] = []


def note(finding: str) -> None:
    """Shows it now, and keeps it for the block at the end."""
    print(finding, file=sys.stderr, flush=True)
    findings.append(finding)


class NoteWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        findings.append(f"warning: {record.getMessage()}")


def blueprint(sizes: dict[str, Any], workload: Workload, cap: int, problems: int, **more: Any) -> RunSpec:
    """Its stop token is outside the support, so each row runs to its scripted length."""
    lengths = {"prompt.max_tokens": workload.prompt_length, "rollout.max_new_tokens": cap}
    keys = {**lengths, "rollout.problems_per_step": problems, "optim.updates_per_batch": 1, **more}
    spec = read_spec(sizes)
    config = hintrl.load_config("base", keys)
    parts = RunSpec(config, spec, make_layout(), memory.capacity_here(), spec.vocab - 1, (spec.vocab - 1,))
    return self_check.with_chosen_kernels(parts, {})


@hosts.everywhere
@functools.partial(jax.jit, static_argnums=(0, 1))
def random_weights(model: Decoder, dtype: str) -> Params:
    def drawn(number: int, name: str, shape: tuple[int, ...]) -> jax.Array:
        scale = 2 * model.spec.width**-0.5
        return (name.endswith("norm") + scale * jax.random.normal(jax.random.key(number), shape)).astype(dtype)

    weights = {name: drawn(n, name, w.shape) for n, (name, w) in enumerate(model.spec.weights().items())}
    return jax.lax.with_sharding_constraint(weights, model.shardings(weights))


@hosts.everywhere
@functools.partial(jax.jit, static_argnums=0)
def plain_log_probs(model: Decoder, params: Params, tokens_BT: jax.Array) -> jax.Array:
    logits = jnp.asarray(model.apply({"params": params}, tokens_BT, tokens_BT >= 0))
    return model.layout.constrain(
        jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens_BT[:, 1:, None], -1)[..., 0]
    )


def jobs_of(workload: Workload, cap: int, problems: int, vocab: int) -> list[Job]:
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(vocab - 1), k=workload.prompt_length)) for _ in range(problems)]
    return [Job(x, GROUP, workload.draw(rng, workload.typical(rng), GROUP, cap), 1.0, n) for n, x in enumerate(prompts)]


@hosts.command
def numerics(sizes: dict[str, Any], workload: Workload, attention: str) -> bool:
    """On two layers, since random weights would let rounding grow with depth as no trained model does."""
    length = round(workload.median_length)
    parts = blueprint({**sizes, "num_hidden_layers": 2}, workload, length, 1, **{"model.attention": attention})
    for chosen in parts.kernel_choices.values():
        for attempt in chosen.attempts:
            note(f"  {attempt}" + (" (chosen)" if attempt.kernel == chosen.kernel else ""))
    params = random_weights(parts.model, "float32")
    sampler = Sampler(parts.engine, parts.paging())
    prompt = jobs_of(workload, length, 1, parts.spec.vocab)[0].prompt
    sampler.use(params)
    (rows,) = sampler.generate([Job(prompt, 2, length, 1.0, 0)])
    scored = score(parts.policy, parts.packer, params, [(prompt, row.tokens) for row in rows])
    plain, tokens = Decoder(parts.spec, parts.layout, parts.support), np.array([[*prompt, *row.tokens] for row in rows])
    expected = np.asarray(plain_log_probs(plain, params, tokens))[:, len(prompt) - 1 :]
    gaps = [float(np.abs(np.array(x) - expected).mean()) for x in ([row.log_probs for row in rows], scored)]
    note(f"  mean gap to float32, in nats a token: sampler {gaps[0]:.3f}, trainer {gaps[1]:.3f}")
    return max(gaps) < MOST_MEAN_GAP


@hosts.command
def speed(sizes: dict[str, Any], workload: Workload, cap: int, problems: int, attention: str) -> bool:
    parts = blueprint(sizes, workload, cap, problems, **{"model.attention": attention})
    if lora := 1.6 * memory.trainer_bytes(parts.rule) > memory.USABLE * parts.capacity:
        parts = blueprint(sizes, workload, cap, problems, **{"model.attention": attention, "lora.rank": 16})
    parts = self_check.precompiled(parts, training=True)
    model, spec, jobs = parts.model, parts.spec, jobs_of(workload, cap, problems, parts.spec.vocab)
    chip = next((chip for chip in CHIPS.values() if jax.devices()[0].device_kind in chip.kinds), None)
    peak = Peak(chip.flops, chip.bandwidth) if chip else peak_here(model)
    lengths, devices = np.array([job.limits for job in jobs]), parts.layout.mesh.size
    tokens, per_token = int(lengths.sum()), 2 * spec.weights_per_token / peak.flops / devices
    weights = random_weights(model, model.dtype if lora else "float32")

    def report(phase: str, seconds: float, ideal: float) -> None:
        note(f"  {phase}: {tokens / seconds:,.0f} tokens a second, {ideal / seconds:.0%} of the roofline")

    sampler = Sampler(parts.engine, parts.paging(training=True))
    sampler.use(weights)
    for _ in ("compile", "time"):
        sampler.clear()
        started = time.perf_counter()
        sampler.generate(jobs)
    seconds = time.perf_counter() - started
    sampler.release()
    live_T = (lengths.reshape(-1, 1) > np.arange(lengths.max())).sum(0)
    tokens_read = (lengths * (workload.prompt_length + lengths / 2)).sum()
    cache_bytes = tokens_read * 4 * len(spec.attentions) * spec.heads.kv * spec.heads.width
    products = np.maximum(live_T * per_token, 2 * spec.weights_per_token / peak.bandwidth).sum()
    report("decoding", seconds, products + cache_bytes / peak.bandwidth / devices)

    params = initial_adapters(model, 0) if lora else weights
    state = TrainState(parts.rule, params, initial_state(parts.rule.optimizer, params), weights if lora else {})
    batcher, groups = parts.batcher(lambda prompt: tuple(jobs[int(prompt.problem.id)].prompt)), []
    for number, job in enumerate(jobs):
        prompt, verdict = Prompt(Problem(str(number), "", "")), Verdict(Outcome.WRONG)
        rollouts = [Rollout(prompt, prompt, "", (g,) * n, None, verdict, g % 2) for g, n in enumerate(job.limits)]
        groups.append(Group(tuple(rollouts)))
    for _ in ("compile", "time"):
        started = time.perf_counter()
        state, metrics = update(state, batcher.batches(state, groups, 1, 1e-6, Tally())[0])
        norm = float(metrics["optim/grad_norm"])
    ideal = (2 if lora else 3) * per_token * (tokens + problems * workload.prompt_length)
    report("update, with LoRA" if lora else "update", time.perf_counter() - started, ideal)
    return 0 < norm < np.inf


def in_transformers(sizes: dict[str, Any], workload: Workload, lengths: list[int], results: Any) -> None:
    """From 32 decode steps and one pass of 4 rows. `generate` decodes every row until the longest ends."""
    import torch
    import transformers

    device, config = "cuda" if torch.cuda.is_available() else "cpu", transformers.AutoConfig.for_model(**sizes)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        prompts = torch.ones((len(lengths), workload.prompt_length), dtype=torch.long)
        rows = torch.ones((4, workload.prompt_length + round(np.mean(lengths))), dtype=torch.long)

    def seconds(action: Callable[[], Any]) -> float:
        float(action())
        started = time.perf_counter()
        float(action())
        return time.perf_counter() - started

    def generate(count: int) -> Any:
        return model.generate(prompts, do_sample=True, min_new_tokens=count, max_new_tokens=count, pad_token_id=0).sum()

    def learn() -> Any:
        model(rows, labels=rows).loss.backward()
        return model.lm_head.weight.grad.sum()

    prefill = seconds(lambda: generate(1))
    decoding = prefill + (seconds(lambda: generate(33)) - prefill) / 32 * max(lengths)
    results.put(
        f"on {device}: decoding {sum(lengths) / decoding:,.0f} tokens a second, extrapolated; "
        f"forward and backward {4 * np.mean(lengths) / seconds(learn):,.0f}"
    )


def time_transformers(name: str, sizes: dict[str, Any], workload: Workload, cap: int, problems: int) -> None:
    """Before JAX takes the device's memory, and in a process that gives all of it back."""
    lengths = [length for job in jobs_of(workload, cap, problems, 2) for length in job.limits]
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    peer = context.Process(target=in_transformers, args=(sizes, workload, lengths, results))
    peer.start()
    peer.join(60)
    peer.kill()
    note(f"{name} in transformers " + ("gave no result within a minute" if results.empty() else results.get()))


def passes(check: Callable[..., bool], *arguments: Any) -> bool:
    """A check that raises has failed, and the others still run."""
    try:
        return check(*arguments)
    except Exception as error:
        traceback.print_exc()
        note(f"  {check.__name__} raised {first_line(error)}")
        return False


@hosts.command
def is_past(deadline: float) -> bool:
    """By process 0's clock, so that all hosts agree."""
    return time.monotonic() > deadline


def demo(workdir: str, tiny: bool) -> bool:
    def stop_when_learnt(row: dict[str, float]) -> None:
        if row.get("eval/accuracy", 0) >= LEARNT:
            signal.raise_signal(signal.SIGTERM)

    with tempfile.TemporaryDirectory() as scratch:
        run = hintrl.train("demo:hint", workdir or scratch, {"steps": 1 if tiny else 600}, stop_when_learnt)
    note(f"The demo: hint-free accuracy {run.accuracy:.2f} at step {run.step}.")
    return run.metrics[1]["optim/grad_norm"] > 0 if tiny else run.accuracy >= LEARNT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", default="", help="for the demo; on a pod, a new gs:// path")
    parser.add_argument("--tiny", action="store_true", help="one very small model, to check this script on a CPU")
    parser.add_argument("--attention", default="auto", choices=["auto", "plain", "splash", "cudnn"])
    arguments = parser.parse_args()
    deadline = time.monotonic() + SECONDS
    show_logs()
    log.addHandler(NoteWarnings(logging.WARNING))

    cases = {name: (SIZES[name], Workload(MEDIAN_LENGTHS[name]), cap, 16) for name, cap in MODELS.items()}
    if arguments.tiny:
        cases = {"tiny": ({**SIZES["Qwen/Qwen2.5-0.5B"], **TINY}, Workload(6, 8), 12, 1)}
    if importlib.util.find_spec("torch") and (arguments.tiny or importlib.util.find_spec("nvidia")):
        for name, case in cases.items():
            time_transformers(name, *case)

    hosts.start()
    note(f"{jax.device_count()} × {describe_device()}, on {jax.process_count()} host(s)")
    note(", ".join(f"{name} {version}" for name, version in versions().items()))
    passed = [passes(demo, arguments.workdir, arguments.tiny)]
    last_took = 0.0
    for name, (sizes, workload, cap, problems) in cases.items():
        if is_past(deadline - 2 * last_took):
            note(f"{name} is left out for time.")
            continue
        note(name)
        started = time.monotonic()
        passed.append(passes(numerics, sizes, workload, arguments.attention))
        passed.append(passes(speed, sizes, workload, cap, problems, arguments.attention))
        last_took = time.monotonic() - started

    if jax.process_index() == 0:
        print("Please send us all of this block:", "```", *findings, "PASS" if all(passed) else "FAIL", "```", sep="\n")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
