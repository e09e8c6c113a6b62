"""`report --score`: what a checkpoint says of the stored rollouts, with their hint and without."""

from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.builder import builder_for, plain_dtype
from hintrl.config import resolve_config
from hintrl.keys import with_role
from hintrl.records import Passage
from hintrl.reporting.excerpts import Excerpt
from hintrl.rl.terms import Scores
from hintrl.support.logs import log
from hintrl.support.options import Role
from hintrl.training.scoring import score_fully
from hintrl.training.transcripts import as_stored
from hintrl.workdir.models import ModelSource


def add_scores(excerpt: Excerpt, checkpoint: ModelSource) -> None:
    """Gives each of the excerpt's token views a second set of tracks. All are from one set of weights."""
    run = excerpt.run
    if not excerpt.views:
        log.warning("%s has no rollout to score: none in the page was stored with transcripts.by_token.", run.name)
        return
    log.info("Scoring %d rollouts of %s with its weights of step %d.", len(excerpt.views), run.name, checkpoint.step)
    passages = [
        Passage(
            prompt=tuple(view.prompt_ids["without_hint"]),
            response=view.by_token["ids"],
            temperature=view.by_token.get("temperature"),
            guide_prompt=tuple(view.prompt_ids.get("with_hint", ())),
        )
        for view in excerpt.views
    ]
    # With only the keys that an export has, none of the user's code is loaded.
    keys = {**with_role(run.config, Role.EXPORTED), "rollout.temperature": run.config["rollout.temperature"]}
    found = _scores(checkpoint.name, keys, passages)
    for view, passage, scores in zip(excerpt.views, passages, found, strict=True):
        tracks = {"without_hint": scores.log_probs, "entropy": scores.entropy}
        if passage.guide_prompt:
            tracks.update(with_hint=scores.guide_log_probs, divergence=scores.divergence)
        view.by_token["scored"] = {"step": checkpoint.step, "tracks": {k: as_stored(x) for k, x in tracks.items()}}


def _scores(checkpoint: str, keys: Mapping[str, Any], passages: Sequence[Passage]) -> list[Scores]:
    """The checkpoint is its own guide, so one pass gives both prompts' log-probs, and their KL."""
    own = {"model.path": checkpoint, "model.dtype": plain_dtype(), "loss.teacher": "current"}
    builder = builder_for(resolve_config("base", {**keys, **own}), training=False)
    weights = builder.load_weights()
    return score_fully(builder.rule.policy, builder.packer, weights, passages, with_entropy=True, guide_params=weights)
