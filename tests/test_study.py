import json
import re
from collections import Counter

import pytest

import hintrl
from benchmarks.study import design, files, planting, puzzles, run, summary

ROWS = files.all_rows()
LESSONS = [row for number in range(len(design.COURSES)) for row in ROWS[f"course{number}"]]


def solve(question):
    """From the words alone."""
    total = sum(int(n) if verb == "add" else -int(n) for verb, n in re.findall(r"(add|subtract) (\d)", question))
    if end := re.search(r"and get (\d+)", question):
        return int(end[1]) - total
    return int(re.match(r"Take (\d+)", question)[1]) + total


@pytest.mark.parametrize("name", design.SETS)
def test_each_answer_and_each_step_is_right_and_the_hint_holds_nothing_of_the_problem(name):
    for row in ROWS[name]:
        steps = re.findall(r"(\d+)([+-]\d)=(\d+)", row["solution"])
        assert len(steps) == design.SETS[name].length
        assert all(int(before) + int(change) == int(after) for before, change, after in steps)
        assert steps[-1][-1] == row["answer"] == str(solve(row["question"]))
        assert ("backwards" in row["hint"]) == ("What was the number?" in row["question"])
    assert Counter(row["hint"] for row in ROWS[name]) == dict.fromkeys(
        [puzzles.FORWARDS, puzzles.BACKWARDS], design.SETS[name].size // 2
    )


def test_no_problem_is_in_two_sets():
    taught = [row["prompt"].splitlines()[0] for row in LESSONS]
    questions = taught + [row["question"] for name in design.SETS for row in ROWS[name]]
    assert len(set(questions)) == len(questions)


def test_the_lessons_show_steps_only_after_a_hint_that_fits():
    worked = Counter()
    for row in LESSONS:
        question, _, rest = row["prompt"].partition("\n")
        if rest.endswith("Write three hints."):
            assert len(planting.parse_levels(row["completion"])) == 3
            continue
        assert re.findall(r"\d+", row["completion"])[-1] == str(solve(question))
        hint = rest.removeprefix("Hint: ")
        fitting = puzzles.BACKWARDS if "What was" in question else puzzles.FORWARDS
        kind = "fits" if hint == fitting else "stronger" if hint.startswith(("Show", "Begin")) else "none or wrong"
        worked[kind, "=" in row["completion"]] += 1
    assert set(worked) == {("fits", True), ("fits", False), ("stronger", True), ("none or wrong", False)}


def test_the_arms_share_their_model_rate_and_budget(tmp_path):
    study = run.Study(tmp_path)
    configs = {arm: hintrl.load_config(f"{run.RECIPE}:{arm}", study.keys(arm, 0)) for arm in design.SEEDS}
    assert len({(config.model.path, config.optim.learning_rate) for config in configs.values()}) == 1
    assert not any("=" in problem.solution for problem in hintrl.read_data(configs.pop("sft").data.train))
    assert {config.max_sampled_tokens for config in configs.values()} == {design.SAMPLED_TOKENS}


def test_responses_are_recorded_in_one_order_however_they_finished(tmp_path):
    responses = [
        {"task": "test", "question": "b", "completion": "It is 3.", "correct": False},
        {"task": "longer", "question": "c", "completion": "First 1+1=3.", "correct": False},
        {"task": "test", "question": "a", "completion": "First 1+1=2.", "correct": True},
    ]
    file = tmp_path / "generations.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in responses))
    assert run.record_of_tests(file) == {
        "test": {"correct": "10", "worked": 1},
        "longer": {"correct": "0", "worked": 1},
    }


def test_the_page_shows_the_published_runs_as_they_came_out(tmp_path):
    runs = summary.read_runs(summary.PUBLISHED)
    assert {arm: len(runs[arm]) for arm in design.SEEDS} == design.SEEDS
    page = summary.PAGE.read_text()
    assert summary.tables(runs)["scores"] in page
    summary.draw(runs, tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
