"""A stored result is redone or refused when what it came from has changed, and unlike ones are never compared."""

import csv
import json
import signal
import sys

import pytest

import hintrl
from hintrl import HintRLError
from hintrl.demo import cipher
from hintrl.training.trainer import Trainer
from tests.helpers import SHORT_RUN, read_rows, write_rows
from tests.servers import completion, serve

pytestmark = pytest.mark.usefixtures("demo_model", "in_a_folder")
SMALL = {**SHORT_RUN, "steps": 1, "rollout.problems_per_step": 4, "data.eval_limit": 4}
ONE_DEVICE = {"mesh.fsdp": 1, "rollout.slots": 8}
MINE = """\
from hintrl import Prompt, Sample

BONUS = 0


def long_enough(completions, least):
    return [float(len(text) >= length) for text, length in zip(completions, least)]


def prize():
    return 1


class Game:
    def reset(self, least, **row):
        self.least = least

    def get_reward(self):
        return prize() * (self.least < 50)


def words(seed):
    return {"question": f"ab{seed % 1000}", "answer": "c1", "least": 1}


def tried(problem, context):
    context.log("bonus", BONUS)
    return [(yield Sample(Prompt(problem), 2))]


def teacher(message):
    return "Think of tens."


def second_teacher(message):
    return "Count upwards."
"""
REWARD = {"reward.function": "mine.py:long_enough"}
GAME = {"task.environment": "mine.py:Game"}


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine.py").write_text(MINE)
    write_rows(tmp_path / "test.jsonl", [{**row, "least": 1} for row in cipher.eval_rows()[:4]])
    write_rows(tmp_path / "train.jsonl", [{**row, "least": 1} for row in cipher.train_rows()[:40]])
    write_rows(tmp_path / "sums.jsonl", [{"question": f"What is {n} + 40?", "answer": n + 40} for n in range(3)])


@pytest.fixture
def edit(tmp_path):
    def edit(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new))

    return edit


@pytest.fixture(scope="module")
def model(demo_model, tmp_path_factory):
    return hintrl.train("demo:grpo", tmp_path_factory.mktemp("model") / "run", SMALL).workdir


def accuracy(model, keys, task="test.jsonl", out="scores", **options):
    results = hintrl.evaluate(model, [task], out, overrides={**ONE_DEVICE, **keys}, **options)
    return next(iter(results.tasks.values()))["accuracy"]


def test_eval_grades_again_after_a_change_to_a_column_that_the_reward_reads(model, edit):
    assert accuracy(model, REWARD) == 1
    edit("test.jsonl", '"least": 1', '"least": 99')
    assert accuracy(model, REWARD) == 0


@pytest.mark.parametrize(
    "change", [("test.jsonl", '"least": 1', '"least": 99'), ("mine.py", "return 1\n", "return 0.0\n")]
)
def test_eval_refuses_episodes_of_another_column_or_another_environment(model, edit, change):
    assert accuracy(model, GAME) == accuracy(model, GAME) == 1
    edit(*change)
    with pytest.raises(HintRLError, match="Use a new --out"):
        accuracy(model, GAME)
    assert accuracy(model, GAME, out="again") == 0


def test_episodes_with_no_record_of_their_code_are_played_again_and_kept(model, edit, tmp_path):
    assert accuracy(model, GAME) == 1
    earlier = read_rows(tmp_path / "scores/generations.jsonl")
    edit("scores/evaluation.json", '"digests"', '"unknown"')  # as an earlier release stored it
    edit("scores/evaluation.json", "the code of ", "unknown ")
    edit("mine.py", "return 1\n", "return 0.0\n")
    assert accuracy(model, GAME) == accuracy(model, GAME) == 0
    assert read_rows(tmp_path / "scores/generations-earlier.jsonl") == earlier


def test_the_environment_may_be_the_reward_that_decides(model, edit):
    edit("mine.py", "return 1\n", "return 0.0\n")
    for deciding, expected in {"environment": 0, "long_enough": 1}.items():
        assert accuracy(model, {**GAME, **REWARD, "reward.correct_by": deciding}, out=deciding) == expected


def test_eval_follows_an_edit_to_a_generator_whatever_the_limit(model, edit):
    assert accuracy(model, REWARD, "mine.py:words", limit=4) == 1
    edit("mine.py", '"least": 1', '"least": 99')
    assert accuracy(model, REWARD, "mine.py:words", limit=2) == 0
    assert accuracy(model, REWARD, "mine.py:words", limit=4) == 0


def test_results_keep_every_task_of_one_model_and_an_edit(model, demo_model, edit, tmp_path):
    accuracy(model, {}, "a=test.jsonl")
    accuracy(model, {}, "b=train.jsonl", limit=2)
    assert list(json.loads((tmp_path / "scores/results.json").read_text())["tasks"]) == ["a", "b"]
    with pytest.raises(HintRLError, match="model: was"):
        accuracy(demo_model, {}, "c=test.jsonl")
    edit("scores/results.json", '"format": 1', '"format": 1, "note": "mine"')
    with pytest.raises(HintRLError, match="was edited"):
        accuracy(model, {}, "a=test.jsonl")


@pytest.mark.parametrize("file", ["train.jsonl", "test.jsonl"])
def test_a_resume_refuses_a_change_to_a_column_that_is_read_and_no_other(edit, file):
    keys = {**SMALL, **REWARD, "data.train": "train.jsonl", "data.eval": "test.jsonl"}
    hintrl.train("demo:grpo", "run", keys)
    edit(file, '"least": 1', '"note": "x", "least": 1')
    hintrl.train("demo:grpo", "run", {**keys, "steps": 2})
    edit(file, '"least": 1', '"least": 99')
    with pytest.raises(HintRLError, match="the rows of data"):
        hintrl.train("demo:grpo", "run", {**keys, "steps": 3})


def test_a_sweep_leaves_out_a_run_of_edited_code_or_of_a_larger_budget(edit):
    def sweep(**keys):
        return hintrl.sweep("demo", "sweep", ["grpo", "mine.py:tried"], [0], overrides={**SMALL, **keys})

    assert len(sweep(steps=2).report.summary) == 3
    edit("mine.py", "BONUS = 0", "BONUS = 10")
    edited = sweep(steps=2)
    assert [row[0] for row in edited.report.summary[1:]] == ["grpo"]
    assert "before an edit to mine.py:tried" in str(edited)
    smaller = sweep(steps=1)
    assert smaller.report is None
    assert "already at step 2" in smaller.failed["grpo-seed0"]


def test_the_testbed_trains_afresh_after_an_edit_or_for_a_smaller_budget(edit, tmp_path):
    def last_row(steps):
        ranking = hintrl.testbed("mine.py:tried", "out", "demo", [0], {**SMALL, "steps": steps})
        assert not ranking.failed
        assert "points over" not in str(ranking)  # the published runs had another budget
        (workdir,) = tmp_path.glob("out/demo/*")
        return read_rows(workdir / "metrics.jsonl")[-1]

    assert last_row(2)["method/bonus"] == 0
    edit("mine.py", "BONUS = 0", "BONUS = 10")
    assert last_row(2)["method/bonus"] == 10
    assert last_row(1)["step"] == 1
    assert len(list(tmp_path.glob("out/earlier/demo/*/config.json"))) == 2


def scores_in(folders):
    hintrl.report(folders, "report.html", figures="none")
    with open("report.csv") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "other", [{"data.eval": "train.jsonl"}, {"data.eval_limit": 3}, {"eval.max_new_tokens": 4}, REWARD], ids=str
)
def test_a_report_gives_no_difference_across_unlike_sets_or_settings(other):
    keys = {**SMALL, "data.eval": "test.jsonl", "data.train": "mine.py:words"}
    hintrl.train("demo:grpo", "runs/a", keys)
    hintrl.train("demo:reroll", "runs/b", {**keys, "seed": 1})
    hintrl.train("demo:dr_grpo", "runs/c", {**keys, **other})
    assert {row["method"]: bool(row["difference"]) for row in scores_in("runs")} == {
        "grpo": False,
        "reroll": True,
        "dr_grpo": False,
    }


def test_a_report_pairs_only_the_same_problems_and_names_each_scores_step(tmp_path):
    (tmp_path / "other").mkdir()
    write_rows(tmp_path / "other/test.jsonl", cipher.eval_rows()[4:8])
    for method, task in {"grpo": "test.jsonl", "reroll": "test.jsonl", "dr_grpo": "other/test.jsonl"}.items():
        hintrl.train(f"demo:{method}", f"runs/{method}", SMALL)
        accuracy(f"runs/{method}", {}, task, f"runs/{method}/eval")
    hintrl.train("demo:reroll", "runs/reroll", {**SMALL, "steps": 3})
    found = scores_in(["runs/grpo", "runs/reroll", "runs/dr_grpo"])
    assert [(row["task"], bool(row["difference"]), row["step"]) for row in found] == [
        ("test", False, "1"),
        ("test", True, "1"),
        ("test #2", False, "1"),
    ]
    summary = hintrl.report("runs/reroll", "one.html", figures="none").summary
    assert dict(zip(*summary, strict=True))["steps"] == "3"
    assert "scored at step" not in summary[0]  # it is shown only where it is not the last


@pytest.mark.parametrize("name", ["paper.tex", "paper.csv", "paper.html", "paper-curves.csv"])
def test_a_report_replaces_no_file_of_the_users_and_none_that_they_edited(model, tmp_path, name):
    file = tmp_path / name
    file.write_text("Mine.")
    with pytest.raises(HintRLError, match="would be overwritten"):
        hintrl.report(model, "paper.html", figures="none")
    assert [path.name for path in tmp_path.glob("*paper*")] == [name]
    file.unlink()
    for _ in range(2):
        hintrl.report(model, "paper.html", figures="none")
    file.write_text(file.read_text() + "Mine.")
    with pytest.raises(HintRLError, match="was edited"):
        hintrl.report(model, "paper.html", figures="none")
    assert file.read_text().endswith("Mine.")


def test_a_report_keeps_no_figure_of_runs_that_it_no_longer_has(model, tmp_path):
    hintrl.train("demo:hint", "hinted", SMALL)
    hintrl.report("hinted", "report.html", figures="svg")
    stale = tmp_path / "report-figures/hints-that-leaked.svg"
    assert stale.exists()
    (own := stale.with_name("mine.svg")).write_text("Mine.")
    hintrl.report(model, "report.html", figures="svg")
    assert (stale.exists(), own.exists()) == (False, True)


def test_a_run_has_no_gain_over_an_untrained_model_that_it_did_not_start_from(model):
    grid = {"model.path": ["hintrl.demo.warmup:model_folder", str(model)]}
    hintrl.sweep(
        "demo:grpo", "sweep", seeds=[0], grid=grid, overrides=SMALL, tasks=["test.jsonl"], baseline="untrained"
    )
    with open("sweep/report.csv") as file:
        assert sorted(bool(row["difference"]) for row in csv.DictReader(file)) == [False, False, True]


def test_no_task_is_graded_again_with_another_tasks_reward(model):
    accuracy(model, REWARD, "a=test.jsonl")
    accuracy(model, {}, "b=test.jsonl")
    with pytest.raises(HintRLError, match="graded with different settings"):
        hintrl.evaluate(None, [], "scores", regrade=True)
    assert hintrl.evaluate(None, ["a=test.jsonl"], "scores", regrade=True).tasks["a"]["accuracy"] == 1


def test_a_signal_that_comes_as_a_run_ends_stops_the_sweep(monkeypatch, tmp_path):
    save = Trainer._save

    def save_and_signal(*arguments):
        save(*arguments)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Trainer, "_save", save_and_signal)
    assert hintrl.sweep("demo:grpo", "sweep", seeds=[0, 1], overrides=SMALL).stopped_by == signal.SIGTERM
    assert not (tmp_path / "sweep/grpo-seed1").exists()


def test_an_unfinished_evaluation_has_no_score(model, tmp_path):
    accuracy(model, {})
    generations = tmp_path / "scores/generations.jsonl"
    write_rows(generations, read_rows(generations)[:2])
    with pytest.raises(HintRLError, match="Only 2 of the 4 problems"):
        hintrl.evaluate(None, [], "scores", regrade=True)


def test_hints_erases_no_edit_and_counts_only_its_own_calls(edit, tmp_path):
    def write(**options):
        return hintrl.write_hints("sums.jsonl", "hinted.jsonl", "mine.py:teacher", **options)

    assert write(limit=2).counts["teacher/calls"] == 2
    edit("hinted.jsonl", "Think of tens.", "My own.")
    assert "(2 of them by an earlier call), 0 without, 0 already had it.\n0 teacher calls" in str(write(limit=2))
    with pytest.raises(HintRLError, match="was edited"):
        write()
    hintrl.write_hints("hinted.jsonl", "more.jsonl", "mine.py:second_teacher")  # as the message advises
    assert [row["abstract_hint"] for row in read_rows(tmp_path / "more.jsonl")] == ["My own."] * 2 + ["Count upwards."]


def test_hints_refuses_to_pass_off_another_teachers_hints(edit):
    def write(teacher, **options):
        return hintrl.write_hints("sums.jsonl", "hinted.jsonl", teacher, **options)

    write("mine.py:teacher")
    with serve(lambda message: completion("A hint.")) as server:
        for teacher, keys in [("mine.py:second_teacher", {}), (server.url, {}), ("mine.py:teacher", {"seed": 1})]:
            with pytest.raises(HintRLError, match="another teacher, or with other settings"):
                write(teacher, overrides=keys)
    edit("mine.py", "Think of tens.", "Think of hundreds.")
    with pytest.raises(HintRLError, match="was edited"):
        write("mine.py:teacher")


def test_a_key_in_a_rewards_source_is_neither_stored_nor_printed(edit, said, tmp_path):
    keys = {**SMALL, **REWARD, "data.train": "train.jsonl", "data.eval": "test.jsonl"}
    edit("mine.py", "BONUS = 0", f'API_KEY = "sk-{"first" * 6}"')
    hintrl.train("demo:grpo", "run", keys)
    edit("mine.py", "first", "second")
    hintrl.train("demo:grpo", "run", {**keys, "steps": 2})
    assert "The source of reward.function has changed" in said.text
    stored = "".join(file.read_text() for file in tmp_path.glob("run/source/*"))
    assert "def long_enough" in stored
    assert "firstfirst" not in stored + said.text
    assert "secondsecond" not in stored + said.text
