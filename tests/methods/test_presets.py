"""Every preset on the demo, teachers inside a run, and the probe."""

import math
import random
import re
import shutil
import time
from pathlib import Path

import pytest

import hintrl
from hintrl import HintRLError, cli
from hintrl.demo import cipher, cipher_teacher
from hintrl.methods.declarations import presets
from hintrl.training.diagnosis import Alerts
from hintrl.workdir.checkpoints import saved_steps
from tests.helpers import (
    SHORT_RUN,
    assert_same_run,
    metrics_of,
    start,
    steps_logged,
    train_arguments,
    wait_until,
    write_rows,
)
from tests.servers import completion, serve

pytestmark = pytest.mark.usefixtures("demo_model")
SMALL = {**SHORT_RUN, "steps": 2, "rollout.problems_per_step": 4, "data.eval_limit": 8, "checkpoint.keep_best": False}


def train(method, workdir, **overrides):
    return hintrl.train(f"demo:{method}", workdir, {**SMALL, **overrides})


def by_phase(completions):
    """Steps go: every group collapsed, every group correct, mixed."""
    return [{0: 0, 1: 1}.get(by_phase.phase, sum(text.encode()) % 2) for text in completions]


@pytest.mark.parametrize("preset", presets())
def test_a_preset_is_safe_when_all_collapse_or_all_succeed_and_trains_otherwise(tmp_path, preset, monkeypatch, said):
    from hintrl.training.trainer import Trainer

    step, by_phase.phase = Trainer.step, 1  # at the start, the solutions are correct
    monkeypatch.setattr(Trainer, "step", lambda t, s: (setattr(by_phase, "phase", t.progress.step), step(t, s))[1])
    keys = {
        "reward.function": "tests.methods.test_presets:by_phase",
        **({"method.attempts": 16} if preset in ("pope", "prefix_rl") else {}),
    }
    rows = train(preset, tmp_path, steps=3, **keys).metrics
    assert all(math.isfinite(x) for row in rows for x in row.values())
    assert not any(row.get("metrics/not_finite") or row.get("optim/skipped_updates") for row in rows)
    assert rows[1]["reward/trained"] <= 0
    assert rows[3]["tokens/trained"] > 0
    assert rows[3]["optim/grad_norm"] > 0
    distils = preset in ("opsd", "sdpo", "rlsd", "distil", "hint_distil", "sdar", "hint_sd")
    assert any("tokens/taught" in row for row in rows) == distils
    if preset == "dapo":
        assert "every group collapsed (40 problems)" in said.text
        assert rows[2]["groups/problems"] == 40


@pytest.mark.parametrize(
    "preset, message",
    [
        ("luffy", "column solution.* hintrl hints .* --kind solution"),
        ("scaf_grpo", "knowledge_components_parts.* --kind scaffold"),
        ("mentor", "needs a teacher"),
    ],
)
def test_a_method_names_what_is_missing(tmp_path, preset, message):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": n} for n in range(4)])
    with pytest.raises(HintRLError, match=message):
        hintrl.train(f"cpu:{preset}", tmp_path / "run", {"data.train": rows})


def breaks_at_step_three(completions):
    breaks_at_step_three.calls = getattr(breaks_at_step_three, "calls", 0) + 1
    return [1 / (breaks_at_step_three.calls <= 8 + 2 * 4)] * len(completions)


def test_a_checker_that_fails_on_a_whole_step_ends_the_run_and_loses_nothing(tmp_path):
    with pytest.raises(HintRLError, match="ZeroDivisionError"):
        train("grpo", tmp_path, steps=9, **{"reward.function": "tests.methods.test_presets:breaks_at_step_three"})
    assert saved_steps(tmp_path / "checkpoints") == [2]


def test_a_budget_of_tokens_ends_the_run(tmp_path):
    run = train("hint", tmp_path, steps=50, max_sampled_tokens=2000)
    spent = [row["tokens/sampled"] for row in run.metrics]
    assert sum(spent[:-1]) < 2000 <= sum(spent)
    assert "eval/accuracy" in run.metrics[-1]
    assert "Budget" in str(run)
    assert train("hint", tmp_path, steps=50, max_sampled_tokens=2000).step == run.step


def test_a_stored_hint_that_leaks_is_dropped_and_counted(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{**row, "abstract_hint": row["answer"]} for row in cipher.train_rows()])
    row = train("hint", tmp_path / "dropped", **{"data.train": rows}).metrics[1]
    assert (row["hints/leaked"], row["hints/dropped"], row["groups/rescued"]) == (4, 4, 0)
    row = train("answer_hint", tmp_path / "shown").metrics[1]
    assert (row["hints/leaked"], row["groups/rescued"]) == (4, 4)
    assert row["policy/entropy_hinted"] < row["policy/entropy_unhinted"]


def test_the_illusion_of_high_rewards_is_warned_of(said):
    def review(unhinted_gain):
        rows = [{"step": n, "reward/trained": n / 40, "reward/unhinted": unhinted_gain * n / 40} for n in range(41)]
        Alerts().review([{**row, "groups/collapsed": 1, "eval/accuracy": 0.1} for row in rows], 40)

    review(0.3)
    assert not said.text
    review(0)
    assert "illusion of high rewards" in said.text


def demo_server(delay=0.0):
    def answer(message):
        time.sleep(delay * random.random())
        return completion("Hello." if message == "Say hello." else cipher_teacher.teacher(message, 0))

    return serve(answer)


def test_a_run_is_the_same_whichever_reply_comes_first_and_pays_for_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    keys = {"steps": 3, "checkpoint.every_steps": 1, "checkpoint.keep_last": 3, "teacher.model": "m"}
    with demo_server() as server:
        train("mentor", tmp_path / "quick", **keys, **{"teacher.url": server.url, "teacher.concurrency": 1})
    with demo_server(0.1) as server:
        train("mentor", tmp_path / "slow", **keys, **{"teacher.url": server.url})
        paid = len(server.requests)
        for step in (2, 3):
            shutil.rmtree(tmp_path / f"slow/checkpoints/{step}")
        train("mentor", tmp_path / "slow", **keys, **{"teacher.url": server.url})
        assert (paid, len(server.requests)) == (1 + 3 * 4 * 3, paid + 1)
    assert_same_run(tmp_path / "quick", tmp_path / "slow")
    text = (tmp_path / "slow/transcripts/000001.txt").read_text()
    assert all(f"--- {part}" in text for part in ("diagnosis", "draft", "leak check: clean", "verdict", "hint written"))
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_teacher_whose_replies_fail_gets_as_many_fallbacks_as_allowed_then_a_checkpoint_and_a_stop(tmp_path, said):
    keys = {"steps": 9, "teacher.model": "m", "teacher.retries": 0, "teacher.max_failed_steps": 2}
    with serve(lambda _: completion("")) as server:
        server.script.append(completion("Hello."))
        with pytest.raises(HintRLError, match="failed in step 2"):
            train("mentor", tmp_path, **keys, **{"teacher.url": server.url})
    assert saved_steps(tmp_path / "checkpoints") == [1]
    assert "4 of 4 calls to the teacher failed" in said.text
    assert metrics_of(tmp_path)[1]["method/fallback"] == 1


@pytest.mark.long
@pytest.mark.parametrize("preset", ["mentor", "sage_light"])
def test_killed_and_resumed_equals_unbroken(tmp_path, preset):
    rows = write_rows(tmp_path / "rows.jsonl", cipher.train_rows()[:8])
    keys = {**SMALL, "steps": 24, "checkpoint.every_steps": 5, "data.train": rows}
    hintrl.train(f"demo:{preset}", tmp_path / "unbroken", keys)
    process = start(*train_arguments(f"demo:{preset}", tmp_path / "killed", keys))
    wait_until(lambda: steps_logged(tmp_path / "killed") > 6 and saved_steps(tmp_path / "killed/checkpoints"), process)
    process.kill()
    process.communicate()
    assert any(row.get("hints/share") for row in hintrl.train(f"demo:{preset}", tmp_path / "killed", keys).metrics)
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


def test_dapos_fresh_problems_survive_a_resume(tmp_path):
    keys = {"reward.function": "tests.methods.test_presets:rarely"}
    assert train("dapo", tmp_path / "unbroken", steps=3, **keys).metrics[1]["groups/problems"] > 4
    for steps in (1, 3):
        train("dapo", tmp_path / "resumed", steps=steps, **keys)
    assert metrics_of(tmp_path / "resumed")[2:] == metrics_of(tmp_path / "unbroken")[2:]


def rarely(completions):
    return [sum(text.encode()) % 11 == 0 and len(set(text)) == 9 for text in completions]


def test_the_policy_can_be_the_teacher(tmp_path):
    keys = {"teacher.model": "policy", "teacher.max_tokens": 24, "method.diagnose_template": "?{answer}"}
    keys |= {"method.generation": False, "method.judgment": False, "prompt.max_tokens": 32}
    row = train("mentor", tmp_path, steps=1, **keys).metrics[1]
    assert (row["teacher/calls"], row["teacher/failures"], row["teacher/tokens"]) == (4, 0, 4 * 21)


def test_the_probe_writes_what_the_teacher_said_and_overwrites_nothing(tmp_path):
    file = tmp_path / "new/probe.txt"
    probe = hintrl.probe("demo:mentor", SMALL, limit=8, transcripts=file)
    text = file.read_text()
    assert len(re.findall(r"^===== problem \S+: ", text, re.MULTILINE)) == 8
    assert text.count(": rescued") == probe.rescued_by_hints > 0
    assert text.count("--- diagnosis") == text.count("--- the hint is blanked") == probe.collapsed
    with pytest.raises(HintRLError, match="exists"):
        hintrl.probe("demo:mentor", SMALL, transcripts=file)
    with pytest.raises(HintRLError, match="the same file"):
        hintrl.probe("demo:mentor", SMALL, out=tmp_path / "both.jsonl", transcripts=tmp_path / "both.jsonl")


def test_the_probe_sets_hints_against_a_re_roll_and_selects_rows(tmp_path):
    probe = hintrl.probe("demo:hint", SMALL, limit=16)
    assert (probe.collapsed, probe.rescued_by_reroll) == (16, 0)
    assert probe.rescued_by_hints >= 4

    rows = [
        {**row, "question": f"{row['question']}[{row['answer']}]", "abstract_hint": ""}
        for row in cipher.eval_rows()[:3]
    ]
    keys = {**SMALL, "data.train": write_rows(tmp_path / "rows.jsonl", rows + cipher.train_rows()[:8])}
    hintrl.probe("demo:grpo", keys, out=tmp_path / "hard.parquet", max_pass_rate=0, min_hinted_pass_rate=0.1)
    hard = [problem.columns for problem in hintrl.read_data(tmp_path / "hard.parquet")]
    assert 0 < len(hard) <= 8
    assert all(row["pass_rate"] == 0 < row["hinted_pass_rate"] and row["level_1"] for row in hard)


@pytest.mark.long
def test_the_guides_code_runs_as_written(quest_model, tmp_path, monkeypatch):
    docs = Path(__file__).parents[2] / "docs"
    guide = (docs / "own_method.md").read_text()
    (tmp_path / "my_method.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    small = [f"--config.{key}={value}" for key, value in SMALL.items()]
    for command in "".join(re.findall(r"```bash\n(.*?)```", guide, re.DOTALL)).replace("\\\n", "").splitlines():
        assert cli.main([*command.split()[1:], *small]) == 0
    first, anchored = (metrics_of(tmp_path / f"runs/{name}") for name in ("persist", "anchored"))
    assert 1 <= first[1]["method/tries"] <= 3
    assert first[1]["groups/rescued"] > 0
    assert 0 < anchored[1]["aapo/gate"] < 1
    assert anchored[1]["loss/anchor"] > 0
    example = re.search(r"```python\n(.*?)```", (docs / "library.md").read_text(), re.DOTALL)[1]
    exec(example.replace('t")', 't", SMALL)', 1), {"SMALL": SMALL})
    assert (tmp_path / "own-model/model.safetensors").exists()
