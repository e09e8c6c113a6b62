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
sys.path.append(str(ROOT))  # the launcher works where hintrl is not installed
from hintrl.keys import has_role  # noqa: E402
from hintrl.support import credentials  # noqa: E402
from hintrl.support.options import Role  # noqa: E402

PROJECT = ("setup.py", "pyproject.toml", "README.md", "hintrl", "configs", "launch/constraints.txt")
# The flags whose values may name a file or a module, beside the config keys that may. Any other's is only text.
_NAMES_FILES = re.compile(r"--(config|methods|model|tasks|task_config|data_root|teacher|judge|against|like)")
_SECRET_FILE = re.compile(
    r".*\.(env|pem|key|p12|pfx|keytab|jks)|_?netrc|pip\.(conf|ini)|id_(rsa|dsa|ecdsa|ed25519)\w*"
    r"|(.*[-_.])?(credentials?|secrets?|tokens?|api[-_]?keys?)(\.(json|txt|ya?ml|toml|ini))?",
    re.IGNORECASE,
)
# Rows and vocabularies may hold text that only looks like a key.
_DATA_FILE = re.compile(r".*\.(jsonl|csv|tsv|parquet|gz)|(tokenizer|vocab|merges|added_tokens)\b.*")
MOST_SCANNED_BYTES = 2**20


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


def check_job(tpu: str, price: float | None, command: Sequence[str]) -> Needs:
    """Loads the config, reads the data and plans the job, with the hintrl that is installed, or else in .venv."""
    installed = all(map(importlib.util.find_spec, ("hintrl", "jax")))
    hintrl = [sys.executable, "-m", "hintrl"] if installed else [str(ROOT / "launch/local.sh")]
    priced = [] if price is None else [f"--price={price}"]
    done = subprocess.run([*hintrl, "preflight", tpu, *priced, *command], stdout=subprocess.PIPE, text=True)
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
  set -e
  source ./secrets{sandbox * needs.sandbox}
  python3 -m pip install --quiet --user uv
  python3 -m uv venv --quiet --python 3.12 venv
  {install} --constraint source/launch/constraints.txt {shlex.quote(f"./source[{extras}]")}{own}
  mkdir -p work && cd work
  HINTRL_COORDINATOR=auto exec ../venv/bin/hintrl {shlex.join(command)}
)
run
echo $? > status
"""


def check_for_keys(words: Sequence[str]) -> None:
    """Refuses arguments that hold a key, since they go into the job's script. No message repeats one."""
    for before, word in zip(["", *words], words, strict=False):
        flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
        if flag in ("--config.teacher.extra_body", "--config.judge.extra_body") and _body_holds_key(value):
            raise LaunchError(
                f"{flag} holds what may be a key, which would be written into the job's script. "
                "Write ${NAME} in its place, in single quotes, and pass that variable with --secret NAME."
            )
        if credentials.line_with_key(f'{flag}="{value}"'):
            raise LaunchError(
                f"The value of {flag or 'an argument'} holds a key or a password, which would be written into the "
                "job's script. Keep it in an environment variable, and pass that with --secret NAME."
            )


def _body_holds_key(body: str) -> bool:
    try:
        return bool(credentials.secrets_in_json(body))
    except ValueError as error:
        raise LaunchError("extra_body must be a JSON object.") from error


def users_files(command: Sequence[str], extra: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The files to ship, and those of the named folders that stay behind, since they may be secret."""
    shipped: list[Path] = []
    left: list[Path] = []
    for named in sorted({*map(Path, extra), *named_files(command)}):
        if named.is_absolute() or ".." in named.parts or not named.exists():
            raise LaunchError(f"Cannot ship {named}: give an existing path below the current folder, or a gs:// one.")
        if _is_secret(named):
            raise LaunchError(f"Cannot ship {named}, which may be secret. Pass keys with --secret NAME.")
        _sort_files(named, shipped, left)
    _refuse_keys_in(shipped)
    return list(dict.fromkeys(shipped)), left


def _sort_files(path: Path, shipped: list[Path], left: list[Path]) -> None:
    if not path.is_dir():
        shipped.append(path)
        return
    for child in sorted(path.iterdir()):
        if child.name == "__pycache__" or (child / "pyvenv.cfg").exists():
            continue
        if child.name.startswith(".") or _is_secret(child):
            left.append(child)
        else:
            _sort_files(child, shipped, left)


def _is_secret(path: Path) -> bool:
    """Whether it is a file of keys: by its name or that of a link's target, or as a service account's by its text."""
    for name in (path.name, path.resolve().name):
        if (name.startswith(".") or _SECRET_FILE.fullmatch(name)) and not _DATA_FILE.fullmatch(name):
            return True
    return path.suffix != ".py" and bool(
        re.search(r'PRIVATE KEY-----|"(private_key|refresh_token)"\s*:', _text_of(path))
    )


def _refuse_keys_in(files: Sequence[Path]) -> None:
    for file in files:
        line = credentials.line_with_key(_text_of(file))
        if line:
            raise LaunchError(
                f"Cannot ship {file}: line {line} holds a key or a password. Read it from an environment variable, "
                "and pass that with --secret NAME."
            )


def _text_of(file: Path) -> str:
    """The text of a small file that holds no data, or "" for any other."""
    if not file.is_file() or _DATA_FILE.fullmatch(file.name) or file.stat().st_size > MOST_SCANNED_BYTES:
        return ""
    content = file.read_bytes()
    return "" if b"\0" in content else content.decode(errors="replace")


def project_files() -> list[Path]:
    """hintrl's working tree, where a user may have put a recipe or a method."""
    shipped: list[Path] = []
    for name in PROJECT:
        _sort_files(ROOT / name, shipped, [])
    _refuse_keys_in(shipped)
    return shipped


def write_bundle(path: Path, script: str, files: Sequence[Path]) -> None:
    with tarfile.open(path, "w:gz", dereference=True) as archive:
        for file in project_files():
            archive.add(file, f"source/{file.relative_to(ROOT)}")
        for file in files:
            archive.add(file, f"work/{file}")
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
        names_files = _NAMES_FILES.fullmatch(key) or has_role(key.removeprefix("--config."), Role.FILE)
        if names_files and "://" not in value:
            for piece in (piece for piece in re.split(r"[=:,]", value) if piece.strip("./") and len(piece) < 256):
                found |= {path for path in (Path(piece), Path(f"{piece.replace('.', '/')}.py")) if path.exists()}
        if flag not in ("--tasks", "--methods", "--grid", "--against", "--seeds", "--arms", "--rates") and word:
            flag = "--tasks"
    return found
