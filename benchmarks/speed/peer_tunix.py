"""Tunix's `llama3` model and own sampler on the workload: peer_tunix.py MODEL dense|real STEPS float32

Its sequence packing stays off: this model takes no segment ids, so packed rows would see each other.
"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
import workload as w
from flax import nnx
from tunix.generate import sampler
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout


def end_rows_at(lengths: list[int]) -> None:
    """Each row writes the stop token after its last, so the sampler treats it as a real end."""
    sample = sampler.Sampler._sample

    def force_stop(self: Any, logits: jax.Array, eos: jax.Array, cache: Any, sampler_state: Any) -> Any:
        state = sample(self, logits, eos, cache, sampler_state)
        at = sampler_state.decoding_step + 1
        ends = at - (w.PROMPT_TOKENS + 1) == jnp.array(lengths)
        tokens = state.token_buffer.at[:, at].set(jnp.where(ends, eos[0], state.token_buffer[:, at]))
        return dataclasses.replace(state, token_buffer=tokens, done=state.done | ends)

    sampler.Sampler._sample = force_stop


def make_cluster(path: str, new_tokens: int, steps: int) -> Any:
    c = json.loads(Path(path, "config.json").read_text())
    sizes = [
        c[key] for key in ("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
    ]
    config = llama.ModelConfig(
        *sizes, sizes[2] // sizes[4], c["num_key_value_heads"], c["rope_theta"], c["rms_norm_eps"], weight_tying=True
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(-1, 1), ("fsdp", "tp"))
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adam(w.LEARNING_RATE)),
        eval_every_n_steps=10**6,
        max_steps=steps,
        mini_batch_size=w.PROMPTS,
        train_micro_batch_size=1,  # prompts, so 8 rows
        rollout_micro_batch_size=w.PROMPTS,
    )
    prompt = w.PROMPT_TOKENS + 1  # it adds a BOS
    rollout = base_rollout.RolloutConfig(
        new_tokens, 1.0, max_prompt_length=prompt, kv_cache_size=prompt + new_tokens + 1
    )
    roles = dict.fromkeys((rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT), mesh)
    return rl_cluster.RLCluster(
        actor=params.create_model_from_safe_tensors(path, config, mesh, jnp.float32),
        tokenizer=transformers.AutoTokenizer.from_pretrained(path),
        cluster_config=rl_cluster.ClusterConfig(role_to_mesh=roles, training_config=training, rollout_config=rollout),
    )


def steps(path: str, kind: str, count: int) -> None:
    clock = w.Clock(kind, count)
    end_rows_at(w.lengths(kind))
    cluster = make_cluster(path, w.cap(kind), len(clock.labels))
    update, generate = cluster.update_actor, cluster.generate

    def checked(*arguments: Any, **keywords: Any) -> Any:
        output = generate(*arguments, **keywords)
        assert all(0 <= len(row) - n <= 1 for row, n in zip(output.tokens, w.lengths(kind), strict=True))
        return output

    def ticking(*arguments: Any, **keywords: Any) -> None:
        update(*arguments, **keywords)
        if cluster.actor_trainer.train_steps > clock.done:
            jax.block_until_ready(nnx.state(cluster.actor_trainer.model))
            clock.tick(device_gib=(jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30)

    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return [x for group in range(len(completions) // w.GROUP) for x in w.rewards(clock.kind, group)]

    cluster.update_actor, cluster.generate = ticking, checked
    learner = grpo_learner.GRPOLearner(cluster, grpo_learner.GRPOConfig(num_generations=w.GROUP, beta=0.0), reward)
    learner.train([{"prompts": np.array([w.prompt(n) + "\n\n" for n in range(w.PROMPTS)])} for _ in clock.labels])


if __name__ == "__main__":
    steps(sys.argv[1], sys.argv[2], int(sys.argv[3]))
