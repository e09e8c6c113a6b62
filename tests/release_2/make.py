"""Wrote `stored.tar.xz`, with release 2 (commit fdd293c) installed: python make.py

Each run was stopped by SIGTERM after step 2 of 4. `resumed.json` has the metrics with which that release went on.
"""

import json
import os
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path

import hintrl

SMALL = {
    "steps": 4,
    "mesh.fsdp": 1,
    "rollout.problems_per_step": 12,
    "rollout.slots": 8,
    "optim.buffer_tokens": 32,
    "data.eval_limit": 8,
    "transcripts.every_steps": 2,
    "transcripts.problems": 1,
}
CHAT = {
    "data.train": "chat.jsonl",
    "data.eval": "chat.jsonl",
    "reward.grader": "auto",
    "rollout.problems_per_step": 4,
    "prompt.max_tokens": 48,
    "prompt.choice_instruction": "",
    "lora.rank": 1,  # keeps the checkpoint small
}
RUNS = {
    "ahead": ("demo:hint", {**SMALL, "rollout.look_ahead": 1}),
    "averaged": ("demo:hint_distil", {**SMALL, "lora.rank": 2, "loss.teacher": "average", "loss.teacher_rate": 0.25}),
    "chat": ("demo:grpo", {**SMALL, **CHAT}),
}
CHAT_ROWS = [
    {
        "prompt": [{"role": "system", "content": "be brief"}, {"role": "user", "content": f"{word}?\n(A) 1\n(B) 2"}],
        "answer": "(B)",
    }
    for word in ("abc", "bcd", "cde", "def")
]


def stop_after_two(row):
    if row["step"] == 2:
        os.kill(os.getpid(), signal.SIGTERM)


def store():
    Path("chat.jsonl").write_text("".join(json.dumps(row) + "\n" for row in CHAT_ROWS))
    resumed = {}
    for name, (config, keys) in RUNS.items():
        assert hintrl.train(config, name, keys, stop_after_two).step == 2
        shutil.copytree(name, "scratch")
        resumed[name] = hintrl.train(config, "scratch", keys).metrics
        shutil.rmtree("scratch")
    Path("resumed.json").write_text(json.dumps(resumed))
    hintrl.export("averaged", "adapter", adapter=True)
    hintrl.evaluate("chat", ["chat.jsonl"], "evaluation", limit=2)


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("stored.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        store()
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=anonymous)
