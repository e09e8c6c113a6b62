"""TRL on the workload: peer_trl.py MODEL dense|real STEPS float32|bf16"""

import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl
import workload as w


def end_rows_at(lengths: list[int], model: Any) -> None:
    """Each row writes the stop token as its last, so `generate` and TRL treat it as a real end."""
    generate, stop = model.generate, model.config.eos_token_id

    def force_stop(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, stop] = torch.where(torch.tensor(lengths) + w.PROMPT_TOKENS == tokens.shape[1] + 1, 1e4, -1e4)
        return scores

    processors = transformers.LogitsProcessorList([force_stop])
    model.generate = lambda **arguments: generate(**arguments, logits_processor=processors)


def steps(model: str, kind: str, count: int, bf16: bool) -> None:
    """The weights are float32 either way; `bf16` is autocast."""
    clock, gpu = w.Clock(kind, count, warm_up=False), torch.cuda.is_available()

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
            bf16=bf16,
            model_init_kwargs={"dtype": torch.float32},
            gradient_checkpointing=False,
            per_device_train_batch_size=w.GROUP,
            gradient_accumulation_steps=w.PROMPTS,
            num_generations=w.GROUP,
            max_completion_length=w.cap(kind),
            learning_rate=w.LEARNING_RATE,
            beta=0.0,
            loss_type="grpo",
            max_steps=len(clock.labels),
            save_strategy="no",
            report_to="none",
        )
        rows = datasets.Dataset.from_list([{"prompt": w.prompt(n) + "\n\n"} for n in range(w.PROMPTS)])
        trainer = trl.GRPOTrainer(model, reward, settings, rows, callbacks=[Ticking()])
        end_rows_at(w.lengths(kind), trainer.model)
        trainer.train()


if __name__ == "__main__":
    steps(sys.argv[1], sys.argv[2], int(sys.argv[3]), bf16=sys.argv[4] == "bf16")
