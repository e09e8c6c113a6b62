"""What release 3 stored still opens and resumes."""

import json
import tarfile
from pathlib import Path

import pytest

import hintrl
from hintrl import HintRLError
from hintrl.data.order import fingerprint
from hintrl.workdir.earlier_readings import earlier_readings
from tests.helpers import ROOT, metrics_of, read_rows
from tests.release_3 import make

COUNTS = ("groups/problems", "eval/problems", "prompt/length", "method/visits", "mix/fresh/problems")


@pytest.fixture
def stored(tmp_path, monkeypatch, demo_model):
    with tarfile.open(Path(make.__file__).with_name("stored.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def resume(name, **more):
    """Our metrics, and those with which the release itself went on."""
    config, keys = make.RUNS[name]
    assert hintrl.train(config, name, {**keys, **more}).step == 4
    return metrics_of(Path(name)), json.loads(Path("resumed.json").read_text())[name]


def assert_goes_on_as_released(name):
    for ours, released in zip(*resume(name), strict=True):
        names = [name for name in (*COUNTS, "groups/collapsed", "tokens/sampled", "loss") if name in released]
        assert {name: ours[name] for name in names} == pytest.approx({name: released[name] for name in names}, abs=2e-3)


def test_a_run_with_tools_a_mix_and_run_state_goes_on_as_the_release_itself_did(stored, tool_model):
    assert_goes_on_as_released("mixed")


def test_a_run_of_hatch_that_looked_ahead_goes_on_as_the_release_itself_did(stored):
    assert_goes_on_as_released("hatch")


def test_a_run_keeps_the_tenth_that_its_seed_held_out_and_hands_it_on(stored):
    assert_goes_on_as_released("tenth")
    config, keys = make.RUNS["tenth"]
    hintrl.train(config, "next", {**keys, "seed": 0, "steps": 1, "model.path": "tenth"})
    held_out = [read_rows(stored / run / "split.jsonl")[0]["held_out"] for run in ("tenth", "next")]
    assert held_out[0] == held_out[1]
    assert "trained on 16 of the 40 problems" in str(hintrl.evaluate("tenth", ["words.jsonl"], "seen"))


def test_a_run_with_summed_rewards_resumes_once_the_deciding_one_is_named(stored):
    before = metrics_of(stored / "summed")
    with pytest.raises(HintRLError, match=r"reward\.correct_by=accuracy"):
        resume("summed")
    assert metrics_of(stored / "summed") == before
    ours, released = resume("summed", **{"reward.correct_by": "accuracy"})
    assert (released[-1]["eval/accuracy"], ours[-1]["eval/accuracy"]) == (1, 0)
    assert (ours[0]["eval_by_sum/accuracy"], ours[-1]["groups/collapsed"]) == (1, 4)


def test_an_evaluation_is_extended_and_follows_its_columns(stored):
    before = read_rows(stored / "tenth/eval/generations.jsonl")
    file = stored / "test.jsonl"
    assert hintrl.evaluate(None, ["test.jsonl"], "tenth/eval", regrade=True).tasks["test"]["accuracy"] == 1
    file.write_text(file.read_text().replace('"least": 1', '"least": 99'))
    results = hintrl.evaluate("tenth", ["test.jsonl"], "tenth/eval", overrides=make.REWARD)
    assert (results.tasks["test"]["problems"], results.tasks["test"]["accuracy"]) == (6, 0)
    assert "Its record is incomplete" in str(results)
    after = read_rows(stored / "tenth/eval/generations.jsonl")
    assert [row["completion"] for row in after[:4]] == [row["completion"] for row in before]


def test_a_hint_file_is_extended_unless_it_was_edited(stored):
    file = stored / "hinted.jsonl"
    released = file.read_text()
    file.write_text(released.replace("Add the units", "Sum the units"))
    with pytest.raises(HintRLError, match="was edited"):
        hintrl.write_hints("sums.jsonl", file, "mine.py:teacher")
    assert "Sum the units" in file.read_text()

    file.write_text(released)
    written = hintrl.write_hints("sums.jsonl", file, "mine.py:teacher")
    assert (written.written, written.earlier, written.counts["teacher/calls"]) == (3, 2, 1)


def test_a_report_is_written_again_and_the_earlier_one_is_kept(stored):
    scores = (stored / "report.csv").read_bytes()
    made = hintrl.report(list(make.RUNS), "report.html", figures="none")
    assert len(made.summary) == 5
    assert made.benchmarks[1][1:] == ["100.0", "2"]
    assert (stored / "report-earlier/report.csv").read_bytes() == scores


def test_a_score_that_left_out_long_prompts_is_not_reported(stored, said):
    file = stored / "tenth/eval/results.json"
    results = json.loads(file.read_text())
    results["tasks"]["test"]["set_aside"] = ["problem 9: 200 tokens or more, with room for 116"]
    file.write_text(json.dumps(results))
    assert hintrl.report("tenth", "new.html", figures="none").benchmarks == []
    assert "Run the evaluation again" in said.text


def test_an_earlier_reports_edited_table_stays(stored):
    (stored / "report.tex").write_text("My own table.")
    with pytest.raises(HintRLError, match=r"report\.tex"):
        hintrl.report("tenth", "report.html", figures="none")
    assert (stored / "report.tex").read_text() == "My own table."


def test_files_that_are_now_read_better_still_have_their_stored_fingerprints():
    for name, stored in json.loads(Path(make.__file__).with_name("fingerprints.json").read_text()).items():
        file, _, method = name.partition(" for ")
        readings = earlier_readings(
            str(ROOT / "tests/cases/layouts" / file), supervised=method == "sft", needs_answer=method != "reward"
        )
        assert stored in map(fingerprint, readings), name
