"""The count of FLOPs, against one worked by hand from a step's transcripts and transformers' own model."""

import pytest
import transformers
from pytest import approx

import hintrl
from tests.helpers import SHORT_RUN, read_rows

KEYS = {**SHORT_RUN, "steps": 1, "data.eval_limit": 4, "transcripts.problems": 12, "optim.updates_per_batch": 2}


def lucky(completions):
    """Some groups are mixed and some collapse, with a hint and without."""
    return [sum(map(ord, text)) % 9 == 0 for text in completions]


def by_hand(records, method, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    weights = sum(weight.numel() for weight in [*model.model.layers.parameters(), model.lm_head.weight])

    def read(prompt, event):
        return len(tokenizer.encode(prompt, add_special_tokens=False)) + sum(x["tokens"] for x in event["rollouts"])

    forward = trained = 0
    for record in records:
        samples = [event for event in record["events"] if event["kind"] == "sample"]
        bare, last = samples[0], samples[-1]
        forward += sum(read(event["prompt"], event) for event in samples)
        is_mixed = len({rollout["reward"] for rollout in last["rollouts"]}) > 1
        if is_mixed:
            trained += read(bare["prompt"], last)
        if is_mixed and last is not bare:  # a retry's old log-probs, under the bare prompt
            forward += read(bare["prompt"], last)
        if method == "hint_distil" and record["collapsed"]:
            trained += read(bare["prompt"], bare)
            forward += read(f"<s>{record['question']}[{record['trained'][0]['taught_under']}]=", bare)
    return weights * (2 * forward + 6 * trained)


@pytest.mark.parametrize("method", ["grpo", "hint", "hint_distil"])
def test_the_count_is_that_worked_by_hand(method, demo_model, tmp_path):
    run = hintrl.train(f"demo:{method}", tmp_path, {**KEYS, "reward.function": lucky})
    records = read_rows(tmp_path / "transcripts/000001.jsonl")
    assert len(records) == 12
    assert 0 < run.totals["groups/collapsed"] < 12
    assert run.totals["flops/total"] == approx(by_hand(records, method, demo_model), rel=0.05)


def test_a_budget_in_flops_ends_the_run_and_a_taught_group_is_called_so(demo_model, tmp_path):
    keys = {**KEYS, "transcripts.problems": 2}
    one_step = hintrl.train("demo:hint_distil", tmp_path, keys).totals["flops/total"]
    run = hintrl.train("demo:hint_distil", tmp_path, {**keys, "steps": 1000, "max_flops": 2.5 * one_step})
    assert run.step == 3
    assert run.metrics[-1]["flops/so_far"] == sum(row.get("flops/total", 0) for row in run.metrics)
    assert "36 of 36 groups collapsed, and 36 of those were taught by distillation." in str(run)
    assert "rescued" not in str(run)
