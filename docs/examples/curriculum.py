"""A curriculum: the sums get a further term whenever the last 32 groups were 70% correct.

hintrl train --config=cpu:docs/examples/curriculum.py:climb --workdir=runs/climb \
  --config.data.train=docs/examples/curriculum.py:sums
"""

import random
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from hintrl import Context, Problem, Prompt, Sample, method


def sums(seed: int, run_state: Mapping[str, Any]) -> dict[str, Any]:
    terms = random.Random(seed).choices(range(100), k=2 + run_state.get("level", 0))
    return {"question": f"What is {' + '.join(map(str, terms))}?", "answer": sum(terms)}


@method(window=32, enough=0.7)
def climb(problem: Problem, context: Context) -> Any:
    group = yield Sample(Prompt(problem))

    state = context.run_state
    level = state.get("level", 0)
    recent = state.get("recent", ())
    if len(recent) == context.options.window and fmean(recent) >= context.options.enough:
        state.set("level", level + 1)  # every problem of this step reads the same state, so all set the same level
        state.set("recent", [])
    else:
        state.add("recent", [group.accuracy], keep=context.options.window)
    context.log("level", level)
    return [group]
