"""Wrote `stored.tar.xz`, with release 1 (commit cdaae91) installed: python make.py CHECKOUT_OF_THAT_RELEASE

Each run was stopped by SIGTERM after step 2 of 4. `unbroken.json` has the metrics of the same run without the stop.
"""

import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import hintrl

SMALL = {"steps": 4, "mesh.fsdp": 1, "rollout.problems_per_step": 12, "rollout.slots": 8, "data.eval_limit": 8}
SMALL |= {"optim.micro_batch_rows": 4, "transcripts.every_steps": 2, "transcripts.problems": 1}
RUNS = {
    "full": ("demo:hint", SMALL),
    "lora": ("demo:mentor", {**SMALL, "lora.rank": 2, "loss.kl_weight": 0.1}),
}
TASK = "hintrl.data.cipher:eval_rows"
ROWS = [{"question": f"What is {n} + 40?", "answer": n + 40} for n in range(3)]
TEACHER = "def write(message):\n    return 'Add the units to the tens.'\n"


def stop_after_two(row):
    if row["step"] == 2:
        os.kill(os.getpid(), signal.SIGTERM)


def store(release):
    for name, (config, keys) in RUNS.items():
        assert hintrl.train(config, name, keys, stop_after_two).step == 2
    with tempfile.TemporaryDirectory() as scratch:
        Path("unbroken.json").write_text(json.dumps(hintrl.train("demo:hint", scratch, SMALL).metrics))
    hintrl.export("lora", "export")
    hintrl.evaluate("export", [TASK], "evaluation", limit=4)

    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("teacher.py").write_text(TEACHER)
    hintrl.write_hints("rows.jsonl", "hinted.jsonl", "teacher.py:write", limit=2)

    # A gcloud that fails after the first look leaves the job as a closed laptop does.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "gcloud").write_text("#!/bin/sh\necho NOT_FOUND >&2\nexit 1\n")
        Path(scratch, "gcloud").chmod(0o755)
        launch = [sys.executable, release / "launch/tpu.py", "run", "job", "--tpu=v5e-16", "--zone=z", "--spot"]
        command = ["--poll_seconds=0.05", "--", "train", "--config=demo:hint", "--workdir=gs://b/run"]
        subprocess.run([*launch, *command], env={"PATH": scratch, "HINTRL_CACHE": "cache"})


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive, checkout = Path(__file__).resolve().with_name("stored.tar.xz"), Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        store(checkout)
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=anonymous)
