"""A folder that behaves as an object store, timed saves, and the trackers."""

import os
import sys
import time

import pytest

import hintrl
from hintrl import HintRLError
from hintrl.support import storage
from hintrl.training import recorder
from hintrl.workdir import locks
from hintrl.workdir.checkpoints import saved_steps
from hintrl.workdir.files import Workdir
from tests.helpers import SHORT_RUN, assert_same_run, metrics_of, read_rows

pytestmark = pytest.mark.usefixtures("demo_model")
KEYS = {**SHORT_RUN, "rollout.problems_per_step": 4, "data.eval_limit": 8, "eval.every_steps": 1}
BUCKETS = []


def refuse_what_a_bucket_lacks(event, arguments):
    """Python's own file calls. TensorStore, in C++, writes each array file whole, as an upload does."""
    if not BUCKETS or event not in ("open", "os.rename", "fcntl.flock", "fcntl.lockf"):
        return
    paths = arguments[:2] if event == "os.rename" else arguments[:1]
    if event.startswith("fcntl"):
        paths = [os.path.realpath(f"/proc/self/fd/{arguments[0]}")]
    if any(str(path).startswith(BUCKETS[0]) for path in paths) and (event != "open" or arguments[2] & os.O_APPEND):
        raise OSError(f"a bucket has no {event} like this: {arguments}")


sys.addaudithook(refuse_what_a_bucket_lacks)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (folder := tmp_path / "bucket").mkdir()
    monkeypatch.setenv("HINTRL_OBJECT_STORES", str(folder))
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.2)
    BUCKETS.append(str(folder))
    yield folder
    BUCKETS.clear()


def test_train_resume_evaluate_and_export_on_an_object_store(bucket, tmp_path, monkeypatch):
    # gcsfs lists a folder that has a placeholder object as a child of itself.
    kind = type(storage.locate(bucket))
    listing = kind.iterdir
    monkeypatch.setattr(kind, "iterdir", lambda x: [*listing(x), *[x / x.name] * (x.name in ("bucket", "model"))])
    (bucket / "model").mkdir()
    with pytest.raises(OSError, match="a bucket has no"):
        (bucket / "log").open("a")
    hintrl.train("demo:mentor", tmp_path / "disk", KEYS)
    hintrl.train("demo:mentor", bucket / "run", {**KEYS, "steps": 2})
    (bucket / "run/.lease").write_text("a dead host")
    (bucket / "run/checkpoints/3/params").mkdir(parents=True)  # a save that was never committed
    hintrl.train("demo:mentor", bucket / "run", KEYS)
    assert_same_run(bucket / "run", tmp_path / "disk")
    hintrl.export(bucket / "run", bucket / "model")
    hintrl.evaluate(
        bucket / "model", ["hintrl.demo.cipher:eval_rows"], bucket / "eval", limit=8, overrides={"mesh.fsdp": 1}
    )
    assert len(read_rows(bucket / "eval/generations.jsonl")) == 8


def test_a_folder_is_set_aside_whole_on_an_object_store(bucket):
    for text in ("first", "second"):
        (bucket / "eval/inner").mkdir(parents=True)
        (bucket / "eval/inner/file").write_text(text)
        storage.set_aside(storage.locate(bucket / "eval"), storage.locate(bucket / "kept"))
    found = {str(file.relative_to(bucket)): file.read_text() for file in bucket.rglob("file")}
    assert found == {"kept/inner/file": "first", "kept-2/inner/file": "second"}


def test_a_live_lease_keeps_a_second_run_out_and_a_lost_one_stops_the_first(bucket):
    first = Workdir(bucket)
    with first.locked() as check_lock:
        with pytest.raises(HintRLError, match="Another run"), Workdir(bucket).locked():
            pass
        with pytest.raises(HintRLError, match="Another run"):
            for _ in range(200):
                (bucket / ".lease").write_text("another host")
                time.sleep(0.05)
                check_lock()


def test_a_remote_model_is_copied_once_for_each_version(tmp_path, monkeypatch):
    monkeypatch.setenv("HINTRL_CACHE", str(tmp_path / "cache"))
    (remote := storage.locate(tmp_path / "remote")).mkdir()
    monkeypatch.setattr(storage, "is_url", lambda name: True)
    listing = type(remote).iterdir
    monkeypatch.setattr(type(remote), "iterdir", lambda folder: [*listing(folder), folder / folder.name, folder / ""])
    (remote / "config.json").write_text("1")
    copy = storage.download(remote)
    assert copy != remote
    assert storage.download(remote) == copy
    (remote / "config.json").write_text("22")
    assert (storage.download(remote) / "config.json").read_text() == "22"


def test_saves_come_on_a_timer_and_a_step_can_be_profiled(tmp_path):
    keys = {
        "checkpoint.every_minutes": 1e-9,
        "checkpoint.keep_last": 9,
        "checkpoint.keep_best": False,
        "profile_step": 2,
    }
    run = hintrl.train("demo:hint", tmp_path, {**KEYS, **keys})
    assert saved_steps(tmp_path / "checkpoints") == [1, 2, 3]
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))
    row = run.metrics[1]
    assert row["time/sampled_tokens_per_second"] == pytest.approx(row["tokens/sampled"] / row["time/sample"])


def test_a_resumed_run_continues_in_each_tracker(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_MODE": "offline",
        "HOME": str(tmp_path),
    }
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    for steps in (1, 3):
        run = hintrl.train(
            "demo:hint", tmp_path / "run", {**KEYS, "steps": steps, "trackers.names": "tensorboard,wandb,swanlab"}
        )
    assert not any("trackers/failures" in row for row in run.metrics)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("tokens/sampled")
    assert [(event.step, event.value) for event in events] == [
        (row["step"], row["tokens/sampled"]) for row in run.metrics
    ]
    run_id = Workdir(tmp_path / "run").read_record()["run_id"]
    for pattern in (f"wandb/*/*{run_id}.wandb", f"swanlab/*{run_id}*/*.swanlab"):
        assert any(b"tokens/sampled" in path.read_bytes() for path in (tmp_path / "run").glob(pattern)), pattern


def test_a_trackers_failure_is_counted_and_training_goes_on(tmp_path, monkeypatch, said):
    broken = recorder.Tracker(lambda row: 1 / 0, lambda: 1 / 0)
    monkeypatch.setitem(recorder._KINDS, "wandb", ("json", lambda run: broken))
    hintrl.train("demo:hint", tmp_path, {**KEYS, "trackers.names": "wandb"})
    assert metrics_of(tmp_path)[3]["trackers/failures"] == 3
    assert "wandb failed (ZeroDivisionError" in said.text
