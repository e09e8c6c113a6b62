"""A Qwen3.5 in episodes and in whole runs, where a wrong state would show as a gap between sampler and trainer."""

import jax
import numpy as np
import pytest

import hintrl
from hintrl import Prompt
from tests.helpers import write_rows
from tests.models import QWEN3_5, reference_logits
from tests.rollouts.tasks import PROBLEM, add, load, talker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("qwen3_5"), family="Qwen3_5", **QWEN3_5)


def test_each_turn_of_an_episode_equals_transformers(folder):
    model, state = load(folder, task__tools=add, task__max_turns=3)
    (group,) = model.sample(state, [PROBLEM], seed=0)
    assert max(rollout.episode.turns for rollout in group.rollouts) > 1
    prompt = model._builder.prompter.tokens(Prompt(PROBLEM))
    for rollout in group.rollouts:
        logits = reference_logits(folder, [[*prompt, *rollout.tokens]])[0, len(prompt) - 1 : -1]
        theirs = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), rollout.tokens]
        np.testing.assert_allclose(rollout.where_trained(rollout.log_probs), rollout.where_trained(theirs), atol=1e-3)


@pytest.mark.long
def test_distillation_with_hints_lora_and_look_ahead_trains_on_a_mesh(folder, tmp_path):
    rows = [{"question": f"What is {n} + {5 - n}?", "answer": "55", "hint": "Add."} for n in range(6)]
    keys = {
        "model.path": folder,
        "model.dtype": "float32",
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "data.eval": write_rows(tmp_path / "eval.jsonl", [{"question": "What is 2 + 9?", "answer": "11"}]),
        "steps": 2,
        "mesh.fsdp": 2,
        "mesh.tensor": 2,
        "lora.rank": 2,
        "prompt.max_tokens": 160,
        "reward.grader": "exact",
        "rollout.max_new_tokens": 8,
        "rollout.problems_per_step": 4,
        "rollout.group_size": 4,
        "rollout.slots": 4,
        "rollout.look_ahead": 1,
        "optim.buffer_tokens": 192,
        "optim.updates_per_batch": 1,
        "optim.learning_rate": 1e-7,  # so that the tokens which were sampled ahead have no gap either
    }
    for row in hintrl.train("cpu:hint_distil", tmp_path / "run", keys).metrics[1:]:
        assert row["policy/sampler_gap"] < 1e-3 < row["optim/grad_norm"]
