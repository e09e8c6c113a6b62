"""The command line. Results go to stdout, and everything else to stderr."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import hintrl
from hintrl.errors import HintRLError

OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        if words[:1] == ["preflight"]:
            return _preflight(words[1], _parse(words[2:]))
        arguments = _parse(words)
        return arguments.run(arguments) or 0
    except BrokenPipeError:  # the reader of stdout has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (HintRLError, OSError) as error:
        if os.environ.get("HINTRL_DEBUG"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    (words, overrides), parser = _split_overrides(argv), _parser()
    arguments = parser.parse_args(words, argparse.Namespace(overrides=overrides))
    if overrides and "config" not in arguments:
        parser.error(f"{arguments.command} takes no {OVERRIDE}KEY overrides")
    return arguments


def _preflight(tpu: str, arguments: argparse.Namespace) -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"
    from hintrl.commands.preflight import preflight

    print(json.dumps(preflight(tpu, arguments)))
    return 0


def _axis(text: str) -> tuple[str, list[str]]:
    if "=" not in text:
        raise HintRLError(f"--grid takes KEY=VALUE,VALUE, not {text!r}.")
    key, _, values = text.partition("=")
    return key, values.split(",")


def _train(arguments: argparse.Namespace) -> int:
    summary = hintrl.train(arguments.config, arguments.workdir, arguments.overrides)
    print(summary)
    return 128 + summary.stopped_by if summary.stopped_by else 0


def _export(arguments: argparse.Namespace) -> None:
    print(hintrl.export(arguments.workdir, arguments.out, arguments.dtype, arguments.adapter))


def _evaluate(arguments: argparse.Namespace) -> None:
    flags = {
        "eval.repeats": arguments.repeats,
        "eval.temperature": arguments.temperature,
        "eval.max_new_tokens": arguments.max_new_tokens,
        "reward.extract": arguments.extract,
        "reward.unsafe_code": arguments.unsafe_code or None,
    }
    arguments.overrides.update({key: value for key, value in flags.items() if value is not None})
    print(hintrl.evaluate(**_pick(arguments, "model tasks out data_root limit task_config config overrides regrade")))


def _data(arguments: argparse.Namespace) -> None:
    from hintrl.grading.kinds import kind_of

    for problem in hintrl.read_data(**_pick(arguments, "source columns encoding against data_root answer_kind check")):
        shown = {name: getattr(problem, name) for name in ("id", "question", "answer", "solution", "hints")}
        for name in ("history", "replies"):
            if getattr(problem, name):
                shown[name] = [message.as_dict() for message in getattr(problem, name)]
        print(json.dumps({**shown, "kind": kind_of(problem)}))


def _grade(arguments: argparse.Namespace) -> None:
    for verdict in hintrl.grade(**_pick(arguments, "source extract unsafe_code answer_kind")):
        print(json.dumps(verdict))


def _hints(arguments: argparse.Namespace) -> int:
    written = hintrl.write_hints(
        **_pick(arguments, "source out teacher teacher_model kind limit columns encoding overrides")
    )
    print(written)
    return int(bool(written.unreached) or len(written.failed) > written.written)


def _probe(arguments: argparse.Namespace) -> None:
    print(
        hintrl.probe(**_pick(arguments, "config overrides limit out min_pass_rate max_pass_rate min_hinted_pass_rate"))
    )


def _plan(arguments: argparse.Namespace) -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a run on this machine may have its accelerator
    names = "config tpu overrides hlo price like median_length prompt_length collapsed turns result_length"
    plan = hintrl.plan(**_pick(arguments, names))
    print(plan)
    return 0 if plan.fits else 1


def _report(arguments: argparse.Namespace) -> None:
    print(hintrl.report(**_pick(arguments, "folders out baseline figures search score watch")))


def _sweep(arguments: argparse.Namespace) -> int:
    names = "config out methods seeds overrides tasks data_root limit task_config baseline share dry_run"
    sweep = hintrl.sweep(grid=dict(arguments.grid), **_pick(arguments, names))
    print(sweep)
    return 128 + sweep.stopped_by if sweep.stopped_by else int(bool(sweep.failed))


def _testbed(arguments: argparse.Namespace) -> int:
    ranking = hintrl.testbed(**_pick(arguments, "methods out tasks seeds overrides"))
    print(ranking)
    return 128 + ranking.stopped_by if ranking.stopped_by else int(bool(ranking.failed))


def _pick(arguments: argparse.Namespace, names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names.split()}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hintrl", description="Hint-guided reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=hintrl.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        return sub

    def add_config(sub: argparse.ArgumentParser, required: bool = True) -> None:
        sub.add_argument(
            "--config", required=required, metavar="RECIPE[:METHOD]", help="such as demo:hint or my.py:grpo"
        )
        sub.epilog = f"Override any config key with {OVERRIDE}KEY=VALUE."

    def add_grading(sub: argparse.ArgumentParser, extract: str | None) -> None:
        sub.add_argument("--extract", default=extract, choices=["boxed", "last_number"], help="where the answer is")
        sub.add_argument("--unsafe_code", action="store_true", help="where the sandbox does not work, run code without")

    def add_reading(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("source", metavar="FILE", help="a file, hf:ID[:CONFIG][@SPLIT] or a benchmark's name")
        sub.add_argument("--columns", default="", metavar="question=NAME,...", help="maps unrecognised columns")
        sub.add_argument("--encoding", default="", help="such as cp1251; by default it is detected")

    def add_answer_kind(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--answer_kind", default="auto", metavar="KIND", help="maths, text or choice; else decided")

    def add_data_root(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--data_root", default="", metavar="DIR", help="holds the benchmarks; else $HINT_DATA_ROOT")

    def add_tasks(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--tasks", nargs="+", default=[], metavar="TASK", help="benchmark names or files")
        sub.add_argument("--limit", type=int, default=0, metavar="N", help="the first N problems of each task")
        sub.add_argument("--task_config", metavar="FILE.json", help="sampling and repeats for each task")
        add_data_root(sub)

    train = command("train", _train, "Train a model. The same command resumes.")
    add_config(train)
    train.add_argument("--workdir", required=True, metavar="DIR", help="where checkpoints, metrics and transcripts go")

    export = command("export", _export, "Write a checkpoint as a Hugging Face model folder.")
    export.add_argument("--workdir", required=True, metavar="DIR[@STEP|@best]")
    export.add_argument("--out", required=True, metavar="DIR")
    export.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    export.add_argument("--adapter", action="store_true", help="only a LoRA run's adapter, for PEFT")

    evaluate = command("eval", _evaluate, "Evaluate without hints. The same command resumes.")
    evaluate.add_argument("--model", help="a hub id, a model folder, or a workdir as DIR[@STEP|@best]")
    add_tasks(evaluate)
    evaluate.add_argument("--out", required=True, metavar="DIR", help="for results.json and generations.jsonl")
    evaluate.add_argument("--repeats", type=int, metavar="K", help="responses to each problem")
    evaluate.add_argument("--temperature", type=float, help="0, the default, is greedy")
    evaluate.add_argument("--max_new_tokens", type=int, metavar="N")
    evaluate.add_argument("--regrade", action="store_true", help="grade the stored generations again; sample nothing")
    add_grading(evaluate, None)
    add_config(evaluate, required=False)

    data = command("data", _data, "Print each problem of a file as it is understood.")
    add_reading(data)
    data.add_argument("--against", nargs="+", default=[], metavar="TASK", help="report overlap with these sets")
    data.add_argument("--check", action="store_true", help="have the grader test itself on every answer")
    add_answer_kind(data)
    add_data_root(data)

    grade = command("grade", _grade, "Grade rows that have an answer and a completion.")
    grade.add_argument("source", metavar="FILE", help="JSON lines; - is standard input")
    add_grading(grade, "boxed")
    add_answer_kind(grade)

    hints = command(
        "hints", _hints, "Have a teacher write hints or solutions for a data set. The same command resumes."
    )
    add_reading(hints)
    hints.add_argument("--out", required=True, metavar="FILE", help="a .jsonl or .parquet file")
    hints.add_argument("--teacher", required=True, help="a server's URL, a local model, or a module:function")
    hints.add_argument("--teacher_model", default="", metavar="NAME", help="the model to ask the server for")
    hints.add_argument("--kind", default="meta", choices=["meta", "levels", "scaffold", "solution"])
    hints.add_argument("--limit", type=int, default=0, metavar="N", help="only the first N problems that lack it")
    hints.set_defaults(config=None)
    hints.epilog = f"Override teacher, leaks, reward and method keys with {OVERRIDE}KEY=VALUE."

    probe = command("probe", _probe, "Measure how many groups collapse, and how many hints rescue beyond blank ones.")
    add_config(probe)
    probe.add_argument("--limit", type=int, metavar="N", help="problems to sample: 128, or all with --out or 0")
    probe.add_argument("--out", metavar="FILE", help="write the rows, with their pass rates")
    for bound, default in (("min_pass_rate", 0.0), ("max_pass_rate", 1.0), ("min_hinted_pass_rate", 0.0)):
        probe.add_argument(f"--{bound}", type=float, default=default, metavar="RATE", help="selects the rows to write")

    plan = command("plan", _plan, "Show a job's memory, hours and cost on TPUs or GPUs, without any.")
    add_config(plan)
    plan.add_argument(
        "--hardware", "--tpu", dest="tpu", default="", metavar="NAME", help="v5e-16, h100-8, cpu...; else the recipe's"
    )
    plan.add_argument("--hlo", default="", metavar="DIR", help="write the lowered or compiled programs there, as text")
    plan.add_argument("--price", type=float, help="of one chip-hour")
    plan.add_argument("--like", default="", metavar="WORKDIR", help="take lengths and collapse from this run")
    plan.add_argument("--median_length", type=float, metavar="TOKENS", help="of a response")
    plan.add_argument("--prompt_length", type=int, metavar="TOKENS")
    plan.add_argument("--collapsed", type=float, metavar="SHARE", help="of groups; by default 0.3")
    plan.add_argument("--turns", type=float, metavar="N", help="of an episode, on average; by default 3")
    plan.add_argument("--result_length", type=int, metavar="TOKENS", help="between two turns; by default 50")

    report = command("report", _report, "Compare runs in one HTML page.")
    report.add_argument("folders", nargs="+", metavar="[NAME=]DIR", help="workdirs, or folders of them")
    report.add_argument("--out", required=True, metavar="FILE.html")
    report.add_argument(
        "--figures", default="pdf", choices=["pdf", "svg", "none"], help="the format of the charts' files"
    )
    report.add_argument("--search", default="", metavar="TEXT", help="only transcripts with this text or problem id")
    report.add_argument(
        "--score", nargs="?", const=True, default=False, metavar="STEP|best", help="score the tokens with a checkpoint"
    )
    report.add_argument(
        "--watch", nargs="?", type=float, const=30.0, default=0.0, metavar="SECONDS", help="keep the page current"
    )

    sweep = command("sweep", _sweep, "Train methods x seeds x overrides, and report. The same command resumes.")
    add_config(sweep)
    sweep.add_argument("--out", required=True, metavar="DIR", help="for the workdirs and report.html")
    sweep.add_argument("--methods", nargs="+", default=[], metavar="METHOD")
    sweep.add_argument("--seeds", nargs="+", type=int, default=[0], metavar="SEED")
    sweep.add_argument("--grid", nargs="+", action="extend", default=[], type=_axis, metavar="KEY=VALUE,VALUE")
    sweep.add_argument("--share", default="", metavar="I/N", help="only the Ith of every N runs, for one of N slices")
    sweep.add_argument("--dry_run", action="store_true", help="check every run and its data, and list them")
    add_tasks(sweep)
    for comparing in (report, sweep):
        comparing.add_argument("--baseline", default="", metavar="METHOD", help="for the differences; by default grpo")

    testbed = command("testbed", _testbed, "Rank methods on tiny tasks, among the published results. It resumes.")
    testbed.add_argument("--methods", nargs="+", default=[], metavar="METHOD", help="presets, or module:function")
    testbed.add_argument("--out", default="", metavar="DIR", help="for the workdirs")
    testbed.add_argument("--tasks", nargs="+", default=[], metavar="TASK", help="such as demo_chain; by default all")
    testbed.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="SEED")
    testbed.set_defaults(config=None)
    testbed.epilog = f"Override any config key with {OVERRIDE}KEY=VALUE."
    return parser


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`. A key with no value means True."""
    words, overrides, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith(OVERRIDE):
            words.append(word)
            continue
        key, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else True  # type: ignore[assignment]
        overrides[key] = value
    return words, overrides
