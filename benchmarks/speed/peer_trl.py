"""TRL on the workload: peer_trl.py MODEL dense|real STEPS float32|bf16[+continuous]"""

import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl
import workload as w
from transformers.generation.continuous_batching import ContinuousBatchingManager

# By default the cache takes half of the machine's memory. Small blocks let a group share its prompt.
CACHE_SIZES = {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 512}


def end_rows_at(lengths: list[int], model: Any) -> None:
    """Each row writes the stop token as its last, so `generate` and TRL treat it as a real end."""
    generate, stop = model.generate, model.config.eos_token_id

    def force_stop(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, stop] = torch.where(torch.tensor(lengths) + w.PROMPT_TOKENS == tokens.shape[1] + 1, 1e4, -1e4)
        return scores

    processors = transformers.LogitsProcessorList([force_stop])
    model.generate = lambda **arguments: generate(**arguments, logits_processor=processors)


def end_requests_at(lengths: list[int]) -> None:
    """The same under continuous batching, where each request has a limit of its own."""
    add_request = ContinuousBatchingManager.add_request

    def scripted(manager: Any, request_id: str, **arguments: Any) -> Any:
        row = int(request_id.removeprefix("req_")) % len(lengths)
        return add_request(manager, request_id=request_id, **{**arguments, "max_new_tokens": lengths[row]})

    ContinuousBatchingManager.add_request = scripted


def steps(model: str, kind: str, count: int, bf16: bool, continuous: bool) -> None:
    """`bf16` is autocast over float32 weights.

    Under continuous batching, TRL would cast the weights themselves, and then fail in autocast's wrapper. So there the
    weights are loaded in bfloat16, with no autocast.
    """
    clock, gpu = w.Clock(kind, count), torch.cuda.is_available()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert [len(ids) for ids in completion_ids] == w.lengths(kind)
        return [x for group in range(w.PROMPTS) for x in w.rewards(clock.kind, group)]

    class Ticking(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            clock.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if gpu:
                torch.cuda.synchronize()
            clock.tick(device_gib=torch.cuda.max_memory_allocated() / 2**30 if gpu else 0)

    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.GRPOConfig(
            scratch,
            use_cpu=not gpu,
            bf16=bf16 and not continuous,
            model_init_kwargs={"dtype": torch.bfloat16 if bf16 and continuous else torch.float32},
            gradient_checkpointing=False,
            per_device_train_batch_size=w.GROUP,
            gradient_accumulation_steps=w.PROMPTS,
            num_generations=w.GROUP,
            max_completion_length=w.cap(kind),
            learning_rate=w.LEARNING_RATE,
            beta=0.0,
            loss_type="grpo",
            max_steps=len(clock.labels),
            use_transformers_continuous_batching=continuous,
            transformers_continuous_batching_config=CACHE_SIZES if continuous else None,
            save_strategy="no",
            report_to="none",
        )
        rows = datasets.Dataset.from_list([{"prompt": w.prompt(n) + "\n\n"} for n in range(w.PROMPTS)])
        trainer = trl.GRPOTrainer(model, reward, settings, rows, callbacks=[Ticking()])
        if continuous:
            end_requests_at(w.lengths(kind))
        else:
            end_rows_at(w.lengths(kind), trainer.model)
        trainer.train()


if __name__ == "__main__":
    steps(
        sys.argv[1], sys.argv[2], int(sys.argv[3]), bf16="bf16" in sys.argv[4], continuous="continuous" in sys.argv[4]
    )
