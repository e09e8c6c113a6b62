"""Stopping, killing and resuming. Some of these run real processes."""

import os
import resource
import shutil
import signal

import pytest

import hintrl
from hintrl import HintRLError
from hintrl.demo import cipher
from hintrl.training.trainer import Trainer
from hintrl.workdir.checkpoints import saved_steps
from hintrl.workdir.files import Workdir
from tests.helpers import (
    SHORT_RUN,
    assert_same_run,
    long_except,
    start,
    steps_logged,
    train_arguments,
    wait_until,
    weights_of,
    write_rows,
)
from tests.models import save_reference_model

STEPS = 24


@pytest.fixture(scope="module")
def keys(demo_model, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", cipher.train_rows()[:48])  # 4 steps an epoch
    return {**SHORT_RUN, "steps": STEPS, "data.train": rows, "checkpoint.every_steps": 4, "eval.every_steps": 10}


@pytest.fixture(scope="module")
def unbroken(keys, tmp_path_factory):
    return hintrl.train("demo:hint", tmp_path_factory.mktemp("unbroken"), keys).workdir


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("stop_at", long_except([3, 4, 5], 4))
def test_sigterm_saves_and_the_resumed_run_equals_an_unbroken_one(tmp_path, keys, unbroken, monkeypatch, stop_at):
    step = Trainer.step

    def step_then_signal(trainer, stop):
        if trainer.progress.step == stop_at:  # it arrives while the next step samples
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, stop)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_then_signal)
        stopped = hintrl.train("demo:hint", tmp_path, keys)
    assert (stopped.step, stopped.stopped_by) == (stop_at, signal.SIGTERM)
    assert saved_steps(tmp_path / "checkpoints")[-1] == stop_at
    hintrl.train("demo:hint", tmp_path, keys)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.long
def test_a_run_killed_between_saves_and_during_one_equals_an_unbroken_one(tmp_path, keys, unbroken):
    def saving():
        return any((tmp_path / "checkpoints").glob("*tmp*")) and steps_logged(tmp_path) >= 12

    for moment in (lambda: steps_logged(tmp_path) >= 6 and saved_steps(tmp_path / "checkpoints"), saving):
        process = start(*train_arguments("demo:hint", tmp_path, keys))
        wait_until(moment, process)
        process.kill()
        process.communicate()
        assert weights_of(tmp_path)
        assert saved_steps(tmp_path / "checkpoints")[-1] < STEPS
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')
    hintrl.train("demo:hint", tmp_path, keys)
    assert_same_run(tmp_path, unbroken)
    assert not any((tmp_path / "checkpoints").glob("*tmp*"))


@pytest.mark.long
def test_a_second_run_is_refused_and_sigterm_ends_the_first_with_a_checkpoint(tmp_path, keys):
    process = start(*train_arguments("demo:hint", tmp_path, {**keys, "steps": 10_000, "checkpoint.every_steps": 0}))
    try:
        wait_until(lambda: steps_logged(tmp_path) >= 2, process)
        with pytest.raises(HintRLError, match="Another run is using"):
            hintrl.train("demo:hint", tmp_path, keys)
    finally:
        process.terminate()
    out, _ = process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert "The same command resumes" in out
    assert saved_steps(tmp_path / "checkpoints")[-1] == steps_logged(tmp_path)


@pytest.mark.long
def test_a_full_disk_leaves_the_last_whole_checkpoint(tmp_path, keys, unbroken):
    hintrl.train("demo:hint", tmp_path, {**keys, "steps": 10})
    most = max(file.stat().length for file in [unbroken / "metrics.jsonl", *unbroken.glob("transcripts/*")]) + 5000
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))  # writes past it fail, as on a full disk
    try:
        with pytest.raises(HintRLError, match=r"Saving a checkpoint failed.*checkpoints/10"):
            hintrl.train("demo:hint", tmp_path, {**keys, "checkpoint.keep_last": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    hintrl.train("demo:hint", tmp_path, keys)  # raising `steps` extends the run
    assert_same_run(tmp_path, unbroken)


def test_opening_a_checkpoint_changes_nothing(tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "checkpoints/28.orbax-checkpoint-tmp").mkdir()  # another process may be saving
    before = snapshot(run)
    hintrl.export(f"{run}@20", tmp_path / "out")
    assert (weights_of(f"{run}@20")["head"] == weights_of(tmp_path / "out")["head"]).all()
    assert (weights_of(f"{run}@best")["head"] != weights_of(run)["head"]).any()
    with pytest.raises(HintRLError, match=r"no checkpoint @7\. It keeps the steps (10, )?20, 24"):
        weights_of(f"{run}@7")
    assert snapshot(run) == before


def test_resuming_with_other_settings_is_refused_with_the_difference(tmp_path, keys, unbroken):
    changes = {
        "data.train: was .*48 problems.*now .*47 problems": {
            "data.train": write_rows(tmp_path / "b", cipher.train_rows()[:47])
        },
        "model.path: was .*demo-model": {"model.path": save_reference_model(tmp_path / "model")},
        "optim.learning_rate: was 0.0003, now 0.1": {"optim.learning_rate": 0.1},
        "already at step 24": {"steps": 5},
    }
    before = (unbroken / "config.json").read_text(), (unbroken / "metrics.jsonl").read_text()
    for message, change in changes.items():
        with pytest.raises(HintRLError, match=message):
            hintrl.train("demo:hint", unbroken, {**keys, **change})
    with pytest.raises(HintRLError, match="method_name: was 'hint', now 'grpo'"):
        hintrl.train("demo:grpo", unbroken, keys)
    assert before == ((unbroken / "config.json").read_text(), (unbroken / "metrics.jsonl").read_text())


def test_moved_data_and_another_mesh_are_no_obstacle(tmp_path, keys, unbroken):
    run, moved = shutil.copytree(unbroken, tmp_path / "run"), shutil.copy(keys["data.train"], tmp_path / "moved.jsonl")
    changes = {
        "steps": 26,
        "data.train": moved,
        "mesh.tensor": 2,
        "checkpoint.keep_last": 1,
        "checkpoint.keep_every_steps": 5,
    }
    kept = {10} & set(saved_steps(run / "checkpoints"))  # if it was the best
    summary = hintrl.train("demo:hint", run, {**keys, **changes})
    assert saved_steps(run / "checkpoints") == sorted({20, 25, 26, summary.best_step} - {0} | kept)


def test_a_folder_of_something_else_or_of_a_newer_format_is_left_alone(tmp_path, keys):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(HintRLError, match="not a hintrl workdir"):
        hintrl.train("demo:hint", tmp_path, keys)
    (tmp_path / "config.json").write_text('{"hintrl_workdir_format": 99}')
    with pytest.raises(HintRLError, match="format 99"):
        Workdir(tmp_path).read_record()
