"""TRL on the workload: peer_trl.py MODEL steps|bfloat16|ragged REPEATS"""

import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl
import workload as w


def steps(model: str, repeats: int, bfloat16: bool) -> None:
    clock, gpu = w.Clock(repeats, warm_up=not bfloat16), torch.cuda.is_available()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {w.NEW_TOKENS}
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
            bf16=bfloat16,
            model_init_kwargs={"dtype": torch.bfloat16 if bfloat16 else torch.float32},
            gradient_checkpointing=False,
            per_device_train_batch_size=w.GROUP,
            gradient_accumulation_steps=w.PROMPTS,
            num_generations=w.GROUP,
            max_completion_length=w.NEW_TOKENS,
            learning_rate=w.LEARNING_RATE,
            beta=0.0,
            loss_type="grpo",
            max_steps=len(clock.kinds),
            save_strategy="no",
            report_to="none",
        )
        rows = datasets.Dataset.from_list([{"prompt": w.prompt(n) + "\n\n"} for n in range(w.PROMPTS)])
        trl.GRPOTrainer(model, reward, settings, rows, callbacks=[Ticking()]).train()


def ragged(path: str, repeats: int) -> None:
    """`generate`, as TRL calls it, with each row stopped at its length."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(device)
    texts = [w.prompt(n) + "\n\n" for n in range(w.RAGGED_PROMPTS) for _ in range(w.GROUP)]
    inputs = transformers.AutoTokenizer.from_pretrained(path)(texts, return_tensors="pt").to(device)
    assert inputs["input_ids"].shape[1] == w.PROMPT_TOKENS
    ends = torch.tensor(w.ragged_lengths(), device=device) + w.PROMPT_TOKENS
    stop = transformers.StoppingCriteriaList([lambda tokens, *_, **__: tokens.shape[1] >= ends])
    for _ in range(repeats):
        started = time.perf_counter()
        output = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=w.RAGGED_CAP, stopping_criteria=stop)
        assert output.cpu().shape[1] == w.PROMPT_TOKENS + w.RAGGED_CAP
        w.report("ragged", seconds=time.perf_counter() - started)


if __name__ == "__main__":
    _, folder, task, count = sys.argv
    ragged(folder, int(count)) if task == "ragged" else steps(folder, int(count), task == "bfloat16")
