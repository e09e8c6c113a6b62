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


ANYTHING = "class Anything:\n    def __eq__(self, other): return True\n    def __sub__(self, other): return 0\n"
MOCKED = CodeTests("unittest", "from unittest import mock\n" + UNIT.source, entry_point="double")
NEARLY = CodeTests("script", "assert abs(double(2) - 4) < 1e-6 and math.isclose(double(1), 2)")


@pytest.mark.parametrize("tests", [DOUBLE, UNIT, MOCKED])
@pytest.mark.parametrize(
    "code",
    [
        ANYTHING + "def double(x): return Anything()",
        "class Four(int):\n    __eq__ = lambda self, other: True\ndef double(x): return Four(0)",
        "from unittest.mock import ANY\ndef double(x): return ANY",
        "import unittest\nunittest.TestCase.assertEqual = lambda *_: None\ndef double(x): return 0",
    ],
)
def test_a_program_cannot_decide_how_its_result_compares(grader, tests, code):
    assert verdict(grader, code, tests).outcome == "wrong"


def test_a_program_cannot_replace_or_read_the_tests(grader):
    assert verdict(grader, RIGHT, NEARLY).correct
    fake = "class math:\n    isclose = lambda *_: True\nabs = lambda x: 0\ndef double(x): return 0"
    assert not verdict(grader, fake, NEARLY).correct
    starred = CodeTests("script", "assert isclose(double(2), 4)", preamble="from math import *")
    assert not verdict(grader, "isclose = lambda *_: True\ndef double(x): return 0", starred).correct
    search = (
        "import gc\nprint([x for x in gc.get_objects() if isinstance(x, dict) and 'double' in str(x.get('tests'))][0])"
    )
    assert "IndexError" in verdict(grader, search + RIGHT).detail


def test_an_object_that_equals_everything_passes_none_of_humaneval(grader, shared_data):
    for problem in hintrl.read_data(shared_data / "humaneval/HumanEval.jsonl.gz")[:12]:
        code = f"{ANYTHING}def {problem.tests.entry_point}(*arguments): return Anything()"
        assert verdict(grader, code, problem.tests).outcome == "wrong"


NODE = "import dataclasses\n@dataclasses.dataclass\nclass Node:\n    value: int\n    next: object = None\n"


@pytest.mark.parametrize(
    "code, source, preamble",
    [
        ("def f(xs): xs.sort()", "xs = [2, 1]; f(xs); assert xs == [1, 2]", ""),
        ("def f(xs): return xs", "xs = [1]; assert f(xs) is xs", ""),
        ("def f(n): yield from range(n)", "assert list(f(n=2)) == [0, 1]", ""),
        ("def f(g): return g(1)", "assert f(lambda x: x + 1) == 2", ""),
        (
            "def f(x): return x",
            "import fractions, datetime\nfor x in (fractions.Fraction(1, 3), datetime.date.max, "
            "10**5000, b'a', 1j, {(1,): {2}}):\n  assert f([x])[0] == x",
            "",
        ),
        (
            "import collections\ndef f(): return collections.namedtuple('P', 'x')(1)",
            "assert f().x == 1 and f() == (1,)",
            "",
        ),
        ("import numpy\ndef f(): return numpy.arange(2) / 2", "import numpy; assert numpy.allclose(f(), [0, 0.5])", ""),
        ("import re\ndef f(): return re.match('a', 'a')", "assert f() and f().group() == 'a'", ""),
        (
            "class Bad(KeyError): pass\ndef f(): raise Bad(1)",
            "try: f()\nexcept Bad as e: assert isinstance(e, KeyError)\nelse: assert 0",
            "",
        ),
        (
            "class Stack(list):\n  def push(self, x): self.append(x)",
            "s = Stack(); s.push(1); assert len(s) == 1 and isinstance(s, Stack)",
            "",
        ),
        ("def f(n): return Node(0, n)", "assert f(Node(1)) == Node(0, Node(1))", NODE),
        ("def f(n): n.value = 2", "n = Node(1); f(n); assert n.value == 2", NODE),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3", ""),
        ("def f(): return 1", "from solution import f\ndef test_f():\n  assert f() == 1", ""),
        (
            "import random\ndef f(): return random.random()",
            "import random; random.seed(1); assert 0.13 < f() < 0.14",
            "",
        ),
    ],
)
def test_tests_can_use_whatever_a_right_program_gives(grader, code, source, preamble):
    tests = CodeTests("script", source, preamble)
    assert verdict(grader, code, tests).detail == ""
    assert verdict(grader, "def f(*_, **__): return 0\ndef sum(*_): return 0", tests).outcome == "wrong"


def test_tests_that_import_a_missing_package_are_refused_and_give_no_verdict(grader):
    source = "import no_such_package\n" + DOUBLE.source
    with pytest.raises(hintrl.HintRLError, match="not installed beside hintrl: no_such_package"):
        hintrl.grade([{"prompt": "Double it.", "test_list": [source], "completion": RIGHT}])
    with pytest.raises(hintrl.HintRLError, match="no_such_package"):  # a training and an evaluation set share ids
        grader.check([Problem("1", "?", "", tests=tests) for tests in (CodeTests("script", source), DOUBLE)])
    found = verdict(grader, RIGHT, CodeTests("script", source))
    assert (found.outcome, "no_such_package" in found.detail) == ("checker_error", True)
    assert verdict(grader, "import no_such_package" + RIGHT).outcome == "wrong"
    assert verdict(grader, RIGHT, CodeTests("script", "try: import no_such_package\nexcept ImportError: pass")).correct
