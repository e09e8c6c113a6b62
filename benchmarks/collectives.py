"""The plan's count of communication, beside the collectives that XLA emits for 16 simulated devices.

python -m benchmarks.collectives

The model is small and in float32, since a CPU would widen bfloat16 before sending it. A collective counts with the
bytes of its array on one device, when that is whole. So a reduce-scatter counts as much as the all-reduce that a CPU
makes of it.
"""

import sys
from typing import Any

import jax
from tabulate import tabulate

import hintrl
from benchmarks.hlo import Instruction, Program
from hintrl.model.families import read_spec
from hintrl.parallel.layout import make_layout
from hintrl.planning import traffic
from hintrl.planning.phases import compile_phase, phases, shapes_of
from hintrl.planning.run_spec import RunSpec

DEVICES = 16
SIZES = {
    **{"model_type": "llama", "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6, "vocab_size": 4800},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 32, "max_position_embeddings": 4096},
}
KEYS = {
    **{"model.dtype": "float32", "prompt.max_tokens": 32, "rollout.max_new_tokens": 64, "rollout.slots": 32},
    **{"rollout.pool_tokens": 2048, "optim.buffer_tokens": 384, "optim.logit_chunk": 128},
}
# The update's fsdp and tensor, decoding's tensor, and other keys.
CASES: dict[str, tuple[int, int, int, dict[str, Any]]] = {
    "FSDP alone, and decoding on tensor 8": (16, 1, 8, {}),
    "8 x 2 for both": (8, 2, 2, {}),
    "2 x 8 for both": (2, 8, 8, {}),
    "4 x 4, and decoding on more devices than heads": (4, 4, 16, {}),
    "LoRA, and decoding on tensor 4": (16, 1, 4, {"lora.rank": 8}),
}


def emitted_bytes(text: str) -> float:
    """A loop's body counts once a round, and once in all if the compiler does not know its rounds."""
    sent = [(one, times) for one, times in Program(text).runs() if one.is_collective and not _is_among_one(one)]
    return sum(times * one.bytes for one, times in sent)


def _is_among_one(collective: Instruction) -> bool:
    """A sum over an axis of the mesh that has one device sends nothing."""
    return any(f"replica_groups={groups}" in collective.attributes for groups in ("{{0},{1},", f"[{DEVICES},1]"))


def compare(fsdp: int, tensor: int, decode_tensor: int, keys: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """The plan's bytes and XLA's, by program."""
    layout = make_layout(fsdp, tensor, decode_tensor=decode_tensor)
    parts = RunSpec(hintrl.load_config("base", {**KEYS, **keys}), read_spec(SIZES), layout, 2**33, 4799, (0,))
    run = shapes_of(parts)
    paging = run.sampler.paging
    decoder = run.sampler.engine.model
    planned = {
        "update": traffic.of_update_pass(parts.model, run.batcher.packer.sizes[-1]),
        "decode": traffic.of_decode_step(decoder, paging.slots * paging.shards / decoder.layout.batch_shards),
        "cast": traffic.of_move(parts.model),
    }
    return {
        phase.name: (traffic.bytes_sent(planned[phase.name]), emitted_bytes(compile_phase(phase).text))
        for phase in phases(run)
        if phase.name in planned
    }


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    table = []
    for name in sys.argv[1:] or CASES:
        for program, (planned, emitted) in compare(*CASES[name]).items():
            table.append([name, program, planned / 1e6, emitted / 1e6, f"{planned / emitted - 1:+.1%}"])
    print(tabulate(table, ["meshes", "program", "planned, MB", "emitted, MB", "difference"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
