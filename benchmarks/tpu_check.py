"""Checks the numerics and the speed of this machine's accelerator, in a few minutes. On a pod, run it on every host.

    python benchmarks/tpu_check.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--workdir DIR]

It holds the fast path (bfloat16, splash attention, sharded) to float32 on the CPU, then trains three steps.
"""

import argparse
import sys
import tempfile

import jax
import numpy as np

import hintrl
from hintrl.assembly.parts import assemble
from hintrl.learning.scoring import score
from hintrl.model.decoder import Decoder
from hintrl.parallel import hosts
from hintrl.parallel.layout import make_layout
from hintrl.sampling.jobs import Job
from hintrl.sampling.sampler import Sampler

MOST_MEAN_GAP = 0.1  # nats a token; bfloat16 gives a few hundredths, and a wrong mask gives whole nats
KEYS = {
    "prompt.max_tokens": 128,
    "rollout.max_new_tokens": 128,
    "rollout.problems_per_step": 32,
    "data.hold_out_cap": 8,
}


def rows() -> list[dict[str, object]]:
    return [{"question": f"Tell a story about {n} sheep.", "answer": n} for n in range(200)]


def coin(completions: list[str]) -> list[int]:
    return [len(text) % 2 - 1 for text in completions]


@hosts.command
def gaps(model: str) -> dict[str, float]:
    parts = assemble(hintrl.load_config("base", {**KEYS, "model.path": model}))
    prompt = parts.prompter.message_tokens("Tell a story about three sheep.")
    params, sampler = parts.source.load_params(parts.layout), Sampler(parts.engine, parts.paging())
    sampler.use(params)
    ((sampled,),) = sampler.generate([Job(prompt, 1, 128, 1.0, 0)])
    (scored,) = score(parts.policy, parts.packer, params, [(prompt, sampled.tokens)])

    plain = Decoder(parts.spec, make_layout(1, devices=jax.local_devices(backend="cpu")[:1]), parts.support)
    tokens = np.array([[*prompt, *sampled.tokens]])
    logits = jax.jit(plain.apply)({"params": parts.source.load_params(plain.layout)}, tokens, tokens >= 0)
    expected = np.asarray(jax.nn.log_softmax(logits[0, len(prompt) - 1 : -1]))[range(len(scored)), sampled.tokens]
    return {
        "sampler": float(np.abs(sampled.log_probs - expected).mean()),
        "trainer": float(np.abs(scored - expected).mean()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workdir", help="on a pod, a new gs:// path")
    arguments = parser.parse_args()
    found = gaps(arguments.model)
    print(f"{jax.device_count()} × {jax.devices()[0].device_kind}. Mean gap to float32, in nats a token: {found}")
    keys = {
        "model.path": arguments.model,
        "steps": 3,
        "data.train": "__main__:rows",
        "reward.function": "__main__:coin",
    }
    with tempfile.TemporaryDirectory() as scratch:
        last = hintrl.train("base:grpo", arguments.workdir or scratch, {**KEYS, **keys}).metrics[-1]
    print({name: round(value, 3) for name, value in last.items() if name.startswith("time/") or "gap" in name})
    print("PASS" if (passed := max(found.values()) < MOST_MEAN_GAP and last["optim/grad_norm"] > 0) else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
