"""`hintrl experiment`, its dry run and `hintrl download`."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess

import pytest
from pytest import approx

import hintrl
from hintrl import HintRLError, cli
from hintrl.commands.design import load_design
from hintrl.demo import cipher
from hintrl.support import storage
from hintrl.workdir import locks
from tests.helpers import SHORT_RUN, column, read_rows, start, wait_until, write_rows
from tests.models import save_reference_model

SMALL = {key: value for key, value in SHORT_RUN.items() if key != "steps"} | {"rollout.problems_per_step": 4}
STAGED = [{"method": "sft", "share": 0.5, "optim.learning_rate": 1e-3}, "grpo"]


def teacher(message):
    """It serves every kind of hint, and calls each hint good."""
    if "four short items" in message:
        return json.dumps({tier: ["Look again."] for tier in ("knowledge", "planning", "solution")})
    return "HIGH" if "HIGH" in message else "Try a smaller case."


def cue(message):
    return "a"


def write_experiment(folder, **fields):
    """A file with six rows to train on, of which the benchmark has the first. None has a hint."""
    rows = [{"question": x["question"], "answer": x["answer"], "solution": x["answer"]} for x in cipher.train_rows()]
    data = {"data.train": str(write_rows(folder / "train.jsonl", rows[:6])), "data.eval_limit": 4}
    fields = {
        "recipe": "demo",
        "arms": {"grpo": "grpo", "hint": "hint", "staged": STAGED},
        "seeds": [0, 1],
        "select": {"max_pass_rate": 0.5},
        "write": ["meta"],
        "tasks": [str(write_rows(folder / "words.jsonl", [rows[0], *rows[10:13]]))],
        "published": {"theirs": {"words": 12.5}},
        **fields,
        "overrides": {
            **SMALL,
            **data,
            "max_flops": 4e8,
            "teacher.model": f"{__name__}:cue",
            **fields.get("overrides", {}),
        },
    }
    file = folder / f"experiment_{len(list(folder.glob('*.py')))}.py"
    file.write_text(
        f"from ml_collections import *\ndef get_config(): return ConfigDict({fields!r}, convert_dict=False)"
    )
    return str(file)


@pytest.fixture(scope="module")
def done(demo_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiment")
    file = write_experiment(folder, rates=[1e-4, 3e-4], target=0.5)
    return file, folder / "out", hintrl.experiment(file, folder / "out")


def config_in(workdir):
    return json.loads((workdir / "config.json").read_text())["config"]


def test_the_data_is_prepared_and_every_arm_gets_the_same_flops(done):
    _, out, made = done
    assert made.failed == {}
    rows = read_rows(out / "data/meta.jsonl")
    assert [row["question"] for row in rows] == [row["question"] for row in cipher.train_rows()[1:6]]
    assert {(row["pass_rate"], row["abstract_hint"]) for row in rows} == {(0, "a")}

    assert column(made.report.summary, "seeds") == {"grpo": "2", "hint": "2", "staged": "2"}
    for stages, budget in ((["grpo-seed1"], 4e8), (["stages/staged-seed1-1", "staged-seed1"], 2e8)):
        for stage in stages:
            before, spent = (row.get("flops/so_far", 0) for row in read_rows(out / stage / "metrics.jsonl")[-2:])
            assert before < budget <= spent
    assert 4e8 <= float(column(made.report.summary, "FLOPs in all")["staged"]) < 6e8
    assert config_in(out / "staged-seed1")["model.path"] == str(out / "stages/staged-seed1-1")
    assert config_in(out / "stages/staged-seed1-1")["optim.learning_rate"] == 1e-3
    assert set(column(made.report.summary, "FLOPs to reach 50%").values()) == {"not reached"}
    assert column(made.report.benchmarks, "words")["published: theirs"] == "12.5"
    assert hintrl.report(out, out.parent / "again.html", figures="none").summary == made.report.summary


def one_of_twenty(seed):
    row = cipher.train_rows()[seed % 20]
    return {"question": row["question"], "answer": row["answer"], "solution": row["answer"]}


def test_no_stage_trains_on_a_generated_problem_that_a_benchmark_has(demo_model, tmp_path):
    tested = [one_of_twenty(seed) for seed in range(10)]
    fields = {"arms": {"staged": STAGED}, "seeds": [0], "select": {}, "write": [], "published": {}}
    fields["tasks"] = [str(write_rows(tmp_path / "tested.jsonl", tested))]
    file = write_experiment(tmp_path, overrides={"data.train": f"{__name__}:one_of_twenty"}, **fields)
    assert not hintrl.experiment(file, tmp_path / "out").failed
    assert any(row["trained"] for row in read_rows(tmp_path / "out/staged-seed0/split.jsonl")[1:])
    scores = json.loads((tmp_path / "out/staged-seed0/eval/evaluation.json").read_text())
    assert scores["tasks"]["tested"]["trained_on"] == []


def test_a_sweep_trains_on_no_row_that_its_tasks_have(demo_model, tmp_path):
    rows = [one_of_twenty(seed) for seed in range(20)]
    train = write_rows(tmp_path / "train.jsonl", rows)
    tested = write_rows(tmp_path / "tested.jsonl", rows[:10])
    overrides = {**SMALL, "data.train": str(train), "steps": 3}
    assert not hintrl.sweep("demo:grpo", tmp_path / "out", seeds=[0], overrides=overrides, tasks=[str(tested)]).failed
    assert any(row["trained"] for row in read_rows(tmp_path / "out/grpo-seed0/split.jsonl")[1:])
    scores = json.loads((tmp_path / "out/grpo-seed0/eval/evaluation.json").read_text())
    assert scores["tasks"]["tested"]["trained_on"] == []


def test_extra_seeds_come_last_and_once_and_the_flag_replaces_them(tmp_path):
    file = write_experiment(tmp_path, arms=["grpo", "hint"], extra_seeds={"hint": [1, 7], "grpo": 5})
    names = [run.name for run in load_design(file).runs()]
    assert names == ["grpo-seed0", "hint-seed0", "grpo-seed1", "hint-seed1", "grpo-seed5", "hint-seed7"]
    assert [run.name for run in load_design(file, seeds=[2]).runs()] == ["grpo-seed2", "hint-seed2"]
    assert [run.seed for run in load_design(file, arms=["hint"]).runs()] == [0, 1, 7]


def test_a_rate_is_chosen_on_the_held_out_problems(done, tmp_path):
    file, out, _ = done
    assert config_in(out / "hint-seed0")["optim.learning_rate"] == 1e-4  # the first, since all scored 0
    shutil.copytree(out, tmp_path / "out", ignore=shutil.ignore_patterns("*-seed?"))
    rows = read_rows(metrics := tmp_path / "out/trials/hint-0.0003/metrics.jsonl")
    write_rows(metrics, [*rows[:-1], {**rows[-1], "eval/accuracy": 0.5}])
    assert hintrl.experiment(file, tmp_path / "out", seeds=[0], share="2/3").failed == {}
    assert [path.name for path in (tmp_path / "out").glob("*-seed?")] == ["hint-seed0"]
    assert config_in(tmp_path / "out/hint-seed0")["optim.learning_rate"] == 3e-4


def test_another_budget_or_other_data_spoils_nothing(done, tmp_path):
    file, out, _ = done
    shutil.copytree(out, copy := tmp_path / "out")
    first_stage = (copy / "stages/staged-seed0-1/metrics.jsonl").read_text()
    extended = hintrl.experiment(file, copy, {"max_flops": 6e8}, arms=["grpo", "staged"], seeds=[0], rates=[1e-4])
    assert list(extended.failed) == ["staged-seed0"]
    assert (copy / "stages/staged-seed0-1/metrics.jsonl").read_text() == first_stage
    assert list(column(extended.report.summary, "FLOPs in all")) == ["grpo"]
    assert read_rows(copy / "grpo-seed0/metrics.jsonl")[-1]["flops/so_far"] >= 6e8

    trained_on = write_rows(tmp_path / "seen.jsonl", cipher.train_rows()[1:3])
    for change, message in (
        ({"overrides": {"data.train": trained_on}}, "prepared from other data"),
        ({"overrides": {"teacher.model": f"{__name__}:teacher"}}, "teacher.model: was"),
        ({"tasks": [str(trained_on)]}, "holds 2 of these ones' problems"),
    ):
        with pytest.raises(HintRLError, match=message):
            hintrl.experiment(file, copy, **change, share="2/3")


def test_a_share_waits_while_another_prepares_the_data(done, tmp_path, monkeypatch):
    file, out, _ = done
    shutil.copytree(out / "data", tmp_path / "data")
    holder = locks.file_lock(storage.locate(tmp_path / "data"))
    holder.__enter__()
    waits = []

    def sleep(seconds):
        waits.append(seconds)
        holder.__exit__(None, None, None)

    monkeypatch.setattr("hintrl.commands.preparation.time", type("Clock", (), {"sleep": sleep}))
    assert hintrl.experiment(file, tmp_path, arms=["grpo"], rates=[1e-4], share="2/2").failed == {}
    assert len(waits) == 1


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"sedes": [1]}, "Did you mean seeds?"),
        ({"arms": ["hnit"]}, "Did you mean hint?"),
        ({"arms": {"a": ["sft", "grpo"]}}, "each stage needs a share"),
        ({"arms": {"a": {"method": "grpo", "steps": 5}}}, "sets steps, which all arms share"),
        ({"arms": {"a": {"method": "grpo", "method.repairs": 1}}}, "No method or loss declares method.repairs"),
        ({"write": []}, "hint needs the column abstract_hint"),
        ({"write": "hints"}, "hints is no kind of hint"),
        ({"baseline": "reroll"}, "reroll is no arm"),
        ({"extra_seeds": {"reroll": [3]}}, "reroll is no arm for extra seeds"),
        ({"target": 50}, "target is an accuracy between 0 and 1"),
        ({"published": {"theirs": {"word": 1}}}, "Did you mean words?"),
        ({"task_config": {"words": {"repeats": 4}}}, "4 repeats at temperature 0"),
        ({"task_config": {"words": {"max_new_tokens": 32000}}}, "set its max_new_tokens to"),
        ({"overrides": {"teacher.model": ""}}, "Name one with --config.teacher.url"),
        ({"overrides": {"data.train": "hintrl.demo.chain:problem"}}, "not a generator or a mix"),
        ({"rates": [1e-4], "overrides": {"optim.learning_rate": 1}}, "To fix one, pass --rates"),
        ({"rates": [1, 2], "published": {}, "tasks": ["hintrl.demo.cipher:eval_rows"]}, "would be chosen on those"),
    ],
)
def test_what_would_fail_later_is_refused_at_once(demo_model, tmp_path, fields, message):
    with pytest.raises(HintRLError, match=re.escape(message)):
        hintrl.experiment(write_experiment(tmp_path, **fields), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*arguments, **keywords):
        pytest.fail(f"It looked for {arguments}.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.delenv("HINT_DATA_ROOT", raising=False)


def test_a_dry_run_needs_no_network_and_gives_hours_and_cost(no_network, tmp_path):
    made = hintrl.experiment("hint", tmp_path / "out", arms=["grpo"], rates=[1e-6], dry_run=True, price=2)
    preview = made.preview
    assert [run.name for run in preview.runs] == ["grpo-seed0", "grpo-seed1", "grpo-seed2", "untrained"]
    alone = hintrl.plan("qwen2_5_3b").duration.hours[0]
    evaluation = preview.runs[-1].hours[0]
    assert 0 < evaluation < alone / 5
    assert preview.hours[0] == approx(3 * alone + 4 * evaluation, rel=0.05)
    assert preview.cost == approx([2 * 16 * hours for hours in preview.hours])
    assert all(text in str(made) for text in ("Not checked:", "the data hf:open-r1", "the benchmarks aime24, math500"))
    assert not (tmp_path / "out").exists()

    unknown = hintrl.sweep("qwen2_5_3b", tmp_path, overrides={"model.path": "nobody/nothing"}, dry_run=True).preview
    assert unknown.hours is None
    assert "the hours of nobody/nothing" in str(unknown)


@pytest.mark.parametrize("start_of_command", [[], ["preflight", "v5e-32", "--price=1"]])
def test_too_long_an_evaluation_is_refused_with_advice_that_works(no_network, tmp_path, capsys, said, start_of_command):
    rows = write_rows(tmp_path / "rows.jsonl", cipher.train_rows())
    command = [*start_of_command, "sweep", "--config=qwen2_5_math_7b", f"--out={tmp_path}", "--seeds=0"]
    command += [f"--config.data.train={rows}", *([] if start_of_command else ["--dry_run", "--price=1"])]
    assert cli.main([*command, "--config.eval.max_new_tokens=32000"]) == 1
    advice = re.search(r"context of 4096 tokens. Lower it with (\S+)\.", capsys.readouterr().err)[1]
    assert cli.main([*command, advice]) == 0
    assert "which cost" in capsys.readouterr().out + said.text


@pytest.mark.parametrize("paper", ["hint", "sage", "mentor"])
def test_each_of_a_papers_models_has_a_design(paper):
    module = __import__(f"hintrl.configs.experiments.{paper}", fromlist=["get_config"])
    for recipe in getattr(module, "MODELS", None) or module.FLOPS:
        design = load_design(f"{paper}:{recipe}", seeds=[0], rates=[1e-6])
        assert {"grpo", "reroll", paper, "sft_then_grpo"} <= design.arms.keys()
        for run in design.runs():
            assert bool(design.configs(run)[run.name].teacher.model) == (run.arm == "mentor")


def test_download_saves_what_eval_then_reads_and_replaces_nothing(shared_data, tmp_path, monkeypatch, capsys):
    import datasets

    def load_dataset(name, config):
        if name != "HuggingFaceH4/MATH-500":
            raise PermissionError("gated")
        return {"test": datasets.Dataset.from_list(read_rows(shared_data / "math500/test.jsonl"))}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    write_rows(tmp_path / "aime24.jsonl", [{"question": "mine", "answer": "1"}])
    assert cli.main(["download", "hint", f"--data_root={tmp_path}"]) == 1
    assert "gpqa_d failed: Cannot load" in capsys.readouterr().out
    assert len(read_rows(tmp_path / "aime24.jsonl")) == 1
    monkeypatch.setenv("HINT_DATA_ROOT", str(tmp_path))
    monkeypatch.delattr(datasets, "load_dataset")
    original = hintrl.read_data(shared_data / "math500/test.jsonl")
    assert [(x.question, x.answer) for x in hintrl.read_data("math500")] == [(x.question, x.answer) for x in original]

    files = ["mbpp/sanitized-mbpp.json", "humaneval/HumanEval.jsonl.gz", "verl_train/deepscaler_dsr_sub.parquet"]
    assert hintrl.download([f"set{n}={shared_data / file}" for n, file in enumerate(files)]).failed == {}
    with pytest.raises(HintRLError, match="Did you mean math500"):
        hintrl.download("math50")


@pytest.mark.long
def test_the_demo_resumes_after_a_kill_at_each_stage_and_ends_as_if_it_had_had_none(tmp_path):
    words = ["experiment", "demo", "--seeds=0", "--arms", "hint_joined", "sft_then_grpo", "--config.max_flops=3e9"]
    words += ["--config.checkpoint.every_steps=2", "--config.mesh.fsdp=1"]
    assert cli.main([*words, f"--out={tmp_path / 'whole'}"]) == 0
    out = tmp_path / "killed"
    for mark in (
        "untrained/generations.jsonl",
        "data/prepared.json",  # the probe is next
        "data/meta.jsonl.work/done.jsonl",
        "trials/hint_joined-0.0003/metrics.jsonl",
        "stages/sft_then_grpo-seed0-1/checkpoints",
        "sft_then_grpo-seed0/transcripts",
        "sft_then_grpo-seed0/eval/evaluation.json",
        "report.html",
    ):
        with start(*words, f"--out={out}", stderr=subprocess.DEVNULL) as process:
            wait_until((out / mark).exists, process)
            process.kill()
    assert cli.main([*words, f"--out={out}"]) == 0
    for name in ("data/meta.jsonl", "report.csv", "report.tex"):
        assert (out / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert (out / "report-figures/pass-k-on-chains.pdf").exists()


@pytest.mark.long
@pytest.mark.parametrize("paper", ["hint", "sage", "mentor"])
def test_a_papers_experiment_runs_through_with_a_tiny_model(paper, shared_data, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    for folder in shared_data.iterdir():
        os.symlink(folder, root / folder.name)
    question = {"Question": "Which?", "Correct Answer": "tin", **{f"Incorrect Answer {n}": f"{n} K" for n in (1, 2, 3)}}
    write_rows(root / "gpqa_d.jsonl", [question])  # its authors ask that it not be republished
    keys = {
        "model.path": save_reference_model(tmp_path / "model", max_position_embeddings=32768),
        "data.train": write_rows(tmp_path / "train.jsonl", read_rows(shared_data / "gsm8k/train.jsonl")[:20]),
        "teacher.model": f"{__name__}:teacher",
        **{
            "steps": 1,
            "mesh.fsdp": 1,
            "model.dtype": "float32",
            "optim.buffer_tokens": 2048,
            "prompt.max_tokens": 1024,
        },
        **{"rollout.problems_per_step": 2, "rollout.group_size": 2, "rollout.max_new_tokens": 512, "rollout.slots": 8},
        **({"method.max_hint_tokens": 8} if paper == "sage" else {}),
    }
    sampling = {"default": {"temperature": 0.6, "repeats": 2, "max_new_tokens": 4}}
    made = hintrl.experiment(paper, tmp_path / "out", keys, (), [0], [1e-6], (), root, 1, sampling)
    assert made.failed == {}
    design = load_design(paper)
    scored = {(row["method"], row["task"]) for row in csv.DictReader((tmp_path / "out/report.csv").open())}
    columns = [*design.tasks, "in distribution", "out of distribution"]
    assert scored == {(arm, task) for arm in ["untrained", *design.arms] for task in columns}
    assert all(f"published: {row}" in str(made) for row in design.published)
    assert "(1 seed)" in str(made)
