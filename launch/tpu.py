#!/usr/bin/env python3
"""Runs a hintrl command on a Cloud TPU slice, through gcloud.

    launch/tpu.py run NAME --tpu v5e-16 --zone ZONE --spot --secret HF_TOKEN -- train --config=... --workdir=gs://...
    launch/tpu.py status [NAME]
    launch/tpu.py attach NAME
    launch/tpu.py delete NAME

`run` checks the job, creates the slice, installs, starts every worker and follows the log. After a preemption or a
maintenance event the job resumes, and at the end the slice is deleted. The job outlives this program; `attach` takes
up watching it.
"""

import argparse
import json
import os
import queue
import re
import signal
import sys
import tempfile
import threading
from dataclasses import asdict, replace
from pathlib import Path

from bundle import LaunchError, Needs, check_for_keys, check_job, job_script, users_files, write_bundle
from rental import PEEK, Launch, Rental, say
from supervisor import READY, Supervisor

RUNTIMES = {
    "v5e": "v2-alpha-tpuv5-lite",
    "v6e": "v2-alpha-tpuv6e",
    "v5p": "v2-alpha-tpuv5",
    "v4": "tpu-ubuntu2204-base",
}
BUNDLE = "hintrl-bundle.tar.gz"
# Flags that go to gcloud's `create`.
VALUED = {
    "reservation": "use this reservation; it needs gcloud's alpha commands",
    "network": "the VPC network",
    "subnetwork": "its subnetwork",
    "service_account": "the workers' account, which needs access to the bucket",
}
SWITCHES = {
    "reserved": "use reserved capacity",
    "internal_ips": "no external addresses; launch from inside the network",
}


def launches() -> Path:
    return Path(os.environ.get("HINTRL_CACHE") or "~/.cache/hintrl").expanduser() / "launches"


def stored_jobs(name: str) -> list[Launch]:
    """The job of that name, or the slices of a sweep of that name. With no name, all."""
    records = sorted(launches().glob("*/job.json"))
    exact = [record for record in records if record.parent.name == name]
    found = exact or [x for x in records if not name or re.fullmatch(rf"{name}-\d+of\d+", x.parent.name)]
    if name and not found:
        raise LaunchError(f"No job named {name} was launched from here.")
    return [Launch(**json.loads(record.read_text())["job"]) for record in found]


def new_job(arguments: argparse.Namespace, command: list[str]) -> Launch:
    runtime = arguments.runtime or RUNTIMES.get(arguments.tpu.replace("v5litepod", "v5e").partition("-")[0])
    if not runtime:
        raise LaunchError(f"--tpu is such as v5e-16, out of {', '.join(RUNTIMES)}. For another, give --runtime.")
    if not command:
        raise LaunchError("Give the hintrl command after --, as in: -- train --config=demo --workdir=gs://BUCKET/demo")
    results = re.findall(r"(?:^|\0)--(?:workdir|out)[=\0]([^\0]*)", "\0".join(command))
    if not arguments.keep and (lost := [path for path in results if not path.startswith("gs://")]):
        raise LaunchError(f"{lost[0]} would be deleted with the slice. Use a gs:// path, or pass --keep.")
    if arguments.slices != 1 and (command[0] not in ("sweep", "experiment") or arguments.slices < 1):
        raise LaunchError("--slices shares the runs of a sweep or an experiment, among at least one.")
    if arguments.no_check and arguments.price is not None:
        raise LaunchError("--price is for the estimate that --no_check skips.")
    if arguments.spot and (arguments.reserved or arguments.reservation):
        raise LaunchError("A slice is either spot or reserved.")
    passed = [f"--{name.replace('_', '-')}={value}" for name in VALUED if (value := getattr(arguments, name))]
    passed += [f"--{name.replace('_', '-')}" for name in SWITCHES if getattr(arguments, name)]
    flags = {
        name: getattr(arguments, name) for name in ("name", "tpu", "zone", "project", "spot", "keep", "poll_seconds")
    }
    return Launch(
        **flags, runtime=runtime, queued=not arguments.no_queue, secrets=arguments.secret, create_flags=passed
    )


def prepare(arguments: argparse.Namespace, command: list[str]) -> list[Launch]:
    """Checks everything, and stores each slice's job. Nothing is rented yet."""
    check_secrets(job := new_job(arguments, command))
    check_for_keys([*command, *(f"--pip={requirement}" for requirement in arguments.pip)])
    needs = Needs() if arguments.no_check else check_job(job.tpu, arguments.price, command)
    files, left = users_files([*command, *needs.settings], arguments.file)
    if left:
        say(f"These are hidden or may be secret, and are not shipped: {', '.join(map(str, left))}")
    for name in set(needs.secrets) - set(job.secrets):
        say(f"warning: the job will want ${name}. Pass it with --secret {name}.")
    if (count := arguments.slices) > needs.runs > 0:
        raise LaunchError(f"The job has {needs.runs} run(s) or arm(s) to share, too few for {count} slices.")
    shares = [(replace(job, name=f"{job.name}-{n}of{count}"), [f"--share={n}/{count}"]) for n in range(1, count + 1)]
    shares = shares if count > 1 else [(job, [])]
    for one, _ in shares:
        if not arguments.dry_run and (state := Rental(one).state()) != "MISSING":
            raise LaunchError(f"{one.name} is {state}. Attach to it, delete it, or choose another name.")
    for one, share in shares:
        script = job_script([*command, *share], arguments.pip, needs)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch) if arguments.dry_run else launches() / one.name).mkdir(parents=True, exist_ok=True)
            write_bundle(folder / BUNDLE, script, files)
            (folder / "job.json").write_text(json.dumps({"format": 1, "job": asdict(one)}))
        if arguments.dry_run:
            print(f"# The bundle's job.sh:\n{re.sub('(?m)^(?=.)', '#   ', script)}")
            tpu = Rental(one, dry_run=True)
            tpu.create(), tpu.state(), tpu.start(Path(BUNDLE)), tpu.poll()  # type: ignore[func-returns-value]
            print(*[tpu.delete_command] * (not one.keep))
    return [] if arguments.dry_run else [one for one, _ in shares]


def check_secrets(job: Launch) -> None:
    if unset := [name for name in job.secrets if not os.environ.get(name)]:
        raise LaunchError(f"The secret {unset[0]} is not set in the environment.")


def see_through(job: Launch) -> int:
    try:
        status = Supervisor(Rental(job), launches() / job.name / BUNDLE).run()
        say(f"The job on {job.name} ended with status {status}.")
    except LaunchError as error:
        say(f"error: {error}")
        status = 1
    return status if job.keep else delete(job) or status


def delete(job: Launch) -> int:
    Rental(job).delete()
    for name in ("job.json", BUNDLE):
        (launches() / job.name / name).unlink(missing_ok=True)
    say(f"{job.name} is deleted.")
    return 0


def show(job: Launch) -> None:
    state = (tpu := Rental(job)).state()
    workers = f"; its workers: {', '.join(tpu.poll(PEEK)) or 'unreachable'}" if state in READY else ""
    print(f"{job.name} ({job.tpu}, {job.zone}) is {state}{workers}.")


def for_each(jobs: list[Launch], action: str) -> int:
    """However this ends, it names each slice that may be left."""
    statuses: queue.SimpleQueue[int] = queue.SimpleQueue()

    def work(job: Launch) -> None:
        try:
            statuses.put(delete(job) if action == "delete" else see_through(job))
        except Exception as error:
            say(f"error: {error}")
            statuses.put(1)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        for job in jobs:
            threading.Thread(target=work, args=(job,), daemon=True).start()
        return max([statuses.get() for _ in jobs], default=0)
    finally:
        for job in (job for job in jobs if (launches() / job.name / "job.json").exists()):
            say(f"{job.name} may still be up, and costing. To watch it: {sys.argv[0]} attach {job.name}")
            say(f"To delete it: {sys.argv[0]} delete {job.name}, or {Rental(job).delete_command}")


def launch(arguments: argparse.Namespace, command: list[str]) -> int:
    if (arguments.name or arguments.action != "status") and not re.fullmatch(r"[a-z][a-z0-9-]*", arguments.name):
        raise LaunchError("A slice's name has lower-case letters, digits and hyphens.")
    if arguments.action == "run":
        return for_each(prepare(arguments, command), "run")
    jobs = stored_jobs(arguments.name)
    for job in jobs:
        if arguments.action == "attach":
            check_secrets(job)
        elif arguments.action == "status":
            show(job)
        elif arguments.dry_run:
            print(Rental(job).delete_command)
    if not jobs:
        print("No job that was launched from here is left.")
    return 0 if arguments.action == "status" or arguments.dry_run else for_each(jobs, arguments.action)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    run, attach, deleting, status = (actions.add_parser(name) for name in ("run", "attach", "delete", "status"))
    for action in (run, attach, deleting):
        action.add_argument("name", help="the slice's name")
    status.add_argument("name", nargs="?", default="", help="by default, all that were launched from here")
    attach.set_defaults(dry_run=False)
    for action in (run, deleting):
        action.add_argument("--dry_run", action="store_true", help="check, print the gcloud calls, and make none")
    run.add_argument("--tpu", required=True, help="such as v5e-16")
    run.add_argument("--zone", required=True)
    run.add_argument("--project", default="", help="by default gcloud's")
    run.add_argument("--runtime", default="", help="the TPU software version; by default the chip's")
    run.add_argument("--spot", action="store_true", help="cheaper, and may be preempted; otherwise on demand")
    run.add_argument("--no_queue", action="store_true", help="create the slice at once, and do not wait in the queue")
    run.add_argument("--keep", action="store_true", help="do not delete the slice at the end")
    run.add_argument("--no_check", action="store_true", help="do not load the config, read the data or plan the job")
    run.add_argument("--slices", type=int, default=1, metavar="N", help="share the job's runs among this many")
    run.add_argument("--price", type=float, help="of one chip-hour, to estimate the job's cost")
    run.add_argument("--file", action="append", default=[], help="also ship this file or folder, beside those named")
    run.add_argument("--pip", action="append", default=[], metavar="REQUIREMENT", help="also install this")
    run.add_argument("--secret", action="append", default=[], metavar="NAME", help="pass this environment variable")
    for name, meaning in VALUED.items():
        run.add_argument(f"--{name}", default="", help=meaning)
    for name, meaning in SWITCHES.items():
        run.add_argument(f"--{name}", action="store_true", help=meaning)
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
