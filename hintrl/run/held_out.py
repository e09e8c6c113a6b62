"""The held-out loss of supervised training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hintrl.learning.packing import Packer
from hintrl.learning.scoring import score
from hintrl.learning.update import TrainState
from hintrl.methods.sft import reference_of
from hintrl.records import Problem
from hintrl.rollouts.actor import Actor
from hintrl.run.metrics import Metrics
from hintrl.support.tally import Tally


def held_out_loss(state: TrainState, packer: Packer, actor: Actor, sets: Mapping[str, Sequence[Problem]]) -> Metrics:
    """The mean -log p of the tokens that `sft` would train on, at temperature 1. Each set counts once."""
    policy = replace(state.rule.policy, temperature=1.0)
    tally = Tally()
    for name, problems in sets.items():
        references = [x for x in map(reference_of, problems) if x and actor.prompter.fits(x.prompt)]
        if not references:
            continue
        supplied = [actor.ids_of(reference) for reference in references]
        prompts = [actor.prompter.tokens(reference.prompt) for reference in references]
        pairs = [(prompt, ids.tokens) for prompt, ids in zip(prompts, supplied, strict=True)]
        log_probs = np.concatenate(score(policy, packer, state.weights, pairs))
        loss = -log_probs[np.concatenate([ids.loss_mask for ids in supplied])].mean(dtype=float)
        tally.average("eval/loss", loss)
        if len(sets) > 1:
            tally.average(f"eval/{name}/loss", loss)
    return tally.values()
