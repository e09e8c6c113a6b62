"""Everything that is known of what earlier releases stored. The other modules see only today's form of it.

When a release renames a function, changes a default or reads a file better, what it did before is added here.
A new key needs nothing: a stored config that lacks it gets its default.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from hintrl.config import flatten
from hintrl.data.audit import first_question_key
from hintrl.data.benchmarks import named_sets
from hintrl.data.order import fingerprint, hold_out
from hintrl.data.reader import RowReader
from hintrl.errors import HintRLError
from hintrl.keys import DEFAULTS, outside_mix
from hintrl.methods.declarations import declaration_of, presets
from hintrl.records import Problem
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.outputs import Outputs
from hintrl.support.plugins import each_reference, load_function
from hintrl.teaching import wording
from hintrl.workdir.earlier_readings import earlier_readings, read_row_as_third_release
from hintrl.workdir.identity import CODE, checkpoint_in

DEFAULTS_VERSION = 7  # of the recipes and presets that a new run starts with
FIXED_SPLIT = 5  # the first version under which the held-out tenth does not follow the run's seed
WHOLE_PRESETS = 6  # the first under which a preset's function, named as module:function, brings the preset's loss
REPORT_WRITING_SECONDS = 60  # within which a report's other files followed its page

# Modules that stored configs name, and where they are now.
MOVED = {
    "hintrl.data.cipher": "hintrl.demo.cipher",
    "hintrl.data.cipher_teacher": "hintrl.demo.cipher_teacher",
    "hintrl.methods.parsing": "hintrl.teaching.parsing",
}
# They sized batches, which are now fitted to the device, so a run resumes without them to within rounding.
REMOVED_KEYS = ("rollout.prefill_batch", "optim.micro_batch_groups", "optim.micro_batch_rows")
# How a run behaved before there was a key for it, where that is not the key's default.
BEFORE_THE_KEY = {
    "reward.wait_tokens": 1,
    "data.chats": False,
    "transcripts.followed": 0,
    "transcripts.by_token": False,
}
# The same, for the settings that an evaluation was sampled with.
BEFORE_THE_SETTING = {"data.chats": False, "task.tools": "", "task.environment": ""}
ANY = object()


class Change(NamedTuple):
    """A default of a recipe or a method that has changed."""

    then: Any
    now: Any
    since: int = 2  # the first DEFAULTS_VERSION that has the new value


CHANGED_DEFAULTS = {
    "lora.rank": Change(0, 16),
    "optim.learning_rate": Change(1e-6, 2e-5),
    "optim.weight_decay": Change(0, 0.01),
    "loss.dual_clip": Change(0, 3),
    "rollout.group_size": Change(8, 4),
    "data.train": Change("hf:open-r1/OpenR1-Math-220k:default@train", "hf://datasets/baohao/sage_train/train.parquet"),
    "method.diagnose_template": Change(ANY, wording.DIAGNOSE, since=7),
    "method.draft_template": Change(ANY, wording.DRAFT, since=7),
    "method.judge_template": Change(ANY, wording.JUDGE, since=7),
    "method.repair_template": Change(ANY, wording.REPAIR),
    "method.write_template": Change(ANY, wording.LEVELS, since=7),
    "teacher.max_tokens": Change(128, 320, since=7),
    "reward.wait_tokens": Change(1, 256, since=3),
    "mesh.tensor": Change(ANY, 0, since=3),
    "data.chats": Change(False, True, since=4),
    "data.supervised": Change(False, True, since=4),
}


# Names


def current_name(value: Any) -> Any:
    """A stored value, with any `module:function` in it under today's name."""
    if isinstance(value, list):
        return list(map(current_name, value))
    if not isinstance(value, str):
        return value
    return re.sub(r"\bhintrl(\.\w+)+(?=:)", lambda module: MOVED.get(module[0], module[0]), value)


def first_name(reference: str) -> str:
    """The name by which the first release knew a function. A teacher's stored replies are keyed by it."""
    module, colon, function = reference.partition(":")
    return next((f"{old}:{function}" for old, new in MOVED.items() if colon and new == module), reference)


def _current_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: current_name(value) for key, value in stored.items() if key not in REMOVED_KEYS}
    if "reward.correct_by" in stored:
        return keys
    # Before there was `correct_by`, a `correct_at` of 1 was only the default.
    return {key: None if key.endswith("reward.correct_at") and value == 1 else value for key, value in keys.items()}


# Workdirs


def current_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A workdir's `config.json` in today's form."""
    record = {"defaults": 1, "identity": {}, "source": {}, **stored}
    config = {**json.loads(json.dumps(DEFAULTS)), **BEFORE_THE_KEY, **_current_keys(stored["config"])}
    # A variant, such as dr_grpo, once shared its method's function.
    config["method_function"] = presets().get(config["method_name"], config["method_function"])
    split_seed = config["seed"] if record["defaults"] < FIXED_SPLIT else 0
    by_first_question = record["defaults"] < FIXED_SPLIT and config["data.supervised"]
    return {**record, "split_seed": split_seed, "split_by_first_question": by_first_question, "config": config}


def earlier_defaults(
    record: Mapping[str, Any], config: Mapping[str, Any], overridden: Container[str]
) -> dict[str, Any]:
    """The stored values that a run keeps, because they were the defaults when it began."""
    stored = record["config"]
    kept = {}
    for key, change in {**CHANGED_DEFAULTS, **_changes_of_presets_function(stored["method_name"])}.items():
        began_before = record["defaults"] < change.since
        is_default_now = key not in overridden and config.get(key) == change.now
        was_default_then = stored.get(key, change.now) != change.now and change.then in (ANY, stored[key])
        if began_before and is_default_now and was_default_then:
            kept[key] = stored[key]
    if config["mesh.fsdp"] and config["mesh.fsdp"] != stored["mesh.fsdp"]:  # the user is moving it to another mesh
        kept.pop("mesh.tensor", None)
    if kept:
        log.info("The run keeps the earlier defaults that it started with, for %s.", ", ".join(kept))
    return kept


def _changes_of_presets_function(method_name: str) -> dict[str, Change]:
    if method_name not in presets().values():
        return {}
    declared = flatten(declaration_of(load_function(method_name, "The method")).sections)
    return {key: Change(DEFAULTS[key], value, WHOLE_PRESETS) for key, value in declared.items()}


def mendable_keys(record: Mapping[str, Any]) -> list[str]:
    """The keys that a run may change once on resuming, since their defaults were wrong when it began."""
    if not _has_no_identity(record):
        return []
    config = record["config"]
    may_change = {
        "leaks.drop": not config["leaks.drop"],
        "reward.correct_by": _has_undecided_sum(config),
        "reward.correct_at": config["reward.correct_at"] is None,  # an explicit 1 was stored as the default was
    }
    return [key for key, is_free in may_change.items() if is_free]


def rescored_history(
    record: Mapping[str, Any], config: Mapping[str, Any], history: Sequence[dict[str, float]]
) -> list[dict[str, float]] | None:
    """The metrics with their scores set apart, if `config` is the first to say which reward is correct. Else None."""
    if not (_has_no_identity(record) and _has_undecided_sum(record["config"])) or _has_undecided_sum(config):
        return None
    log.warning("Until now the sum of the rewards decided what is correct. Those scores are kept as eval_by_sum/.")
    return [{re.sub("^eval/", "eval_by_sum/", name): value for name, value in row.items()} for row in history]


def _has_no_identity(record: Mapping[str, Any]) -> bool:
    """Whether only releases that recorded no identity have trained the run."""
    return record["defaults"] < FIXED_SPLIT and not record["identity"]


def _has_undecided_sum(config: Mapping[str, Any]) -> bool:
    """Whether a response counted as correct because its rewards added up to 1."""
    rewards = [x for key, x in config.items() if outside_mix(key) in ("reward.function", "task.environment")]
    is_named = any(x for key, x in config.items() if outside_mix(key) == "reward.correct_by")
    is_marked = any(x is not None for key, x in config.items() if outside_mix(key) == "reward.correct_at")
    return sum(len(each_reference(x)) for x in rewards) > 1 and not (is_named or is_marked)


def file_was_edited(record: Mapping[str, Any], key: str, file: str) -> bool:
    """Whether a run with no digest of its code has stored another file than `file` for the function under `key`."""
    versions = record["source"].get(key)
    return not record["identity"] and bool(versions) and versions[-1]["file"] != file


def common_digest(versions: Iterable[Mapping[str, Any]]) -> str:
    """The field by which these versions of a user's code can be told apart. Some have only the function's digest."""
    return "code" if all("code" in version for version in versions) else "function"


def problems_learnt_from(row: Mapping[str, float]) -> float:
    """How many of a step's problems gave a gradient. Where that was not counted, how many groups were trained."""
    return row.get("groups/learnt_from", row.get("groups/trained", 0))


def with_taught_groups(row: Mapping[str, float]) -> dict[str, float]:
    """A row of metrics, in which groups that were taught under a hint no longer count as having stayed all wrong."""
    if "collapsed/taught" in row or "collapsed/all_wrong" not in row or not row.get("tokens/taught"):
        return dict(row)
    taught = min(row["collapsed/all_wrong"], round(row["hints/share"] * row["groups/problems"]))
    return {**row, "collapsed/taught": taught, "collapsed/all_wrong": row["collapsed/all_wrong"] - taught}


def current_transcript(record: Mapping[str, Any]) -> dict[str, Any]:
    """A problem's transcript, which says whether a hint leaked, and calls a group taught if it was."""
    is_taught = record.get("fate") == "all_wrong" and any(row.get("taught_under") for row in record["trained"])
    leaked = any(event.get("leak") for event in record["events"])
    return {"leaked": leaked, **record, **({"fate": "taught"} if is_taught else {})}


def as_fingerprinted_then(
    record: Mapping[str, Any],
    identity: Mapping[str, Any],
    config: Any,
    reading: Mapping[str, Any],
    split_seed: int,
    fingerprints_by: Callable[[RowReader], Mapping[str, str]],
) -> dict[str, Any]:
    """The identity with a run's stored fingerprints of its data, if they differ only by how files were read then.

    `fingerprints_by` gives the run's fingerprints under another reader of rows.
    """
    inputs = record["inputs"]
    if all(inputs.get(key, identity[key]) == identity[key] for key in ("data.train", "data.eval")):
        return dict(identity)
    for then in _earlier_fingerprints(config, reading, split_seed, fingerprints_by):
        if then.items() <= inputs.items():
            _warn_of_better_reading("The data", "this run")
            return {**identity, **then}
    return dict(identity)


def _earlier_fingerprints(
    config: Any, reading: Mapping[str, Any], split_seed: int, fingerprints_by: Callable[[RowReader], Mapping[str, str]]
) -> Iterator[Mapping[str, str]]:
    if config.mix or config.task.environment:  # only one earlier release had either
        with contextlib.suppress(HintRLError):  # then the files were never read so
            yield fingerprints_by(read_row_as_third_release)
        return
    data = config.data
    readings = [earlier_readings(data.train, data.root, **reading)]
    for source in named_sets([data.eval]).values():
        readings.append(earlier_readings(source, data.root, strict_columns=False, **reading))
    for problems, *sets in itertools.product(*readings):
        if not sets:
            problems, *sets = hold_out(problems, data.hold_out_cap, split_seed, first_question_key)
        evaluated = [problem for some in sets for problem in some[: data.eval_limit or None]]
        yield {"data.train": fingerprint(problems), "data.eval": fingerprint(evaluated)}


# Evaluations


def current_plan(stored: Mapping[str, Any]) -> dict[str, Any]:
    """An `evaluation.json` in today's form."""
    settings = {"data.chats": BEFORE_THE_SETTING["data.chats"], **_current_keys(stored.get("settings", {}))}
    tasks = {name: {"settings": settings, **_current_task(task)} for name, task in stored["tasks"].items()}
    found = (checkpoint_in(task["sampling"]["model"]) for task in tasks.values())
    step = next((step for step, _ in filter(None, found)), None)
    return {"step": step, **stored, "tasks": tasks, "settings": settings}


def current_result(task: Mapping[str, Any]) -> dict[str, Any]:
    """A task's entry of `results.json` in today's form. Its `fault` says why its score may not be used, if so."""
    grading = {"correct_by": "", "judge": "", **task.get("grading", {})}
    if "correct_by" not in task.get("grading", {}) and grading.get("correct_at") == 1:
        grading["correct_at"] = None
    fault = ""
    if any("tokens or more, with room for" in reason for reason in task.get("set_aside", ())):
        fault = "an earlier release left out its long prompts. Run the evaluation again, which samples only those"
    return {**_current_task(task), "grading": grading, "fault": fault}


def _current_task(task: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {**BEFORE_THE_SETTING, **task.get("sampling", {})}
    return {**task, "source": current_name(task.get("source")), "sampling": sampling}


def claim_results(outputs: Outputs, file: storage.Path) -> None:
    """Records a `results.json` from before there were ledgers as hintrl's own."""
    if file.exists() and not outputs.ledger.exists():
        outputs.claim({file: file.read_bytes()})


def lacks_record_of_code(planned: Mapping[str, Any], has_environment: bool) -> bool:
    """Whether a task's stored episodes were played by code of the user's that nothing identifies."""
    has_users_code = has_environment or any(key.startswith(CODE) for key in planned["sampling"])
    return has_users_code and not planned.get("digests")


def misread_questions(
    asked: Mapping[str, str], source: str, readings: Sequence[Sequence[Problem]], stored_fingerprint: str
) -> set[str]:
    """The ids in `asked`, which has stored questions that differ from today's, that an earlier reading explains."""
    once_asked = {(problem.id, problem.question) for reading in readings for problem in reading}
    misread = {name for name, question in asked.items() if (name, question) in once_asked}
    if misread == set(asked) and (misread or stored_fingerprint in map(fingerprint, readings)):
        _warn_of_better_reading(source, "this evaluation")
    return misread


# Hint files and reports


def was_read_otherwise(stored_fingerprint: str, readings: Sequence[Sequence[Problem]], what: str) -> bool:
    """Whether a stored fingerprint is that of an earlier reading of the same data."""
    is_earlier = stored_fingerprint in map(fingerprint, readings)
    if is_earlier:
        _warn_of_better_reading("The data", what)
    return is_earlier


def claim_hint_file(outputs: Outputs, file: storage.Path, content: Callable[[bool], bytes]) -> None:
    """Records a hint file from before there were ledgers as hintrl's own, unless it was edited.

    `content` gives the file with or without its hints. It is unedited if each of its lines is in one of those.
    """
    if not file.exists() or outputs.ledger.exists():
        return
    found = file.read_bytes()
    whole = content(True)
    versions = itertools.zip_longest(found.splitlines(), whole.splitlines(), content(False).splitlines())
    is_unedited = all(line in others for line, *others in versions)
    outputs.claim({file: found if is_unedited else whole})


def latex_of_report(data: Mapping[str, Any]) -> str:
    """The LaTeX file that was written with a page. An earlier page does not hold it, but only its tables."""
    if "latex" in data:
        return data["latex"]
    tables = (data.get(name) for name in ("summary", "benchmarks", "rewards"))
    made = (tabulate(table, "firstrow", "latex_booktabs", disable_numparse=True) for table in tables if table)
    return "\n\n".join(made).replace("\n [", "\n {}[") + "\n"


def make_way_for_report(
    outputs: Outputs, named: Sequence[storage.Path], figures: storage.Path, tables_in: Callable[[bytes], bytes | None]
) -> None:
    """Moves a report from before there were ledgers to a folder of its own, since an edit to it cannot be ruled out.

    `named` are its page, its LaTeX and its other files. `tables_in` gives the LaTeX of a page that hintrl wrote.
    """
    page, latex, *others = named
    tables = (
        tables_in(page.read_bytes()) if page.exists() and not page.is_dir() and not outputs.ledger.exists() else None
    )
    if tables is None:
        return
    beside = [*others, *storage.children(figures)]
    if latex.exists() and latex.read_bytes() == tables:
        beside.append(latex)
    written = page.stat().mtime
    unedited = [x for x in beside if x.exists() and abs(x.stat().mtime - written) <= REPORT_WRITING_SECONDS]
    outputs.check(path for path in named if path not in (page, *unedited))
    kept = page.with_name(f"{page.stem}-earlier")
    for path in [*unedited, page]:
        storage.set_aside(path, kept / path.relative_to(page.parent))
    log.info("An earlier report's files, which may have been edited, are kept in %s.", kept)


def _warn_of_better_reading(source: str, what: str) -> None:
    log.warning(
        "%s is unchanged, but is read better than when %s began, which goes on with the new reading.", source, what
    )
