"""`hintrl train`"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.checks import check_config, warn_of_idle_settings, warn_of_retired_keys
from hintrl.assembly.loading import flatten, resolve_config, unflatten, with_overrides
from hintrl.assembly.parts import Assembly, assemble
from hintrl.assembly.problems import earlier_fingerprints, load_problems, warn_of_wrong_verdicts
from hintrl.assembly.settings import settings_from
from hintrl.assembly.tasks import open_grader
from hintrl.assembly.teachers import open_tutoring
from hintrl.assembly.usable import usable_stream
from hintrl.interface.method import Method
from hintrl.learning.optimizer import LearningRate
from hintrl.learning.update import TrainState
from hintrl.parallel import hosts
from hintrl.records import Problem
from hintrl.run import checkpoints
from hintrl.run.budget import Budget
from hintrl.run.checkpoints import CheckpointSettings, Progress
from hintrl.run.code import keep_sources
from hintrl.run.collector import Collector
from hintrl.run.identity import CODE, Identity, differences, identity_of
from hintrl.run.metrics import Metrics
from hintrl.run.recorder import Recorder
from hintrl.run.resume import check_resumable, check_within_budget, had_undecided_sum, has_trained, kept_from_start
from hintrl.run.sources import split_of
from hintrl.run.split import ProblemKeys, Split, SplitJournal, split_at
from hintrl.run.summary import Summary
from hintrl.run.supply import Stream, Supply
from hintrl.run.trackers import TrackedRun, Trackers, check_trackers
from hintrl.run.trainer import Schedule, Trainer
from hintrl.run.transcripts import TranscriptSettings
from hintrl.run.unfinished import clear_killed_save
from hintrl.run.workdir import Workdir
from hintrl.sampling.inputs import Paging
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.plugins import load_function


@hosts.command
def train(
    config: str | ConfigDict,
    workdir: storage.Name,
    overrides: Mapping[str, Any] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    method: str | Method = "",
) -> Summary:
    """Trains, or resumes the run that `workdir` holds. Everything is checked before any weight is loaded.

    `config` is `RECIPE[:METHOD]` or a loaded config; `overrides` maps dotted keys to values. `on_step` is
    called with each row of `metrics.jsonl`. `method` is a preset or a function, for a recipe that is given by name.
    """
    show_logs()
    config = resolve_config(config, overrides, method)
    folder = Workdir(workdir)
    config = with_overrides(config, kept_from_start(folder, flatten(config), overrides or {}))
    check_config(config)
    check_trackers(config.trackers.names)
    warn_of_idle_settings(config)
    warn_of_retired_keys(config)
    check_within_budget(folder, flatten(config))
    steps_of = load_function(config.method_function, "The method")
    problems = load_problems(config, steps_of, _split_so_far(config, folder), has_trained(folder))

    with (
        folder.locked() as check_lock,
        open_grader(config) as grader,
        open_tutoring(config, grader) as tutoring,
    ):
        grader.check(problems.all)
        warn_of_wrong_verdicts(grader, problems.all)
        parts = assemble(config, resuming=folder)
        parts.check_tasks(problems.all)
        flat = parts.stored_keys
        inputs = {**parts.fingerprints, **problems.fingerprints}
        served = {"the teacher's model": tutoring.served_model} if tutoring.served_model else {}
        identity = identity_of(flatten(config), inputs={**flat, **inputs, **problems.digests(config), **served})
        check_resumable(folder, identity, lambda: earlier_fingerprints(config, problems.split.seed))
        clear_killed_save(folder.checkpoints, max(checkpoints.saved_steps(folder.checkpoints), default=0))
        streams = [usable_stream(stream, parts, grader) for stream in problems.streams]
        held_out = {name: some.problems for name, some in problems.sets.items()}
        key_of = ProblemKeys(flatten(config))
        _warn_if_seen(held_out, problems.split, key_of)
        supply = Supply(streams, config.seed)

        parts = parts.rehearsed(training=True)
        paging, pool = _paging(parts, folder)
        actor = parts.actor(grader, tutoring, paging)
        state, progress, history = _starting_point(parts, folder)
        origin = _origin(folder, config, {key: x for key, x in identity.items() if key not in flat}, progress)
        run = TrackedRun(
            folder.write_record(flat, inputs, pool=pool, **origin, **parts.stored_choices),
            folder.path,
            config.trackers.project,
            flat,
            progress.step and progress.step + 1,
        )
        if not progress.step:
            parts.write_model(folder, state)
        _announce(parts, streams, held_out)

        collector = settings_from(
            Collector,
            config.rollout,
            method=steps_of,
            options=config.method.to_dict(),
            supply=supply,
            runner=actor,
            seed=config.seed,
            budget=settings_from(Budget, config),
        )
        with Recorder(folder.metrics_file, history, Trackers(config.trackers.names, run), on_step) as recorder:
            trainer = Trainer(
                schedule=_schedule(config),
                actor=actor,
                collector=collector,
                held_out=held_out,
                examiner=parts.examiner(actor),
                batcher=parts.batcher(parts.prompter.tokens),
                state=state,
                workdir=folder,
                check_lock=check_lock,
                recorder=recorder,
                split_journal=_split_journal(folder, problems.split, supply, progress, key_of),
                progress=progress,
            )
            return trainer.run()


def _split_so_far(config: ConfigDict, workdir: Workdir) -> Split:
    """The run's own, or else that of the model that it starts from."""
    if has_trained(workdir):
        return split_at(workdir, 0)
    return split_of(config.model.path).inherited()


def _split_journal(
    workdir: Workdir, split: Split, supply: Supply, progress: Progress, key_of: ProblemKeys
) -> SplitJournal:
    if progress.step and not workdir.split_file.exists():  # an earlier release began it
        drawn = supply.stored_before(progress.problems_drawn)
        is_complete = not any(stream.generator for stream in supply.streams.values())
        split = replace(split, trained=frozenset(map(key_of, drawn)), is_complete=is_complete)
    return SplitJournal(workdir, split, progress.step, key_of)


def _warn_if_seen(held_out: Mapping[str, Sequence[Problem]], split: Split, key_of: ProblemKeys) -> None:
    for name, problems in held_out.items():
        seen = sum(key_of(problem) in split.trained for problem in problems)
        if seen:
            log.warning("The model has already been trained on %d of the %d problems of %s.", seen, len(problems), name)


def _origin(workdir: Workdir, config: ConfigDict, identity: Identity, progress: Progress) -> dict[str, Any]:
    """What the record keeps beside the config: the rest of its identity, and the versions of the user's code."""
    record = workdir.read_record() if workdir.holds_run else {"identity": {}}
    source = keep_sources(workdir, flatten(config), progress.step + 1)
    teacher = {key: x for key, x in identity.items() if key in (CODE + config.teacher.model, "the teacher's model")}
    if differences(record["identity"], teacher):
        workdir.forget_replies(after_step=progress.step)
    if settings_from(Budget, config).share(progress.step, progress.totals) < 1:
        return {"identity": identity, "source": source}
    # No step is left for today's code to train.
    trained_by = {key: x for key, x in record["identity"].items() if key.startswith(CODE)}
    return {"identity": {**identity, **trained_by}, "source": record.get("source", {})}


def _paging(parts: Assembly, workdir: Workdir) -> tuple[Paging, dict[str, Any]]:
    """The paging, and its record. A pool's size decides rounding, so a run keeps it on the same devices and shapes."""
    paging = parts.paging(training=True, teacher=parts.teacher)
    layout = parts.layout.for_decoding()
    devices = {"device": layout.mesh.devices.flat[0].device_kind, "mesh": list(layout.shape)}
    pool = {**devices, **asdict(paging), "fitted": not parts.config.rollout.pool_tokens}
    stored = workdir.read_record().get("pool", {}) if workdir.holds_run else {}
    if pool["fitted"] and {**stored, "pages": paging.pages} == pool:
        return replace(paging, pages=stored["pages"]), stored
    return paging, pool


def _starting_point(parts: Assembly, workdir: Workdir) -> tuple[TrainState, Progress, list[Metrics]]:
    step = max(checkpoints.saved_steps(workdir.checkpoints), default=0)
    if not step:
        return parts.load_state(), Progress(), workdir.rewind(-1)
    log.info("Resuming from step %d.", step)
    state = parts.load_state(workdir, step)
    history = workdir.rewind(step)
    progress = replace(checkpoints.read_progress(workdir.checkpoints, step), totals=workdir.totals(history))
    record = workdir.read_record()
    if had_undecided_sum(record) and not had_undecided_sum({**record, "config": parts.stored_keys}):
        history = _without_scores(history)
        progress = replace(progress, best_step=None, best_accuracy=-1.0)
    configs = unflatten(record["config"]), parts.config
    before, now = (min(settings_from(Budget, config).share(step, progress.totals), 1) for config in configs)
    if before != now:
        log.warning(
            "The run's length has changed, so its schedules %s from %.0f%% of the way to %.0f%%. That moves the "
            "learning rate's warm-up and decay, and a method's own schedule, if the run has any.",
            "rewind" if now < before else "jump",
            100 * before,
            100 * now,
        )
    return state, progress, history


def _without_scores(history: Sequence[Metrics]) -> list[Metrics]:
    log.warning("Until now the sum of the rewards decided what is correct. Those scores are kept as eval_by_sum/.")
    return [{re.sub("^eval/", "eval_by_sum/", name): x for name, x in row.items()} for row in history]


def _announce(parts: Assembly, streams: Sequence[Stream], held_out: Mapping[str, Sequence[Problem]]) -> None:
    stored = sum(len(stream.problems) for stream in streams if not stream.generator)
    kinds = [str(stored)] if stored else []
    if any(stream.generator for stream in streams):
        kinds.append("generated")
    log.info(
        "%s: %s weights on %d %s device(s), %s problems to train on and %d held out.",
        parts.config.method_name,
        f"{parts.source.spec.weight_count:,}",
        parts.layout.mesh.size,
        parts.layout.platform,
        " and ".join(kinds),
        sum(map(len, held_out.values())),
    )
    if parts.layout.mesh.size > 1:
        log.info("The update has the mesh %s, and decoding %s.", parts.layout.shape, parts.layout.for_decoding().shape)


def _schedule(config: ConfigDict) -> Schedule:
    return settings_from(
        Schedule,
        config.optim,
        learning_rate=settings_from(LearningRate, config.optim),
        seed=config.seed,
        budget=settings_from(Budget, config),
        profile_step=config.profile_step,
        max_failed_teacher_steps=config.teacher.max_failed_steps,
        measures_loss=config.data.supervised,
        eval_every_steps=config.eval.every_steps,
        checkpoint=settings_from(CheckpointSettings, config.checkpoint),
        transcripts=settings_from(TranscriptSettings, config.transcripts),
    )
