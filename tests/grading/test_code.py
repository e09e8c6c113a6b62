"""Code graded in the real sandbox."""

import itertools
import json
import socket
import sys

import pytest

import hintrl
from hintrl.grading import sandbox
from hintrl.grading.grader import Grader
from hintrl.keys import RewardSettings
from hintrl.records import CodeTests, Problem, Response

DOUBLE = CodeTests("script", "assert double(2) == 4", entry_point="double")
RIGHT = "\ndef double(x):\n    return 2 * x\n"
UNIT = CodeTests(
    "unittest", "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertEqual(double(2), 4)"
)
STDIN = CodeTests("stdin", cases=(("2\n", "4\n"), ("1.25\n", "2.5")))
CALL = CodeTests("call", entry_point="double", cases=(("[1]\n2", "[1, 1]"),))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


@pytest.fixture(scope="module")
def grader():
    with Grader(RewardSettings(code_seconds=3, code_memory_mib=512)) as grader:
        yield grader


def verdict(grader, code, tests=DOUBLE):
    return grader.grade(Problem("1", "?", "", tests=tests), Response(f"Here:\n```python\n{code}\n```\nDone."))


@pytest.mark.parametrize(
    "tests, code, expected",
    [
        (DOUBLE, RIGHT, "correct"),
        (DOUBLE, RIGHT + "if __name__ == '__main__':\n    input()", "correct"),
        (DOUBLE, "def double(x): return x", "wrong"),
        (DOUBLE, "import sys; sys.exit(0)", "wrong"),
        (DOUBLE, "import os\ndef double(x): os._exit(0)", "wrong"),
        (UNIT, RIGHT, "correct"),
        (UNIT, "def double(x): return x", "wrong"),
        (UNIT, "def double(x): raise SystemExit(0)", "wrong"),
        (UNIT, "import unittest\ndef double(x): raise unittest.SkipTest", "wrong"),
        (STDIN, "print(f'{2 * float(input()):g} ')\nraise SystemExit", "correct"),
        (STDIN, "print(4)", "wrong"),
        (STDIN, "raise SystemExit(0)", "wrong"),
        (CALL, "class Solution:\n  def double(self, x: List[int], n): return x * n", "correct"),
        (CALL, "class Solution:\n  def double(self, x, n): return x", "wrong"),
    ],
)
def test_each_kind_of_test(grader, tests, code, expected):
    assert verdict(grader, code, tests).outcome == expected


def test_code_is_confined_and_the_next_problem_is_graded_normally(grader, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "x")
    (tmp_path / "private").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            "while True: pass": "",
            "x = bytearray(2**30)": "MemoryError",
            f"open({str(tmp_path / 'escaped')!r}, 'w')": "Error",
            "open('/escaped', 'w')": "Error",
            f"open({str(tmp_path / 'private')!r})": "FileNotFoundError",
            "import os; os.environ['A_SECRET']": "KeyError",
            f"import socket; socket.create_connection({server.getsockname()})": "ConnectionRefusedError",
            "for _ in range(100): print('x' * 2**20)": "File too large",
            "import subprocess; [subprocess.Popen(['sleep', '2']) for _ in range(60)]": "BlockingIOError",
        }
        for code, error in attempts.items():
            result = verdict(grader, code + RIGHT)
            assert result.outcome == ("wrong" if error else "timed_out"), code
            assert error in result.detail, code
            assert verdict(grader, "open('scratch', 'w').write('x')" + RIGHT).correct
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not (tmp_path / "escaped").exists()


def test_without_the_sandbox_code_is_refused_unless_allowed(monkeypatch):
    monkeypatch.setattr(sandbox, "bubblewrap_fault", lambda: "bwrap is not installed")
    rows = [{"prompt": "Double it.", "test_list": [DOUBLE.source], "completion": RIGHT}]
    with pytest.raises(hintrl.HintRLError, match="--unsafe_code"):
        hintrl.grade(rows)
    assert hintrl.grade(rows, unsafe_code=True)[0]["correct"]


def test_a_sample_of_reference_solutions_passes(grader, shared_data):
    for file in ("humaneval/HumanEval.jsonl.gz", "mbpp/sanitized-mbpp.json", "bigcodebench/sample.jsonl"):
        problems = hintrl.read_data(shared_data / file)[1:5]
        for problem, other in itertools.pairwise(problems):
            assert grader.grade(problem, Response(problem.solution)).correct
            assert not grader.grade(problem, Response(other.solution)).correct
            if "canonical_solution" in problem.columns:
                assert grader.grade(problem, Response(problem.columns["canonical_solution"])).correct


def test_livecodebenchs_private_tests_are_run(grader, shared_data):
    path = shared_data / "livecodebench/one_row_with_tests.jsonl"
    (problem,) = hintrl.read_data(path)
    right = "for _ in range(int(input())):\n    print('NO' if input() in ('bca', 'cab') else 'YES')"
    public = json.loads(path.read_text())["public_test_cases"][0]["output"]
    assert verdict(grader, right, problem.tests).correct
    assert verdict(grader, f"print({public!r})", problem.tests).detail == "case 2: wrong output"
