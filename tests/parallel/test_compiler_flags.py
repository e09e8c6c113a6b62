"""The compilers' flags, with a real child process in which a stand-in for libtpu aborts on one of them."""

import os

import pytest

from hintrl.parallel import compiler_flags
from hintrl.parallel.compiler_flags import COMPILERS

TPU = COMPILERS["tpu"]


@pytest.fixture
def flags_after(monkeypatch, tmp_path):
    (tmp_path / "libtpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS")

    def run(own, unknown):
        monkeypatch.setenv(TPU.variable, own)
        trial = f"import os\nif {unknown!r} in os.environ[{TPU.variable!r}]: os._exit(134)"
        monkeypatch.setattr(compiler_flags, "COMPILERS", {"tpu": TPU._replace(trial=trial)})
        compiler_flags.set_compiler_flags.__wrapped__()
        return os.environ[TPU.variable].split()

    return run


def test_only_accepted_flags_are_set_and_the_users_own_win(flags_after, said):
    turned_off, unknown = TPU.flags[2], TPU.flags[5]
    own = f"{turned_off.replace('true', 'false')} --mine=3"
    expected = [flag for flag in TPU.flags if flag not in (turned_off, unknown)]
    assert flags_after(own, unknown) == [*expected, *own.split()]
    assert f"are not set: {unknown}" in said.text


def test_a_trial_that_never_works_sets_nothing(flags_after):
    assert flags_after("--mine=3", unknown="") == ["--mine=3"]


def test_a_run_that_is_kept_off_the_tpu_tries_nothing(flags_after, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert flags_after("", unknown="none") == []


def test_xla_itself_takes_every_flag_for_gpus(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    assert compiler_flags.flags_for(COMPILERS["gpu"]).split() == list(COMPILERS["gpu"].flags)
