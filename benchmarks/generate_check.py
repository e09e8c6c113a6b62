"""Compares the text of a greedy `hintrl eval` with that of transformers' `generate`, in float32. It needs torch.

python benchmarks/generate_check.py gsm8k/test.jsonl [--model MODEL] [--thinking on off]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hintrl

DATE_LINE = "Today Date: 26 July 2024"  # hintrl fixes the date in SmolLM3's prompt, so that a result does not follow it


def evaluated(arguments: argparse.Namespace, thinks: bool) -> list[dict[str, Any]]:
    """The rows of an evaluation. It has its own process, so that two copies of the model are never in memory."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--model", arguments.model, "--tasks", arguments.file, "--out", out, f"--limit={arguments.problems}"]
        keys = [f"--config.eval.max_new_tokens={arguments.tokens}", f"--config.prompt.thinking={thinks}"]
        subprocess.run([sys.executable, "-m", "hintrl", "eval", *flags, *keys], check=True, stdout=sys.stderr)
        return [json.loads(line) for line in (Path(out) / "generations.jsonl").read_text().splitlines()]


def generated(model: Any, tokenizer: Any, questions: list[str], thinks: bool, most_tokens: int) -> list[str]:
    instruction = hintrl.load_config("base").prompt.instruction
    chats = [[{"role": "user", "content": f"{question}\n\n{instruction}"}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False, enable_thinking=thinks)
    dated = [re.sub("Today Date: .*", DATE_LINE, prompt) for prompt in prompts]
    inputs = tokenizer(dated, add_special_tokens=False, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=most_tokens)
    return tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--problems", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--thinking", nargs="+", choices=["on", "off"], default=["on"])
    arguments = parser.parse_args()

    ours = {mode: evaluated(arguments, mode == "on") for mode in arguments.thinking}
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    for mode, rows in ours.items():
        texts = generated(model, tokenizer, [row["question"] for row in rows], mode == "on", arguments.tokens)
        unequal = [
            (row["completion"], text) for row, text in zip(rows, texts, strict=True) if row["completion"] != text
        ]
        print(f"With thinking {mode}, {len(rows) - len(unequal)} of {len(rows)} texts are equal.")
        for own, theirs in unequal:
            print(f"  hintrl:       {own!r}\n  transformers: {theirs!r}")


if __name__ == "__main__":
    main()
