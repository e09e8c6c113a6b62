"""The benchmarks that are known by name, and where each is found."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hintrl.data import hub_sets
from hintrl.data.generated import GYM_PREFIX, generator_for
from hintrl.data.reader import Dataset, RowReader, read_dataset
from hintrl.errors import HintRLError, suggest
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.plugins import is_reference

ROOT_VARIABLE = "HINT_DATA_ROOT"
GENERATED = 500  # problems that a generator gives in place of a file's
_SUFFIXES = (".jsonl", ".json", ".jsonl.gz", ".parquet", ".csv")


@dataclass(frozen=True)
class Benchmark:
    hub: str
    problems: int  # on the hub, for an estimate without the network
    places: Sequence[str] = ()  # files or folders under the data root, beside those named after it; HINT's first
    in_distribution: bool = True  # maths, which the papers train on
    ids: range | None = None  # the test split, in a file that holds all


BENCHMARKS = {
    "gsm8k": Benchmark("hf:openai/gsm8k:main@test", 1319),
    "math500": Benchmark("hf:HuggingFaceH4/MATH-500@test", 500, ["MATH-500/test.jsonl"]),
    "aime24": Benchmark("hf:HuggingFaceH4/aime_2024@train", 30, ["aime24/aime24.jsonl"]),
    "aime25": Benchmark("hf:math-ai/aime25@test", 30, ["aime25/aime25.jsonl"]),
    "amc23": Benchmark("hf:math-ai/amc23@test", 40, ["AMC/amc.jsonl"]),
    "minerva": Benchmark("hf:math-ai/minervamath@test", 272, ["minerva/minerva.jsonl", "minerva_math"]),
    "olympiad": Benchmark(
        "hf:Hothan/OlympiadBench:OE_TO_maths_en_COMP@train", 674, ["olympiad/olympiad.jsonl", "olympiadbench"]
    ),
    "gaokao": Benchmark("hf:MARIO-Math-Reasoning/Gaokao2023-Math-En@train", 385, ["gaokao2023en"]),
    "deepmind_math": Benchmark("hf:di-zhang-fdu/DeepMind_Mathematics_QA@train", 1000),
    "gpqa_d": Benchmark(
        "hf:Idavidrein/gpqa:gpqa_diamond@train",
        198,
        ["GPQA-D/gpqa.jsonl", "gpqa/gpqa_diamond.csv", "gpqa_diamond"],
        False,
    ),
    "arc_c": Benchmark("hf:allenai/ai2_arc:ARC-Challenge@test", 1172, ["ARC_c/arc_c.jsonl", "arc_challenge"], False),
    "mmlu": Benchmark("hf:cais/mmlu:all@test", 14042, (), False),
    "mmlu_pro": Benchmark("hf:TIGER-Lab/MMLU-Pro@test", 12032, ["mmlu_pro/mmlu_pro.jsonl"], False),
    "humaneval": Benchmark("hf:openai/openai_humaneval@test", 164, (), False),
    "mbpp": Benchmark("hf:google-research-datasets/mbpp:sanitized@test", 257, (), False, ids=range(11, 511)),
    "bigcodebench": Benchmark("hf:bigcode/bigcodebench@v0.1.4", 1140, (), False),
    "livecodebench": Benchmark("hf://datasets/livecodebench/code_generation_lite/test.jsonl", 400, (), False),
}


def named_sets(entries: Sequence[str]) -> dict[str, str]:
    """Name -> what to read. An entry is a benchmark, a source, or NAME=either; commas separate entries too."""
    parts = [part.strip() for entry in entries for part in ([entry] if os.path.exists(entry) else entry.split(","))]
    split = [part.split("=", 1) if "=" in part and not os.path.exists(part) else ["", part] for part in parts if part]
    stems = [_stem(source) for _, source in split]
    sets: dict[str, str] = {}
    for (name, source), stem in zip(split, stems, strict=True):
        if not name:  # many files are called test.jsonl
            name = stem if stems.count(stem) == 1 else f"{os.path.basename(os.path.dirname(source))}_{stem}".lstrip("_")
        if name in sets:
            raise HintRLError(f"Two evaluation sets are both called {name}. Name them, as in NAME={source}.")
        sets[name] = source
    return sets


def read_named(
    source: str,
    root: str = "",
    columns: str = "",
    encoding: str = "",
    strict_columns: bool = True,
    options: str = "",
    generated: int = GENERATED,
    read_row: RowReader | None = None,
    **how: Any,
) -> Dataset:
    """Reads a benchmark by its name, so many problems of a generator, or anything that `read_dataset` reads."""
    generator = generator_for(source, options, columns, **how)
    if generator:
        return generator.dataset(generated)
    if source not in BENCHMARKS or os.path.isfile(source):
        if source != "-" and not os.path.exists(source) and not set(source) & set("/.:"):
            raise HintRLError(f"There is no benchmark or data file {source}. {suggest(source, BENCHMARKS)}")
        return read_dataset(source, columns, encoding, strict_columns, read_row, **how)
    benchmark = BENCHMARKS[source]
    dataset = read_dataset(_locate(source, root), read_row=read_row)
    if benchmark.ids and all(problem.id.isdecimal() and "task_id" in problem.columns for problem in dataset.problems):
        tested = [problem for problem in dataset.problems if int(problem.id) in benchmark.ids]
        log.info("%s: %d of the file's %d problems are its test split.", source, len(tested), len(dataset.problems))
        dataset = replace(dataset, problems=tested)
    return dataset


def needs_network(source: str, root: str) -> bool:
    """Whether `read_named` would read it from the hub or from a bucket."""
    if source not in BENCHMARKS or os.path.isfile(source):
        return storage.is_url(source) or source.startswith(hub_sets.PREFIX)
    return storage.is_url(data_root(root)) or not file_under(root, source)


def data_root(root: str) -> str:
    return root or os.environ.get(ROOT_VARIABLE, "")


def _locate(name: str, root: str) -> str:
    file = file_under(root, name)
    if not file and data_root(root):
        log.warning("%s is not under %s, so it is read from %s.", name, data_root(root), BENCHMARKS[name].hub)
    return file or BENCHMARKS[name].hub


def file_under(root: str, name: str) -> str:
    """A benchmark's file under the data root, or "" if it has none."""
    benchmark = BENCHMARKS[name]
    if not (root := data_root(root)):
        return ""
    if not (folder := storage.locate(root)).is_dir():
        raise HintRLError(f"The data root {root} is not a folder.")
    for place in (*benchmark.places, name):
        if (folder / place).is_dir():
            files = [path for path in storage.children(folder / place) if path.name.endswith(_SUFFIXES)]
            files = [path for path in files if "test" in path.name] or [f for f in files if "train" not in f.name]
            if len(files) > 1:
                raise HintRLError(f"{folder / place} has several files that could be {name}. Write {name}=FILE.")
        else:
            files = [path for suffix in ("", *_SUFFIXES) if (path := folder / f"{place}{suffix}").exists()]
        if files:
            return os.fspath(files[0])
    return ""


def _stem(source: str) -> str:
    if source.startswith(GYM_PREFIX) or (is_reference(source) and not source.startswith("hf:")):
        return source.rpartition(":")[2]
    name = os.path.basename(source.rstrip("/"))
    return os.path.splitext(name.removesuffix(".gz"))[0] or name
