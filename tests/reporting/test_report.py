"""The sweep, and the report in a real browser."""

import csv
import json
import shutil

import pytest

import hintrl
from hintrl import HintRLError, Prompt, Sample, cli
from tests.helpers import SHORT_RUN, column, read_rows, write_rows

KEYS = {**SHORT_RUN, "steps": 2, "rollout.problems_per_step": 4, "data.eval_limit": 8}
TASK = "words=hintrl.demo.cipher:eval_rows"
HOSTILE = "</script><script>window.ran = true</script><img src=x onerror='window.ran = true'>"


def breaks(problem, context):
    yield Sample(Prompt(problem))
    raise RuntimeError("a bug")


def run_sweep(folder, **overrides):
    methods = ["grpo", "tests.reporting.test_report:breaks", "mentor"]
    return hintrl.sweep("demo", folder, methods, [0, 1], overrides={**KEYS, **overrides}, tasks=[TASK], limit=8)


@pytest.fixture(scope="module")
def swept(demo_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return folder, run_sweep(folder)


def visit(browser, file, place=""):
    page, trouble = browser.new_page(offline=True), []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on(
        "request", lambda request: request.url.partition("#")[0] != f"file://{file}" and trouble.append(request.url)
    )
    page.goto(f"file://{file}#{place}")
    return page, trouble


def test_a_failed_run_does_not_end_the_sweep_and_the_rest_are_evaluated(swept):
    folder, sweep = swept
    assert ["RuntimeError: a bug (at " in cause for cause in sweep.failed.values()] == [True] * 2
    assert [column(sweep.report.summary, name)["mentor"] for name in ("seeds", "steps")] == ["2", "2"]
    rows = list(csv.DictReader((folder / "report.csv").open()))
    assert [(row["method"], row["seeds"], row["difference"]) for row in rows] == [
        ("untrained", "1", "0.0"),
        ("grpo", "2", ""),
        ("mentor", "2", "0.0"),
    ]


def test_a_sweep_resumes_and_extends(swept, tmp_path):
    shutil.copytree(swept[0], tmp_path / "sweep")
    before = read_rows(tmp_path / "sweep/mentor-seed1/metrics.jsonl")
    assert len(run_sweep(tmp_path / "sweep", steps=3).failed) == 2
    assert read_rows(tmp_path / "sweep/mentor-seed1/metrics.jsonl")[:-1] == before
    assert "step 3 of" in (tmp_path / "sweep/mentor-seed1/eval/results.json").read_text()
    assert (tmp_path / "sweep/mentor-seed1/eval-2/results.json").exists()


def test_a_grid_varies_only_what_a_method_has(demo_model, tmp_path, capsys):
    keys = [f"--config.{key}={value}" for key, value in {**KEYS, "steps": 1}.items()]
    command = [
        "sweep",
        "--config=demo",
        f"--out={tmp_path}",
        "--methods",
        "grpo",
        "mentor",
        "--seeds=0",
        *keys,
        "--grid",
    ]
    assert cli.main([*command, "method.repairs=0,1"]) == 0
    assert "mentor method.repairs=1" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*seed0"))) == 3
    assert cli.main([*command, "method.repair=0,1"]) == 1
    assert "No method or loss declares" in capsys.readouterr().err


def test_shares_of_a_sweep_make_up_its_runs_and_a_dry_run_trains_none(swept):
    def planned(share):
        return hintrl.sweep("demo", swept[0], ["grpo", "hint"], overrides=KEYS, share=share, dry_run=True).preview.runs

    steps = sorted((run.name, run.step) for number in (1, 2) for run in planned(f"{number}/2"))
    assert steps[:4] == [("grpo-seed0", 2), ("grpo-seed1", 2), ("grpo-seed2", 0), ("hint-seed0", 0)]
    assert len(steps) == 6
    assert not (swept[0] / "hint-seed0").exists()
    with pytest.raises(HintRLError, match="is written as 2/3"):
        planned("3/2")


def test_the_page_draws_offline_its_controls_work_and_text_stays_text(swept, browser, tmp_path):
    shutil.copytree(swept[0], tmp_path / "runs")
    file = tmp_path / "runs/mentor-seed0/transcripts/000001.jsonl"
    records = read_rows(file)
    records[0]["question"] = records[0]["events"][0]["rollouts"][0]["text"] = HOSTILE
    del records[0]["events"][0]["rollouts"][0]["by_token"]
    write_rows(file, records)
    with (tmp_path / "runs/mentor-seed0/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')  # a run in progress
    report = hintrl.report(tmp_path / "runs", tmp_path / "report.html")
    page, trouble = visit(browser, report.out)

    def lines():
        return page.locator(".plot").first.locator(".scatterlayer .trace").count()

    assert (drawn := lines())
    page.get_by_label("mentor", exact=True).uncheck()
    assert lines() == drawn - 3
    page.click("nav >> text=Training")
    assert page.locator("#Training .plot .main-svg .scatterlayer").count() >= 6
    page.click("nav >> text=Transcripts")
    page.select_option("#run", "mentor, seed 0")
    text = page.inner_text("#transcript")
    assert text.count(HOSTILE) == 2
    assert text.index("diagnosis") < text.index("verdict") < text.index("With a hint")
    page.select_option("#problem", index=1)
    assert HOSTILE not in page.inner_text("#transcript")
    page.fill("#search", "diagnosis")
    page.locator("#matches li", has_text="Asked for: diagnosis").first.get_by_role("button").click()
    assert page.inner_text("#transcript .found") == "Asked for: diagnosis"
    assert page.evaluate("window.ran") is None
    page.set_viewport_size({"width": 380, "height": 700})
    page.wait_for_function("document.documentElement.scrollWidth <= 380")
    assert trouble == []

    notebook = browser.new_page(offline=True)
    notebook.set_content(report._repr_html_())
    notebook.frame_locator("iframe").locator(".plot .scatterlayer .trace").first.wait_for(state="attached")
    notebook.frame_locator("iframe").get_by_role("link", name="Transcripts").click()
    notebook.frame_locator("iframe").locator(".rollout").first.wait_for()


@pytest.mark.long
def test_twenty_long_runs_stay_under_20_mb(swept, browser, tmp_path):
    source = swept[0] / "mentor-seed0"
    record, row = json.loads((source / "config.json").read_text()), read_rows(source / "metrics.jsonl")[-1]
    transcript = read_rows(source / "transcripts/000001.jsonl")[0]
    for rollout in transcript["events"][0]["rollouts"]:
        rollout["text"] = "word " * 2000
    for n in range(20):
        (run := tmp_path / f"runs/{n}/transcripts").mkdir(parents=True)
        record["config"] |= {"seed": n % 2, "method_name": f"method_{n // 2}"}
        (run.parent / "config.json").write_text(json.dumps(record))
        rows = [{**{name: x + (step * n) % 97 / 97 for name, x in row.items()}, "step": step} for step in range(2001)]
        write_rows(run.parent / "metrics.jsonl", rows)
        for step in range(0, 2000, 50):
            write_rows(run / f"{step:06}.jsonl", [{**transcript, "step": step}])
    out = hintrl.report(tmp_path / "runs", tmp_path / "report.html").out
    page, trouble = visit(browser, out)
    assert out.stat().length < 20e6
    assert page.locator("#arms input").count() == 10
    page.click("nav >> text=Training")
    assert "each point is the mean of" in page.inner_text("#smoothing")
    page.click("nav >> text=Transcripts")
    assert trouble == []
    assert "1950" in page.inner_text("#step")
    assert "of the run's 40" in page.inner_text("#kept")


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(HintRLError, match="holds none"):
        hintrl.report(tmp_path, tmp_path / "report.html")
