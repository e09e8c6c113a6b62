"""Runs a model's code in bubblewrap: no network, no writes outside a scratch folder, and caps on what it uses."""

import functools
import importlib.util
import json
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hintrl.errors import HintRLError
from hintrl.grading.pool import CheckerError

MAX_PROCESSES = 32
MAX_OUTPUT_BYTES = 64 * 2**20  # for each stream and file
SCRATCH_BYTES = 256 * 2**20
_HARNESS = Path(__file__).with_name("harness.py")
_BRIDGE = Path(__file__).with_name("bridge.py")
_EMPTY_JOB = {"preamble": "", "code": "", "tests": "", "packages": (), "wanted": (), "is_apart": False}
# Not all of /usr: containers keep projects under /usr/src, and pip's settings under /usr/local.
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime"),
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share", "/usr/local/lib"),
)
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "Agg"}


class Finished(NamedTuple):
    completed: bool  # the harness reached its end; an exit status proves nothing
    result: Any
    stdout: str
    error: str


@dataclass(frozen=True)
class Sandbox:
    seconds: float
    memory_mib: int
    unsafe: bool = False  # run without bubblewrap where that does not work

    def check(self) -> None:
        """Refuses, before any code is sampled, where code cannot be confined."""
        if (fault := bubblewrap_fault()) and not self.unsafe:
            raise HintRLError(
                f"A model's code, and reasoning-gym's scorers, run in a sandbox, and {fault}. Install bubblewrap (apt "
                "install bubblewrap). To run them with your rights, pass --unsafe_code or set reward.unsafe_code=True."
            )

    def run(self, job: dict[str, Any], stdin: str = "") -> Finished:
        """Runs `harness.py` on `job`. Raises TimeoutError, or CheckerError if the harness never started."""
        self.check()
        return self._run(job, stdin, confined=not bubblewrap_fault())

    def start_worker(self, script: Path, package: str) -> subprocess.Popen[bytes]:
        """A process that runs `script`, and can import `package`. Its JSON argument says how to confine itself."""
        self.check()
        confined = not bubblewrap_fault()
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin, f"{package} is not installed"
        folder = Path(spec.origin).parent
        user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        setup = {**self._confinement(confined), "libraries": [*user_site, str(folder.parent)]}
        python = [sys.executable, "-I", "-c", script.read_text(), json.dumps(setup)]
        # As process 1 it cannot be killed from inside, and no other process there holds its pipes.
        wrapper = [*_bubblewrap([*user_site, str(folder)]), "--as-pid-1"] if confined else []
        scratch = "/tmp" if confined else tempfile.gettempdir()
        return subprocess.Popen(
            [*wrapper, *python],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=scratch,
            env={**_ENVIRONMENT, "HOME": scratch, "TMPDIR": scratch},
            start_new_session=True,
        )

    def _confinement(self, confined: bool, **more_limits: int) -> dict[str, Any]:
        """The user that a process is to become, and its resource limits."""
        limits = {"AS": self.memory_mib * 2**20, "FSIZE": MAX_OUTPUT_BYTES, "CORE": 0, **more_limits}
        if confined:
            limits["NPROC"] = MAX_PROCESSES
        # Root is exempt from the cap on processes, so each run becomes a user of its own.
        user = 2**30 + secrets.randbelow(2**29) if confined and _as_other_user() else None
        return {"user": user, "limits": limits}

    def _run(self, job: dict[str, Any], stdin: str, confined: bool) -> Finished:
        token = secrets.token_hex(16)
        job = {**_EMPTY_JOB, **job, **self._confinement(confined, CPU=int(self.seconds) + 5)}
        job["bridge"] = _BRIDGE.read_text() if job["is_apart"] and job["tests"] else ""
        secret = {"token": token, "tests": job.pop("tests")}
        with ExitStack() as stack:
            source, hidden, report, given, out, err = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(6))
            for file, content in ((source, json.dumps(job)), (hidden, json.dumps(secret)), (given, stdin)):
                file.write(content.encode(errors="replace"))
                file.seek(0)
            scratch = "/tmp" if confined else stack.enter_context(tempfile.TemporaryDirectory())
            channels = (source.fileno(), hidden.fileno(), report.fileno())
            python = [sys.executable, "-I", "-c", _HARNESS.read_text(), *map(str, channels)]
            process = subprocess.Popen(
                [*_bubblewrap(), *python] if confined else python,
                stdin=given,
                stdout=out,
                stderr=err,
                pass_fds=channels,
                cwd=scratch,
                env={**_ENVIRONMENT, "HOME": scratch, "TMPDIR": scratch},
                start_new_session=True,
            )
            try:
                process.wait(self.seconds)
            except subprocess.TimeoutExpired:
                raise TimeoutError from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            reported, stdout, stderr = (_content(file) for file in (report, out, err))

        error = stderr.strip().rpartition("\n")[2][:300]
        if not reported.startswith("started\n"):
            raise CheckerError(f"the tests could not start: {error}")
        _, completed, result = reported.partition(token)
        try:
            return Finished(bool(completed), json.loads(result) if completed else None, stdout, error)
        except ValueError:
            return Finished(False, None, stdout, "its result is not readable")


@functools.cache
def bubblewrap_fault() -> str:
    """Why the sandbox does not work here; empty if it does."""
    if not shutil.which("bwrap"):
        return "bwrap is not installed"
    try:
        Sandbox(60, 1024)._run({"kind": "script"}, "", confined=True)
    except (CheckerError, TimeoutError, OSError) as error:
        return f"bwrap does not work here ({error})"
    return ""


def _as_other_user() -> bool:
    """Whether this is root, with all user ids at hand. Root in a user namespace is capped like anyone."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[-1:] == ["4294967295"]


def _python_files() -> list[str]:
    """The interpreter and its libraries. The rest of an environment may hold keys, as `.env` or `bin/activate` do."""
    libraries = [os.path.join(sys.base_prefix, name) for name in ("lib", "lib64")]
    settings = os.path.join(sys.prefix, "pyvenv.cfg")
    return [os.path.realpath(sys.executable), *libraries, *site.getsitepackages(), settings]


def _with_parents(path: str) -> list[str]:
    """Flags that make its folders, which bubblewrap would otherwise make unreadable to another user."""
    return [word for parent in Path(path).parents[-2::-1] for word in ("--dir", str(parent))]


def _bubblewrap(libraries: Sequence[str] = ()) -> list[str]:
    command = [shutil.which("bwrap") or "bwrap", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")]
    command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if _as_other_user() else ["--unshare-user"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(SCRATCH_BYTES), "--tmpfs", folder]
    shown: list[str] = []

    def is_shown(path: str) -> bool:
        return any(Path(path).is_relative_to(folder) for folder in shown)

    for path in [*_SYSTEM, *_python_files(), *libraries]:
        if not is_shown(path):
            command += [*_with_parents(path), "--ro-bind-try", path, path]
            shown.append(path)
    if not is_shown(sys.executable):
        command += [*_with_parents(sys.executable), "--symlink", os.path.realpath(sys.executable), sys.executable]
    home = os.path.dirname(os.path.abspath(sys._base_executable))  # type: ignore[attr-defined]
    command += _with_parents(os.path.join(home, "python"))  # a virtual environment finds its base from there
    return [*command, "--remount-ro", "/", "--remount-ro", "/dev", "--chdir", "/tmp"]


def _content(file: Any) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
