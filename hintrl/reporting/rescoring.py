"""`report --score`: what a checkpoint says of the stored rollouts, with their hint and without."""

from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.assembly.loading import resolve_config
from hintrl.assembly.parts import assemble, plain_dtype
from hintrl.learning.scoring import score_fully
from hintrl.parallel import hosts
from hintrl.records import Passage
from hintrl.reporting.excerpts import Excerpt
from hintrl.rl.terms import Scores
from hintrl.run.by_token import as_stored
from hintrl.run.sources import ModelSource
from hintrl.support.logs import log

# All that scoring takes from a run's config. So none of the user's code is loaded.
KEPT_KEYS = (
    *("prompt.max_tokens", "prompt.chat_template"),
    *("rollout.max_new_tokens", "rollout.temperature", "rollout.stop_ids"),
)


def add_scores(excerpt: Excerpt, checkpoint: ModelSource) -> None:
    """Gives each of the excerpt's token views a second set of tracks. All are from one set of weights."""
    run = excerpt.run
    if not excerpt.views:
        log.warning("%s has no rollout to score: none in the page was stored with transcripts.by_token.", run.name)
        return
    log.info("Scoring %d rollouts of %s with its weights of step %d.", len(excerpt.views), run.name, checkpoint.step)
    passages = [
        Passage(
            prompt=view.prompt_ids["without_hint"],
            response=view.by_token["ids"],
            temperature=view.by_token.get("temperature"),
            guide_prompt=view.prompt_ids.get("with_hint", ()),
        )
        for view in excerpt.views
    ]
    found = _scores(checkpoint.name, {key: run.config[key] for key in KEPT_KEYS}, passages)
    for view, passage, scores in zip(excerpt.views, passages, found, strict=True):
        tracks = {"without_hint": scores.log_probs, "entropy": scores.entropy}
        if passage.guide_prompt:
            tracks.update(with_hint=scores.guide_log_probs, divergence=scores.divergence)
        view.by_token["scored"] = {"step": checkpoint.step, "tracks": {k: as_stored(x) for k, x in tracks.items()}}


@hosts.command
def _scores(checkpoint: str, keys: Mapping[str, Any], passages: Sequence[Passage]) -> list[Scores]:
    """The checkpoint is its own guide, so one pass gives both prompts' log-probs, and their KL."""
    own = {"model.path": checkpoint, "model.dtype": plain_dtype(), "loss.teacher": "current"}
    parts = assemble(resolve_config("base", {**keys, **own}), training=False)
    weights = parts.load_weights()
    return score_fully(parts.rule.policy, parts.packer, weights, passages, with_entropy=True, guide_params=weights)
