import time

from hintrl.support import logs
from hintrl.support.logs import activity


def wait_for(text, said):
    for _ in range(600):
        if text in said.text:
            return
        time.sleep(0.1)
    raise AssertionError(f"{text!r} was never said")


def test_long_work_names_its_innermost_activity_and_then_the_one_around_it(monkeypatch, said):
    monkeypatch.setattr(logs, "MOST_SILENT_SECONDS", 0)
    monkeypatch.setattr(logs, "_is_on_screen", lambda: False)
    with activity("Training"):
        with activity("Loading 100% of the weights"):
            wait_for("Loading 100% of the weights (", said)
        said.clear()
        wait_for("Training (", said)


def test_quick_work_says_nothing_unless_it_is_announced(monkeypatch, said):
    monkeypatch.setattr(logs, "MOST_SILENT_SECONDS", 1e9)
    with activity("Reading"), activity("Compiling program 1 of 2", announce=True):
        pass
    assert said.messages == ["Compiling program 1 of 2."]
