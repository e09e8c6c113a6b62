"""The study's design, and that its page shows what was measured."""

import numpy as np
import pytest

import hintrl
from benchmarks.study import results, summary
from benchmarks.study.results import Result
from hintrl.commands.design import load_design
from hintrl.config import flatten
from hintrl.configs.experiments import everyday
from tests.helpers import read_rows
from tests.test_experiment import write_experiment

PUBLISHED = summary.published()


@pytest.mark.parametrize("task", everyday.TASKS)
def test_every_arm_starts_from_the_hubs_model_with_one_prompt_and_budget(task):
    design = load_design(f"everyday:{task}")
    shared = flatten(design.shared)
    assert shared["model.path"].startswith("HuggingFaceTB/")
    for run in design.runs():
        stages = [flatten(config) for config in design.configs(run).values()]
        assert sum(stage["max_flops"] for stage in stages) == pytest.approx(shared["max_flops"])
        for key in shared:
            if key.startswith(("prompt.", "rollout.", "reward.", "optim.", "model.", "lora.")):
                assert {stage[key] for stage in stages} == {shared[key]}, key


def test_pass_at_k_is_worked_from_the_counts():
    seeds = [Result("grpo", 0, 4, {"test": "0124"}, {}, {}, [])]
    np.testing.assert_allclose(summary.passed(seeds, "test"), [[0, 0.25, 0.5, 1]])
    np.testing.assert_allclose(summary.passed(seeds, "test", k=2), [[0, 0.5, 5 / 6, 1]])


def test_what_is_kept_of_a_run_is_what_it_generated(demo_model, tmp_path):
    fields = {"arms": ["grpo"], "seeds": [3], "select": {}, "write": [], "published": {}}
    fields |= {
        "tasks": ["test=hintrl.demo.cipher:eval_rows"],
        "task_config": {"test": {"repeats": 3, "temperature": 1}},
    }
    hintrl.experiment(write_experiment(tmp_path, **fields), tmp_path / "out", limit=2)
    for _ in range(2):
        results.merge_into(tmp_path / "kept.jsonl", results.collect(tmp_path / "out"))
    run, untrained = results.read(tmp_path / "kept.jsonl")
    assert (untrained.arm, run.arm, run.seed, run.repeats) == ("untrained", "grpo", 3, 3)
    generations = read_rows(tmp_path / "out/grpo-seed3/eval/generations.jsonl")
    assert (len(run.counts("test")), run.counts("test").sum()) == (2, sum(row["correct"] for row in generations))
    last = read_rows(tmp_path / "out/grpo-seed3/metrics.jsonl")[-1]
    assert run.curve[-1] == [last["flops/so_far"], last["eval/accuracy"]]


@pytest.mark.parametrize("task", PUBLISHED)
def test_the_published_seeds_are_the_designs(task):
    planned = {(run.arm, run.seed) for run in load_design(f"everyday:{task}").runs()}
    found = {(result.arm, result.seed) for seeds in PUBLISHED[task].values() for result in seeds}
    assert found == planned | {("untrained", 0)}


def test_the_page_shows_the_published_runs_as_they_came_out(tmp_path):
    page = summary.PAGE.read_text()
    for table in summary.tables(PUBLISHED).values():
        assert table in page
    summary.draw(PUBLISHED, tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
