#!/usr/bin/env python3
"""Runs a hintrl command on a Cloud TPU slice. It needs only Python and gcloud.

    launch/tpu.py run NAME --tpu v5e-16 --zone ZONE --spot --secret HF_TOKEN -- train --config=... --workdir=gs://...
    launch/tpu.py attach NAME
    launch/tpu.py delete NAME

`run` creates the slice, installs, starts every worker and follows the log. After a preemption it does all that
again, and at the end it deletes the slice. The job outlives this program; `attach` takes up watching it.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from bundle import LaunchError, job_script, write_bundle

RUNTIMES = {
    "v5e": "v2-alpha-tpuv5-lite",
    "v6e": "v2-alpha-tpuv6e",
    "v5p": "v2-alpha-tpuv5",
    "v4": "tpu-ubuntu2204-base",
}
READY = {"ACTIVE", "READY"}
GONE = {"PREEMPTED", "TERMINATED", "STOPPED", "SUSPENDED", "SUSPENDING", "DELETING", "MISSING"}
SIGTERM_STATUS = "143"
MOST_STARTS = 100
STATUS = re.compile(r"hintrl-status (\w+)\n?")

START = """mkdir -p hintrl-job && cd hintrl-job && if [ ! -e pid ]; then tar xzf ../hintrl-bundle.tar.gz &&
mv ../hintrl-secrets secrets && chmod 600 secrets && touch log &&
{ setsid nohup bash job.sh >> log 2>&1 < /dev/null & echo $! > pid; }; fi"""
# Prints what the log has gained since the last poll. The status is read first, so that the log's end is never lost.
POLL = """cd hintrl-job 2> /dev/null && [ -e pid ] || { echo hintrl-status absent; exit; }
kill -0 "$(cat pid)" 2> /dev/null && alive=running || alive=killed; status=$(cat status 2> /dev/null || echo $alive)
from=$(cat sent 2> /dev/null || echo 0); size=$(wc -c < log); head -c "$size" log | tail -c +$((from + 1))
echo "$size" > sent; echo "hintrl-status $status" """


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


def folder_of(name: str) -> Path:
    return Path(os.environ.get("HINTRL_CACHE") or "~/.cache/hintrl").expanduser() / "launches" / name


def say(message: str) -> None:
    print(f"[launch] {message}", file=sys.stderr, flush=True)


class Rental:
    """The gcloud calls."""

    def __init__(self, job: Launch, dry_run: bool) -> None:
        self.job, self.dry_run = job, dry_run
        self.group = "queued-resources" if job.queued else "tpu-vm"

    def create(self) -> None:
        job = self.job
        flags = (
            [f"--node-id={job.name}", f"--runtime-version={job.runtime}"]
            if job.queued
            else [f"--version={job.runtime}"]
        )
        kind = job.tpu.replace("v5e-", "v5litepod-")
        self._gcloud(self.group, "create", job.name, f"--accelerator-type={kind}", *flags, *["--spot"] * job.spot)

    def state(self) -> str:
        """UNKNOWN when gcloud cannot say, as when this machine is offline. That is no reason to delete anything."""
        field = "state.state" if self.job.queued else "state"
        done = self._gcloud(self.group, "describe", self.job.name, f"--format=value({field})", check=False)
        if done.returncode and not re.search("NOT_FOUND|not found", done.stderr):
            say(f"gcloud failed: {done.stderr.strip()}")
            return "UNKNOWN"
        return "MISSING" if done.returncode else done.stdout.strip()

    def delete(self) -> None:
        while not self.dry_run and self.state() in ("DELETING", "SUSPENDING"):
            time.sleep(self.job.poll_seconds)
        if self.dry_run or self.state() != "MISSING":
            self._gcloud(self.group, "delete", self.job.name, "--quiet", *["--force"] * self.job.queued)

    def start(self, bundle: Path) -> None:
        """Secrets travel in a file, never in a command."""
        with tempfile.TemporaryDirectory() as scratch:
            secrets = Path(scratch) / "hintrl-secrets"
            secrets.touch(0o600)
            secrets.write_text("".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in self.job.secrets))
            self._gcloud("tpu-vm", "scp", str(bundle), str(secrets), f"{self.job.name}:", "--worker=all")
        self._gcloud("tpu-vm", "ssh", self.job.name, "--worker=all", f"--command={START}")

    def poll(self) -> set[str]:
        """Prints the workers' new log lines, and returns their statuses. Empty if one could not be reached."""
        done = self._gcloud("tpu-vm", "ssh", self.job.name, "--worker=all", f"--command={POLL}", check=False)
        print(STATUS.sub("", done.stdout), end="", flush=True)
        if done.returncode:
            say(f"A worker cannot be reached: {done.stderr.strip()[-300:]}")
        return set() if done.returncode else set(STATUS.findall(done.stdout))

    def _gcloud(self, *words: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        place = [f"--zone={self.job.zone}", *([f"--project={self.job.project}"] if self.job.project else [])]
        command = ["gcloud", "compute", "tpus", *words, *place]
        if self.dry_run:
            print(shlex.join(command))
            return subprocess.CompletedProcess(command, 0, "", "")
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if check and done.returncode:
            raise LaunchError(f"gcloud {' '.join(words[:2])} failed: {done.stderr.strip()}")
        return done


def supervise(tpu: Rental, bundle: Path) -> int:
    """Takes the slice from whatever state it is in to the end of the job. Returns the job's status."""
    job, starts, last, doubts = tpu.job, 0, "", 0
    while starts <= MOST_STARTS:
        if (state := tpu.state()) != last:
            say(f"{job.name} is {state}." if state != "MISSING" else f"Creating {job.name}.")
            last = state
        if state == "FAILED":
            raise LaunchError(f"The request for {job.name} failed. See `gcloud compute tpus {tpu.group} describe`.")
        if state in GONE:
            tpu.delete()
            tpu.create()
            starts, doubts = starts + 1, 0
        elif state in READY:
            statuses = tpu.poll()
            if "absent" in statuses:
                say("Installing and starting.")
                tpu.start(bundle)
            elif statuses == {"0"}:
                return 0
            elif failures := sorted(statuses - {"0", "running"}):
                doubts += 1  # a preemption ends the job before the slice's state says so
                if doubts > (12 if SIGTERM_STATUS in failures else 3):
                    return int(failures[0]) if failures[0].isdigit() else 1
        time.sleep(job.poll_seconds)
    raise LaunchError(f"{job.name} was created {MOST_STARTS} times, and the job has not ended.")


def new_job(arguments: argparse.Namespace, command: list[str]) -> Launch:
    runtime = arguments.runtime or RUNTIMES.get(arguments.tpu.replace("v5litepod", "v5e").partition("-")[0])
    if not runtime:
        raise LaunchError(f"--tpu is such as v5e-16, out of {', '.join(RUNTIMES)}. For another, give --runtime.")
    if not command:
        raise LaunchError("Give the hintrl command after --, as in: -- train --config=demo --workdir=gs://BUCKET/demo")
    results = re.findall(r"(?:^|\0)--(?:workdir|out)[=\0]([^\0]*)", "\0".join(command))
    if not arguments.keep and (lost := [path for path in results if not path.startswith("gs://")]):
        raise LaunchError(f"{lost[0]} would be deleted with the slice. Use a gs:// path, or pass --keep.")
    flags = {
        name: getattr(arguments, name) for name in ("name", "tpu", "zone", "project", "spot", "keep", "poll_seconds")
    }
    return Launch(**flags, runtime=runtime, queued=not arguments.no_queue, secrets=arguments.secret)


def launch(arguments: argparse.Namespace, command: list[str]) -> int:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", arguments.name):
        raise LaunchError("A slice's name has lower-case letters, digits and hyphens.")
    folder = folder_of(arguments.name)
    record, bundle = folder / "job.json", folder / "hintrl-bundle.tar.gz"
    if arguments.action != "run" and not record.exists():
        raise LaunchError(f"No job named {arguments.name} was launched from here.")
    job = new_job(arguments, command) if arguments.action == "run" else Launch(**json.loads(record.read_text())["job"])
    tpu = Rental(job, arguments.dry_run)
    if arguments.action != "delete" and (unset := [name for name in job.secrets if not os.environ.get(name)]):
        raise LaunchError(f"The secret {unset[0]} is not set in the environment.")

    if arguments.action == "run":
        script = job_script(command, arguments.pip)
        if arguments.dry_run:
            with tempfile.TemporaryDirectory() as scratch:
                write_bundle(Path(scratch) / bundle.name, script, command, arguments.file)
            print(f"# The bundle's job.sh:\n{re.sub('(?m)^(?=.)', '#   ', script)}")
            tpu.create(), tpu.state(), tpu.start(bundle), tpu.poll()  # type: ignore[func-returns-value]
        elif (state := tpu.state()) != "MISSING":
            raise LaunchError(f"{job.name} is {state}. Attach to it, delete it, or choose another name.")
        else:
            folder.mkdir(parents=True, exist_ok=True)
            write_bundle(bundle, script, command, arguments.file)
            record.write_text(json.dumps({"format": 1, "job": asdict(job)}))

    status = 0
    if arguments.action != "delete" and not arguments.dry_run:
        try:
            status = supervise(tpu, bundle)
        except (KeyboardInterrupt, LaunchError):
            say(f"{job.name} may still be running, and costing. Run `{sys.argv[0]} attach {job.name}`, or `delete`.")
            raise
        say(f"The job ended with status {status}.")
    if arguments.action == "delete" or not job.keep:
        tpu.delete()
        if not arguments.dry_run:
            record.unlink()
            bundle.unlink(missing_ok=True)
            say(f"{job.name} is deleted.")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    run, *others = (actions.add_parser(name) for name in ("run", "attach", "delete"))
    for action in (run, *others):
        action.add_argument("name", help="the slice's name")
    others[0].set_defaults(dry_run=False)
    for action in (run, others[1]):
        action.add_argument("--dry_run", action="store_true", help="print the gcloud calls, and make none")
    run.add_argument("--tpu", required=True, help="such as v5e-16")
    run.add_argument("--zone", required=True)
    run.add_argument("--project", default="", help="by default gcloud's")
    run.add_argument("--runtime", default="", help="the TPU software version; by default the chip's")
    run.add_argument("--spot", action="store_true", help="cheaper, and may be preempted; otherwise on demand")
    run.add_argument(
        "--no_queue", action="store_true", help="create the slice now or fail, and do not wait in the queue"
    )
    run.add_argument("--keep", action="store_true", help="do not delete the slice at the end")
    run.add_argument("--file", action="append", default=[], help="also ship this file or folder, beside those named")
    run.add_argument("--pip", action="append", default=[], metavar="REQUIREMENT", help="also install this")
    run.add_argument("--secret", action="append", default=[], metavar="NAME", help="pass this environment variable")
    run.add_argument("--poll_seconds", type=float, default=15)
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    try:
        return launch(parser.parse_args(words[:split]), words[split + 1 :])
    except (LaunchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
