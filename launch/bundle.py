"""What a worker gets: hintrl's working tree, the user's files, and the script that installs and runs."""

import importlib.util
import io
import json
import re
import shlex
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = ("setup.py", "pyproject.toml", "README.md", "hintrl", "configs", "launch/constraints.txt")
# The flags and config keys whose values may name a file or a module. Any other's is only text.
_NAMES_FILES = re.compile(
    r"--(config|methods|model|tasks|task_config|data_root|teacher|against|like)"
    r"|(--config\.)?(mix\.[\w-]+\.)?"
    r"(data\.(train|eval|root)|model\.path|teacher\.model|loss\.teacher_model|task\.(tools|environment)"
    r"|\w+[._]function|loss\.(advantage|token_loss|gate)|method\.parser)"
)


class LaunchError(Exception):
    pass


@dataclass
class Needs:
    """What `check_job` found."""

    runs: int = 0
    extras: Sequence[str] = ()
    sandbox: bool = False
    secrets: Sequence[str] = ()
    settings: Sequence[str] = ()  # as flags: a recipe may name files too


def check_job(tpu: str, command: Sequence[str]) -> Needs:
    """Loads the config, reads the data and plans the job, with the hintrl that is installed, or else in .venv."""
    installed = all(map(importlib.util.find_spec, ("hintrl", "jax")))
    hintrl = [sys.executable, "-m", "hintrl"] if installed else [str(ROOT / "launch/local.sh")]
    done = subprocess.run([*hintrl, "preflight", tpu, *command], stdout=subprocess.PIPE, text=True)
    if done.returncode or not done.stdout.endswith("}\n"):
        raise LaunchError("The job did not pass its check, and nothing was rented. --no_check skips the check.")
    return Needs(**json.loads(done.stdout.splitlines()[-1]))


def job_script(command: Sequence[str], requirements: Sequence[str], needs: Needs) -> str:
    """A TPU VM's own Python is too old, so uv fetches one. The trap lets hintrl save before the status is written."""
    extras = ",".join(["tpu,gcs,datasets,report", *needs.extras])
    install = "python3 -m uv pip install --quiet --python venv/bin/python"
    # The user's own come second, and without the constraints, so that a version that they ask for wins.
    own = f"\n  {install} {shlex.join(requirements)}" if requirements else ""
    sandbox = "\n  sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq bubblewrap"
    return f"""trap : TERM
run() (
  set -e{sandbox * needs.sandbox}
  python3 -m pip install --quiet --user uv
  python3 -m uv venv --quiet --python 3.12 venv
  {install} --constraint source/launch/constraints.txt {shlex.quote(f"./source[{extras}]")}{own}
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
    found, flag = set(), "--tasks"  # what comes before any flag is a source
    for word in command[1:]:
        if word.startswith("--"):
            flag, _, word = word.partition("=")
        key, value = word.partition("=")[::2] if flag == "--grid" else (flag, word)
        if _NAMES_FILES.fullmatch(key) and "://" not in value:
            for piece in (piece for piece in re.split(r"[=:,]", value) if piece.strip("./") and len(piece) < 256):
                found |= {path for path in (Path(piece), Path(f"{piece.replace('.', '/')}.py")) if path.exists()}
        if flag not in ("--tasks", "--methods", "--grid", "--against", "--seeds") and word:
            flag = "--tasks"
    return found


def _without_litter(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if Path(entry.name).name in ("__pycache__", ".git", ".env", ".venv") else entry
