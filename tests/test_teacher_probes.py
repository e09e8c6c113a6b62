"""The benchmark of a real teacher: its retries, its sums, and its page."""

import json

from benchmarks.teacher import run, summary
from benchmarks.teacher.summary import Result
from hintrl import Sample
from tests.helpers import play


def test_a_hint_that_leaks_gets_no_try_and_a_success_ends_the_tries():
    shown = []

    def method(problem, context):
        shown.extend((yield from run.retry(problem, context, ["leaks", "weak", "strong", "spare"])))
        return []

    played = play(method, ["it states the answer", "", "", "", [0, 0, 0, 0], [0, 1, 0, 0]], drops_leaks=True)
    tried = [request.prompt.hint for request in played.asked if isinstance(request, Sample)]
    assert (tried, shown) == (["weak", "strong"], ["weak", "strong", "spare"])


def test_the_control_gets_as_many_tries_as_the_method_was_allowed(tmp_path):
    def write(stage, texts=(), correct=(), **counts):
        groups = [[{"outcome": "correct"}] * right + [{"outcome": "wrong"}] * (4 - right) for right in correct]
        row = {"id": "1", "texts": list(texts), "groups": groups, "counts": counts}
        (tmp_path / f"{stage}.jsonl").write_text(json.dumps(row) + "\n")

    write("failures", "abcd")
    write("blank", correct=[0, 0, 1])
    write("hint_hints", **{"hints/checked": 3, "hints/leaked": 3})
    write("mentor_hints", ["safe"], **{"hints/checked": 1, "method/fallback": 1})
    write("mentor", ["safe"], [2], **{"hints/checked": 1})
    write("sage_hints", "abc")
    write("sage", "ab", [0, 3], **{"hints/checked": 3, "hints/leaked": 1})
    found = summary.collect(tmp_path)
    assert found == [
        Result("hint", "1", [], [0, 0, 1], allowed=0, checked=3, leaked=3, is_usable=False),
        Result("mentor", "1", [2], [0, 0, 1], allowed=1, checked=1, leaked=0, is_usable=False),
        Result("sage", "1", [0, 3], [0, 0, 1], allowed=2, checked=3, leaked=1, is_usable=True),
    ]
    assert [result.control for result in found] == [[], [0], [0, 0]]
    (tmp_path / "mentor.jsonl").unlink()
    assert [result.method for result in summary.collect(tmp_path)] == ["hint", "sage"]


def test_the_page_shows_the_published_probes_on_the_same_problems():
    results = summary.published()
    (problems,) = {frozenset(x.id for x in results if x.method == result.method) for result in results}
    assert {result.method for result in results} == set(summary.METHODS)
    assert len(problems) >= 40
    assert summary.table(results) in summary.PAGE.read_text()
