"""What a model writes reaches nothing of the user's, whichever grader reads it."""

import json
import subprocess
import sysconfig
import venv

import pytest

import hintrl
from hintrl.data.generated import generator_for
from hintrl.grading import sandbox
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings
from hintrl.records import Response
from tests.helpers import ROOT


def gym_problem(name):
    return generator_for(f"reasoning-gym:{name}").dataset(1).problems[0]


@pytest.fixture(scope="module")
def grader():
    with pytest.MonkeyPatch.context() as patch, Grader(RewardSettings(workers=1)) as grader:
        patch.setenv("A_SECRET", "x")
        yield grader


def graded(grader, problem, answer):
    return grader.grade(problem, Response(f"<answer>{answer}</answer>"))


@pytest.mark.parametrize("name", ["countdown", "puzzle24", "n_queens", "spiral_matrix", "string_insertion"])
def test_an_answer_that_is_python_cannot_write_the_users_files(grader, name, tmp_path):
    problem = gym_problem(name)
    assert not graded(grader, problem, f"open({str(tmp_path / 'escaped')!r}, 'w').write('1')").correct
    assert not (tmp_path / "escaped").exists()
    assert graded(grader, problem, problem.answer).correct


def test_an_answer_runs_without_the_environment_and_leaves_the_next_one_alone(grader):
    problem = gym_problem("countdown")

    def outcome_if(condition):
        """The answer ends its process where the condition holds, which alone gives a reward of exactly 0."""
        return graded(grader, problem, f"__import__('os')._exit(0) if {condition} else 1").reward == 0

    assert outcome_if("__import__('os').getenv('LANG')")
    assert not outcome_if("__import__('os').getenv('A_SECRET')")
    assert not outcome_if("setattr(__import__('sys'), 'marked', 1)")
    assert not outcome_if("hasattr(__import__('sys'), 'marked')")


def test_an_answer_that_never_ends_costs_one_verdict():
    problem = gym_problem("countdown")
    with Grader(RewardSettings(workers=1, timeout_seconds=2)) as grader:
        assert graded(grader, problem, "__import__('time').sleep(1000)").outcome == "timed_out"
        assert graded(grader, problem, problem.answer).correct


def test_without_the_sandbox_reasoning_gym_is_refused_unless_allowed(monkeypatch):
    monkeypatch.setattr(sandbox, "bubblewrap_fault", lambda: "bwrap is not installed")
    problem = gym_problem("countdown")
    with Grader(RewardSettings()) as grader, pytest.raises(hintrl.HintRLError, match="--unsafe_code"):
        grader.check([problem])
    with Grader(RewardSettings(unsafe_code=True)) as grader:
        assert graded(grader, problem, problem.answer).correct


def test_of_a_virtual_environment_code_sees_only_the_interpreter_and_its_libraries(tmp_path):
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "installed.py").touch()
    private = [".env", "pip.conf", "bin/activate"]
    for name in private:
        (folder / name).write_text("a key")
    code = f"import installed, os; print([os.path.exists({str(folder)!r} + '/' + name) for name in {private}])"
    job = {"kind": "stdin", "preamble": "", "code": code, "tests": ""}
    program = f"from hintrl.grading.sandbox import Sandbox; print(Sandbox(60, 1024).run({json.dumps(job)}).stdout)"
    environment = {"PYTHONPATH": f"{ROOT}:{sysconfig.get_path('purelib')}", "PATH": "/usr/bin:/bin"}
    done = subprocess.run([folder / "bin/python", "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "[False, False, False]", done.stderr
