"""`hintrl train`"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Annotated, Any

from ml_collections import ConfigDict

from hintrl.builder import Builder, builder_for, open_grader
from hintrl.checks import check_config, warn_of_idle_settings
from hintrl.commands.flags import Flag, Overrides, Recipe
from hintrl.config import flatten, method_of, resolve_config, unflatten, with_overrides
from hintrl.data.reader import RowReader
from hintrl.keys import settings_from
from hintrl.methods.requests import Method
from hintrl.parallel import hosts
from hintrl.planning.phases import shapes_of
from hintrl.planning.self_check import compile_ahead
from hintrl.records import Problem
from hintrl.rollouts.hint_service import open_hint_service
from hintrl.rollouts.tasks import reading_of
from hintrl.sampling.inputs import Paging
from hintrl.sampling.sampler import Sampler
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.training.collector import Collector
from hintrl.training.data_loader import DataLoader, ProblemStream
from hintrl.training.filtering import usable_set, usable_stream
from hintrl.training.problems import load_problems, warn_of_wrong_verdicts
from hintrl.training.recorder import Recorder, TrackedRun, Trackers, check_trackers
from hintrl.training.state import TrainState
from hintrl.training.summary import Summary
from hintrl.training.trainer import Trainer
from hintrl.workdir import checkpoints, migrations
from hintrl.workdir.checkpoints import Progress, clear_killed_save
from hintrl.workdir.files import Workdir
from hintrl.workdir.identity import CODE, Identity, differences, identity_of
from hintrl.workdir.metrics import Budget, Metrics
from hintrl.workdir.models import split_of
from hintrl.workdir.resume import check_resumable, check_within_budget, has_trained, keep_sources, kept_from_start
from hintrl.workdir.split import ProblemKeys, Split, SplitJournal, split_at


@hosts.command
def train(
    config: Recipe,
    workdir: Annotated[storage.Name, Flag("where checkpoints, metrics and transcripts go", "DIR")],
    overrides: Overrides = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    method: str | Method = "",
) -> Summary:
    """Trains, or resumes the run that `workdir` holds. Everything is checked before any weight is loaded.

    `config` is `RECIPE[:METHOD]` or a loaded config; `overrides` maps dotted keys to values. `on_step` is
    called with each row of `metrics.jsonl`. `method` is a preset or a function, for a recipe that is given by name.
    """
    show_logs()
    config = resolve_config(config, overrides, method)
    return train_in(Workdir(workdir), config, overrides or {}, on_step)


def train_in(
    folder: Workdir,
    config: ConfigDict,
    overrides: Mapping[str, Any],
    on_step: Callable[[dict[str, float]], object] | None = None,
    benchmarked: frozenset[str] = frozenset(),
) -> Summary:
    """The summary of `train`, for a config that has its `overrides`. A new run skips the keys in `benchmarked`."""
    config = with_overrides(config, kept_from_start(folder, flatten(config), overrides))
    check_config(config)
    check_trackers(config.trackers.names)
    warn_of_idle_settings(config)
    check_within_budget(folder, flatten(config))
    steps_of = method_of(config)
    problems = load_problems(config, steps_of, _split_so_far(config, folder, benchmarked), has_trained(folder))

    with (
        folder.locked() as check_lock,
        open_grader(config) as grader,
        open_hint_service(config, grader) as hint_service,
        ExitStack() as stack,
    ):
        grader.check(problems.all)
        warn_of_wrong_verdicts(grader, problems.all)
        builder = stack.enter_context(closing(builder_for(config, resuming=folder)))
        builder.check_tasks(problems.all)
        flat = builder.stored_keys
        inputs = {**builder.fingerprints, **problems.fingerprints, **grader.fingerprints()}
        served = {"the teacher's model": hint_service.served_model} if hint_service.served_model else {}
        identity = identity_of(flatten(config), {**flat, **inputs, **problems.digests(config), **served})
        if has_trained(folder):
            check_resumable(folder, _as_read_then(folder, identity, config, problems.split))
        clear_killed_save(folder.checkpoints, checkpoints.last_step(folder.checkpoints))
        streams = [
            usable_stream(stream, config, builder.prompter, builder.stop_ids[0], grader) for stream in problems.streams
        ]
        held_out = {
            name: usable_set(name, some.problems, builder.prompter, grader) for name, some in problems.sets.items()
        }
        key_of = ProblemKeys(flatten(config))
        _warn_if_seen(held_out, problems.split, key_of)
        loader = DataLoader(streams, config.seed)

        builder = builder.precompiled(training=True)
        paging, pool = _paging(builder, folder)
        actor = builder.actor(grader, hint_service, paging, training=True)
        state, progress, history = _starting_point(builder, folder)
        origin = _origin(folder, config, {key: x for key, x in identity.items() if key not in flat}, progress)
        run = TrackedRun(
            folder.write_record(flat, inputs, pool=pool, **origin, **builder.stored_choices),
            folder.path,
            config.trackers.project,
            flat,
            progress.step and progress.step + 1,
        )
        if not progress.step:
            builder.write_model(folder, state)
        _announce(builder, streams, held_out)

        budget = settings_from(Budget, config)
        collector = Collector(steps_of, config.method.to_dict(), loader, actor, config.seed, budget)
        with Recorder(folder.metrics_file, history, Trackers(config.trackers.names, run), on_step) as recorder:
            trainer = Trainer(
                config=config,
                actor=actor,
                collector=collector,
                held_out=held_out,
                evaluation_actor=builder.evaluation_actor(actor),
                batcher=builder.batcher(builder.prompter.tokens),
                state=state,
                workdir=folder,
                check_lock=check_lock,
                recorder=recorder,
                split_journal=_split_journal(folder, problems.split, loader, progress, key_of),
                progress=progress,
            )
            if not trainer.finished():
                job = replace(shapes_of(builder), sampler=Sampler(builder.engine, paging))
                compile_ahead(job, samples=not config.data.supervised)
            return trainer.run()


def _as_read_then(workdir: Workdir, identity: Identity, config: ConfigDict, split: Split) -> Identity:
    """The identity with the run's stored fingerprints of its data, if they differ only by how files were read then."""

    def fingerprints(read_row: RowReader) -> Mapping[str, str]:
        return load_problems(config, method_of(config), split, True, read_row).fingerprints

    record = workdir.read_record()
    return migrations.as_fingerprinted_then(record, identity, config, reading_of(config), split.seed, fingerprints)


def _split_so_far(config: ConfigDict, workdir: Workdir, benchmarked: frozenset[str]) -> Split:
    """The run's own, or else that of the model that it starts from."""
    if has_trained(workdir):
        return split_at(workdir, 0)
    return split_of(config.model.path).inherited(benchmarked)


def _split_journal(
    workdir: Workdir, split: Split, loader: DataLoader, progress: Progress, key_of: ProblemKeys
) -> SplitJournal:
    if progress.step and not workdir.split_file.exists():  # its steps so far were not recorded
        drawn = loader.stored_before(progress.problems_drawn)
        is_complete = not any(stream.generator for stream in loader.streams.values())
        split = replace(split, trained=frozenset(map(key_of, drawn)), is_complete=is_complete)
    return SplitJournal(workdir, split, progress.step, key_of)


def _warn_if_seen(held_out: Mapping[str, Sequence[Problem]], split: Split, key_of: ProblemKeys) -> None:
    for name, problems in held_out.items():
        seen = sum(key_of(problem) in split.trained for problem in problems)
        if seen:
            log.warning("The model has already been trained on %d of the %d problems of %s.", seen, len(problems), name)


def _origin(workdir: Workdir, config: ConfigDict, identity: Identity, progress: Progress) -> dict[str, Any]:
    """What the record keeps beside the config: the rest of its identity, and the versions of the user's code."""
    record = workdir.read_record() if workdir.holds_run else {"identity": {}, "source": {}}
    source = keep_sources(workdir, flatten(config), progress.step + 1)
    teacher = {key: x for key, x in identity.items() if key in (CODE + config.teacher.model, "the teacher's model")}
    if differences(record["identity"], teacher):
        workdir.forget_replies(after_step=progress.step)
    if settings_from(Budget, config).share(progress.step, progress.totals) < 1:
        return {"identity": identity, "source": source}
    # No step is left for today's code to train.
    trained_by = {key: x for key, x in record["identity"].items() if key.startswith(CODE)}
    return {"identity": {**identity, **trained_by}, "source": record["source"]}


def _paging(builder: Builder, workdir: Workdir) -> tuple[Paging, dict[str, Any]]:
    """The paging, and its record. A pool's size decides rounding, so a run keeps it on the same devices and shapes."""
    paging = builder.paging(training=True, teacher=builder.teacher)
    layout = builder.layout.for_decoding()
    devices = {"device": layout.mesh.devices.flat[0].device_kind, "mesh": list(layout.shape)}
    pool = {**devices, **asdict(paging), "fitted": not builder.config.rollout.pool_tokens}
    stored = workdir.read_record().get("pool", {}) if workdir.holds_run else {}
    if pool["fitted"] and {**stored, "pages": paging.pages, "prefill_pages": paging.prefill_pages} == pool:
        return replace(paging, pages=stored["pages"]), stored
    return paging, pool


def _starting_point(builder: Builder, workdir: Workdir) -> tuple[TrainState, Progress, list[Metrics]]:
    step = checkpoints.last_step(workdir.checkpoints)
    if not step:
        return builder.load_state(), Progress(), workdir.rewind(-1)
    log.info("Resuming from step %d.", step)
    state = builder.load_state(workdir, step)
    history = workdir.rewind(step)
    progress = replace(checkpoints.read_progress(workdir.checkpoints, step), totals=workdir.totals(history))
    record = workdir.read_record()
    rescored = migrations.rescored_history(record, builder.stored_keys, history)
    if rescored is not None:
        history = rescored
        progress = replace(progress, best_step=None, best_accuracy=-1.0)
    configs = unflatten(record["config"]), builder.config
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


def _announce(builder: Builder, streams: Sequence[ProblemStream], held_out: Mapping[str, Sequence[Problem]]) -> None:
    stored = sum(len(stream.problems) for stream in streams if not stream.generator)
    kinds = [str(stored)] if stored else []
    if any(stream.generator for stream in streams):
        kinds.append("generated")
    log.info(
        "%s: %s weights on %d %s device(s), %s problems to train on and %d held out.",
        builder.config.method_name,
        f"{builder.source.spec.weight_count:,}",
        builder.layout.mesh.size,
        builder.layout.platform,
        " and ".join(kinds),
        sum(map(len, held_out.values())),
    )
    if builder.layout.mesh.size > 1:
        log.info(
            "The update has the mesh %s, and decoding %s.", builder.layout.shape, builder.layout.for_decoding().shape
        )
