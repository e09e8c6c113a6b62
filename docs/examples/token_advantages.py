"""An advantage for each token, with no hint: python docs/examples/token_advantages.py"""

from collections.abc import Generator

import hintrl
from hintrl import Context, Group, Problem, Prompt, Sample


@hintrl.method(loss={"aggregation": "token"})
def marked(problem: Problem, context: Context) -> Generator[Sample, Group, list[Group]]:
    """In the demo a token is a character, so each can be marked against the answer."""
    group = yield Sample(Prompt(problem))
    rollouts = []
    for rollout in group.rollouts:
        marks = [1.0 if ours == right else -0.1 for ours, right in zip(rollout.text, problem.answer, strict=False)]
        rollouts.append(rollout.with_advantages(marks + [0.0] * (len(rollout.tokens) - len(marks))))
    return [group.with_rollouts(rollouts)]


def main(out: str = "runs/token_advantages", overrides: dict | None = None) -> None:
    print(hintrl.train("demo", out, {"steps": 100, **(overrides or {})}, method=marked))


if __name__ == "__main__":
    main()
