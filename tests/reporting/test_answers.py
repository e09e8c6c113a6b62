"""What a reader takes from a report: its sentence, its tables and its figures, for runs whose numbers are known."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from pytest import approx

import hintrl
from hintrl.demo import cipher
from hintrl.reporting.charts import smoothed
from hintrl.support.estimates import estimate, estimate_average
from tests.helpers import SHORT_RUN, column, read_rows, write_rows
from tests.reporting.test_report import visit
from tests.reporting.test_views import data_of

PROBLEMS = 40


@pytest.fixture(scope="module")
def taught(demo_model, tmp_path_factory):
    """A real run of hint_distil, in which one problem's hint is its answer."""
    folder = tmp_path_factory.mktemp("taught")
    rows = cipher.train_rows()[:4]
    rows[0]["abstract_hint"] = rows[0]["answer"]
    keys = {"data.train": write_rows(folder / "rows.jsonl", rows), "rollout.problems_per_step": 4, "data.eval_limit": 4}
    hintrl.train("demo:hint_distil", folder / "run", {**SHORT_RUN, **keys, "steps": 2})
    return folder / "run"


def write_run(source, target, method, seed, steps, accuracy_at):
    """A copy of the run with made-up metrics, in which each step costs 1e9 FLOPs."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("checkpoints"))
    record = json.loads((target / "config.json").read_text())
    record["config"].update(method_name=method, seed=seed)
    (target / "config.json").write_text(json.dumps(record))
    like = {name: x for name, x in read_rows(source / "metrics.jsonl")[1].items() if not name.endswith("so_far")}
    rows = [{**like, "step": step, "flops/total": 1e9, "response/length": step % 7} for step in range(steps + 1)]
    rows[0] = {"step": 0}
    for row in rows[::10]:
        row.update({"eval/accuracy": accuracy_at(row["step"]), "eval/problems": 200})
    write_rows(target / "metrics.jsonl", rows)


def write_scores(folder, strict, lenient):
    """Three benchmarks, on each of which the first so many problems are right."""

    def task(distribution):
        return {
            "by_problem": {str(n): float(n < strict) for n in range(PROBLEMS)},
            "lenient_by_problem": {str(n): float(n < lenient) for n in range(PROBLEMS)},
            "scores": {f"pass@{k}": {"mean": min(k * strict / PROBLEMS, 1)} for k in (1, 2, 4)},
            "by_level": {"2": {"mean": strict / PROBLEMS}, "10": {"mean": 0.0}},
            "shares": {},
            "distribution": distribution,
        }

    folder.mkdir()
    tasks = {"maths_1": task("in"), "[50%]": task("in"), "quiz": task("out")}
    (folder / "results.json").write_text(json.dumps({"format": 1, "tasks": tasks}))


@pytest.fixture(scope="module")
def compared(taught, tmp_path_factory):
    """The quick learner has the larger budget. Half of its gain on the benchmarks is only format."""
    folder = tmp_path_factory.mktemp("compared")
    write_scores(folder / "untrained", 4, 14)
    for seed in range(3):
        write_run(taught, folder / f"a{seed}", "grpo", seed, 100, lambda step: step / 200)
        write_run(taught, folder / f"b{seed}", "*quick_", seed, 300, lambda step: min(step / 50, 0.9))
        write_run(taught, folder / f"c{seed}", "reroll", seed, 300, lambda step: 0.0)
        write_scores(folder / f"a{seed}/eval", 8, 14)
        write_scores(folder / f"b{seed}/eval", 23 + seed, 23 + seed)
    return hintrl.report(folder, folder / "report.html")


def table_in(report, title):
    return next(table["rows"] for table in data_of(report.out)["tables"] if table["title"] == title)


def test_it_opens_with_the_result_and_the_cost_of_an_accuracy_that_all_learners_reach(compared, browser):
    page, trouble = visit(browser, compared.out)
    assert page.inner_text("h1").startswith("On held-out problems, *quick_ has 90.0% without hints: +40.0 [")
    assert "in distribution, *quick_ has 60.0%" in page.inner_text("#more")
    assert page.locator("#setting dd").all_inner_texts()[::2] == ["hintrl.demo.warmup:model_folder", "200"]
    assert "FLOPs to reach 50%" in page.locator("table").first.inner_text()
    costs = column(compared.summary, "FLOPs to reach 50%")
    assert costs == {"grpo": "1.00e11", "*quick_": "2.50e10", "reroll": "not reached"}
    assert "1 seed" not in str(compared)
    assert trouble == []


def test_the_benchmarks_are_broken_down(compared, browser):
    assert column(compared.benchmarks, "in distribution") == {"untrained": "10.0", "grpo": "20.0", "*quick_": "60.0"}
    unsolved = column(table_in(compared, "Problems that the initial model never solved"), "quiz (36)")
    assert unsolved["grpo"] == f"{100 * 4 / 36:.1f}"
    assert unsolved["*quick_"].startswith(f"{100 * 20 / 36:.1f} (+44.4 [")
    gains = [[cell.split()[0] for cell in row[2:]] for row in table_in(compared, "The gain under a lenient extraction")]
    assert gains[1::2] == [["+10.0", "+0.0", "35.0"], ["+50.0", "+25.0", "60.0"]]

    page, trouble = visit(browser, compared.out, "tab=Benchmarks")

    def drawn(title):
        return page.locator(".chart", has_text=title).locator(".plot").evaluate("plot => plot.data.at(-1)")

    assert drawn("pass@k on quiz")["y"] == approx([60, 100, 100])
    assert drawn("Accuracy by level on quiz")["x"] == ["2", "10"]
    assert drawn("The gain under a lenient extraction")["y"] == approx([0, 25])
    assert trouble == []


def test_the_latex_compiles_alone_and_in_a_paper_and_no_figure_has_a_type_3_font(compared):
    folder = compared.out.parent
    figures = list((folder / "report-figures").iterdir())
    assert len(figures) > 15
    assert [path.name for path in figures if b"/Type3" in path.read_bytes()] == []
    assert not re.search(r"0\.\d{3}", (folder / "report.tex").read_text())
    if not shutil.which("pdflatex"):
        pytest.skip("LaTeX is not installed")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report}\typeout{goes on}\end{document}"
    (folder / "paper.tex").write_text(paper)
    for name in ("report", "paper"):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert f"Output written on {name}.pdf" in done.stdout, done.stdout
    assert "goes on" in done.stdout


def test_one_smoothing_holds_for_all_runs_and_the_address_keeps_the_place(compared, browser):
    page, trouble = visit(browser, compared.out)
    page.click("nav >> text=Training")

    def lengths():
        plot = page.locator(".chart", has_text="Response length").locator(".plot")
        return {line["name"]: line["y"] for line in plot.evaluate("plot => plot.data") if "name" in line}

    raw = [step % 7 for step in range(1, 301)]
    assert "a moving mean of 15 steps" in page.inner_text("#smoothing")
    assert lengths()["reroll"][7:-7] == approx(np.convolve(raw, np.ones(15) / 15, "valid"))
    assert lengths()["grpo"] == approx(smoothed(raw[:100], 15))
    page.uncheck("#smoothing input")
    page.get_by_label("grpo", exact=True).uncheck()
    page, _ = visit(browser, compared.out, page.url.partition("#")[2])
    assert lengths() == {"*quick_": raw, "reroll": raw}

    page.click("nav >> text=Transcripts")
    page.select_option("#run", "reroll, seed 2")
    page.select_option("#problem", index=2)
    page.select_option("#step", "2")
    shown = page.inner_text("#Transcripts")
    page.reload()
    assert page.inner_text("#Transcripts") == shown
    assert [page.input_value(name) for name in ("#run", "#step")] == ["reroll, seed 2", "2"]
    page.go_back()
    page.locator("#Training").wait_for()
    assert trouble == []


def test_fates_are_stacked_in_a_panel_for_each_arm(compared, browser):
    page, _ = visit(browser, compared.out, "tab=Hints")
    chart = page.locator(".chart", has_text="What became of collapsed groups")
    assert chart.locator("h4").all_inner_texts() == ["grpo", "*quick_", "reroll"]
    assert chart.locator(".key span").all_inner_texts() == ["stayed all wrong", "taught by distillation"]
    assert chart.locator(".plot").first.evaluate("plot => plot.data.map(part => part.y[0])") == [25, 75]


def test_a_search_finds_outcomes_ids_and_answers_and_problems_can_be_filtered(taught, browser, tmp_path):
    records = [record for step in (1, 2) for record in read_rows(taught / f"transcripts/00000{step}.jsonl")]
    rollouts = [rollout for record in records for rollout in record["events"][0]["rollouts"]]
    leaked = next(record for record in records if record["leaked"])
    page, trouble = visit(browser, hintrl.report(taught, tmp_path / "r.html", figures="none").out, "tab=Transcripts")

    page.fill("#search", "wrong")
    assert f"Found {sum(rollout['outcome'] == 'wrong' for rollout in rollouts)} rollouts" in page.inner_text("#matches")
    for wanted in (leaked["id"], leaked["answer"]):
        page.fill("#search", wanted)
        assert page.locator("#matches button").first.inner_text() == f"step 1, problem {leaked['id']}"
    offered = ["all", "solved without a hint (0)", "collapsed (4)", "rescued (0)", "taught (3)", "leaked (1)"]
    assert page.locator("#show option").all_inner_texts() == offered
    page.select_option("#show", "leaked")
    assert page.inner_text("#problem") == f"{leaked['id']}: {leaked['question']}"
    page.select_option("#show", "taught")
    assert "collapsed, and was taught" in page.inner_text("#course")
    page.select_option("#show", "rescued")
    assert page.inner_text("#transcript") == ""
    assert trouble == []


def test_turns_stay_apart_in_a_long_rollout_and_the_page_says_what_it_lacks(taught, browser, tmp_path, monkeypatch):
    shutil.copytree(taught, tmp_path / "run")
    record = read_rows(taught / "transcripts/000001.jsonl")[0]
    mask = [1] * 3000 + [0] * 5 + [1] * 3000
    rollout = record["events"][0]["rollouts"][0]
    rollout["text"] = "word " * len(mask)
    rollout["by_token"] = {"texts": ["word "] * len(mask), "loss_mask": mask, "tracks": {"entropy": mask}}
    for step in range(1, 41):
        write_rows(tmp_path / f"run/transcripts/{step:06}.jsonl", [{**record, "step": step}])
    monkeypatch.setattr("hintrl.reporting.excerpts.TEXT_BYTES", 50_000)
    page, trouble = visit(browser, hintrl.report(tmp_path / "run", tmp_path / "r.html", figures="none").out)
    page.click("nav >> text=Transcripts")

    kept = page.locator("#step option").evaluate_all("options => options.map(option => +option.value)")
    assert (kept[0], kept[-1]) == (1, 40)
    assert f"holds {len(kept)} of the run's 40 transcribed steps. hintrl report --search" in page.inner_text("#kept")
    assert page.locator(".turn").all_inner_texts() == ["Turn 1", "Result, not trained on", "Turn 2"]
    page.locator(".token").nth(2999).hover()
    assert "entropy\t1.000" in page.inner_text("#token")
    page.locator(".untrained .token").first.hover()
    assert page.locator("#token tr").all_inner_texts() == ['token 3001\t"word "', "not trained on\t"]
    assert trouble == []


def test_an_average_keeps_the_spread_of_seeds_that_agree_across_benchmarks():
    rng = np.random.default_rng(0)
    tasks = [rng.random((3, 500)) < np.array([[0.4], [0.5], [0.6]]) for _ in range(6)]
    assert estimate_average(tasks) == approx(estimate(np.hstack(tasks)), abs=2e-3)
    assert estimate_average(tasks).low < 0.3
