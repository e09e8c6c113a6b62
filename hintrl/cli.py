"""The command line. Results go to stdout, and everything else to stderr."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import hintrl
from hintrl.commands.flags import OVERRIDE, add_flags
from hintrl.errors import HintRLError
from hintrl.support.logs import activity, show_logs

# Each command's function in `hintrl`, and its summary. Only the one that is run is imported, since most start JAX.
COMMANDS = {
    "train": ("train", "Train a model. The same command resumes."),
    "export": ("export", "Write a checkpoint as a Hugging Face model folder."),
    "eval": ("evaluate", "Evaluate without hints. The same command resumes."),
    "chat": ("chat", "Ask a model a question, with and without a hint, or talk to it."),
    "data": ("read_data", "Print each problem of a file as it is understood."),
    "grade": ("grade", "Grade rows that have an answer and a completion."),
    "hints": ("write_hints", "Have a teacher write hints or solutions for a data set. The same command resumes."),
    "probe": ("probe", "Measure how many groups collapse, and how many hints rescue beyond blank ones."),
    "check": ("check", "Check this machine's TPU or GPU: its kernels, its numerics and its speed."),
    "plan": ("plan", "Show a job's memory, hours and cost on TPUs or GPUs, without any."),
    "report": ("report", "Compare runs in one HTML page."),
    "sweep": ("sweep", "Train methods x seeds x overrides, and report. The same command resumes."),
    "experiment": ("experiment", "Go from a paper's data to its table, at equal compute. The same command resumes."),
    "download": ("download", "Save benchmarks under the data root, for a machine with no network."),
    "testbed": ("testbed", "Rank methods on tiny tasks, among the published results. The same command resumes."),
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        if words[:1] in (["plan"], ["preflight"]) or "--dry_run" in words:
            os.environ["JAX_PLATFORMS"] = "cpu"  # a run on this machine may have its accelerator
        if words[:1] == ["preflight"]:
            return _preflight(*words[1:])
        show_logs()
        with activity("Importing libraries"):
            arguments = vars(parse(words))
        return _run(**arguments)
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


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The `command`, and the arguments of its function."""
    words, overrides = _split_overrides(argv)
    parser = argparse.ArgumentParser("hintrl", description="Hint-guided reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=hintrl.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (function, summary) in COMMANDS.items():
        own_parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            add_flags(own_parser, getattr(hintrl, function))

    arguments = vars(parser.parse_args(words))
    overrides.update({key: arguments.pop(key) for key in list(arguments) if "." in key})  # flags short for a key
    if overrides and "overrides" not in arguments:
        parser.error(f"{arguments['command']} takes no {OVERRIDE}KEY overrides")
    if overrides:
        arguments["overrides"] = overrides
    return argparse.Namespace(**arguments)


def _run(command: str, **arguments: Any) -> int:
    """Prints the command's result, with a list as JSON lines, and returns the exit status."""
    with activity(f"Running hintrl {command}"):
        result = getattr(hintrl, COMMANDS[command][0])(**arguments)
    if command == "data":
        from hintrl.commands.data import problem_as_json

        result = list(map(problem_as_json, result))
    if isinstance(result, list):
        for row in result:
            print(json.dumps(row))
        return 0
    if result is not None:
        print(result)
    if getattr(result, "stopped_by", None):
        return 128 + result.stopped_by
    return int(getattr(result, "has_failed", False))


def _preflight(tpu: str, *words: str) -> int:
    """`words` are the job's command, after `--price=X` if there is one."""
    from hintrl.commands.preflight import preflight

    price = None
    if words[0].startswith("--price="):
        price = float(words[0].removeprefix("--price="))
        words = words[1:]
    print(json.dumps(preflight(tpu, price, parse(words))))
    return 0


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`. A key with no value means True."""
    words = []
    overrides: dict[str, Any] = {}
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith(OVERRIDE):
            words.append(word)
            continue
        key, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if equals:
            overrides[key] = value
        else:
            overrides[key] = rest.pop(0) if rest and not rest[0].startswith("--") else True
    return words, overrides
