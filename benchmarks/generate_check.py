"""Compares the text of a greedy `hintrl eval` with that of transformers' `generate`. It needs torch.

python benchmarks/generate_check.py gsm8k/test.jsonl
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hintrl

MODEL, PROBLEMS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, 128


def main(file: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        hintrl.evaluate(MODEL, [file], out, limit=PROBLEMS, overrides={"eval.max_new_tokens": NEW_TOKENS})
        rows = [json.loads(line) for line in (Path(out) / "generations.jsonl").read_text().splitlines()]
    instruction = hintrl.load_config("base").prompt.instruction
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": f"{row['question']}\n\n{instruction}"}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    same = sum(row["completion"] == text for row, text in zip(rows, texts, strict=True))
    print(f"{same} of {len(rows)} texts are equal.")


if __name__ == "__main__":
    main(sys.argv[1])
