"""Files as people save them, and the layouts of public data sets."""

import base64
import csv
import gzip
import io
import json
import pickle
import zlib

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from hintrl import HintRLError, cli
from hintrl.data import limits
from hintrl.data.benchmarks import BENCHMARKS, named_sets, read_named
from hintrl.data.reader import read_dataset
from tests.helpers import write_rows

ROWS = [
    {"question": 'Zoë has 3 "pies", and eats 3.\nHow many; if any?', "answer": "0", "abstract_hint": "Subtract."},
    {"question": "What is 1,000 + 625 in €?", "answer": "1,625", "abstract_hint": ""},
    {"question": "Halve 7.", "answer": "3.5", "abstract_hint": "Divide."},
]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


WRITERS = {
    "jsonl": as_jsonl,
    "array": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "wrapped": lambda rows: json.dumps({"version": 1, "data": rows}),
    "csv": as_table,
    "tsv": lambda rows: as_table(rows, "\t"),
    "semicolons": lambda rows: "sep=;\n" + as_table(rows, ";"),
    "titled": lambda rows: "Problems\nexported, today\n\n" + as_table(rows) + ",,\n\n",
}
SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "problems.jsonl"

    def read(content, **options):
        content = as_jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(str(path), **options)

    return read


@pytest.mark.parametrize("writer", WRITERS)
def test_re_savings_give_the_clean_files_problems(read, writer):
    clean = read(ROWS).problems
    assert [(p.id, p.question, p.answer) for p in clean] == [
        (str(n), row["question"], row["answer"]) for n, row in enumerate(ROWS, 1)
    ]
    shouted = [{f" {name.upper().replace('_', ' ')}": value for name, value in row.items()} for row in ROWS]
    numeric = [{**ROWS[0], "answer": 0}, ROWS[1], {**ROWS[2], "answer": 3.5}]
    for rows in (ROWS, shouted, numeric):
        for name, save in SAVINGS.items():
            assert read(save(WRITERS[writer](rows))).problems == clean, name
    assert read(as_parquet(ROWS)).problems == clean


TEXT = st.text("ab 1,;\t\n\"'\\{}[]é∑", max_size=20).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from(list(WRITERS)))
def test_any_text_survives_any_format(read, pairs, writer):
    content = WRITERS[writer]([{"Q": question, "A": answer} for question, answer in pairs])
    assert [(p.question, p.answer) for p in read(content.encode("utf-16")).problems] == pairs


@given(st.sampled_from([*WRITERS, "parquet"]), st.integers(0, 2000), st.integers(0, 30), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_by_name(read, writer, at, length, junk):
    data = as_parquet(ROWS) if writer == "parquet" else WRITERS[writer](ROWS).encode()
    at %= len(data)
    try:
        dataset = read(data[:at] + junk + data[at + length :])
    except HintRLError as error:
        assert "problems.jsonl" in str(error)
    else:
        assert len(dataset.problems) + len(dataset.set_aside) == len(dataset.rows)


USER = [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize(
    "row, answer, solution",
    [
        ({"problem": "Why?", "target": 0}, "0", None),
        ({"question": "Why?", "answer": "So 5.\n#### 1,005"}, "1,005", "So 5.\n#### 1,005"),
        ({"problem": "Why?", "solution": r"So \boxed{\frac{1}{2}}."}, r"\frac{1}{2}", r"So \boxed{\frac{1}{2}}."),
        ({"prompt": USER, "reward_model": {"ground_truth": "4"}}, "4", None),
        ({"prompt": USER, "reward_model": {"ground_truth": "4"}, "target": [{"content": "Thus."}]}, "4", "Thus."),
        ({"question": "Why?", "final_answer": ["$2$"], "solution": ["Thus.", "Or so."]}, "$2$", "Thus."),
    ],
)
def test_layouts_in_json_and_in_a_table(read, row, answer, solution):
    for content in ([row], as_table([row]), as_parquet([row])):
        (problem,) = read(content).problems
        assert (problem.question, problem.answer, problem.solution) == ("Why?", answer, solution)


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["sun", "moon"], "answer": 1},
        {"options": ["sun", "moon", "N/A"], "answer": "b"},
        {"options": ["sun", "moon"], "answer": "moon"},
        {"choices": {"label": ["A", "B"], "text": ["sun", "moon"]}, "answerKey": "B"},
        {"A": "sun", "B": "moon", "answer": "B"},
    ],
)
def test_multiple_choice_layouts(read, columns):
    for content in ([{"question": "Which?", **columns}], as_table([{"question": "Which?", **columns}])):
        (problem,) = read(content).problems
        assert (problem.question, problem.answer) == ("Which?\n\n(A) sun\n(B) moon", "B")


def test_gpqas_options_are_shuffled_by_the_question(read):
    wrong = {f"Incorrect Answer {n}": f"no {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"Which {n}?", "Correct Answer": "yes", **wrong} for n in range(30)]
    problems = read(as_table(rows)).problems
    assert {p.answer for p in problems} == set("ABCD")
    assert all(f"({p.answer}) yes" in p.question for p in problems)
    assert read(as_table(rows[-1:])).problems[0].question == problems[-1].question


@pytest.mark.parametrize(
    "content, message",
    [
        (as_jsonl(ROWS)[:-9], "line 3: the row that starts here is not JSON"),
        (json.dumps(ROWS)[:-1], "ends before its array does"),
        ("question,answer\nHow many, then?,4\n", "line 2: the row has 3 cells"),
        ('question,answer\na,1\n"b,2\nc,3\n', "line 3: a quotation mark is unmatched"),
        ("Frage,Antwort\na,1\n", "line 1: .* question=NAME"),
        ([{"question": "a", "answer": 1, "target": 2}], "line 1: the columns answer .* and target .* differ"),
        ([{"question": "a", "Answer": 1, "answer": 2}], "line 1: two columns"),
        ([{"question": "a", "choices": ["1", "0"], "answer": 1}], "text or its index"),
        ([{"question": "a", "choices": ["x", "y"], "answer": 2}], "from 1"),
        ("question,answer\nСколько будет два плюс два?,4\n".encode("cp1251"), "--encoding"),
        ('{"question": ' + "[" * 100_000, "nested deeper"),
        ('{"question": "a", "answer": 1, "x": ' + "[" * 70 + "]" * 70 + "}", "nested deeper"),
        (gzip.compress(as_jsonl(ROWS).encode(), mtime=0)[:-20], "damaged"),
        ("\n", "holds no rows"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_line(read, content, message):
    with pytest.raises(HintRLError, match=f"problems.jsonl.*{message}"):
        read(content)


def test_size_limits(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 10_000)
    huge = [{"question": "x" * 10**6, "answer": "1"}]
    for content in (huge, as_table(huge)):
        with pytest.raises(HintRLError, match="larger than the limit"):
            read(content)
    for content in (gzip.compress(as_jsonl(huge).encode()), as_parquet(huge * 100)):
        with pytest.raises(HintRLError, match="unpacked"):
            read(content)


def test_a_guessed_encoding_is_shown_with_a_word_to_judge_it_by(read):
    (note,) = read("question,answer\nHow old is Zoë?,1\n".encode("cp1252")).notes
    assert "Windows-1252" in note
    assert "Zoë" in note


def test_columns_and_encoding_can_be_named(read):
    assert (
        read(
            "Frage;Antwort\nСколько?;1\n".encode("cp1251"), columns="question=frage, answer=Antwort", encoding="cp1251"
        )
        .problems[0]
        .question
        == "Сколько?"
    )
    assert read([{"q": "a", "meta": {"gold": 5}}], columns="answer=meta.gold").problems[0].answer == "5"
    with pytest.raises(HintRLError, match="no column gold"):
        read(ROWS, columns="answer=gold")


def test_packed_tests_are_never_unpickled(read, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    def row(value):
        return {
            "question_content": "?",
            "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(value))).decode(),
        }

    dataset = read([row(json.dumps([{"input": "1", "output": "2"}])), row(Trap())])
    assert dataset.problems[0].tests.cases == (("1", "2"),)
    assert not (tmp_path / "sprung").exists()
    assert dataset.set_aside == ["line 2: its packed tests hold more than text"]


def test_the_data_command_lists_rows_set_aside_duplicates_and_overlap(tmp_path, capsys, said):
    rows = [*ROWS, {"question": "Empty?", "answer": " "}, {"question": "halve  7. Put it in \\boxed{}.", "answer": 3}]
    train, test = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "test.jsonl", ROWS[1:2])
    assert cli.main(["data", str(train), "--against", str(test)]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(printed) == 4
    assert printed[2] == {
        "id": "3",
        "question": "Halve 7.",
        "answer": "3.5",
        "solution": None,
        "hints": ["Divide."],
        "kind": "maths",
    }
    for news in ("line 4: the answer is empty", "5 repeats 3, with another answer", "1 is training problem 2"):
        assert news in said.text


def test_a_local_hugging_face_data_set(tmp_path, read):
    import datasets

    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert (
        hintrl.read_data(f"hf:{tmp_path}/set@train") == hintrl.read_data(tmp_path / "set/train") == read(ROWS).problems
    )
    with pytest.raises(HintRLError, match="splits train, test"):
        hintrl.read_data(tmp_path / "set")


def test_hints_folder_layout_and_the_environments_root(tmp_path, monkeypatch):
    monkeypatch.setenv("HINT_DATA_ROOT", str(tmp_path))
    layout = """math500=MATH-500/test.jsonl aime24=aime24/aime24.jsonl aime25=aime25/aime25.jsonl amc23=AMC/amc.jsonl
    minerva=minerva/minerva.jsonl olympiad=olympiad/olympiad.jsonl gpqa_d=GPQA-D/gpqa.jsonl arc_c=ARC_c/arc_c.jsonl
    mmlu_pro=mmlu_pro/mmlu_pro.jsonl"""
    for name, file in named_sets(layout.split()).items():
        (tmp_path / file).parent.mkdir()
        write_rows(tmp_path / file, [{"problem": name, "target": 1}])
        assert read_named(name).problems[0].question == name
    with pytest.raises(HintRLError, match="Did you mean math500"):
        read_named("math50")
    assert list(named_sets(["a/test.jsonl,b/test.jsonl", "gsm8k"])) == ["a_test", "b_test", "gsm8k"]


COUNTS = {
    **{"gsm8k": 1319, "math500": 500, "aime24": 30, "aime25": 30, "amc23": 40, "minerva": 272, "olympiad": 675},
    **{"gaokao": 383, "deepmind_math": 1000, "arc_c": 1172, "mmlu": 500, "mmlu_pro": 70, "humaneval": 164},
    **{"mbpp": 257, "bigcodebench": 9, "livecodebench": 1},
}


def test_every_public_set_loads_with_no_option(shared_data):
    sets = {name: read_named(name, str(shared_data)) for name in BENCHMARKS if name != "gpqa_d"}
    assert {name: len(dataset.problems) for name, dataset in sets.items()} == COUNTS
    assert sets["gaokao"].set_aside == ["line 168: the answer is empty", "line 193: the answer is empty"]
    assert all(p.choices for name in ("arc_c", "mmlu", "mmlu_pro") for p in sets[name].problems)
    files = {"mbpp/sanitized-mbpp.json": 427, "verl_train/deepscaler_dsr_sub.parquet": 1207, "gsm8k/train.jsonl": 1000}
    assert {file: len(hintrl.read_data(shared_data / file)) for file in files} == files
    scaffolded = hintrl.read_data(shared_data / "hints_scaf_grpo/sample.parquet")
    assert len(scaffolded) == 100
    assert all(len(problem.tiers) == 3 for problem in scaffolded)
