"""`hintrl train`"""

import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from hintrl.commands.assembly import Assembly, assemble
from hintrl.commands.problems import load_problems, within_limit
from hintrl.commands.teachers import open_tutoring
from hintrl.config.checks import check_config, warn_if_gate_is_constant
from hintrl.config.loading import flatten, resolve_config
from hintrl.config.settings import loss_settings, settings_from
from hintrl.data.order import fingerprint
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader, GraderSettings
from hintrl.logs import log, show_logs
from hintrl.plugins import load_function
from hintrl.rl import optimizer
from hintrl.rl.optimizer import TrainState
from hintrl.run import checkpoints
from hintrl.run.checkpoints import CheckpointSettings, Progress
from hintrl.run.collector import Collector
from hintrl.run.resume import check_resumable
from hintrl.run.summary import Summary
from hintrl.run.trainer import Schedule, Trainer
from hintrl.run.transcripts import TranscriptSettings
from hintrl.run.workdir import Workdir


def train(
    config: str | ConfigDict, workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Summary:
    """Trains, or resumes the run that `workdir` holds.

    `config` is `RECIPE[:METHOD]` or a loaded config; `overrides` maps dotted keys to values.
    """
    show_logs()
    config = resolve_config(config, overrides)
    check_config(config)
    warn_if_gate_is_constant(config)
    method, loss = load_function(config.method_function, "The method"), loss_settings(config)
    problems, held_out = load_problems(config, method)

    folder, flat = Workdir(workdir), flatten(config)
    with (
        folder.locked(),
        Grader(settings_from(GraderSettings, config.reward)) as grader,
        open_tutoring(config, grader) as tutoring,
    ):
        evaluated = [problem for some in held_out.values() for problem in some]
        grader.check([*problems, *evaluated])
        parts = assemble(config)
        inputs = {
            "model.path": parts.source.fingerprint,
            "data.train": fingerprint(problems),
            "data.eval": fingerprint(evaluated),
        }
        check_resumable(folder, flat, inputs)
        problems = within_limit(problems, parts.prompter, config.data.train)
        held_out = {name: within_limit(some, parts.prompter, name) for name, some in held_out.items()}

        actor = parts.actor(grader, tutoring)
        state, progress = _starting_point(parts, folder)
        learner = parts.learner(loss, state)
        learner.skipped_in_a_row = progress.skipped_in_a_row
        del state  # the learner donates it

        folder.write_record(flat, inputs)
        folder.rewind(progress.step or -1)
        if not progress.step:
            parts.source.write_description(folder.model, parts.prompter.tokenizer)
        log.info(
            "%s: %s weights on %d %s device(s), %d problems to train on and %d held out.",
            config.method_name,
            f"{parts.source.spec.weight_count:,}",
            parts.layout.mesh.size,
            parts.layout.mesh.devices.flat[0].platform,
            len(problems),
            sum(map(len, held_out.values())),
        )
        given = {"method": method, "options": config.method.to_dict(), "problems": problems, "actor": actor}
        collector = settings_from(Collector, config.rollout, seed=config.seed, total_steps=config.steps, **given)
        return Trainer(_schedule(config), collector, held_out, parts.examiner(actor), learner, folder, progress).run()


def _starting_point(parts: Assembly, workdir: Workdir) -> tuple[TrainState, Progress]:
    steps = checkpoints.saved_steps(workdir.checkpoints)
    if not steps:
        return optimizer.initial_state(parts.model, parts.source.load_params(parts.layout)), Progress()
    if steps[-1] > parts.config.steps:
        raise HintRLError(f"{workdir.path} is already at step {steps[-1]}, beyond steps={parts.config.steps}.")
    log.info("Resuming from step %d.", steps[-1])
    state = checkpoints.read_state(workdir.checkpoints, steps[-1], optimizer.abstract_state(parts.model))
    return state, checkpoints.read_progress(workdir.checkpoints, steps[-1])


def _schedule(config: ConfigDict) -> Schedule:
    return settings_from(
        Schedule,
        config.optim,
        seed=config.seed,
        steps=config.steps,
        max_sampled_tokens=config.max_sampled_tokens,
        max_failed_teacher_steps=config.teacher.max_failed_steps,
        eval_every_steps=config.eval.every_steps,
        checkpoint=settings_from(CheckpointSettings, config.checkpoint),
        transcripts=settings_from(TranscriptSettings, config.transcripts),
    )
