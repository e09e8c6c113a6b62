"""Lion, with a warm-up and a cosine decay: python docs/examples/other_optimiser.py"""

import optax

import hintrl


def lion(learning_rate: float) -> optax.GradientTransformation:
    return optax.lion(learning_rate, weight_decay=0.01)


def main(out: str = "runs/lion", overrides: dict | None = None) -> None:
    schedule = {"optim.learning_rate": 1e-4, "optim.warmup_fraction": 0.1, "optim.decay": "cosine"}
    print(hintrl.train("demo:hint", out, {"steps": 100, "optim.function": lion, **schedule, **(overrides or {})}))


if __name__ == "__main__":
    main()
