"""Teachers, against a server that each test starts, and `hintrl hints`."""

import json
import threading
from contextlib import closing

import pytest

import hintrl
from hintrl import HintRLError, cli
from hintrl.keys import TeacherSettings
from hintrl.rollouts.hint_service import local_model_config, teacher_of
from hintrl.teaching.function import FunctionTeacher
from hintrl.teaching.server import ServerTeacher
from hintrl.teaching.teacher import Query
from tests.helpers import read_rows, write_rows
from tests.models import save_reference_model
from tests.servers import completion, serve

QUERY = Query("Help?", 0.0, 16, 0)


@pytest.fixture
def server():
    with serve() as server:
        yield server


def call(server, *script, **settings):
    server.script += script
    with closing(ServerTeacher(TeacherSettings(server.url, "m", **{"retries": 2, **settings}))) as teacher:
        return teacher.submit(QUERY).result().cleaned()


@pytest.mark.parametrize("fault", [(429, "{}", {"Retry-After": "0.05"}), (500, "{}"), "drop"], ids=str)
def test_retries_are_bounded(server, fault):
    reply = call(server, fault)
    assert (reply.text, reply.retries, reply.reply_tokens) == ("A hint.", 1, 3)
    failed = call(server, fault, fault, retries=1)
    assert failed.unreachable
    assert failed.retries == 1
    assert len(server.requests) == 4


@pytest.mark.parametrize("fault", ["hang", "trickle"])
def test_the_deadline_covers_the_whole_call(server, fault):
    assert "deadline" in call(server, fault, deadline_seconds=1.2).failure


@pytest.mark.parametrize(
    "reply",
    [
        completion(None),
        (200, '{"choices": []}'),
        (200, "<html>Sign in</html>"),
        (200, '{"choices": [{"mess'),
        completion("Half a hi", "length"),
        completion("<think>and on"),
    ],
)
def test_a_bad_reply_is_a_failure(server, reply):
    assert call(server, reply).failure


def test_thinking_is_removed(server):
    assert call(server, completion("<think>It is 4.</think>\n\nCount.")).text == "Count."


def test_calls_run_together_under_the_cap():
    meeting, inside, most = threading.Barrier(3, timeout=20), [], []

    def answer(message):
        inside.append(message)
        meeting.wait()
        most.append(len(inside))
        meeting.wait()
        inside.pop()
        return completion("ok")

    with serve(answer) as server, closing(ServerTeacher(TeacherSettings(server.url, "m", concurrency=3))) as teacher:
        replies = [teacher.submit(QUERY) for _ in range(9)]
        assert [reply.result().text for reply in replies] == ["ok"] * 9
        assert max(most) == 3


def moody(message):
    return {"raise": lambda: 1 / 0, "hang": lambda: threading.Event().wait(5), "none": lambda: None}[message]()


def test_a_functions_faults_are_failures():
    with closing(
        FunctionTeacher(TeacherSettings(model="tests.teaching.test_teachers:moody", deadline_seconds=0.5))
    ) as teacher:
        failures = [teacher.submit(Query(mood, 0, 1, 0)).result().failure for mood in ("raise", "hang", "none")]
    assert "ZeroDivisionError" in failures[0]
    assert "deadline" in failures[1]
    assert "not text" in failures[2]


ROWS = [{"Problem": f"What is {n} times 7?", "target": 7 * n, "extra": {"kept": [n]}} for n in (2, 3, 4)]


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [*ROWS, {"Problem": "No answer?", "target": ""}])


def test_a_wrong_key_or_address_is_refused_at_the_start_and_the_key_is_never_shown(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    with serve(lambda _: (401, '{"error": "sk-very-secret is wrong"}')) as server:
        with pytest.raises(HintRLError, match="401") as refusal:
            hintrl.write_hints(
                rows, tmp_path / "out.jsonl", server.url, overrides={"teacher.api_key_env": "OPENAI_API_KEY"}
            )
        assert "secret" not in str(refusal.value)
        assert server.requests[0]["key"] == "Bearer sk-very-secret"
    with pytest.raises(HintRLError, match="Connection"):
        hintrl.write_hints(rows, tmp_path / "out.jsonl", server.url, "m", overrides={"teacher.retries": 0})
    with pytest.raises(HintRLError, match="no password") as refusal:
        hintrl.write_hints(rows, tmp_path / "out.jsonl", server.url + "?key=secret")
    assert "secret" not in str(refusal.value)


def test_another_host_gets_nothing_of_openais_and_a_401_says_so(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "very-secret")
    failure = call(server, (401, "{}")).failure
    assert "$OPENAI_API_KEY goes only to OpenAI's own host" in failure
    assert "--config.teacher.api_key_env=NAME" in failure
    assert "very-secret" not in server.requests[0]["headers"]


def test_a_body_takes_its_key_from_the_environment_and_never_shows_it(server, monkeypatch):
    monkeypatch.setenv("MINE", "a long phrase")
    reply = call(
        server, (400, '{"error": {"message": "a long phrase is wrong"}}'), extra_body='{"user_key": "${MINE}"}'
    )
    assert server.requests[0]["user_key"] == "a long phrase"
    assert "[key] is wrong" in reply.failure
    with pytest.raises(HintRLError, match="needs the environment variable UNSET"):
        call(server, extra_body='{"user_key": "${UNSET}"}')


def test_hints_are_checked_and_repaired_and_every_row_and_column_is_kept(rows, tmp_path, capsys, said):
    def answer(message):
        if "is 3 times" in message and "rejected, because it states the answer" not in message:
            return completion("It comes to 21.")
        return completion(r"\boxed{28}" if "is 4 times" in message else "Hint: Add sevens.")

    with serve(answer) as server:
        command = ["hints", str(rows), "--out", str(tmp_path / "out.jsonl"), "--teacher", server.url]
        assert cli.main(command) == 0
        assert "2 written, 1 without" in capsys.readouterr().out
        assert server.requests[-1]["model"] == "the-model"
        assert len(server.requests) == 1 + 1 + 2 + 3
        assert cli.main(command) == 0
        assert len(server.requests) == 8
    written = read_rows(tmp_path / "out.jsonl")
    assert [row.get("abstract_hint") for row in written] == ["Add sevens.", "Add sevens.", None, None]
    assert all(row.items() >= given.items() for row, given in zip(written, ROWS, strict=False))
    assert "3: it states the answer" in said.text
    assert cli.main(["hints", str(rows), "--out", str(rows), "--teacher", "tests.teaching.test_teachers:moody"]) == 1


def test_writing_resumes_after_an_outage(rows, tmp_path):
    keys = {"teacher.retries": 0}
    with serve(lambda message: (503, "{}") if "is 4 times" in message else completion("Add.")) as server:
        assert hintrl.write_hints(rows, tmp_path / "out.jsonl", server.url, overrides=keys).written == 2
    with serve() as server:
        assert hintrl.write_hints(rows, tmp_path / "out.jsonl", server.url).written == 3
        assert len(server.requests) == 2


def able(message):
    if "level_1" in message:
        return json.dumps({f"level_{n}": "Add." * n for n in (1, 2, 3)}) if "rejected" in message else "Hm."
    if '"planning"' in message:
        return json.dumps({tier: list("abcd") for tier in ("knowledge", "planning", "solution")})
    return r"So \boxed{14}."


def test_rows_that_parquet_cannot_hold_are_refused_before_any_call(server, rows, tmp_path):
    with pytest.raises(HintRLError, match="Parquet's fixed types"):  # one answer is "" among numbers
        hintrl.write_hints(rows, tmp_path / "out.parquet", server.url)
    assert not server.requests
    assert not list(tmp_path.glob("out.*"))


def test_levels_scaffolds_and_solutions_are_read_back(rows, tmp_path):
    rows = write_rows(rows, read_rows(rows)[:3])
    for kind, suffix in (("solution", "jsonl"), ("levels", "parquet"), ("scaffold", "parquet")):
        rows = hintrl.write_hints(
            rows, tmp_path / f"{kind}.{suffix}", "tests.teaching.test_teachers:able", kind=kind
        ).out
    problems = hintrl.read_data(rows)
    assert [p.solution for p in problems] == [r"So \boxed{14}.", None, None]
    assert all(p.levels[2] == "Add.Add.Add." and p.tiers[1] == ("planning", tuple("abcd")) for p in problems)


def test_a_local_model_teaches(rows, tmp_path):
    model = save_reference_model(tmp_path / "model", max_position_embeddings=1024, eos_token_id=list(range(280, 302)))
    keys = {"teacher.max_tokens": 64, "teacher.temperature": 3, "mesh.fsdp": 1}
    written = hintrl.write_hints(rows, tmp_path / "out.jsonl", str(model), overrides=keys)
    assert written.written > 0
    assert written.counts["teacher/tokens"] > 0


@pytest.mark.parametrize("thinking", [False, True])
def test_a_local_teacher_thinks_by_its_own_key(thinking):
    config = hintrl.load_config("base", {"teacher.thinking": thinking, "prompt.thinking": not thinking})
    assert local_model_config(config, teacher_of(config), "teacher", 4096).prompt.thinking == thinking


def like_a_reasoning_model(request):
    def refusal(message):
        return 400, json.dumps({"error": {"message": message, "type": "invalid_request_error"}})

    if "max_tokens" in request:
        return refusal("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    if request.get("temperature", 1) != 1:
        return refusal("'temperature' does not support this value with this model.")
    if request["max_completion_tokens"] < 100:
        return refusal("Could not finish the message because max_tokens or model output limit was reached.")
    return completion("", "length") if request["max_completion_tokens"] < 4000 else None


def test_a_reasoning_model_needs_no_extra_body(rows, tmp_path):
    with serve(check=like_a_reasoning_model) as server:
        written = hintrl.write_hints(rows, tmp_path / "out.jsonl", server.url)
    assert written.written == 3
    assert not written.counts["teacher/failures"]
