"""Stops, damage and mistakes that must lose no work."""

import json
import shutil
import signal
import threading
import time

import pytest

import hintrl
from hintrl import HintRLError
from hintrl.builder import builder_for
from hintrl.checks import check_config
from hintrl.keys import TeacherSettings
from hintrl.teaching.function import FunctionTeacher
from hintrl.teaching.teacher import Query, Reply
from hintrl.training.trainer import Trainer
from hintrl.workdir.checkpoints import saved_steps
from hintrl.workdir.models import open_model
from tests.helpers import SHORT_RUN, assert_same_run, metrics_of

KEYS = {
    **SHORT_RUN,
    "data.eval_limit": 8,
    "eval.every_steps": 2,
    "checkpoint.every_steps": 1,
    "checkpoint.keep_last": 3,
}


@pytest.fixture(scope="module")
def unbroken(demo_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    hintrl.train("demo:hint", folder, KEYS)
    return folder


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.parametrize("step", [2, 3])
def test_sigterm_abandons_an_evaluation_and_the_same_command_makes_it_up(unbroken, tmp_path, monkeypatch, step):
    evaluate = Trainer.evaluate

    def evaluate_after_a_signal(trainer, stop):
        if trainer.progress.step == step:
            signal.raise_signal(signal.SIGTERM)
        return evaluate(trainer, stop)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "evaluate", evaluate_after_a_signal)
        stopped = hintrl.train("demo:hint", tmp_path, KEYS)
    assert stopped.stopped_by == signal.SIGTERM
    assert str(stopped).startswith(f"Stopped at step {step}")
    assert "eval/accuracy" not in stopped.metrics[-1]
    assert saved_steps(tmp_path / "checkpoints")[-1] == step

    assert str(hintrl.train("demo:hint", tmp_path, KEYS)).startswith("Finished")
    assert_same_run(unbroken, tmp_path)
    assert open_model(f"{tmp_path}@best").step == open_model(f"{unbroken}@best").step


def test_a_partial_copy_is_refused_and_nothing_is_changed(run):
    for file in run.glob("checkpoints/*/commit_success.txt"):
        file.unlink()
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file() and not file.name.startswith(".")}
    with pytest.raises(HintRLError, match=r"1, 2, 3 in .* lack commit_success.txt.* create an empty"):
        hintrl.train("demo:hint", run, KEYS)
    assert {file: file.read_bytes() for file in before} == before

    (run / "checkpoints/3/commit_success.txt").touch()
    assert hintrl.train("demo:hint", run, {**KEYS, "steps": 4}).step == 4


def test_one_unfinished_checkpoint_is_set_aside_and_the_run_goes_on(run, unbroken):
    (run / "checkpoints/3/commit_success.txt").unlink()
    hintrl.train("demo:hint", run, KEYS)
    assert_same_run(run, unbroken)
    assert (run / "unfinished-1/3/params").is_dir()
    assert metrics_of(run / "unfinished-1") == metrics_of(unbroken)


def test_a_changed_bit_in_the_progress_is_refused(run):
    file = run / "checkpoints/3/progress/metadata"
    file.write_text(file.read_text().replace('"step": 3', '"step": 7'))
    with pytest.raises(HintRLError, match=r"checksum of progress is wrong.*last good step is 2"):
        hintrl.train("demo:hint", run, {**KEYS, "steps": 9})


def half_a_pair(message):
    return "Try \ud83d this."


def test_a_lone_surrogate_is_one_failed_call_also_when_it_was_stored(demo_model, tmp_path):
    stored = Reply(**json.loads(json.dumps({"text": half_a_pair("")})))
    assert "surrogate" in stored.cleaned().failure
    keys = {**KEYS, "steps": 1, "teacher.model": half_a_pair, "teacher.max_failed_steps": 2}
    row = hintrl.train("demo:mentor", tmp_path, keys).metrics[1]
    assert row["teacher/failures"] == row["teacher/calls"] > 0


def hangs(message):
    time.sleep(600)


def test_a_function_teacher_that_hangs_does_not_hold_up_the_exit():
    teacher = FunctionTeacher(TeacherSettings(model=f"{__name__}:hangs"))
    call = teacher.submit(Query("?", 1.0, 1, 0))
    while not call.running():
        time.sleep(0.01)
    teacher.close()
    waited_for = [thread for thread in threading.enumerate() if thread.name.startswith("hintrl-teacher")]
    for thread in waited_for:
        thread.join(60)
    assert not any(thread.is_alive() for thread in waited_for)


def teacher_like(model, folder, **sizes):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **sizes}))
    return hintrl.load_config("demo:distil", {**SHORT_RUN, "loss.teacher_model": folder})


@pytest.mark.parametrize(
    "sizes, cause", [({"vocab_size": 8}, "vocabulary"), ({"max_position_embeddings": 8}, "context")]
)
def test_a_teacher_that_cannot_score_the_student_is_named(demo_model, tmp_path, sizes, cause):
    with pytest.raises(HintRLError, match=rf"loss.teacher_model \(.*other\) has a {cause} of 8 tokens"):
        builder_for(teacher_like(demo_model, tmp_path / "other", **sizes))


def test_a_teacher_with_more_added_tokens_teaches(demo_model, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_model)
    tokenizer.add_tokens(["<more>", "<yet more>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(demo_model)
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size) + 2, mean_resizing=False)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "other")
    keys = {**KEYS, "steps": 1, "loss.teacher_model": tmp_path / "other"}
    row = hintrl.train("demo:distil", tmp_path / "run", keys).metrics[1]
    assert row["tokens/taught"] > 0
    assert abs(row["loss"]) < 1e-3  # on the student's own tokens it is the student


@pytest.mark.parametrize(
    "recipe, key, value",
    [
        *(("demo", f"rollout.{key}", 1e9) for key in ("chunk_tokens", "pool_tokens", "slots")),
        ("demo", "optim.buffer_tokens", 1e9),
        ("demo:sage_light", "method.raise_at", "nan"),
        ("demo:scaf_grpo", "method.exempt_share", -1),
        ("demo:scaf_grpo", "method.exempt_share", 15),
        ("demo:hpt", "method.most_correct", -1),
        ("demo:srpo", "method.length_weight", "inf"),
        ("demo:opsd", "method.samples", 0),
    ],
)
def test_a_value_that_cannot_work_is_refused_by_its_key(recipe, key, value):
    with pytest.raises(HintRLError, match=f"{key} must be"):
        check_config(hintrl.load_config(recipe, {key: value}))


def test_a_pool_beyond_the_machines_memory_is_refused_before_the_weights_are_loaded(smollm):
    with pytest.raises(HintRLError, match="does not fit"):
        hintrl.load_model("cpu", {"mesh.fsdp": 1, "rollout.pool_tokens": 2**28})
