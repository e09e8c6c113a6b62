"""One slice, through gcloud."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from bundle import LaunchError

CANNOT_BE_DELETED = ("PROVISIONING", "CREATING", "DELETING", "SUSPENDING")
MOST_TRIES = 8
STATUS = re.compile(r"hintrl-status (\w+)\n?")

# After a reboot the number in `pid` may be another program's.
_ALIVE = 'alive() { grep -qs job.sh "/proc/$(cat pid)/cmdline"; }; '
_READ_STATUS = f"""{_ALIVE}cd hintrl-job 2> /dev/null && [ -e pid ] || {{ echo hintrl-status absent; exit; }}
alive && now=running || now=killed; status=$(cat status 2> /dev/null); status=${{status:-$now}}; """
# Prints what the log has gained since the last poll. The status is read first, so that the log's end is never lost.
POLL = f"""{_READ_STATUS}from=$(cat sent 2> /dev/null || echo 0); size=$(wc -c < log)
head -c "$size" log | tail -c +$((from + 1)); echo "$size" > sent; echo "hintrl-status $status" """
PEEK = f"""{_READ_STATUS}tail -n 3 log; echo "hintrl-status $status" """
STOP = f"""{_ALIVE}cd hintrl-job 2> /dev/null && [ -e pid ] || exit 0
if alive; then kill -KILL -- "-$(cat pid)"; sleep 1; fi; rm -rf pid status venv"""
START = """mkdir -p hintrl-job && cd hintrl-job && if [ ! -e pid ]; then tar xzf ../hintrl-bundle.tar.gz &&
mv ../hintrl-secrets secrets && chmod 600 secrets && touch log &&
{ setsid nohup bash job.sh >> log 2>&1 < /dev/null & echo $! > pid; }; fi"""


@dataclass
class Launch:
    name: str
    tpu: str
    zone: str
    project: str
    runtime: str
    spot: bool
    queued: bool
    keep: bool
    secrets: list[str]  # names only
    poll_seconds: float
    create_flags: list[str] = field(default_factory=list)  # gcloud's own


def say(message: str) -> None:
    print(f"[launch] {message}", file=sys.stderr, flush=True)


class Rental:
    def __init__(self, job: Launch, dry_run: bool = False) -> None:
        self.job, self.dry_run = job, dry_run
        self.group = "queued-resources" if job.queued else "tpu-vm"
        self._environment = dict(os.environ)

    @property
    def delete_command(self) -> str:
        return shlex.join(self._command(self.group, "delete", self.job.name, "--quiet", *["--force"] * self.job.queued))

    def create(self) -> None:
        job = self.job
        flags = (
            [f"--node-id={job.name}", f"--runtime-version={job.runtime}"]
            if job.queued
            else [f"--version={job.runtime}"]
        )
        flags += [f"--accelerator-type={job.tpu.replace('v5e-', 'v5litepod-')}", *["--spot"] * job.spot]
        self._gcloud(self.group, "create", job.name, *flags, *job.create_flags)

    def state(self) -> str:
        """The request's state, or its machines' once it is filled: a request stays ACTIVE while they are repaired."""
        state = self._request_state()
        if state == "ACTIVE" and (of_machines := self._describe("tpu-vm", "state")) not in ("READY", "ACTIVE"):
            return of_machines if of_machines != "MISSING" else "SUSPENDED"
        return state

    def failure(self) -> str:
        return self._describe(self.group, "state.failedData.error.message")

    def delete(self) -> None:
        """Returns only once gcloud says that the slice is gone."""
        refusals, cause, waited_for = 0, "gcloud cannot be reached", ""
        while refusals < MOST_TRIES:
            if (state := self._request_state()) == "MISSING":
                return
            if state in CANNOT_BE_DELETED:
                if waited_for != (waited_for := state):
                    say(f"{self.job.name} is {state}, and cannot be deleted until that ends. Waiting.")
            else:
                done = self._run(shlex.split(self.delete_command))
                refusals, cause = refusals + 1, done.stderr.strip() or cause
                if not done.returncode:
                    continue
            time.sleep(self.job.poll_seconds)
        raise LaunchError(f"{self.job.name} could not be deleted ({cause}).")

    def start(self, bundle: Path) -> None:
        """Ends whatever is left of the job first. Secrets travel in a file, never in a command."""
        with tempfile.TemporaryDirectory() as scratch:
            secrets = Path(scratch) / "hintrl-secrets"
            secrets.touch(0o600)
            secrets.write_text("".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in self.job.secrets))
            self._on_workers("scp", str(bundle), str(secrets), f"{self.job.name}:")
        for script in (STOP, START):
            self._on_workers("ssh", self.job.name, f"--command={script}")

    def poll(self, script: str = POLL) -> list[str]:
        """Prints the workers' log lines, and returns their statuses. Empty if one could not be reached."""
        done = self._on_workers("ssh", self.job.name, f"--command={script}", check=False)
        print(STATUS.sub("", done.stdout), end="", flush=True)
        if done.returncode:
            say(f"A worker of {self.job.name} cannot be reached: {done.stderr.strip()[-300:]}")
        return [] if done.returncode else STATUS.findall(done.stdout)

    def _request_state(self) -> str:
        return self._describe(self.group, "state.state" if self.job.queued else "state")

    def _describe(self, group: str, field: str) -> str:
        """UNKNOWN when gcloud cannot say, as when this machine is offline. That is no reason to delete anything."""
        done = self._gcloud(group, "describe", self.job.name, f"--format=value({field})", check=False)
        if done.returncode and not re.search("NOT_FOUND|not found", done.stderr):
            say(f"gcloud failed: {done.stderr.strip()}")
            return "UNKNOWN"
        return "MISSING" if done.returncode else done.stdout.strip()

    def _on_workers(self, *words: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """gcloud refuses several workers if an ssh agent lacks its key. Without an agent it reads the key's file."""
        words = ("tpu-vm", *words, "--worker=all", *["--internal-ip"] * ("--internal-ips" in self.job.create_flags))
        done = self._gcloud(*words, check=False)
        if (
            done.returncode
            and re.search(r"\bagent\b|ssh-add", done.stderr)
            and self._environment.pop("SSH_AUTH_SOCK", "")
        ):
            say("Your ssh agent lacks gcloud's key, so the agent is left out.")
            done = self._gcloud(*words, check=False)
        return _checked(done, words) if check else done

    def _command(self, *words: str) -> list[str]:
        place = [f"--zone={self.job.zone}", *([f"--project={self.job.project}"] if self.job.project else [])]
        track = ["alpha"] * any(word.startswith("--reservation=") for word in words)  # only it takes a name
        return ["gcloud", *track, "compute", "tpus", *words, *place]

    def _gcloud(self, *words: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = self._run(self._command(*words))
        return _checked(done, words) if check else done

    def _run(self, command: list[str]) -> subprocess.CompletedProcess[str]:
        if self.dry_run:
            print(shlex.join(command))
            return subprocess.CompletedProcess(command, 0, "", "")
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, env=self._environment
        )


def _checked(done: subprocess.CompletedProcess[str], words: tuple[str, ...]) -> subprocess.CompletedProcess[str]:
    if done.returncode:
        raise LaunchError(f"gcloud {' '.join(words[:2])} failed: {done.stderr.strip()}")
    return done
