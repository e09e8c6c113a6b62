"""Which edits to a user's code count as edits."""

import importlib
import sys

import pytest

from hintrl.methods.hint import hint
from hintrl.support.code_digest import code_digest

MAIN = """\
import math

from its_helpers import scale

LIMIT = 3
TABLE = {}
TABLE["a"] = 1
UNUSED = 10


class Rule:
    def apply(self, x):
        return x + 100


def clipped(x):
    return min(x, LIMIT)


def reward(x, power=2):
    # A comment.
    return clipped(scale(x)) ** power + TABLE["a"] + Rule().apply(math.pi)


def other():
    return 55
"""
HELPERS = "def scale(x):\n    return 7 * x\n\n\ndef idle():\n    return 88\n"


@pytest.fixture
def digest_after(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)

    def digest_after(old="", new=""):
        for name, text in {"its_main": MAIN, "its_helpers": HELPERS}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return code_digest(importlib.import_module("its_main").reward)

    return digest_after


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 3", "LIMIT = 4"),
        ("min(", "max("),
        ("power=2", "power=3"),
        ("] = 1", "] = 2"),
        ("100", "101"),
        ("7 *", "8 *"),
    ],
)
def test_an_edit_to_anything_that_the_function_uses_counts(digest_after, old, new):
    assert digest_after() != digest_after(old, new)


@pytest.mark.parametrize(
    ("old", "new"), [("A comment", "Another"), ("= 10\n", "= 11\n\n\n"), ("55", "56"), ("88", "89")]
)
def test_comments_and_unused_code_do_not(digest_after, old, new):
    assert digest_after() == digest_after(old, new)


def test_a_closure_counts_and_a_preset_has_none():
    def times(factor):
        return lambda x: factor * x

    assert code_digest(times(2)) == code_digest(times(2)) != code_digest(times(3))
    assert code_digest(hint) == ""
