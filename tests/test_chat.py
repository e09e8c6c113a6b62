"""`hintrl chat`, and plain strings in `Model.sample`."""

import io

import pytest
import transformers

import hintrl
from hintrl import HintRLError, Outcome, cli
from hintrl.demo import cipher
from tests.helpers import SHORT_RUN
from tests.models import byte_tokenizer, save_reference_model
from tests.rollouts.tasks import CHATML, talker

ONE_DEVICE = "--config.mesh.fsdp=1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    tokenizer = byte_tokenizer(CHATML)
    save_reference_model(
        folder, eos_token_id=tokenizer.eos_token_id, vocab_size=len(tokenizer), max_position_embeddings=256
    )
    tokenizer.save_pretrained(folder)
    return folder


def their_answer(folder, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(inputs["input_ids"], max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def test_a_model_answers_as_in_transformers_with_and_without_the_hint(folder, said):
    keys = {"rollout.max_new_tokens": 6, "model.dtype": "float32", "mesh.fsdp": 1}
    answer = hintrl.chat(folder, "Why?", "Think.", keys)
    assert answer.bare.text == their_answer(folder, "Why?")
    assert answer.hinted.text == their_answer(folder, "Why?\n\nHint: Think.")
    assert "Raise --max_new_tokens (6)" in said.text


def test_each_line_is_a_turn_of_one_chat_until_a_new_one_starts(folder, monkeypatch, capsys):
    seen = []
    sample = hintrl.Model.sample

    def recording(model, state, prompts, **settings):
        groups = sample(model, state, prompts, **settings)
        seen.append(([turn.content for turn in prompts[0].problem.history], groups[0].rollouts[0].text))
        return groups

    monkeypatch.setattr(hintrl.Model, "sample", recording)
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\n\nAnd?\r\n/new\nWhy?\n"))
    assert cli.main(["chat", str(folder), "--max_new_tokens=6", "--config.model.dtype=float32", ONE_DEVICE]) == 0
    first = their_answer(folder, "Why?")
    assert seen == [([], first), (["Why?", first], their_answer(folder, "Why?", first, "And?")), ([], first)]
    assert "None" not in capsys.readouterr().out


def never_called(completions, answer):
    never_called.calls += 1
    return [0] * len(completions)


def test_a_workdir_is_asked_in_its_own_wording_and_nothing_is_graded(demo_model, tmp_path, capsys):
    never_called.calls = 0
    hintrl.train("demo:grpo", tmp_path, {**SHORT_RUN, "steps": 1, "reward.function": f"{__name__}:never_called"})
    never_called.calls = 0
    row = cipher.train_rows()[0]
    assert cli.main(["chat", str(tmp_path), row["question"], "--hint", row["answer"], ONE_DEVICE]) == 0
    without, _, hinted = capsys.readouterr().out.partition("--- with the hint\n")
    assert (row["answer"] in without, hinted) == (False, row["answer"] + "\n")  # though it is a leak

    model, state = hintrl.load_model(tmp_path, trainable=False)
    for prompts, count in ((row["question"], 1), ([row["question"], "abc"], 2)):
        groups = model.sample(state, prompts, count=2)
        assert [one.outcome for group in groups for one in group.rollouts] == [Outcome.UNGRADED] * 2 * count
    assert never_called.calls == 0


def test_a_models_text_cannot_command_the_terminal(tmp_path):
    answer = hintrl.chat(talker(tmp_path, ["\x1b"]), "?", overrides={"rollout.max_new_tokens": 2, "mesh.fsdp": 1})
    assert (answer.bare.text, "\x1b" in str(answer)) == ("\x1b\x1b", False)


@pytest.mark.parametrize(
    "question, keys, message",
    [
        (" ", {}, "question is empty"),
        ("?", {"optim.learning_rate": 1}, "no effect on a chat"),
        ("?", {"reward.extract": "last_number"}, "no effect on a chat"),
        ("?", {"eval.temperature": -1}, "eval.temperature"),
        ("? " * 500, {}, "there is room for 128"),
    ],
)
def test_a_mistake_is_named(folder, question, keys, message):
    with pytest.raises(HintRLError, match=message):
        hintrl.chat(folder, question, overrides={"mesh.fsdp": 1, **keys})
