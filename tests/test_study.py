import json
import re
from collections import Counter
from pathlib import Path

import hintrl
from benchmarks.study import design, facts, run, summary


def test_no_evaluated_problem_is_trained_on_and_the_start_knows_no_new_fact():
    splits = facts.problems()
    everything = [row["question"] for rows in splits.values() for row in rows]
    assert len(set(everything)) == len(everything) == 9 * (12 + 24)
    elements = {name: {row["element"] for row in rows} for name, rows in splits.items()}
    assert elements["train"] == elements["validation"] == elements["test"] == set(facts.new_elements())
    assert elements["start"] == elements["known"]
    assert not elements["start"] & elements["train"]
    assert max(Counter(row["answer"] for row in splits["test"]).values()) == 3


def test_a_hint_holds_its_own_fact_and_never_the_answer():
    assert [facts.ATOMIC_NUMBERS[name] for name in ("iron", "silver", "gold", "thorium")] == [26, 47, 79, 90]
    for row in facts.problems()["train"]:
        (fact,), (addend,) = (re.findall(r"\d+", row[column]) for column in ("hint", "question"))
        assert row["solution"] == f"{fact}+{addend}={row['answer']}"
        assert int(row["answer"]) == int(fact) + int(addend) != int(fact)


def test_every_arm_loads_and_the_two_hint_arms_differ_only_in_the_gate():
    configs = {name: hintrl.load_config(f"{run.RECIPE}:{arm.method}", arm.keys) for name, arm in design.ARMS.items()}
    assert configs["hint"].loss.affinity_lambda == 1
    configs["hint"].loss.affinity_lambda = 0.0
    assert configs["hint"].to_dict() == configs["hint_no_aapo"].to_dict()


def test_a_result_keeps_each_sets_curve_and_the_totals(tmp_path):
    rows = [
        {"step": 0, "eval/accuracy": 0.0, "eval/zinc/accuracy": 0.0},
        {"step": 1, "tokens/sampled": 250, "tokens/sampled_so_far": 250, "aapo/gate": 0.5},
        {"step": 2, "tokens/sampled": 50, "tokens/sampled_so_far": 300, "eval/accuracy": 0.5, "eval/zinc/accuracy": 1},
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = run.result_of(tmp_path, 1e-4)
    assert (result["tokens/sampled"], result["gate"]) == (300, 0.5)
    assert result["curve"][1:] == [{"step": 2, "sampled": 300, "eval": 0.5, "zinc": 1}]


def test_the_page_shows_every_run_of_the_design_as_it_came_out(tmp_path):
    finals, page = summary.read_finals(summary.PUBLISHED), (Path(__file__).parents[1] / "docs/study.md").read_text()
    assert {arm: len(runs) for arm, runs in finals.items()} == {name: arm.seeds for name, arm in design.ARMS.items()}
    for table in (summary.scores(finals), summary.costs(finals), summary.tuning(summary.PUBLISHED, finals)):
        assert table in page
    summary.draw(finals, tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
