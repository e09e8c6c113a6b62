"""Where hintrl knows that a result would be wrong, it mends it, sets the row aside, or refuses."""

import datetime
import os
import signal

import jax.numpy as jnp
import pytest

import hintrl
from hintrl import HintRLError, Prompt, Sample, rl
from hintrl.data import order
from hintrl.demo import cipher
from hintrl.demo.leaderboard import Leaderboard, RunResult
from hintrl.grading.grader import Grader
from hintrl.messages import Message
from hintrl.text.chat import ChatFormat
from hintrl.text.tokenizer import Tokenizer
from hintrl.training.data_loader import DataLoader, ProblemStream
from hintrl.workdir.checkpoints import read_progress, saved_steps
from hintrl.workdir.models import open_model
from tests.helpers import BARE, PROBLEM, SHORT_RUN, group_of, read_rows, write_rows
from tests.servers import completion, serve

pytestmark = pytest.mark.usefixtures("demo_model")
SMALL = {**SHORT_RUN, "steps": 1, "rollout.problems_per_step": 4, "data.eval_limit": 4, "transcripts.problems": 99}
ONE_DEVICE = {"mesh.fsdp": 1, "rollout.slots": 8}
ROWS = cipher.train_rows()[:20]


def accuracy(completions, answer):
    return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]


def tidy(completions):
    return [1.0 for _ in completions]


def questions_trained(workdir):
    return {row["question"] for file in workdir.glob("transcripts/*.jsonl") for row in read_rows(file)}


def test_one_named_reward_decides_what_is_correct(tmp_path):
    keys = {**SMALL, "reward.function": [accuracy, tidy]}
    with pytest.raises(HintRLError, match=r"reward\.correct_by=accuracy"):
        hintrl.train("demo:grpo", tmp_path / "run", keys)
    for name, deciding in {"named": {"reward.correct_by": "accuracy"}, "marked": {"reward.correct_at": 2}}.items():
        run = hintrl.train("demo:grpo", tmp_path / name, {**keys, **deciding})
        assert (run.accuracy, run.metrics[-1]["groups/collapsed"], run.metrics[-1]["reward/unhinted"]) == (0, 4, 1)


def test_evaluated_problems_leave_the_training_set(tmp_path):
    files = {"data.train": write_rows(tmp_path / "a", ROWS[:8]), "data.eval": write_rows(tmp_path / "b", ROWS[4:8])}
    hintrl.train("demo:grpo", tmp_path / "run", {**SMALL, **files, "steps": 2})
    assert questions_trained(tmp_path / "run") == {row["question"] for row in ROWS[:4]}
    with pytest.raises(HintRLError, match="leaves none to train on"):
        hintrl.train("demo:grpo", tmp_path / "same", {**SMALL, **files, "data.train": files["data.eval"]})


def test_the_held_out_tenth_ignores_the_seed_and_holds_in_a_run_that_starts_from_this_one(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", ROWS)
    keys = {**SMALL, "data.train": file, "data.eval": "", "steps": 5}  # a whole epoch
    hintrl.train("demo:sft", tmp_path / "sft", {**keys, "seed": 1})
    hintrl.train("demo:grpo", tmp_path / "other_seed", {**keys, "seed": 2})
    trained = questions_trained(tmp_path / "sft")
    assert len(trained) == 18
    assert questions_trained(tmp_path / "other_seed") == trained

    exported = hintrl.export(tmp_path / "sft", tmp_path / "export")
    more = write_rows(tmp_path / "more.jsonl", cipher.train_rows()[:60])
    later = {**keys, "model.path": str(exported), "data.train": more, "data.eval_limit": 0, "steps": 14}
    hintrl.train("demo:grpo", tmp_path / "rl", later)
    held_out = {row["question"] for row in cipher.train_rows()[:60]} - questions_trained(tmp_path / "rl")
    assert len(held_out) == 6
    assert held_out & {row["question"] for row in ROWS} == {row["question"] for row in ROWS} - trained

    for model, count in {exported: 18, f"{tmp_path}/sft@0": 0}.items():
        results = hintrl.evaluate(model, [file], tmp_path / f"scores{count}", overrides=ONE_DEVICE)
        assert f"The run trained on {count} of the 20 problems" in str(results)


def test_a_response_gets_the_room_that_is_left_and_a_prompt_without_any_has_failed(tmp_path, demo_model):
    context = open_model(str(demo_model)).spec.context
    rows = [{"question": "a" * length, "answer": "a"} for length in (5, context - 8, context, 5 * context)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    keys = {**SMALL, "data.eval": file, "reward.function": tidy}
    run = hintrl.train("demo:grpo", tmp_path / "run", keys)
    assert (run.metrics[0]["eval/problems"], run.metrics[0]["eval/cut_off"] >= 0.5) == (4, True)

    results = hintrl.evaluate(run.workdir, [file], tmp_path / "scores", overrides=ONE_DEVICE)
    task = results.tasks["rows"]
    assert (task["problems"], task["too_long"], task["accuracy"] <= 0.5) == (4, ["3", "4"], True)
    assert "2 of the 4 problems of rows leave no room" in str(results)
    lengths = {row["id"]: len(row["completion_ids"]) for row in read_rows(tmp_path / "scores/generations.jsonl")}
    assert 0 < lengths["2"] <= 8
    assert hintrl.evaluate(None, [], tmp_path / "scores", regrade=True).tasks["rows"]["accuracy"] == task["accuracy"]


def shows(problem, context):
    group = yield Sample(Prompt(problem, problem.hints[0]), 2)
    context.log("shown", group.hinted)
    return [group]


def teaches(problem, context):
    group = yield Sample(Prompt(problem), 2)
    return [group.taught_under(Prompt(problem, problem.hints[0]))]


def test_a_users_method_is_not_given_a_hint_that_leaks_unless_it_reveals_on_purpose(tmp_path):
    @hintrl.method(reveals=True)
    def reveals(problem, context):
        return (yield from shows(problem, context))

    leaking = write_rows(tmp_path / "rows.jsonl", [{**row, "abstract_hint": row["answer"]} for row in ROWS])

    def step(method, **keys):
        keys = {**SMALL, "data.train": leaking, **keys}
        return hintrl.train("demo", tmp_path / method.__name__, keys, method=method).metrics[-1]

    assert (step(shows)["method/shown"], step(reveals)["method/shown"]) == (0, 1)
    assert not step(teaches, **{"loss.teacher": "current"}).get("tokens/taught")


def test_a_hint_is_withheld_when_the_leak_check_times_out(tmp_path, monkeypatch):
    def too_slow(*arguments, **options):
        raise TimeoutError

    monkeypatch.setattr(Grader, "ask_checker", too_slow)
    rows = [{"question": row["question"], "answer": r"\sqrt{2}", "hint": "$2^{1/2}$"} for row in ROWS]
    keys = {**SMALL, "data.train": write_rows(tmp_path / "rows.jsonl", rows), "prompt.max_tokens": 32}
    keys["reward.grader"] = "auto"
    row = hintrl.train("demo:hint", tmp_path / "run", keys).metrics[-1]
    assert (row["hints/leak_check_failed"], row["hints/dropped"], row["hints/share"]) == (4, 4, 0)


def test_a_forced_prefix_is_kept_under_the_bare_prompt():
    group = group_of([0, 1], Prompt(PROBLEM, "a hint", prefix="8 9"))
    assert {rollout.trained_under for rollout in group.trained_under(BARE).rollouts} == {BARE.with_prefix("8 9")}


@pytest.mark.parametrize(("method", "solution"), [("luffy", "a1" * 20), ("luffy", "a1"), ("sft", "a1" * 20)])
def test_a_row_whose_solution_cannot_be_trained_on_is_set_aside_at_the_start(tmp_path, said, method, solution):
    unusable = [{**row, "solution": solution} for row in ROWS[4:]]
    keys = {**SMALL, "steps": 2, "data.train": write_rows(tmp_path / "rows.jsonl", ROWS[:4] + unusable)}
    hintrl.train(f"demo:{method}", tmp_path / "run", keys)
    assert questions_trained(tmp_path / "run") == {row["question"] for row in ROWS[:4]}
    assert "16 row(s)" in said.text
    write_rows(keys["data.train"], unusable)
    with pytest.raises(HintRLError, match=r"Every row of .* is set aside"):
        hintrl.train(f"demo:{method}", tmp_path / "none", keys)


@pytest.mark.parametrize("failure", [(500, "{}"), completion("")], ids=["down", "empty"])
def test_a_step_in_which_every_teacher_call_failed_is_not_trained(tmp_path, failure):
    with serve(lambda message: failure) as server:
        keys = {**SMALL, "teacher.url": server.url, "teacher.model": "the-model", "teacher.retries": 0}
        server.script = [completion("Hello.")]
        with pytest.raises(HintRLError, match="Every call to the teacher failed in step 1"):
            hintrl.train("demo:mentor", tmp_path / "run", keys)
        assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [0]
        server.answer = lambda message: completion("HIGH")
        assert hintrl.train("demo:mentor", tmp_path / "run", keys).metrics[-1]["teacher/failures"] == 0


def test_a_loss_that_asks_whether_there_is_data_gets_it(tmp_path):
    def weighs(problem, context):
        group = yield Sample(Prompt(problem), 2)
        return [group.with_rollouts(rollout.with_data(weight=3.0) for rollout in group.rollouts)]

    def loss(group):
        weight_GT = group.data["weight"] if "weight" in group.data else jnp.ones_like(group.log_probs_GT)
        return rl.builtin_loss(group)[0], {"weight": weight_GT}

    keys = {**SMALL, "loss.function": loss}
    assert hintrl.train("demo", tmp_path / "with", keys, method=weighs).metrics[-1]["loss/weight"] == pytest.approx(3)
    assert hintrl.train("demo:grpo", tmp_path / "without", keys).metrics[-1]["loss/weight"] == pytest.approx(1)


def test_a_calls_seed_is_joined_with_the_configs():
    def sampled(seed):
        model, state = hintrl.load_model("demo:grpo", {**ONE_DEVICE, "seed": seed}, trainable=False)
        (group,) = model.sample(state, hintrl.read_data(model.config.data.train)[:1], seed=1)
        return [rollout.tokens for rollout in group.rollouts]

    assert sampled(0) == sampled(0) != sampled(1)


def test_a_template_that_asks_for_the_date_is_not_given_todays(demo_model):
    tokenizer = Tokenizer.load(demo_model)
    tokenizer.inner.chat_template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    text = tokenizer.decode(ChatFormat(tokenizer, True, False).prompt((Message("user", "abc"),)))
    assert text == "2024abc" != f"{datetime.date.today().year}abc"


def test_the_best_checkpoint_may_be_the_initial_model(tmp_path, demo_model):
    told = [{**row, "question": f"{row['question']}[{row['answer']}]"} for row in cipher.eval_rows()[:4]]
    keys = {**SMALL, "data.eval": write_rows(tmp_path / "told.jsonl", told), "optim.learning_rate": 0.5}
    run = hintrl.train("demo:sft", tmp_path / "run", keys)
    assert ([row["eval/accuracy"] for row in run.metrics], run.best_step) == ([1, 0], 0)
    best = hintrl.evaluate(f"{run.workdir}@best", [keys["data.eval"]], tmp_path / "scores", overrides=ONE_DEVICE)
    assert best.tasks["told"]["accuracy"] == 1
    assert hintrl.load_model(f"{run.workdir}@best", ONE_DEVICE)[0].step == 0


def test_the_stored_retention_holds_until_it_is_changed(tmp_path):
    keys = {**SMALL, "checkpoint.every_steps": 1, "checkpoint.keep_best": False}
    hintrl.train("demo:grpo", tmp_path / "run", {**keys, "steps": 4, "checkpoint.keep_every_steps": 2})
    hintrl.train("demo:grpo", tmp_path / "run", {**keys, "steps": 7})
    checkpoints = hintrl.train("demo:grpo", tmp_path / "run", {**keys, "steps": 7}).workdir / "checkpoints"
    assert saved_steps(checkpoints) == [2, 4, 6, 7]
    hintrl.train("demo:grpo", tmp_path / "run", {**keys, "steps": 8, "checkpoint.keep_every_steps": 0})
    assert saved_steps(checkpoints) == [7, 8]


def counts(problem, context):
    context.memory["visits"] = context.memory.get("visits", 0) + 1
    context.run_state.add("visits", 1)
    group = yield Sample(Prompt(problem), 2)
    return [group] if context.rng.random() < 0.5 else []


def curriculum(seed, run_state):
    return cipher.train_rows()[(seed + run_state.get("visits", 0)) % 200]


@pytest.mark.parametrize("is_generated", [False, True])
def test_a_resume_under_look_ahead_has_the_unbroken_runs_problems_and_memory(tmp_path, is_generated):
    def stop(row):
        if row["step"] in (2, 3):
            os.kill(os.getpid(), signal.SIGTERM)

    source = curriculum if is_generated else write_rows(tmp_path / "rows.jsonl", ROWS[:4])
    keys = {**SMALL, "steps": 5, "rollout.look_ahead": 1, "rollout.max_rounds": 3, "data.train": source}
    keys["rollout.problems_per_step"] = 2
    whole = hintrl.train("demo", tmp_path / "whole", keys, method=counts)
    assert [hintrl.train("demo", tmp_path / "parts", keys, stop, counts).step for _ in range(3)] == [2, 3, 5]

    def course(workdir):
        progress = read_progress(workdir / "checkpoints", 5)
        files = sorted(workdir.glob("transcripts/*.jsonl"))
        return progress.memory, progress.run_state, [sorted(row["question"] for row in read_rows(x)) for x in files]

    assert course(whole.workdir) == course(whole.workdir.with_name("parts"))


def test_a_method_is_ranked_on_the_tasks_that_it_ran():
    def finish(entrant, task, score):
        return RunResult(entrant, task, 0, score, 200, 1, None, 0, None)

    finishes = [finish("everywhere", task, 0.6) for task in ("demo", "demo_tool", "demo_habit")]
    assert Leaderboard([*finishes, finish("once", "demo", 1.0)]).variants == ["once", "everywhere"]


def test_a_mix_shuffles_each_file_once_an_epoch(monkeypatch):
    hashed = []
    derive_seed = order.derive_seed
    monkeypatch.setattr(order, "derive_seed", lambda *names: hashed.append(names) or derive_seed(*names))
    streams = [ProblemStream([PROBLEM] * size, str(size)) for size in (100, 101, 102)]
    assert len(DataLoader(streams, 0).take(0, 60, {})) == 60
    assert len(hashed) == 303
