"""`hintrl hints`"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any

from ml_collections import ConfigDict

from hintrl.builder import local_builder_for, open_grader, plain_dtype
from hintrl.checks import check_config
from hintrl.commands.flags import ColumnNames, DataFile, Encoding, Flag, Overrides
from hintrl.commands.hint_file import HintFile
from hintrl.config import flatten, load_config, method_of, with_overrides
from hintrl.data import audit
from hintrl.data.benchmarks import read_named
from hintrl.errors import HintRLError
from hintrl.keys import with_role
from hintrl.methods.requests import Context
from hintrl.parallel import hosts
from hintrl.records import Problem
from hintrl.rollouts.hint_service import HintService, is_local_model, open_hint_service, teacher_of
from hintrl.rollouts.scheduler import Scheduler
from hintrl.rollouts.visit import Visit
from hintrl.support import storage
from hintrl.support.logs import log, progress_bar, show_logs
from hintrl.support.options import Role
from hintrl.support.plugins import as_reference
from hintrl.support.seeding import derive_rng, derive_seed
from hintrl.support.tally import Tally
from hintrl.teaching.teacher import POLICY
from hintrl.workdir.earlier_readings import earlier_readings
from hintrl.workdir.identity import Identity, identity_of
from hintrl.workdir.models import open_model

BATCH = 128  # problems in flight
# Whether a problem already has what a kind writes.
KINDS: dict[str, Callable[[Problem], object]] = {
    "meta": lambda p: p.hints and p.hints not in (p.levels, tuple(x for _, chunks in p.tiers for x in chunks)),
    "levels": lambda p: p.levels,
    "scaffold": lambda p: p.tiers,
    "solution": lambda p: p.solution,
}


@dataclass(frozen=True)
class Written:
    """What `write_hints` returns. Printed, it is the summary."""

    out: storage.Path
    written: int
    kept: int  # problems that had it already
    failed: dict[str, str]  # by problem id, why it got nothing
    counts: dict[str, float]  # of this call alone
    unreached: int = 0  # those of the failed ones that a rerun will try again
    earlier: int = 0  # those of the written ones that are from an earlier call

    @property
    def has_failed(self) -> bool:
        return bool(self.unreached) or len(self.failed) > self.written

    def __str__(self) -> str:
        def n(name: str) -> str:
            return f"{self.counts.get(name, 0):,.0f}"

        earlier = f" ({self.earlier:,} of them by an earlier call)" if self.earlier else ""
        return (
            f"{self.out}: {self.written:,} written{earlier}, "
            f"{len(self.failed):,} without, {self.kept:,} already had it.\n"
            f"{n('teacher/calls')} teacher calls ({n('teacher/failures')} failed, {n('teacher/retries')} retries, "
            f"{n('teacher/tokens')} tokens). "
            f"{n('hints/unparsed')} replies did not parse; {n('hints/leaked')} of {n('hints/checked')} drafts leaked."
        )


@hosts.command
def write_hints(
    source: DataFile,
    out: Annotated[storage.Name, Flag("a .jsonl or .parquet file", "FILE")],
    teacher: Annotated[str | Callable[..., str], Flag("a server's URL, a local model, or a module:function")],
    teacher_model: Annotated[str, Flag("the model to ask the server for", "NAME")] = "",
    kind: Annotated[str, Flag("what to write", "|".join(KINDS))] = "meta",
    limit: Annotated[int, Flag("only the first N problems that lack it", "N")] = 0,
    columns: ColumnNames = "",
    encoding: Encoding = "",
    overrides: Overrides = None,
) -> Written:
    """Writes the rows of `source` to `out`, with hints or solutions added. The same call resumes."""
    show_logs()
    config = _config(as_reference(teacher), teacher_model, kind, overrides or {})
    reading: dict[str, Any] = {"columns": columns, "encoding": encoding}
    reading.update(answer_kind=config.data.answer_kind, answer_lists=config.data.answer_lists)
    dataset = read_named(os.fspath(source), config.data.root, **reading)
    audit.report(dataset)
    lacking = [problem for problem in dataset.problems if not KINDS[kind](problem)]
    wanted = lacking[: limit or None]
    file = HintFile(out, dataset.rows, dataset.problems)

    with open_grader(config) as grader, open_hint_service(config, grader) as hint_service:
        grader.check(wanted if kind == "solution" else [])
        file.begin(
            kind,
            _identity(config, hint_service),
            lambda: earlier_readings(os.fspath(source), config.data.root, **reading),
        )
        earlier = sum(bool(row["columns"]) for row in file.done.values())
        waiting = [problem for problem in wanted if problem.id not in file.done]
        if waiting:
            file.check_unedited()
        if waiting and is_local_model(teacher_of(config)):
            hint_service = local_builder_for(config, teacher_of(config), "teacher").as_teacher(hint_service)
        with storage.Journal(file.done_file, file.done.values()) as journal:
            left = _write(waiting, config, hint_service, file, journal)

    file.write()
    tried = {**file.done, **left}
    failed = {name: row["excuse"] for name, row in tried.items() if not row["columns"]}
    audit.warn_listing("problem(s) got nothing", [f"{k}: {why}" for k, why in failed.items()])
    total = Tally()
    for problem in waiting:
        for name, amount in tried[problem.id]["counts"].items():
            total.add(name, amount)
    if left:
        log.warning("The teacher failed on %d problem(s). The same command tries those again.", len(left))
    kept = len(dataset.problems) - len(lacking)
    return Written(file.path, len(tried) - len(failed), kept, failed, total.values(), len(left), earlier)


def _config(teacher: str, teacher_model: str, kind: str, overrides: Mapping[str, Any]) -> ConfigDict:
    if kind not in KINDS:
        raise HintRLError(f"The kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    is_server = teacher.startswith(("http://", "https://"))
    if not teacher or teacher == POLICY or (teacher_model and not is_server):
        raise HintRLError("The teacher is a URL (with --teacher_model), a local model or a module:function.")
    keys = {"teacher.url": teacher, "teacher.model": teacher_model} if is_server else {"teacher.model": teacher}
    config = load_config(f"base:hintrl.commands.hint_writers:{kind}", {**keys, **overrides})
    if kind == "solution":
        told = {f"method.{name}": config.prompt[name] for name in ("instruction", "code_instruction")}
        config = with_overrides(config, {**told, **overrides})
    if is_local_model(teacher_of(config)) and "model.dtype" not in overrides:
        config = with_overrides(config, {"model.dtype": plain_dtype()})
    check_config(config, required="")
    return config


def _identity(config: ConfigDict, hint_service: HintService) -> Identity:
    """What the hints come from. A server may move, and so may a local model's folder."""
    teacher = config.teacher
    if teacher.url:
        keys: list[str] = []
        name = hint_service.served_model
    elif is_local_model(teacher_of(config)):
        keys = ["teacher.thinking"]
        name = open_model(teacher.model).fingerprint
    else:
        keys = ["teacher.model"]
        name = teacher.model.rpartition(":")[2]
    settings = {**with_role(flatten(config), Role.HINTS), **{key: config[key] for key in keys}}
    return identity_of(settings, {"the teacher": name})


def _write(
    problems: Sequence[Problem], config: ConfigDict, hint_service: HintService, file: HintFile, journal: storage.Journal
) -> dict[str, dict[str, Any]]:
    """Returns the rows of those that got nothing because the teacher could not be reached. They are not stored."""
    method = method_of(config)
    options = SimpleNamespace(**config.method.to_dict())
    if hint_service.called:
        hint_service.called.keep_in(file.replies_file)
    done = file.done
    unreached: dict[str, dict[str, Any]] = {}

    def start(problem: Problem) -> Visit:
        seed = derive_seed(config.seed, "hints", problem.id)
        context = Context(
            options=options, rng=derive_rng(seed), problems=problems, message_chars=hint_service.message_chars
        )
        return Visit(problem, context, seed)

    def keep(visit: Visit) -> None:
        memory = visit.context.memory
        failures = list(visit.failures.values())
        bar.update()
        name = visit.problem.id
        columns = memory.get("columns", {})
        excuse = "" if columns else memory["excuse"] + "".join(f" ({reply.failure})" for reply in failures[-1:])
        row = {"id": name, "columns": columns, "excuse": excuse, "counts": visit.context.tally.values()}
        if not columns and any(reply.unreachable for reply in failures):
            unreached[name] = row
        else:
            done[name] = row
            journal.add(row)

    with progress_bar("hints", len(done) + len(problems), "problem", len(done)) as bar:
        for at in range(0, len(problems), BATCH):
            batch = problems[at : at + BATCH]
            before = len(unreached)
            Scheduler(hint_service.serve, config.rollout.max_requests, on_done=keep).run(
                method, [start(problem) for problem in batch]
            )
            if len(unreached) - before == len(batch):
                cause = unreached[batch[-1].id]["excuse"]
                raise HintRLError(f"The teacher is down: {cause}. {len(done)} are done, and the same command resumes.")
    return unreached
