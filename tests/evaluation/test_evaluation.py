"""`hintrl eval`, and its statistics."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import hintrl
from hintrl import HintRLError, Problem, cli
from hintrl.builder import builder_for
from hintrl.demo import cipher
from hintrl.evaluation.scores import score_task
from hintrl.grading.maths import canonical
from hintrl.records import CodeTests, Prompt
from hintrl.support.estimates import majority, pass_at_k
from tests.helpers import SHORT_RUN, read_rows, write_rows

ONE_DEVICE = {"mesh.fsdp": 1, "rollout.slots": 8}


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(hits, data):
    k = data.draw(st.integers(1, len(hits)))
    subsets = [any(subset) for subset in itertools.combinations(hits, k)]
    assert pass_at_k(len(hits), sum(hits), k) == approx(sum(subsets) / len(subsets))


def test_the_vote_counts_equal_answers_together():
    assert [majority(2, ["a"]), majority(1, ["a", "b"]), majority(1, ["a", "a"]), majority(0, [])] == [1, 1 / 3, 0, 0]
    row = {"outcome": "wrong", "completion_ids": [1]}
    group = [{**row, "extracted": x, "correct": x == "7"} for x in ("7", "7", "0.5", "1/2", r"\frac{2}{4}")]
    task = score_task([Problem("1", "?", "7", columns={"level": "Level 3"})], [group], lambda _, x: canonical(x))
    assert (task["scores"]["maj@5"]["mean"], task["scores"]["pass@5"]["mean"]) == (0, 1)
    assert task["by_level"]["3"]["mean"] == task["accuracy"] == 0.4


@pytest.fixture(scope="module")
def run(demo_model, tmp_path_factory):
    """A workdir, and files of words that it can copy the answer to ("told") and cannot ("bare")."""
    folder = tmp_path_factory.mktemp("eval")
    rows = cipher.eval_rows()[:10]
    write_rows(folder / "bare.jsonl", rows)
    write_rows(folder / "told.jsonl", [{**row, "question": f"{row['question']}[{row['answer']}]"} for row in rows])
    sets = f"{folder}/bare.jsonl,{folder}/told.jsonl"
    hintrl.train("demo:hint", folder / "run", {**SHORT_RUN, "steps": 1, "data.eval": sets, "data.eval_limit": 6})
    return folder


def evaluate(run, out, tasks=("bare", "told"), overrides=None, **options):
    files = [run / f"{task}.jsonl" for task in tasks]
    return hintrl.evaluate(run / "run", files, out, overrides={**ONE_DEVICE, **(overrides or {})}, **options)


def test_each_set_has_its_own_curve_in_training(run):
    row = read_rows(run / "run/metrics.jsonl")[0]
    assert (row["eval/bare/accuracy"], row["eval/told/accuracy"], row["eval/accuracy"]) == (0, 1, 0.5)
    assert row["eval/problems"] == 12


def test_a_workdir_is_evaluated_with_its_own_prompt_settings(run, tmp_path):
    settings = {"told": {"repeats": 4, "temperature": 0.3, "distribution": "out"}, "default": {"distribution": "in"}}
    (tmp_path / "tasks.json").write_text(json.dumps(settings))
    results = evaluate(run, tmp_path / "out", task_config=tmp_path / "tasks.json")
    stored = json.loads((tmp_path / "out/results.json").read_text())
    assert stored["tasks"] == results.tasks
    assert stored["tasks"]["told"]["sampling"]["prompt.instruction"] == ""
    assert results.averages["in_distribution"]["mean"] == 0
    assert results.averages["out_of_distribution"]["mean"] > 0.9
    assert len(read_rows(tmp_path / "out/generations.jsonl")) == 10 + 40
    assert "maj@k" in str(results)


def test_an_interrupted_evaluation_resumes_and_other_settings_are_refused(run, tmp_path, said):
    sampled = {"eval.repeats": 3, "eval.temperature": 1}
    whole = evaluate(run, tmp_path, overrides=sampled)
    file = tmp_path / "generations.jsonl"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:13]) + lines[13][:20])
    assert evaluate(run, tmp_path, overrides=sampled) == whole
    assert "4 of 10 problems are already" in said.text
    assert sorted(file.read_text().splitlines(keepends=True)) == sorted(lines)
    with pytest.raises(HintRLError, match="repeats: was 3, now 1"):
        evaluate(run, tmp_path)


def always_right(completions):
    return [1] * len(completions)


def test_stored_generations_are_graded_again_without_a_model(run, tmp_path, capsys):
    assert evaluate(run, tmp_path, ["bare"], limit=4).tasks["bare"]["accuracy"] == 0
    again = [
        "eval",
        "--regrade",
        f"--out={tmp_path}",
        "--config.reward.function=tests.evaluation.test_evaluation:always_right",
    ]
    assert cli.main(again) == 0
    assert "100.0 [" in capsys.readouterr().out
    assert [row["correct"] for row in read_rows(tmp_path / "generations.jsonl")] == [True] * 4


@pytest.mark.parametrize(
    "options, message",
    [
        ({"overrides": {"rollout.temperature": 1}}, "Set eval.temperature"),
        ({"overrides": {"eval.repeats": 2}}, "would all be equal"),
        ({"task_config": {"bare": {"repeat": 2}}}, "Did you mean repeats"),
        ({"overrides": {"prompt.max_tokens": 2}}, "context is 128"),
        ({"regrade": True}, "no generations"),
    ],
)
def test_mistakes_are_refused_before_sampling(run, tmp_path, options, message):
    with pytest.raises(HintRLError, match=message):
        evaluate(run, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_an_instruction_is_not_added_twice(demo_model):
    prompter = builder_for(hintrl.load_config("demo", {**ONE_DEVICE, "prompt.instruction": "Use \\boxed{}."})).prompter

    def text(question, **fields):
        return prompter._user_text(Prompt(Problem("1", question, "", **fields)))

    assert text("Why?") == "Why?\n\nUse \\boxed{}."
    assert text("Why? Answer within \\boxed{}.") == "Why? Answer within \\boxed{}."
    assert "label" in text("Why?", choices=(("A", "x"),))
    assert "boxed" not in text("Why?", tests=CodeTests("script"))


def test_code_rewards_work_in_training(demo_model, tmp_path):
    # The demo's responses, such as a1b2c3, are names to Python. The preamble defines those that end in an even digit.
    define = (
        "import builtins\nvars(builtins).update({'a{}b{}c{}d{}e{}'.format(*f'{n:05}'): 0 for n in range(0, 10**5, 2)})"
    )
    rows = [{"prompt": word, "test_imports": [define], "test_list": ["pass"]} for word in ("abcde", "bcdea", "cdeab")]
    keys = {"reward.grader": "auto", "prompt.code_instruction": "", "prompt.max_tokens": 64, "steps": 1}
    keys |= {"data.train": write_rows(tmp_path / "code.jsonl", rows), "data.eval": ""}
    with pytest.MonkeyPatch.context() as patch:  # the model knows no English, so it is shown the word alone
        patch.setattr("hintrl.text.prompts.Prompter._user_text", lambda _, prompt: "abcde")
        run = hintrl.train("demo:grpo", tmp_path / "run", {**SHORT_RUN, **keys, "rollout.problems_per_step": 2})
    assert 0 < run.metrics[1]["reward/unhinted"] < 1
    assert run.metrics[1]["groups/trained"] > 0
