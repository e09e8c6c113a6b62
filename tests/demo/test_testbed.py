"""The testbed's command, and its tables."""

import json
from dataclasses import replace

import pytest

import hintrl
from benchmarks import testbed as benchmark
from hintrl import HintRLError, cli
from hintrl.commands.testbed import plan_runs
from hintrl.demo.leaderboard import Leaderboard, RunResult, published
from hintrl.demo.testbed import TASKS
from hintrl.methods.hint_joined import hint_joined
from hintrl.support import storage
from tests.helpers import PROBLEM, SHORT_RUN, play
from tests.manual_check import blocks

SHORT = {key: x for key, x in SHORT_RUN.items() if key != "steps"} | {"max_sampled_tokens": 3000, "data.eval_limit": 8}


@hintrl.method(needs=["hints"])
def mine(problem, context):
    return (yield from hint_joined(problem, context))


def breaks(problem, context):
    raise RuntimeError("a bug")
    yield


def tasks_of(method):
    return [run.task.name for run in plan_runs([method], (), [0])]


def test_a_method_runs_where_the_task_has_what_it_needs():
    assert tasks_of("hint") == tasks_of(mine) == list(TASKS)
    assert tasks_of("grpo") == ["demo", "demo_tool", "demo_chain", "demo_habit", "demo_long_habit", "demo_quest"]
    assert tasks_of("luffy") == tasks_of("distil") == ["demo", "demo_chain", "demo_habit", "demo_long_habit"]
    assert tasks_of("wrong_hint") == ["demo", "demo_habit", "demo_long_habit", "demo_quest"]
    assert tasks_of("sft_on_answers") == ["demo_chain", "demo_habit"]


def test_all_methods_of_a_task_have_one_budget_and_one_tuning():
    runs = plan_runs(["grpo", "sage", "mentor", "hatch", "opsd"], "demo_habit", [0])
    configs = [run.config(storage.locate("out"), {}) for run in runs]
    terms = {(c.max_sampled_tokens, c.optim.learning_rate, c.rollout.group_size, c.model.path) for c in configs}
    assert (len(configs), len(terms)) == (5, 1)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"methods": "hnt"}, "There is no method 'hnt'"),
        ({"methods": "hint", "tasks": "chain"}, "no task 'chain'"),
        ({"methods": "luffy", "tasks": "demo_tool"}, "luffy has no run"),
        ({"methods": "hint", "overrides": {"seed": 1}}, "--seeds"),
        ({"methods": "hint", "overrides": {"stepz": 1}}, "no config key stepz"),
    ],
)
def test_a_mistake_is_refused_before_any_run(tmp_path, arguments, message):
    with pytest.raises(HintRLError, match=message):
        hintrl.testbed(out=tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_a_users_method_is_ranked_among_the_published_ones_and_the_command_resumes(demo_model, tmp_path, capsys):
    ranking = hintrl.testbed([breaks, mine], tmp_path, "demo", [0], SHORT)
    (cause,) = ranking.failed.values()
    assert "a bug" in cause
    (result,) = ranking.results
    assert 3000 <= result.tokens < 5000

    (metrics,) = tmp_path.glob("demo/*mine*/metrics.jsonl")
    before = metrics.read_bytes()
    command = ["testbed", "--methods", f"{__name__}:mine", "--tasks=demo", "--seeds=0", f"--out={tmp_path}"]
    assert cli.main([*command, *(f"--config.{key}={x}" for key, x in SHORT.items())]) == 0
    assert metrics.read_bytes() == before
    names = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]
    assert names.index("hint_joined") < names.index(f"{__name__}:mine *")


def test_the_readmes_method_rescues_groups(demo_model, tmp_path):
    (source,) = blocks(benchmark.ROOT / "README.md", "python")
    namespace = {}
    exec(source, namespace)
    hintrl.testbed([namespace["half_hinted"]], tmp_path, "demo", [0], SHORT)
    (metrics,) = tmp_path.glob("demo/*/metrics.jsonl")
    assert json.loads(metrics.read_text().splitlines()[1])["groups/rescued"] > 0
    assert play(namespace["half_hinted"], [[0] * 4], replace(PROBLEM, hints=())).groups[0].collapsed


def test_the_tables_of_known_finishes():
    def result(variant, task, accuracy, tokens_to_learn=None):
        return RunResult(variant, task, 0, accuracy, 200, 50_000, tokens_to_learn, 0, None)

    leaderboard = Leaderboard(
        [
            result("reroll", "demo_chain", 0.0),
            *(result("unsteady", "demo_chain", x, at) for x, at in ((1.0, 9000), (0.5, None), (0.0, None))),
            *(result("good", "demo_chain_strong", 1.0, at) for at in (10_000, 20_000, 40_000)),
        ]
    )
    assert leaderboard.accuracy(["reroll", "good"])[1:] == [
        ["good", "3", "", "", "", "100", "", "", ""],
        ["reroll", "1", "", "", "0", "", "", "", ""],
    ]
    assert leaderboard.accuracy_of("unsteady", "demo_chain") == "50 (0 to 100)"
    assert leaderboard.speed_of("unsteady", "demo_chain") == "never"
    assert leaderboard.tokens_to_learn(leaderboard.variants)[1:] == [["good", "3", "", "", "", "20", "", "", ""]]
    assert leaderboard.gain("good", "demo_chain_strong").low > 0.95
    assert leaderboard.gain("unsteady", "demo_chain").low < 0


def test_the_page_shows_every_run_of_the_design(tmp_path):
    runs = [(result.variant, result.task, result.seed) for result in published()]
    assert len(set(runs)) == len(runs)
    assert set(runs) == {(run.variant.name, run.task.name, run.seed) for run in benchmark.all_runs()}
    page = benchmark.PAGE.read_text()
    assert [name for name, table in benchmark.tables().items() if table not in page] == []
    benchmark.draw(tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
