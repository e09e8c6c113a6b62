"""Sampling and the update of a newer family, with random weights, in hintrl and in transformers.

    python benchmarks/speed/families.py qwen3_5 runs/qwen3_5
    python benchmarks/speed/families.py qwen3_moe runs/qwen3_moe

The work is the real step of workload.py. Each side runs in a process of its own, which for Qwen3.5 needs 22 GiB.
"""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workload as w

from hintrl.configs.backbones.sizes import SIZES

CONFIGS = {
    "qwen3_5": SIZES["Qwen/Qwen3.5-0.8B"],
    # Qwen3-30B-A3B, cut down to 0.35B weights.
    "qwen3_moe": {
        **SIZES["Qwen/Qwen3-30B-A3B"],
        **{"hidden_size": 768, "num_hidden_layers": 8, "num_attention_heads": 12, "head_dim": 64},
        **{"num_experts": 64, "moe_intermediate_size": 256, "vocab_size": 49152, "tie_word_embeddings": True},
    },
}
BUFFER_TOKENS = {"qwen3_5": 1216, "qwen3_moe": 2368}  # the step's 2,306 tokens, in two passes or in one
TOKENS = range(1, 49152)
PROMPTS = [random.Random(n).choices(TOKENS, k=w.PROMPT_TOKENS) for n in range(w.PROMPTS)]
LENGTHS = w.by_group(w.real_lengths())
ROWS = [(prompt, length) for prompt, lengths in zip(PROMPTS, LENGTHS, strict=True) for length in lengths]
RESPONSES = [random.Random(-n - 1).choices(TOKENS, k=w.REAL_CAP) for n in range(len(ROWS))]  # to be cut to length


def save_model(options: argparse.Namespace) -> None:
    """With a tokenizer that has a word for each id, since hintrl gives no logit to an id that has none."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[options.family])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(options.folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{n}": n for n in range(config.vocab_size)}, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0").save_pretrained(options.folder)


def timed(name: str, action: Callable[[], Any], repeats: int) -> None:
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        w.report(name, seconds=time.perf_counter() - started)


def our_parts(options: argparse.Namespace) -> Any:
    import hintrl
    from hintrl.builder import builder_for

    keys = {
        "model.path": options.folder,
        "model.dtype": options.dtype,
        "prompt.chat_template": False,
        "prompt.max_tokens": w.PROMPT_TOKENS,
        "rollout.max_new_tokens": w.REAL_CAP,
        "optim.updates_per_batch": 1,
        "optim.buffer_tokens": options.buffer_tokens,
        "optim.logit_chunk": options.buffer_tokens,
    }
    return builder_for(hintrl.load_config("cpu", keys))


def hintrl_sampling(options: argparse.Namespace) -> None:
    from hintrl.sampling.jobs import Job
    from hintrl.sampling.sampler import Sampler

    parts = our_parts(options)
    sampler = Sampler(parts.engine, parts.paging(), keeps_routes=True)
    sampler.use(parts.load_weights())

    def sample() -> None:
        sampler.clear()
        groups = sampler.generate(Job(PROMPTS[n], w.GROUP, LENGTHS[n], 1.0, n) for n in range(w.PROMPTS))
        assert [[len(completion.tokens) for completion in group] for group in groups] == LENGTHS

    timed("warm-up", sample, 1)
    timed("hintrl_sampling", sample, options.repeats)


def hintrl_update(options: argparse.Namespace) -> None:
    import jax

    from hintrl.records import Group, Outcome, Passage, Problem, Prompt, Rollout, Verdict
    from hintrl.support.tally import Tally
    from hintrl.training.optimizer import initial_state
    from hintrl.training.scoring import score_rows
    from hintrl.training.state import TrainState
    from hintrl.training.update import update

    parts = our_parts(options)
    params = parts.source.load_params(parts.layout)
    state = TrainState(parts.rule, params, initial_state(parts.rule.optimizer, params), {})
    batcher = parts.batcher(lambda prompt: tuple(PROMPTS[int(prompt.problem.id)]))

    def group(number: int) -> Group:
        """With log-probs and routes, as a sampler would have left them."""
        prompt = Prompt(Problem(str(number), "", ""))
        responses = [tuple(RESPONSES[number * w.GROUP + row][:n]) for row, n in enumerate(LENGTHS[number])]
        passages = [Passage(tuple(PROMPTS[number]), response) for response in responses]
        scored = score_rows(parts.policy, parts.packer, params, bool(parts.rule.replayed), passages)
        verdict = Verdict(Outcome.WRONG)
        return Group(
            tuple(
                Rollout(prompt, prompt, "", tokens, tuple(log_probs), verdict, row % 2, routes=routes)
                for row, (tokens, (log_probs, routes)) in enumerate(zip(responses, scored, strict=True))
            )
        )

    groups = [group(number) for number in range(w.PROMPTS)]

    def step() -> None:
        nonlocal state
        (batch,) = batcher.batches(state, groups, 1, w.LEARNING_RATE, Tally())
        state, _ = jax.block_until_ready(update(state, batch))

    timed("warm-up", step, 1)
    timed("hintrl_update", step, options.repeats)


def their_model(options: argparse.Namespace, dtype: str) -> Any:
    import transformers

    keys = {"experts_implementation": options.experts} if options.family == "qwen3_moe" else {}
    return transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=dtype, **keys)


def transformers_sampling(options: argparse.Namespace) -> None:
    """A batch goes on until its longest row ends."""
    import torch

    model = their_model(options, options.dtype)

    def sample() -> None:
        for start in range(0, len(ROWS), options.sampled_rows):
            prompts, lengths = zip(*ROWS[start : start + options.sampled_rows], strict=True)
            tokens = model.generate(torch.tensor(prompts), do_sample=True, top_k=0, max_new_tokens=max(lengths))
            assert tokens.shape[1] == w.PROMPT_TOKENS + max(lengths)

    timed("transformers_sampling", sample, options.repeats)


def transformers_update(options: argparse.Namespace) -> None:
    """Rows of like length go together, nothing is recomputed, and only responses get logits."""
    import torch

    model = their_model(options, "float32").train()
    optimizer = torch.optim.AdamW(model.parameters(), w.LEARNING_RATE, fused=True)
    by_length = sorted(((*row, said) for row, said in zip(ROWS, RESPONSES, strict=True)), key=lambda row: row[1])

    def step() -> None:
        for start in range(0, len(by_length), options.trained_rows):
            prompts, lengths, responses = zip(*by_length[start : start + options.trained_rows], strict=True)
            longest = max(lengths)
            targets = torch.tensor(responses)[:, :longest]
            tokens = torch.cat([torch.tensor(prompts), targets[:, :-1]], dim=1)
            with torch.autocast("cpu", torch.bfloat16, enabled=options.dtype == "bfloat16"):
                logits = model(tokens, logits_to_keep=longest, use_cache=False).logits
            log_probs = logits.float().log_softmax(-1).gather(-1, targets[..., None])[..., 0]
            log_probs[torch.arange(longest) < torch.tensor(lengths)[:, None]].sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    timed("transformers_update", step, options.repeats)


TASKS = {
    task.__name__: task
    for task in (save_model, hintrl_sampling, transformers_sampling, hintrl_update, transformers_update)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("folder", type=Path, help="for the random model")
    parser.add_argument("--only", choices=TASKS)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--buffer_tokens", type=int, help="that hintrl trains at once")
    parser.add_argument("--sampled_rows", type=int, default=32, help="that transformers samples at once")
    parser.add_argument("--trained_rows", type=int, default=4, help="that transformers trains at once")
    parser.add_argument("--experts", default="grouped_mm", help="transformers' implementation of them")
    options = parser.parse_args()
    options.buffer_tokens = options.buffer_tokens or BUFFER_TOKENS[options.family]
    if options.only:
        TASKS[options.only](options)
        return
    for name in TASKS:
        subprocess.run([sys.executable, *sys.argv, "--only", name], check=True)


if __name__ == "__main__":
    main()
