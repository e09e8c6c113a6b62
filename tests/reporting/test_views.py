"""Transcripts token by token, and the report's views of them, in a real browser."""

import csv
import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from pytest import approx

import hintrl
from hintrl import HintRLError, Prompt, Sample, cli
from hintrl.demo import cipher
from hintrl.methods.hint_joined import hint_joined
from hintrl.reporting import excerpts, runs
from hintrl.reporting.runs import named_folders
from hintrl.text.tokenizer import Tokenizer
from tests.helpers import SHORT_RUN, read_rows, start, wait_until, write_rows
from tests.reporting.test_report import HOSTILE, visit

KEYS = {**SHORT_RUN, "rollout.problems_per_step": 6, "data.eval_limit": 8, "checkpoint.keep_best": False}
EFFECT = "log-prob with the hint, less that without"


def joined_and_taught(problem, context):
    (group,) = yield from hint_joined(problem, context)
    context.log("my_own", context.step)
    taught = group.rollouts[0].taught_under(Prompt(problem, problem.hints[0]))
    return [group.with_rollouts([taught, *group.rollouts[1:]])]


@pytest.fixture(scope="module")
def run(demo_model, tmp_path_factory):
    """Each step has all six problems, and one update."""
    folder = tmp_path_factory.mktemp("views")
    rows = write_rows(folder / "rows.jsonl", cipher.train_rows()[:6])
    keys = {**KEYS, "data.train": rows, "loss.teacher": "initial", "optim.updates_per_batch": 1}
    hintrl.train("demo", folder / "run", {**keys, "transcripts.problems": 1}, method=joined_and_taught)
    return folder / "run"


@pytest.fixture(scope="module")
def scored(run):
    return hintrl.report(run, run.parent / "scored.html", figures="none", score=True)


def data_of(file):
    return json.loads(file.read_text().partition('type="application/json">')[2].partition("</script>")[0])


def log_probs_of(folder, prompt, response):
    """[tokens, vocabulary], from transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(f"<s>{prompt}=", add_special_tokens=False)
    logits = model(torch.tensor([[*ids, *response]])).logits[0, len(ids) - 1 : -1]
    return logits.log_softmax(-1).detach().numpy()


def expected_tracks(folder, question, hint, ids):
    bare, hinted = (log_probs_of(folder, prompt, ids) for prompt in (question, f"{question}[{hint}]"))
    return {
        "without_hint": bare[range(len(ids)), ids],
        "with_hint": hinted[range(len(ids)), ids],
        "entropy": -(np.exp(bare) * bare).sum(-1),
        "hinted_entropy": -(np.exp(hinted) * hinted).sum(-1),
        "divergence": (np.exp(hinted) * (hinted - bare)).sum(-1),
    }


def test_the_stored_tracks_are_transformers_and_hold_only_what_the_step_computed(run, demo_model):
    record = read_rows(run / "transcripts/000001.jsonl")[0]
    first, _, retry = record["events"]
    rewards = [row["reward"] for row in record["trained"]]
    advantages = (rewards - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)

    def compare(rollout, advantage, **names):
        by_token = rollout["by_token"]
        assert "".join(by_token["texts"]) == rollout["text"] + "</s>"
        wanted = expected_tracks(demo_model, record["question"], retry["hint"], by_token["ids"])
        tracks = dict(by_token["tracks"])
        if advantage is not None:
            assert tracks.pop("advantage") == approx([advantage] * len(by_token["ids"]), abs=1e-3)
        assert tracks == {name: approx(wanted[source], abs=2e-3) for name, source in names.items()}

    bare = {"without_hint": "without_hint", "entropy": "entropy"}
    compare(first["rollouts"][0], advantages[0], **bare, teacher="with_hint", divergence="divergence")
    compare(first["rollouts"][1], advantages[1], **bare)
    compare(first["rollouts"][7], None, **bare)  # it was not returned
    hinted = {"without_hint": "without_hint", "with_hint": "with_hint", "entropy": "hinted_entropy"}
    compare(retry["rollouts"][3], advantages[7], **hinted)


def test_a_checkpoint_scores_the_rest_as_transformers_does_with_its_weights(run, scored, tmp_path):
    hintrl.export(run, tmp_path / "model")
    stored = read_rows(run / "transcripts/000001.jsonl")[0]
    record = data_of(scored.out)["transcripts"][0]["records"][0]
    ids = stored["events"][0]["rollouts"][7]["by_token"]["ids"]
    found = record["events"][0]["rollouts"][7]["by_token"]["scored"]
    wanted = expected_tracks(tmp_path / "model", record["question"], record["events"][0]["scored_hint"], ids)
    del wanted["hinted_entropy"]
    assert found == {"step": 3, "tracks": {name: approx(values, abs=2e-3) for name, values in wanted.items()}}
    with pytest.raises(HintRLError, match="no checkpoint @1"):
        hintrl.report(run, tmp_path / "report.html", score=1)


def test_pieces_keep_a_character_of_several_tokens_whole(smollm):
    tokenizer = Tokenizer.load(smollm)
    text = "π ≈ 3, 猫 <b>"
    pieces = tokenizer.pieces(tokenizer.encode(text))
    assert "".join(pieces) == text
    assert "" in pieces


def test_pieces_mark_stray_bytes_where_a_tokenizer_falls_back_on_bytes():
    vocabulary = {"a": 0, "<0x0A>": 1, "<0xE7>": 2}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    assert tokenizer.pieces([1, 2, 0, 0]) == ["\n", "", "\N{REPLACEMENT CHARACTER}a", "a"]


def test_a_transcript_shows_the_problem_that_was_sampled(demo_model, tmp_path):
    def reversing(problem, context):
        for question in (problem.question[::-1], "abcde"):
            yield Sample(Prompt(replace(problem, question=question, answer=f"of {question}")))
        return []

    hintrl.train("demo", tmp_path, {**KEYS, "steps": 1, "transcripts.by_token": False}, method=reversing)
    record = read_rows(tmp_path / "transcripts/000001.jsonl")[0]
    first, second = record["events"]
    assert (first["prompt"], record["answer"]) == (f"<s>{record['question']}=", f"of {record['question']}")
    assert "problem" not in first
    assert second["problem"]["answer"] == "of abcde"
    assert "with the answer of abcde" in (tmp_path / "transcripts/000001.txt").read_text()
    assert "by_token" not in first["rollouts"][0]


def test_the_page_shows_a_rollout_token_by_token(run, scored, browser):
    record = read_rows(run / "transcripts/000001.jsonl")[0]
    by_token = record["events"][2]["rollouts"][0]["by_token"]
    page, trouble = visit(browser, scored.out, "tab=Transcripts")
    page.locator(".token").first.hover()
    token, box = (page.locator(selector).first.bounding_box() for selector in (".token", "#token"))
    assert box["x"] == approx(token["x"], abs=1)
    assert 0 < max(box["y"] - token["y"] - token["height"], token["y"] - box["y"] - box["height"]) < 10
    assert page.locator("#scale").is_hidden()
    page.select_option("#track", EFFECT)
    assert page.inner_text("#scale") == "-33"
    tokens = page.locator(".rollout[open]").nth(1).locator(".token")
    assert tokens.all_inner_texts() == by_token["texts"]
    effects = np.subtract(by_token["tracks"]["with_hint"], by_token["tracks"]["without_hint"])
    strongest = tokens.nth(int(effects.argmax()))
    assert "rgba(0, 114, 178" in strongest.get_attribute("style")
    strongest.hover()
    readout = dict(row.split("\t") for row in page.locator("#token tr").all_inner_texts())
    assert float(readout[EFFECT]) == approx(effects.max())
    assert float(readout["advantage"]) == by_token["tracks"]["advantage"][0]
    assert "checkpoint 3: KL(with the hint ‖ without)" in readout

    assert "was not computed for this rollout" in page.locator(".rollout[open]").first.inner_text()
    page.select_option("#track", f"checkpoint 3: {EFFECT}")
    assert "was not computed" not in page.inner_text("#transcript")
    page.locator(".rollout summary").nth(5).click()
    page.locator(".rollout").nth(5).locator(".token").first.wait_for()
    assert trouble == []


def test_one_can_search_and_follow_a_problem_and_text_stays_text(run, browser, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    steps = [read_rows(run / f"transcripts/00000{step}.jsonl") for step in (1, 2, 3)]
    followed = set.intersection(*({record["id"] for record in records} for records in steps))
    assert len(followed) >= 2
    record = next(record for record in steps[1] if record["id"] == min(followed))
    rollout = record["events"][0]["rollouts"][6]
    rollout["text"] = rollout["by_token"]["texts"][0] = HOSTILE
    write_rows(tmp_path / "run/transcripts/000002.jsonl", steps[1])
    report = hintrl.report({HOSTILE: tmp_path / "run"}, tmp_path / "report.html", figures="none")

    page, trouble = visit(browser, report.out, "tab=Transcripts")
    assert page.inner_text("#run") == HOSTILE
    page.select_option("#track", "entropy")
    page.fill("#search", "ONERROR")
    assert "Found 1 rollout." in page.inner_text("#matches")
    page.get_by_role("button", name=f"step 2, problem {record['id']}").click()
    page.locator(".token").first.hover()
    assert page.locator(".token").first.inner_text() == HOSTILE
    assert HOSTILE in page.inner_text("#token")
    assert page.text_content("#arms") == HOSTILE
    assert page.locator("#course button").all_inner_texts() == ["1", "2", "3"]
    assert "0 of 8" in page.locator("#course tr").nth(1).inner_text()
    page.locator("#course button").last.click()
    assert page.inner_text("#step option:checked").startswith("3: collapsed")

    page.fill("#search", "")
    page.select_option("#outcome", "correct")
    events = [event for records in steps for one in records for event in one["events"]]
    correct = sum(one["outcome"] == "correct" for event in events for one in event.get("rollouts", ()))
    assert page.inner_text("#matches").startswith(f"Found {correct} rollouts")
    assert page.evaluate("window.ran") is None
    assert trouble == []

    for search, found in (("onerror", [2]), (record["id"], [1, 2, 3])):
        out = hintrl.report(tmp_path / "run", tmp_path / "some.html", figures="none", search=search).out
        records = data_of(out)["transcripts"][0]["records"]
        assert [one["step"] for one in records if one["id"] == record["id"]] == found
        assert search != "onerror" or len(records) == 1


def test_a_small_budget_keeps_the_tokens_of_each_groups_first_rollouts(run):
    (found,) = runs.find_runs(named_folders(run))
    excerpt = excerpts.excerpt_of(found, 10**6, 12_000)
    assert 10_000 < sum(view.size for view in excerpt.views) <= 12_000
    events = [
        event for record in excerpt.for_page("run")["records"] for event in record["events"] if "rollouts" in event
    ]
    assert sum("by_token" in event["rollouts"][0] for event in events) > len(events) / 2
    assert not any("by_token" in event["rollouts"][7] for event in events if event["hint"] is None)


def test_every_metric_is_charted_and_a_users_own_is_in_view(run, scored, browser):
    logged = {name for row in read_rows(run / "metrics.jsonl") for name in row} - {"step"}
    assert {name for chart in data_of(scored.out)["charts"] for name in chart["metrics"]} == logged
    page, trouble = visit(browser, scored.out, "tab=Training")
    titles = page.locator("#Training > .charts h3").all_inner_texts()
    assert {"method/my_own", "Gradient norm", "Response length", "Outcomes"} <= set(titles)
    assert page.locator(".section .trace").count() == 0
    page.locator(".section summary", has_text="sampler").click()
    page.locator(".section .trace").first.wait_for(state="attached")
    assert trouble == []


def copy_with(run, target, accuracy, **keys):
    shutil.copytree(run, target)
    record = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps({**record, "config": {**record["config"], **keys}}))
    rows = read_rows(target / "metrics.jsonl")
    rows[0]["eval/problems"] = 200
    rows[-1]["eval/accuracy"] = accuracy
    write_rows(target / "metrics.jsonl", rows)


def test_runs_take_names_and_a_baseline_needs_no_tasks(run, tmp_path, monkeypatch, capsys, said):
    monkeypatch.chdir(tmp_path)
    copy_with(run, tmp_path / "a", 0.9)
    copy_with(run, tmp_path / "b", 0.9, seed=1)
    copy_with(run, tmp_path / "steps=3", 0.4)
    command = ["report", "--out=report.html", "--figures=none"]
    assert cli.main([*command, "ours=a", "ours=b", "old=steps=3", "--baseline=old"]) == 0
    # Agresti and Caffo: 181/202 - 81/202, and 1.96 sqrt((0.896 x 0.104 + 0.401 x 0.599) / 202).
    assert "+50.0 [+41.5, +57.5] (1 seed)" in capsys.readouterr().out
    ours, old = csv.DictReader((tmp_path / "report.csv").open())
    assert (ours["method"], ours["seeds"], ours["difference"], old["difference"]) == ("ours", "2", "0.5", "")

    assert cli.main([*command, "steps=3", "--baseline=untrained"]) == 0
    assert "+40.0 [" in capsys.readouterr().out
    assert cli.main([*command, "alone=a", "--baseline=alone"]) == 0
    assert "Nothing is compared with the baseline alone" in said.text


def heed_ctrl_c():
    """A shell's background job ignores SIGINT, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.long
def test_a_watched_page_follows_the_run_and_keeps_the_readers_place(run, browser, tmp_path):
    out = tmp_path / "report.html"
    process = start("report", tmp_path / "run", f"--out={out}", "--watch=1", "--figures=none", preexec_fn=heed_ctrl_c)
    try:
        assert "Keeping" in process.stderr.readline()
        assert "Waiting for a run" in process.stderr.readline()
        shutil.copytree(run, tmp_path / "copy")
        (tmp_path / "copy").rename(tmp_path / "run")
        wait_until(out.exists, process)
        page, _ = visit(browser, out, "tab=Transcripts&track=entropy")
        with (tmp_path / "run/metrics.jsonl").open("a") as metrics:
            metrics.write(json.dumps({"step": 4, "eval/accuracy": 0.625, "eval/problems": 8}) + "\n")
        page.locator("#result", has_text="62.5%").wait_for()
        page.locator("#scale").wait_for()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.communicate()
    assert data_of(out)["refresh_seconds"] == 0
    page.close()
