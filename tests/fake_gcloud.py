"""Stands in for `gcloud compute tpus`. A slice is a folder with two workers' homes, where ssh commands really run."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# From gcloud's reference pages.
FLAGS = {
    ("queued-resources", "create"): {"node-id", "accelerator-type", "runtime-version", "spot"},
    ("queued-resources", "describe"): {"format"},
    ("queued-resources", "delete"): {"force", "quiet"},
    ("tpu-vm", "create"): {"accelerator-type", "version", "spot"},
    ("tpu-vm", "describe"): {"format"},
    ("tpu-vm", "delete"): {"quiet"},
    ("tpu-vm", "scp"): {"worker"},
    ("tpu-vm", "ssh"): {"worker", "command"},
}
cloud = Path(os.environ["FAKE_CLOUD"])
state, homes = cloud / "slice/state", [cloud / f"slice/worker{n}" for n in range(2)]
group, verb, *rest = sys.argv[3:]
flags = dict((word[2:].split("=", 1) + [""])[:2] for word in rest if word.startswith("--"))
assert set(flags) <= FLAGS[group, verb] | {"zone", "project"} and "zone" in flags
with (cloud / "calls").open("a") as calls:
    calls.write(json.dumps(sys.argv[3:]) + "\n")

if verb == "create":
    for home in homes:
        home.mkdir(parents=True)
    state.write_text("PROVISIONING")
elif not state.exists():
    sys.exit("ERROR: NOT_FOUND")
elif verb == "describe":
    print(current := state.read_text())
    if current == "PROVISIONING":
        state.write_text("ACTIVE" if group == "queued-resources" else "READY")
elif verb == "delete":
    for pid in cloud.glob("slice/*/hintrl-job/pid"):
        if not pid.with_name("status").exists():
            with suppress(ProcessLookupError):
                os.killpg(int(pid.read_text()), signal.SIGKILL)
    shutil.rmtree(cloud / "slice")
else:
    for home in homes:
        if verb == "ssh":
            environment = {name: os.environ[name] for name in ("PATH", "FAKE_CLOUD")}
            subprocess.run(["bash", "-c", flags["command"]], cwd=home, env=environment, check=True)
        else:
            for file in [word for word in rest if not word.startswith("--")][:-1]:
                shutil.copy(file, home)
