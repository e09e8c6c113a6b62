"""What is stored: damage to it, secrets in it, and other libraries that read it."""

import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import hintrl
from hintrl import HintRLError, cli
from hintrl.builder import builder_for
from hintrl.workdir.checkpoints import saved_steps
from hintrl.workdir.models import open_model
from tests.helpers import SHORT_RUN, read_rows, start, train_arguments, write_rows
from tests.models import byte_tokenizer, plain_logits, reference_logits, save_reference_model

KEYS = {**SHORT_RUN, "steps": 4, "data.eval_limit": 4, "checkpoint.every_steps": 2, "checkpoint.keep_best": False}
TINY = {"mesh.fsdp": 1, "model.dtype": "float32", "prompt.max_tokens": 64, "rollout.max_new_tokens": 8}


@pytest.fixture(scope="module")
def finished(demo_model, tmp_path_factory):
    return hintrl.train("demo:hint", tmp_path_factory.mktemp("run"), KEYS)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished.workdir, tmp_path / "run")


def test_zeros_inside_a_checkpoint_are_refused_and_the_last_good_step_is_named(run, tmp_path):
    largest = max((run / "checkpoints/4/params").rglob("*"), key=lambda path: path.is_file() and path.stat().st_size)
    whole = largest.read_bytes()
    for at in (len(whole) // 8, len(whole) // 4):  # in some places the compression notices first
        largest.write_bytes(whole[:at] + bytes(4096) + whole[at + 4096 :])
        for opening in (
            lambda: hintrl.train("demo:hint", run, {**KEYS, "steps": 8}),
            lambda: hintrl.export(run, tmp_path / "out", "bfloat16"),
        ):
            with pytest.raises(HintRLError, match=r"checkpoints/4 is damaged .* last good step is 2"):
                opening()
    assert saved_steps(run / "checkpoints") == [2, 4]
    assert hintrl.export(f"{run}@2", tmp_path / "out", "bfloat16")


def test_a_value_that_changed_in_silence_is_caught_by_the_checksum(run, tmp_path):
    for name in ("params", "adam"):  # whole arrays, but those of another step
        shutil.rmtree(run / f"checkpoints/4/{name}")
        shutil.copytree(run / f"checkpoints/2/{name}", run / f"checkpoints/4/{name}")
    for dtype in ("float32", "bfloat16"):
        with pytest.raises(HintRLError, match="the checksum of params is wrong"):
            hintrl.export(run, tmp_path / "out", dtype)


@pytest.mark.parametrize("damage", [lambda lines: lines[:2], lambda lines: [*lines[:2], "\0\0{\n", "7\n", *lines[4:]]])
def test_damaged_metrics_get_a_warning_and_true_totals(finished, run, said, damage):
    file = run / "metrics.jsonl"
    file.write_text("".join(damage(file.read_text().splitlines(keepends=True))))
    tokens = sum(row["tokens/sampled"] for row in finished.metrics)
    header, row = hintrl.report(run, run / "report.html", figures="none").summary
    assert row[header.index("tokens sampled")] == f"{tokens:,}"
    said.clear()
    longer = hintrl.train("demo:hint", run, {**KEYS, "steps": 5})
    assert "of its steps, from step 2 on" in said.text
    assert " of 60 groups collapsed" in str(longer)
    assert f"{tokens + longer.metrics[-1]['tokens/sampled']:,} tokens sampled" in str(longer)


@pytest.mark.long
def test_a_full_disk_gets_one_message(run):
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000,) * 2)}
    process = start(*train_arguments("demo:hint", run, {**KEYS, "steps": 7}), **limited)
    _, err = process.communicate()
    assert process.returncode == 1, err
    assert err.count("error: ") == 1, err
    assert "Traceback" not in err, err
    assert "File too large" in err.splitlines()[-1], err
    assert len(err.splitlines()) < 15, err


METHOD = """from hintrl import Prompt, Sample

def mine(problem, context):
    return [(yield Sample(Prompt(problem), COUNT))]
"""


def test_an_edited_method_is_shown_and_recorded_and_a_key_is_not_stored(demo_model, tmp_path, said, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps, count, key in ((1, "8", "first-secret"), (2, "8", "other-secret"), (3, "4", "third-secret")):
        assert "has changed. config.json" not in said.text
        Path("mine.py").write_text(METHOD.replace("COUNT", count))
        body = json.dumps({"top_k": 5, "provider": {"api_key": key}, "route": "sk-secret"})
        hintrl.train("demo:mine.py:mine", "run", {**KEYS, "steps": steps, "teacher.extra_body": body})
    assert "+    return [(yield Sample(Prompt(problem), 4))]" in said.text
    record = Path("run/config.json").read_text()
    first, second = json.loads(record)["source"]["method_function"]
    assert (first["from_step"], second["from_step"]) == (1, 3)
    assert ", 8))]" in Path("run", first["file"]).read_text()
    assert "secret" not in record
    assert "top_k" in record


def flaky(message):
    if "number 1" not in message:
        raise ConnectionError("refused")
    return "Count on."


def test_hints_that_fail_are_counted_and_the_exit_says_so(tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"Follow number {n}", "answer": n + 1} for n in range(3)])
    assert cli.main(["hints", str(rows), f"--out={tmp_path}/out.jsonl", f"--teacher={__name__}:flaky"]) == 1
    out = capsys.readouterr().out
    assert "1 written, 2 without" in out
    assert "7 teacher calls (6 failed" in out
    assert [bool(row.get("abstract_hint")) for row in read_rows(tmp_path / "out.jsonl")] == [False, True, False]


def test_a_base_model_stops_at_the_end_of_its_turn_and_its_export_suits_transformers_4(tmp_path):
    folder = save_reference_model(tmp_path / "base", "Qwen2", rope_theta=5e5, eos_token_id=302)
    byte_tokenizer(special=("<|im_start|>", "<|im_end|>", "<|endoftext|>"), eos="<|endoftext|>").save_pretrained(folder)
    keys = {**TINY, "model.path": folder, "rollout.stop_ids": (7,)}
    assert builder_for(hintrl.load_config("base", keys)).stop_ids == (301, 302, 7)
    assert builder_for(hintrl.load_config("base", {**keys, "prompt.chat_template": False})).stop_ids == (302, 7)

    model, state = hintrl.load_model("base", keys)
    previous = os.umask(0o027)
    try:
        out = Path(hintrl.export(model.save(state, tmp_path / "run", 1), tmp_path / "out"))
    finally:
        os.umask(previous)
    assert {file.stat().st_mode & 0o777 for file in out.iterdir()} == {0o640}
    config, generation, tokenizer = (
        json.loads((out / f"{x}config.json").read_text()) for x in ("", "generation_", "tokenizer_")
    )
    assert config["rope_theta"] == 5e5
    assert generation["eos_token_id"] == [301, 302, 7]
    assert tokenizer["tokenizer_class"] != "TokenizersBackend"
    assert not isinstance(tokenizer.get("extra_special_tokens"), list)
    np.testing.assert_allclose(reference_logits(out, [range(20)]), reference_logits(folder, [range(20)]), atol=1e-5)


def test_a_tied_config_with_its_own_head_gives_transformers_logits(tmp_path):
    folder = save_reference_model(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": True}))
    parts = builder_for(hintrl.load_config("base", {**TINY, "model.path": folder}))
    ours = plain_logits(parts.model, open_model(str(folder)).load_params(parts.layout), [range(20)])
    np.testing.assert_allclose(ours[..., :300], reference_logits(folder, [range(20)])[..., :300], atol=1e-3)
