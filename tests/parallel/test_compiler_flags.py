"""The compiler's flags, with a real child process in which a stand-in for libtpu aborts on one of them."""

import os

import pytest

from hintrl.parallel import tpu_flags
from hintrl.parallel.tpu_flags import FLAGS, VARIABLE


@pytest.fixture
def flags_after(monkeypatch, tmp_path):
    (tmp_path / "libtpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS")

    def run(own, unknown):
        monkeypatch.setenv(VARIABLE, own)
        monkeypatch.setattr(tpu_flags, "TRIAL", f"import os\nif {unknown!r} in os.environ[{VARIABLE!r}]: os._exit(134)")
        tpu_flags.set_compiler_flags.__wrapped__()
        return os.environ[VARIABLE].split()

    return run


def test_only_accepted_flags_are_set_and_the_users_own_win(flags_after, said):
    own = f"{FLAGS[2]}=false --mine=3"
    expected = [f"{flag}=true" for flag in FLAGS if flag not in (FLAGS[2], FLAGS[5])]
    assert flags_after(own, unknown=FLAGS[5]) == [*expected, *own.split()]
    assert f"are not set: {FLAGS[5]}=true" in said.text


def test_a_trial_that_never_works_sets_nothing(flags_after):
    assert flags_after("--mine=3", unknown="") == ["--mine=3"]


def test_a_run_that_is_kept_off_the_tpu_tries_nothing(flags_after, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert flags_after("", unknown="none") == []
