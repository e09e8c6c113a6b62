"""What a worker gets: hintrl's working tree, the user's files, and the script that installs and runs."""

import io
import re
import shlex
import tarfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = ("setup.py", "pyproject.toml", "README.md", "hintrl", "configs")
_WRITTEN = re.compile(r"--(workdir|out|hlo)(=|$)")


class LaunchError(Exception):
    pass


def job_script(command: Sequence[str], requirements: Sequence[str]) -> str:
    """A TPU VM's own Python is too old, so uv fetches one. The trap lets hintrl save before the status is written."""
    packages = shlex.join(["./source[tpu,gcs,datasets,report]", *requirements])
    return f"""trap : TERM
run() (
  set -e
  python3 -m pip install --quiet --user uv
  python3 -m uv venv --quiet --python 3.12 venv
  python3 -m uv pip install --quiet --python venv/bin/python {packages}
  source ./secrets
  mkdir -p work && cd work
  HINTRL_COORDINATOR=auto exec ../venv/bin/hintrl {shlex.join(command)}
)
run
echo $? > status
"""


def write_bundle(path: Path, script: str, command: Sequence[str], extra: Sequence[str]) -> None:
    with tarfile.open(path, "w:gz", dereference=True) as archive:
        for name in PROJECT:
            archive.add(ROOT / name, f"source/{name}", filter=_without_litter)
        for file in sorted({*map(Path, extra), *named_files(command)}):
            if file.is_absolute() or ".." in file.parts or not file.exists():
                raise LaunchError(
                    f"Cannot ship {file}: give an existing path below the current folder, or a gs:// one."
                )
            archive.add(file, f"work/{file}", filter=_without_litter)
        entry = tarfile.TarInfo("job.sh")
        entry.size = len(script.encode())
        archive.addfile(entry, io.BytesIO(script.encode()))


def named_files(command: Sequence[str]) -> set[Path]:
    """The files, folders and modules that the command reads. Each keeps its path, so the command needs no change."""
    found = set()
    for before, word in zip(command, command[1:], strict=False):  # noqa: RUF007
        if _WRITTEN.match(word) or _WRITTEN.fullmatch(before) or "://" in word or word.startswith("--config.prompt."):
            continue
        for piece in filter(None, re.split(r"[=:,]", word)):
            if len(piece) < 256 and piece.strip("./") and not piece.startswith("--"):
                found |= {path for path in (Path(piece), Path(f"{piece.replace('.', '/')}.py")) if path.exists()}
    return found


def _without_litter(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if Path(entry.name).name in ("__pycache__", ".git", ".env", ".venv") else entry
