"""Runs the shell commands of the README and the manual as they are written, in a fresh clone, as a new user would.

    python -m tests.manual_check --out runs/manual --data_root DATA [--skip TEXT ...]

It starts `transformers serve` as the teacher, so it needs `transformers[serving]` and torch. A block that says what it
`# needs` is skipped. The same command resumes.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hintrl.demo import everyday

ROOT = Path(__file__).parents[1]
TEACHER, ADDRESS = "HuggingFaceTB/SmolLM2-135M-Instruct", ("127.0.0.1", 8000)


def blocks(page: Path, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(root: Path) -> list[str]:
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    runnable = [block for page in pages for block in blocks(page, "bash") if "# needs" not in block]
    return [line.partition("#")[0].strip() for block in runnable for line in block.replace("\\\n", "").splitlines()]


def write_users_files(clone: Path) -> None:
    sets = {"problems": list(map(everyday.problem, range(6))), "test": everyday.rows_to_test("add_up", 2, 6)}
    for name, rows in sets.items():
        lines = (json.dumps({"question": row["question"], "answer": row["answer"]}) + "\n" for row in rows)
        (clone / f"{name}.jsonl").write_text("".join(lines))
    for module, page in (("mine.py", "README.md"), ("my_method.py", "docs/own_method.md")):
        (clone / module).write_text("\n\n".join(blocks(clone / page, "python")))


@contextlib.contextmanager
def teacher(log: Path) -> Iterator[None]:
    socket.create_server(ADDRESS).close()  # fails if the port is someone else's
    flags = ["--host", ADDRESS[0], "--port", str(ADDRESS[1]), "--device", "cpu", "--dtype", "float32"]
    command = [str(Path(sys.executable).with_name("transformers")), "serve", TEACHER, *flags]
    environment = {**os.environ, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream, env=environment) as server:
        try:
            while "Uvicorn running" not in log.read_text():
                if server.poll() is not None:
                    raise SystemExit(f"The teacher did not start. See {log}.")
                time.sleep(1)
            yield
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data_root", type=Path, required=True, help="holds math500 and aime24")
    parser.add_argument("--skip", nargs="+", default=[], metavar="TEXT", help="leave out the commands that hold this")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    if not (clone := out / "clone").exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    write_users_files(clone)
    environment = {
        **os.environ,
        "PATH": f"{clone}/.venv/bin:{os.environ['PATH']}",
        "HINTRL_CACHE": str(out / "cache"),
        "HINT_DATA_ROOT": str(arguments.data_root.absolute()),
    }
    record, failures = out / "passed.txt", 0
    record.touch()
    for number, command in enumerate(commands(clone)):
        if command in record.read_text().splitlines() or any(text in command for text in arguments.skip):
            continue
        serving = teacher(out / "teacher.log") if f"{ADDRESS[0]}:{ADDRESS[1]}" in command else contextlib.nullcontext()
        with serving, (log := out / f"{number}.log").open("w") as stream:
            started = time.perf_counter()
            status = subprocess.call(["bash", "-c", command], stdout=stream, stderr=stream, cwd=clone, env=environment)
        print(
            f"{f'FAILED, see {log}' if status else 'ok'} in {time.perf_counter() - started:.0f} s: {command}",
            flush=True,
        )
        failures += bool(status)
        if not status:
            record.write_text(f"{record.read_text()}{command}\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
