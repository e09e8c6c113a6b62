"""HINT with AAPO on the demo, as a plain loop: python docs/examples/own_loop.py"""

import hintrl
from hintrl import Prompt, rl

PROBLEMS_PER_STEP = 32
MOST_STEPS = 600
ENOUGH = 0.98  # of the rollouts are correct without a hint


@hintrl.loss(zero_without_advantage=True)
def aapo(group: rl.LossInputs) -> tuple:
    """GRPO's clipped loss. A hinted group's is scaled by its Affinity."""
    loss_GT = rl.clipped_loss(group.ratio_GT, group.advantages_GT)
    gate = rl.aapo_gate(group.log_ratio_GT, group.advantages_GT, group.mask_GT) ** group.hinted_G.any()
    return gate * loss_GT, {"gate": gate}


def accuracy(groups: list[hintrl.Group]) -> float:
    return sum(group.accuracy for group in groups) / len(groups)


model, state = hintrl.load_model("demo:grpo", {"loss.function": aapo, "seed": 0})
problems = hintrl.read_data(model.config.data.train)
held_out = hintrl.read_data(model.config.data.eval)

for step in range(1, MOST_STEPS + 1):
    chosen = [problems[(step * PROBLEMS_PER_STEP + n) % len(problems)] for n in range(PROBLEMS_PER_STEP)]
    groups = model.sample(state, chosen)
    unhinted = accuracy(groups)
    if unhinted > ENOUGH:
        break

    # A group in which every rollout failed is sampled again with a hint, and trained without it.
    collapsed = [n for n, group in enumerate(groups) if group.collapsed]
    retries = model.sample(state, [Prompt(chosen[n], hint=chosen[n].hints[0]) for n in collapsed])
    for n, retry in zip(collapsed, retries, strict=True):
        groups[n] = retry.trained_under(Prompt(chosen[n]))

    for batch in model.batches(state, groups, step):
        state, metrics = hintrl.update(state, batch)

    if step % 20 == 0:
        gate = float(metrics["loss/gate"])
        print(f"step {step}: {len(collapsed)} collapsed, unhinted reward {unhinted:.2f}, gate {gate:.2f}")

print("Hint-free accuracy on held-out words:")
print(f"{accuracy(model.sample(state, held_out, count=1, temperature=0)):.3f}")
