"""Stands in for `gcloud compute tpus`. A slice is a folder with two workers' homes, where ssh commands really run.

A test scripts it with files in the cloud's folder: `failures`, a line for each request that fails, and `undeletable`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# From gcloud's reference pages.
SHARED = {"accelerator-type", "spot", "reserved", "network", "subnetwork", "internal-ips", "service-account"}
FLAGS = {
    ("queued-resources", "create"): {"node-id", "runtime-version", *SHARED},
    ("queued-resources", "describe"): {"format"},
    ("queued-resources", "delete"): {"force", "quiet"},
    ("tpu-vm", "create"): {"version", *SHARED},
    ("tpu-vm", "describe"): {"format"},
    ("tpu-vm", "delete"): {"quiet"},
    ("tpu-vm", "scp"): {"worker", "internal-ip"},
    ("tpu-vm", "ssh"): {"worker", "command", "internal-ip"},
}
cloud, alpha = Path(os.environ["FAKE_CLOUD"]), sys.argv[1] == "alpha"
group, verb, *rest = sys.argv[3 + alpha :]
flags = dict((word[2:].split("=", 1) + [""])[:2] for word in rest if word.startswith("--"))
*files, name = [word.rstrip(":") for word in rest if not word.startswith("--")]
assert set(flags) <= FLAGS[group, verb] | {"zone", "project", *["reservation"] * alpha} and "zone" in flags
folder, failures = cloud / name.replace("job", "slice"), cloud / "failures"
state, repairing, homes = folder / "state", folder / "repairing", [folder / f"worker{n}" for n in range(2)]
with (cloud / "calls").open("a") as calls:
    calls.write(json.dumps([group, verb, *rest]) + "\n")

if verb == "create":
    for home in homes:
        home.mkdir(parents=True)
    state.write_text("PROVISIONING" if group == "queued-resources" else "CREATING")
    if failures.exists() and (causes := failures.read_text().splitlines()):
        failures.write_text("\n".join(causes[1:]))
        (folder / "cause").write_text(causes[0])
        state.write_text("FAILED")
elif not state.exists():
    sys.exit("ERROR: NOT_FOUND")
elif verb == "describe" and "failedData" in flags["format"]:
    print((folder / "cause").read_text())
elif verb == "describe":
    current = state.read_text()
    print(
        current
        if group == "queued-resources" or current != "ACTIVE"
        else "REPAIRING"
        if repairing.exists()
        else "READY"
    )
    if current in ("PROVISIONING", "CREATING") and not (cloud / "slow").exists():
        state.write_text("ACTIVE" if current == "PROVISIONING" else "READY")
elif verb == "delete":
    if state.read_text() in ("PROVISIONING", "CREATING") or (cloud / "undeletable").exists():
        sys.exit("ERROR: FAILED_PRECONDITION")
    for pid in folder.glob("*/hintrl-job/pid"):
        with suppress(OSError):
            if b"job.sh" in Path(f"/proc/{int(pid.read_text())}/cmdline").read_bytes():
                os.killpg(int(pid.read_text()), signal.SIGKILL)
    shutil.rmtree(folder)
elif repairing.exists():
    sys.exit("ssh: connect to host: Connection timed out")
elif verb == "scp" and "SSH_AUTH_SOCK" in os.environ:
    sys.exit("ERROR: The SSH key is not present in the SSH agent. Please run ssh-add.")
else:
    for home in homes:
        if verb == "ssh":
            environment = {name: os.environ[name] for name in ("PATH", "FAKE_CLOUD")}
            subprocess.run(["bash", "-c", flags["command"]], cwd=home, env=environment, check=True)
        for file in files:
            shutil.copy(file, home)
