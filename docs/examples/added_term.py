"""A term outside AAPO's gate, with a swept coefficient and a metric: python docs/examples/added_term.py"""

import hintrl
from hintrl import rl


@hintrl.loss(weight=0.01)
def keep_exploring(group: rl.LossInputs) -> tuple:
    """An entropy bonus for hinted rollouts alone."""
    loss_GT, metrics = rl.builtin_loss(group)
    entropy_GT = group.entropy_GT * group.hinted_G[:, None]
    return loss_GT - group.options.weight * entropy_GT, {**metrics, "hinted_entropy": entropy_GT}


def main(out: str = "runs/added_term", overrides: dict | None = None) -> None:
    keys = {"steps": 100, "loss.function": keep_exploring, **(overrides or {})}
    print(hintrl.sweep("demo:hint", out, seeds=[0], grid={"loss.options.weight": [0.0, 0.1]}, overrides=keys))


if __name__ == "__main__":
    main()
