"""Intervals, controls, schedules and the files of a report."""

import csv
import json
import shutil

import numpy as np
import pytest
from pytest import approx
from scipy import special

import hintrl
from hintrl import Prompt, Sample
from hintrl.demo import cipher
from hintrl.reporting import curves, runs
from hintrl.reporting.runs import named_folders
from hintrl.support.estimates import estimate
from tests.helpers import SHORT_RUN, read_rows, write_rows

SMALL = {**SHORT_RUN, "steps": 2, "data.eval_limit": 4}


def test_the_interval_is_agresti_and_coulls_and_never_has_zero_width():
    p, n = (7 + 1.96**2 / 2) / (30 + 1.96**2), 30 + 1.96**2
    reach = 1.96 * (p * (1 - p) / n) ** 0.5
    assert estimate([1] * 7 + [0] * 23) == approx((7 / 30, p - reach, p + reach), abs=1e-4)
    assert estimate([0.5, 0.5, 0.53])[1:] == approx(estimate([0.5] * 3)[1:], abs=0.01)
    zeros = np.zeros((3, 30))
    assert estimate(zeros).high > 0.1
    assert estimate(zeros, zeros).low < -0.05


@pytest.mark.parametrize("seeds, problems, seed_spread", [(1, 30, 0), (3, 100, 0), (3, 100, 0.6), (5, 500, 0.6)])
def test_the_interval_holds_the_truth_about_95_times_in_100(seeds, problems, seed_spread):
    rng, skills, trials = np.random.default_rng(0), (0.0, -0.5), 600
    spread = np.hypot(1.5, seed_spread) * rng.standard_normal(10**6)
    truths, held = [special.expit(skill + spread).mean() for skill in skills], np.zeros(2)
    for _ in range(trials):
        ease = 1.5 * rng.standard_normal(problems)
        chances = [special.expit(skill + ease + seed_spread * rng.standard_normal((seeds, 1))) for skill in skills]
        ours, theirs = (rng.random(chance.shape) < chance for chance in chances)
        found = (estimate(ours), truths[0]), (estimate(ours, theirs), truths[0] - truths[1])
        held += [interval.low <= truth <= interval.high for interval, truth in found]
    assert held / trials == approx([0.955, 0.955], abs=0.03)


def ladder(problem, context):
    group = yield Sample(Prompt(problem))
    for nothing in (" ", "  ", "   "):
        if group.collapsed:
            group = yield Sample(Prompt(problem, nothing))
    return [group]


def lucky(completions):
    return [text[-1:] == "7" for text in completions]


def test_the_probe_finds_no_gain_in_a_ladder_of_hints_that_say_nothing(demo_model):
    keys = {**SMALL, "reward.function": lucky, "prompt.hint_after": "{question}{hint}", "rollout.slots": 64}
    with pytest.MonkeyPatch.context() as patch:  # the demo's model has no token for a space
        patch.setattr("hintrl.text.prompts.Prompter._user_text", lambda _, prompt: prompt.problem.question)
        probe = hintrl.probe("demo", keys, limit=200, method=ladder)
    assert probe.collapsed > 60
    assert probe.rescued_by_reroll > 0.8 * probe.collapsed
    assert abs(probe.rescued_by_hints - probe.rescued_by_reroll) / probe.collapsed < probe.margin < 0.15


def test_controls_retry_the_problems_that_hint_does(demo_model, tmp_path):
    rows = cipher.train_rows()[:12]
    hints = [""] * 3 + [row["answer"] for row in rows[3:5]] + [row["abstract_hint"] for row in rows[5:]]
    rows = [{"question": r["question"], "answer": r["answer"], "hint": x} for r, x in zip(rows, hints, strict=True)]
    keys = {**SMALL, "steps": 1, "data.train": write_rows(tmp_path / "rows.jsonl", rows)}
    for method in ("hint", "reroll", "wrong_hint"):
        assert hintrl.train(f"demo:{method}", tmp_path / method, keys).metrics[1]["hints/share"] == approx(7 / 12)


def test_schedules_follow_the_budget_that_ends_the_run_and_a_longer_run_says_that_they_rewind(
    demo_model, tmp_path, said
):
    keys = {**SMALL, "steps": 10_000, "max_sampled_tokens": 4200, "optim.warmup_fraction": 0.5}
    rows = hintrl.train("demo:scaf_grpo", tmp_path, keys).metrics[1:]
    assert [row["hints/share"] for row in rows[:2]] == [0, 1]
    assert [row["optim/learning_rate"] for row in rows[:2]] == approx([1.5e-4, 3e-4])
    assert "rewind" not in said.text
    hintrl.train("demo:scaf_grpo", tmp_path, {**keys, "max_sampled_tokens": 0, "steps": len(rows) + 1})
    assert "schedules rewind from 100%" in said.text


def broken(completions, question):
    if question[0] in [row["question"] for row in cipher.eval_rows()]:
        raise KeyError("gold")
    return [0] * len(completions)


def test_an_evaluation_on_which_the_checker_fails_has_no_score(demo_model, tmp_path, said):
    run = hintrl.train("demo:grpo", tmp_path / "run", {**SMALL, "reward.function": broken})
    assert run.accuracy is None is run.best_step
    assert "no score" in str(run)
    assert "so it has no score" in said.text
    assert run.metrics[-1]["eval/checker_error"] == 1
    assert "eval/accuracy" not in run.metrics[-1]
    results = hintrl.evaluate(
        run.workdir, ["hintrl.demo.cipher:eval_rows"], tmp_path / "run/eval", limit=2, overrides={"mesh.fsdp": 1}
    )
    assert results.tasks["eval_rows"]["accuracy"] is None
    assert "no score" in str(results)
    assert not hintrl.report(run.workdir, tmp_path / "report.html", figures="none").benchmarks


@pytest.fixture(scope="module")
def copy_of_run(demo_model, tmp_path_factory):
    source = tmp_path_factory.mktemp("run")
    hintrl.train("demo:hint", source, {**SMALL, "steps": 3})

    def copy(target, scores=(), **keys):
        shutil.copytree(source, target)
        record = json.loads((target / "config.json").read_text())
        (target / "config.json").write_text(json.dumps({**record, "config": {**record["config"], **keys}}))
        if scores:
            task = {"by_problem": dict(enumerate(scores)), "shares": {}}
            (target / "eval").mkdir()
            (target / "eval/results.json").write_text(json.dumps({"format": 1, "tasks": {"=1+1": task}}))
        return target

    return copy


def test_runs_with_another_teacher_are_kept_apart_and_a_copy_is_no_seed(copy_of_run, tmp_path, said):
    for name, seed, url in (
        ("a", 0, "http://127.0.0.1:1"),
        ("b", 1, "http://127.0.0.1:2"),
        ("c", 1, "http://127.0.0.1:2"),
    ):
        copy_of_run(tmp_path / name, seed=seed, **{"teacher.url": url})
    summary = hintrl.report(tmp_path, tmp_path / "report.html", figures="none").summary
    assert [row[:2] for row in summary[1:]] == [[f"hint teacher.url=http://127.0.0.1:{n}", "1"] for n in (1, 2)]
    assert "same seed" in said.text


def test_a_step_with_nothing_to_measure_is_a_gap(copy_of_run, tmp_path):
    file = copy_of_run(tmp_path / "run") / "metrics.jsonl"
    rows = read_rows(file)
    rows[2] = {**{key: x for key, x in rows[2].items() if not key.startswith("aapo/")}, "aapo/affinity": 0}
    write_rows(file, rows)
    arms = runs.group_by_seed(runs.find_runs(named_folders(tmp_path)))
    (affinity,) = (chart.series[0].y for chart in curves.Curves(arms).charts() if "aapo/affinity" in chart.metrics)
    assert affinity == [approx(rows[1]["aapo/affinity"], abs=1e-4), None, approx(rows[3]["aapo/affinity"], abs=1e-4)]


def test_the_files_for_a_paper(copy_of_run, tmp_path):
    for seed, right in enumerate((10, 50, 90)):
        copy_of_run(tmp_path / f"runs/a{seed}", [1] * right + [0] * (100 - right), seed=seed, method_name="=$a_b$&")
        copy_of_run(tmp_path / f"runs/b{seed}", [1] * 20 + [0] * 80, seed=seed, method_name="grpo")
    hintrl.report(tmp_path / "runs", tmp_path / "paper.html", figures="svg")
    ours, _ = csv.DictReader((tmp_path / "paper.csv").open())
    assert (ours["method"], ours["task"]) == ("'=$a_b$&", "'=1+1")
    numbers = [float(ours[name]) for name in ("seed_0", "seed_1", "seed_2", "seed_std", "difference")]
    assert numbers == approx([0.1, 0.5, 0.9, 0.4, 0.3])
    assert float(ours["low"]) < 0  # the seeds disagree
    points = [x for x in csv.DictReader((tmp_path / "paper-curves.csv").open()) if x["metric"] == "reward/trained"]
    assert len(points) == 6 * 3
    assert r"=\$a\_b\$\&" in (tmp_path / "paper.tex").read_text()
    assert "=$a_b$&amp;" in (tmp_path / "paper-figures/hint-free-accuracy.svg").read_text()
