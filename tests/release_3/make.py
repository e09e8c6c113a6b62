"""Wrote `stored.tar.xz`, with release 3 (commit 21d0ba8) installed: python make.py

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
from hintrl.demo import cipher

MINE = """\
from hintrl import Prompt, Sample, method
from hintrl.demo import lookup


def words(seed, run_state):
    return lookup.problem(seed + run_state.get("visits", 0))


@method(needs=["hints"])
def counting(problem, context):
    context.run_state.add("visits", 1)
    context.log("visits", context.run_state.get("visits", 0))
    group = yield Sample(Prompt(problem))
    return [group.taught_under(Prompt(problem, problem.hints[0]))]


def accuracy(completions, answer):
    return [float(text == gold) for text, gold in zip(completions, answer)]


def format(completions):
    return [1.0 for text in completions]


def long_enough(completions, least):
    return [float(len(text) >= length) for text, length in zip(completions, least)]


def teacher(message):
    return "Add the units to the tens."
"""
SMALL = {
    "steps": 4,
    "mesh.fsdp": 1,
    "rollout.problems_per_step": 4,
    "rollout.slots": 8,
    "optim.buffer_tokens": 64,
    "optim.function": "optax:sgd",  # it has no state, which keeps the checkpoints small
    "data.eval_limit": 8,
    "transcripts.every_steps": 2,
    "transcripts.problems": 1,
}
MIX = {
    "loss.teacher": "current",
    "mix.fresh.data.train": "mine.py:words",
    "mix.stored.data.train": "codes.jsonl",
}
RUNS = {
    "mixed": ("demo_tool:mine.py:counting", {**SMALL, **MIX}),
    "hatch": ("demo:hatch", {**SMALL, "rollout.look_ahead": 1}),
    "summed": ("demo:grpo", {**SMALL, "reward.function": "mine.py:accuracy,mine.py:format"}),
    "tenth": ("demo:hint", {**SMALL, "data.train": "words.jsonl", "data.eval": "", "seed": 3}),
}
REWARD = {"reward.function": "mine.py:long_enough"}


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def stop_after_two(row):
    if row["step"] == 2:
        os.kill(os.getpid(), signal.SIGTERM)


def store():
    from hintrl.demo import lookup

    Path("mine.py").write_text(MINE)
    write_rows("codes.jsonl", map(lookup.problem, range(20)))
    write_rows("words.jsonl", cipher.train_rows()[:40])
    write_rows("test.jsonl", [{**row, "least": 1} for row in cipher.eval_rows()[:6]])
    write_rows("sums.jsonl", [{"question": f"What is {n} + 40?", "answer": n + 40} for n in range(3)])

    resumed = {}
    for name, (config, keys) in RUNS.items():
        assert hintrl.train(config, name, keys, stop_after_two).step == 2
        shutil.copytree(name, "scratch")
        resumed[name] = hintrl.train(config, "scratch", keys).metrics
        shutil.rmtree("scratch")
    Path("resumed.json").write_text(json.dumps(resumed))
    hintrl.evaluate("tenth", ["test.jsonl"], "tenth/eval", limit=4, overrides=REWARD)
    hintrl.write_hints("sums.jsonl", "hinted.jsonl", "mine.py:teacher", limit=2)

    hintrl.report("tenth", "report.html", figures="none")
    page = Path("report.html")
    from plotly.offline import get_plotlyjs

    page.write_text(page.read_text().replace(get_plotlyjs(), ""))  # it is several megabytes, and not ours


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("stored.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        store()
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=anonymous)
