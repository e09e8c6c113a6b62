"""The command line. Results go to stdout, and everything else to stderr."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

import hintrl
from hintrl.errors import HintRLError

OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
        parser = _parser()
        arguments = parser.parse_args(words)
        if overrides and "config" not in arguments:
            parser.error(f"{arguments.command} takes no {OVERRIDE}KEY overrides")
        arguments.overrides = overrides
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


def _train(arguments: argparse.Namespace) -> int:
    summary = hintrl.train(arguments.config, arguments.workdir, arguments.overrides)
    print(summary)
    return 128 + summary.stopped_by if summary.stopped_by else 0


def _export(arguments: argparse.Namespace) -> None:
    print(hintrl.export(arguments.workdir, arguments.out, arguments.dtype))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hintrl", description="Hint-guided reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=hintrl.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        return sub

    def add_config(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--config", required=True, metavar="RECIPE[:METHOD]", help="such as demo:hint or my.py:grpo")
        sub.epilog = f"Override any config key with {OVERRIDE}KEY=VALUE."

    train = command("train", _train, "Train a model. The same command resumes.")
    add_config(train)
    train.add_argument("--workdir", required=True, metavar="DIR", help="where checkpoints, metrics and transcripts go")

    export = command("export", _export, "Write a checkpoint as a Hugging Face model folder.")
    export.add_argument("--workdir", required=True, metavar="DIR[@STEP|@best]")
    export.add_argument("--out", required=True, metavar="DIR")
    export.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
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
