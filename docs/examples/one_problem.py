"""Prints the numbers of docs/walkthrough.md: python docs/examples/one_problem.py"""

import numpy as np

import hintrl
from hintrl import Prompt, rl

model, state = hintrl.load_model("demo:hint", {"optim.updates_per_batch": 1})
problems = hintrl.read_data(model.config.data.train)[:8]
firsts = model.sample(state, problems, seed=0)
retries = model.sample(state, [Prompt(problem, problem.hints[0]) for problem in problems], seed=1)
problem, first, retry = next(x for x in zip(problems, firsts, retries, strict=True) if x[1].collapsed and x[2].mixed)
bare, hinted = Prompt(problem), Prompt(problem, problem.hints[0])
print("question", problem.question, "answer", problem.answer, "hint", hinted.hint)

advantages = rl.group_advantages(np.array([rollout.reward for rollout in retry.rollouts]))
for failed, retried, advantage in zip(first.rollouts, retry.rollouts, advantages, strict=True):
    print(failed.text, failed.reward, retried.text, retried.reward, f"{advantage:+.2f}")


def log_probs(state: hintrl.TrainState, prompt: Prompt) -> np.ndarray:
    """[G, T], with NaN for padding."""
    rows = model.score(state, [(prompt, rollout) for rollout in retry.rollouts])
    return np.array([np.pad(row, (0, max(map(len, rows)) - len(row)), constant_values=np.nan) for row in rows])


with_hint, before = log_probs(state, hinted), log_probs(state, bare)
(batch,) = model.batches(state, [retry.trained_under(bare)])
state, metrics = hintrl.update(state, batch)
after, right = log_probs(state, bare), int(advantages.argmax())
print("tokens", *model.decode(retry.rollouts[right].tokens))
for name, table in (("with the hint", with_hint), ("without", before), ("without, after the update", after)):
    print(name, *(f"{p:.3f}" for p in np.exp(table[right])), f"whole: {np.exp(np.nansum(table[right])):.2g}")
for name, log_ratio in (("first update", before - before), ("second", after - before), ("hint_is", before - with_hint)):
    print(name, *(f"{x:.2f}" for x in rl.measure_affinity(np.nan_to_num(log_ratio), advantages, np.isfinite(before))))
