"""The launcher against a fake gcloud, and the notebook."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

from hintrl import cli
from hintrl.demo import cipher
from tests.helpers import SHORT_RUN, read_rows, wait_until, write_rows

pytestmark = pytest.mark.slow

LAUNCH = Path(__file__).parents[1] / "launch"
AWKWARD = '--config.prompt.system=it\'s a "test" of $HOME `id` \\boxed{}\nand a line'
COMMAND = [
    "train",
    "--config=mine.py:my_method:go",
    "--workdir=gs://b/run",
    "--config.data.train=data/a b.jsonl",
    AWKWARD,
    "--config.method.template=Use this:/tmp, or unrelated.txt",
]
# What the workers "install": it reports what it was given, and runs until the cloud says so.
FAKE_HINTRL = f"""#!{sys.executable}
import json, os, pathlib, sys, time
cloud = pathlib.Path(os.environ["FAKE_CLOUD"])
files = sorted(str(path) for path in pathlib.Path().rglob("*.*"))
with (cloud / "runs").open("a") as runs:
    print(json.dumps([sys.argv[1:], os.getenv("HF_TOKEN"), files, os.path.exists("../source/setup.py")]), file=runs)
print("training", *(os.getenv(f"HINTRL_{{x}}") for x in ("COORDINATOR", "PROCESSES", "PROCESS")), flush=True)
while not (cloud / "end").exists():
    time.sleep(0.05)
print("the last line")
sys.exit(int((cloud / "end").read_text() or 0))
"""


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    programs = {
        "gcloud": f'#!/bin/sh\nexec {sys.executable} -S {Path(__file__).with_name("fake_gcloud.py")} "$@"',
        "python3": f'#!/bin/sh\necho "$@" >> {tmp_path}/installs; install -Dt venv/bin {tmp_path}/bin/hintrl',
        "hintrl": FAKE_HINTRL,
        "scontrol": "#!/bin/sh\necho gpu-07; echo gpu-08",
        "srun": '#!/bin/bash\nshift; for n in 0 1; do SLURM_PROCID=$n "$@"; done',
    }
    for name, text in {**{f"bin/{name}": text for name, text in programs.items()}, "work/data/a b.jsonl": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    for name in ("mine.py", "my_method.py", "helper.py", "unrelated.txt"):
        (tmp_path / "work" / name).touch()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_CLOUD", str(tmp_path))
    monkeypatch.setenv("HINTRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "an agent with other keys"))
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret $x")
    yield tmp_path
    (tmp_path / "end").touch()


def launcher(*words):
    command = [sys.executable, LAUNCH / "tpu.py", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run(*flags, command=COMMAND, check=False):
    flags += () if check else ("--no_check",)
    return launcher(
        "run", "job", "--tpu=v5e-16", "--zone=z", "--poll_seconds=0.05", "--secret=HF_TOKEN", *flags, "--", *command
    )


def runs(cloud):
    return read_rows(cloud / "runs") if (cloud / "runs").exists() else []


def test_a_job_outlives_the_launcher_and_a_preemption(cloud):
    first = run("--spot", "--file=helper.py", "--pip=wandb>=0.2")
    wait_until(lambda: len(runs(cloud)) == 2, first)
    first.kill()
    second = launcher("attach", "job")
    (cloud / "slice/state").write_text("SUSPENDED")
    wait_until(lambda: len(runs(cloud)) == 4, second)
    (cloud / "end").touch()
    output = first.communicate()[0] + second.communicate()[0]
    assert second.returncode == 0
    assert output.count("the last line") == 2
    assert not (cloud / "slice").exists()

    shipped = ["data/a b.jsonl", "helper.py", "mine.py", "my_method.py"]
    assert runs(cloud) == [[COMMAND, "hf_s3cret $x", shipped, True]] * 4
    creations = [call for call in read_rows(cloud / "calls") if call[1] == "create"]
    assert len(creations) == 2
    assert {"--spot", "--accelerator-type=v5litepod-16"} < set(creations[0])
    assert "s3cret" not in output + (cloud / "calls").read_text()
    assert "venv/bin/python wandb>=0.2" in (cloud / "installs").read_text()
    assert "--constraint source/launch/constraints.txt ./source[tpu" in (cloud / "installs").read_text()


def test_a_job_that_fails_ends_the_slice_and_is_not_started_again(cloud):
    (cloud / "end").write_text("3")
    process = run("--no_queue")
    assert "status 3" in process.communicate()[0]
    assert process.returncode == 3
    assert len(runs(cloud)) == 2
    assert not (cloud / "slice").exists()


def test_a_kept_slice_stays_until_it_is_deleted(cloud):
    (cloud / "end").touch()
    process = run("--keep", command=["train", "--workdir", "runs/a"])
    assert "the last line" in (output := process.communicate()[0])
    assert process.returncode == 0
    assert (cloud / "slice").exists()
    assert "queued-resources delete job" in output
    assert "job (v5e-16, z) is ACTIVE; its workers: 0, 0." in launcher("status").communicate()[0]
    process = launcher("delete", "job")
    process.communicate()
    assert process.returncode == 0
    assert not (cloud / "slice").exists()


def test_a_job_that_release_1_launched_is_taken_up(cloud):
    with tarfile.open(Path(__file__).with_name("release_1") / "stored.tar.xz") as archive:
        archive.extractall(cloud, [entry for entry in archive if entry.name.startswith("./cache")], filter="data")
    (cloud / "end").touch()
    process = launcher("attach", "job")
    assert "job is deleted" in process.communicate()[0]
    assert process.returncode == 0
    assert [run[0] for run in runs(cloud)] == [["train", "--config=demo:hint", "--workdir=gs://b/run"]] * 2


def test_a_dry_run_and_a_mistake_make_no_call(cloud):
    printed = run("--dry_run").communicate()[0]
    assert all(
        f"tpus {call} " in printed for call in ("queued-resources create", "tpu-vm ssh", "queued-resources delete")
    )
    assert "deleted with the slice" in run(command=["train", "--workdir", "runs/a"]).communicate()[0]
    assert "UNSET is not set" in run("--secret=UNSET").communicate()[0]
    assert "s3cret" not in printed
    assert not (cloud / "calls").exists()


def test_no_secret_of_a_named_folder_is_in_the_bundle(cloud):
    account = json.dumps({"type": "service_account", "private_key": "s3cret"})
    for name in (".env.local", ".netrc", "prod.env", "tls.pem", "hf_token.txt", ".aws/config"):
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).write_text("s3cret")
    Path("data/project-1234.json").write_text(account)
    Path("data/notes.txt").symlink_to(".netrc")
    (cloud / "end").touch()
    process = run("--file=data", "--keep")
    assert "are not shipped: data/.aws, data/.env.local" in process.communicate()[0]
    assert runs(cloud)[0][2] == ["data/a b.jsonl", "mine.py", "my_method.py"]
    with tarfile.open(cloud / "cache/launches/job/hintrl-bundle.tar.gz") as bundle:
        assert not [entry.name for entry in bundle if b"s3cret" in bundle.extractfile(entry).read()]


@pytest.mark.parametrize(
    ("flags", "words", "message"),
    [
        ([], ['--config.teacher.extra_body={"api_key": "s3cret"}'], "Write ${NAME} in its place"),
        ([], ["--config.teacher.extra_body", '{"headers": {"x": "Bearer s3cret"}}'], "Write ${NAME} in its place"),
        ([], ["--config.method.api_key=my-s3cret-key"], "--config.method.api_key holds a key"),
        (["--pip=git+https://me:s3cret@host.invalid/x"], [], "--pip holds a key"),
        (["--file=.env"], [], "Cannot ship .env"),
        ([], ["--config.reward.function=judge.py:reward"], "judge.py: line 2 holds a key"),
    ],
)
def test_a_key_that_would_be_shipped_is_refused_before_anything_is_rented(cloud, flags, words, message):
    Path(".env").touch()
    Path("judge.py").write_text("import os\nAPI_KEY = 'my-s3cret-key'\n")
    process = run(*flags, command=[*COMMAND, *words])
    output = process.communicate()[0]
    assert (process.returncode, message in output, "s3cret" in output) == (1, True, False)
    assert not (cloud / "calls").exists()
    assert not (cloud / "cache").exists()


def test_a_body_that_names_its_key_reaches_the_job_as_it_is(cloud):
    (cloud / "end").touch()
    command = [*COMMAND, '--config.teacher.extra_body={"api_key": "${HF_TOKEN}"}']
    run(command=command).communicate()
    assert runs(cloud)[0][0] == command


def test_each_machine_of_a_slurm_job_gets_the_command_and_its_own_number(cloud):
    (cloud / "end").touch()
    job = {**os.environ, "SLURM_JOB_NODELIST": "gpu-[07-08]", "SLURM_JOB_NUM_NODES": "2"}
    done = subprocess.run([LAUNCH / "slurm.sh", *COMMAND], env=job, capture_output=True, text=True, check=True)
    assert [run[0] for run in runs(cloud)] == [COMMAND] * 2
    assert "training gpu-07:29400 2 0" in done.stdout
    assert "training gpu-07:29400 2 1" in done.stdout


@pytest.mark.skipif("HINTRL_CONSTRAINTS" in os.environ, reason="other versions were asked for")
def test_the_constraints_are_the_versions_that_are_tested():
    lines = [line for line in (LAUNCH / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pinned = dict(line.split("==") for line in lines)
    assert {name: metadata.version(name) for name in pinned} == pinned
    assert "--constraint /source/constraints.txt" in (LAUNCH / "Dockerfile").read_text()


@pytest.mark.long
def test_a_maintenance_event_kills_the_job_and_it_resumes_on_the_same_slice(cloud):
    process = run()
    wait_until(lambda: len(runs(cloud)) == 2, process)
    pids = sorted(cloud.glob("slice/*/hintrl-job/pid"))
    (cloud / "slice/repairing").touch()
    os.killpg(int(pids[0].read_text()), signal.SIGKILL)
    pids[0].write_text(str(os.getpid()))  # after the reboot, another program has its number
    calls = len(read_rows(cloud / "calls"))
    wait_until(lambda: (cloud / "calls").read_text().count("\n") > calls + 8, process)
    (cloud / "slice/repairing").unlink()
    wait_until(lambda: len(runs(cloud)) == 4, process)
    for pid in pids:  # the next gives notice
        os.killpg(int(pid.read_text()), signal.SIGTERM)
    wait_until(lambda: len(runs(cloud)) == 6, process)
    (cloud / "end").touch()
    assert "is REPAIRING" in process.communicate()[0]
    assert process.returncode == 0
    assert not (cloud / "slice").exists()
    assert [call[1] for call in read_rows(cloud / "calls")].count("create") == 1


@pytest.mark.long
def test_a_job_that_is_always_killed_at_its_start_is_given_up(cloud):
    (cloud / "end").write_text("137")
    process = run()
    assert "job is deleted" in process.communicate()[0]
    assert process.returncode == 137
    assert len(runs(cloud)) == 12


def test_a_request_that_failed_for_capacity_is_tried_again_and_any_other_is_deleted(cloud):
    (cloud / "failures").write_text("There is no more capacity in the zone\nThe network does not exist")
    process = run("--spot", "--network=n", "--internal_ips", "--service_account=a@b")
    assert "failed: The network does not exist" in process.communicate()[0]
    assert process.returncode == 1
    creations = [call for call in read_rows(cloud / "calls") if call[1] == "create"]
    assert len(creations) == 2
    assert {"--network=n", "--internal-ips", "--service-account=a@b"} < set(creations[0])
    assert not (cloud / "slice").exists()


def test_no_slice_is_left_in_silence(cloud):
    (cloud / "slow").touch()
    process = run("--reservation=ours")
    wait_until((cloud / "slice/state").exists, process)
    process.terminate()
    assert "tpus queued-resources delete job --quiet --force --zone=z" in process.communicate()[0]
    (cloud / "undeletable").touch()
    process = launcher("delete", "job")
    assert "is PROVISIONING, and cannot be deleted" in process.stdout.readline()
    (cloud / "slow").unlink()
    assert "To delete it:" in process.communicate()[0]
    assert process.returncode == 1
    (cloud / "undeletable").unlink()
    assert "job is deleted" in launcher("delete", "job").communicate()[0]
    assert not (cloud / "slice").exists()


def test_a_sweep_is_shared_among_slices(cloud):
    (cloud / "end").touch()
    process = run("--slices=2", command=["sweep", "--config=demo", "--out=gs://b/sweep"])
    assert process.communicate()[0].count("is deleted") == 2
    assert not list(cloud.glob("slice*"))
    assert sorted(words[-1] for words, *_ in runs(cloud)) == ["--share=1/2"] * 2 + ["--share=2/2"] * 2


@pytest.mark.parametrize(
    "words, message",
    [
        ("--config=qwen2_5_7b:hnit", "Did you mean hint?"),
        ("--config=qwen2_5_7b --config.stpes=500", "Did you mean steps?"),
        ("--config=qwen2_5_7b --config.data.train=missing.jsonl", "no data file missing.jsonl"),
        ("--config=qwen2_5_7b --config.data.train=rows.jsonl", "does not fit on v5e-1 "),
    ],
)
def test_a_faulty_job_fails_its_check(cloud, capsys, words, message):
    write_rows(Path("rows.jsonl"), cipher.train_rows())
    assert cli.main(["preflight", "v5e-1", "train", "--workdir=gs://b/run", *words.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_checked_job_shows_its_hours_and_installs_what_it_needs(cloud):
    write_rows(Path("code.jsonl"), [{"prompt": f"Task {n}", "test_list": ["pass"]} for n in range(4)])
    command = ["train", "--config=colab", "--workdir=gs://b/run", "--config.trackers.names=wandb"]
    printed = run("--dry_run", command=[*command, "--config.data.train=code.jsonl"], check=True).communicate()[0]
    assert all(text in printed for text in ("chip-hours", "report,wandb]", "-qq bubblewrap", "--secret WANDB_API_KEY"))
    process = run(command=[*command, "--config.stpes=1"], check=True)
    assert "nothing was rented" in process.communicate()[0]
    assert not (cloud / "calls").exists()


@pytest.mark.long
def test_the_notebook_runs_at_small_sizes(demo_model, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(LAUNCH / "colab.ipynb", 4)
    small = {**SHORT_RUN, "steps": 1, "data.eval_limit": 8, "rollout.problems_per_step": 4}
    real = {"model.path": str(demo_model), "data.train": str(write_rows(tmp_path / "rows.jsonl", cipher.train_rows()))}
    real |= {"prompt.max_tokens": 20, "rollout.max_new_tokens": 12, "prompt.instruction": "", "data.hold_out_cap": 4}
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nDEMO, REAL, QUESTION = {small!r}, {small | real!r}, 'ijfab'"
    nbclient.NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()
    assert "image/png" in json.dumps(notebook)
    assert "PASS" in json.dumps(notebook.cells[3].outputs)
    assert "After: i" in json.dumps(notebook.cells[-3].outputs)
    assert "method/accuracy" in read_rows(tmp_path / "runs/mine/metrics.jsonl")[1]
    assert len(read_rows(tmp_path / "runs/real/metrics.jsonl")) == 3
    assert (tmp_path / "model-2/config.json").exists()


def test_the_notebook_installs_with_the_constraints_and_keeps_the_numpy_that_is_loaded(monkeypatch):
    import numpy

    commands = []
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
    exec("".join(json.loads((LAUNCH / "colab.ipynb").read_text())["cells"][1]["source"]), {})
    ((*_, option, constraints, _, pinned),) = commands
    assert (option, pinned) == ("--constraint", f"numpy=={numpy.__version__}")
    assert (LAUNCH.parent / constraints.removeprefix("./hintrl-source/")).exists()
