"""`hintrl download`"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from hintrl.commands.design import read_design, shipped_experiments
from hintrl.commands.flags import Flag
from hintrl.data import benchmarks, writer
from hintrl.data.benchmarks import BENCHMARKS, named_sets
from hintrl.data.order import fingerprint
from hintrl.data.reader import read_dataset
from hintrl.errors import HintRLError, suggest
from hintrl.support import storage
from hintrl.support.logs import activity, show_logs

_NAMES = Flag("benchmarks, experiments for theirs, or NAME=hf:ID", "NAME", positional=True, nargs="+")


@dataclass(frozen=True)
class Downloaded:
    """What `download` returns. Printed, it is a line for each set."""

    files: dict[str, str]  # by name, also of those that were there
    failed: dict[str, str]  # by name, why

    @property
    def has_failed(self) -> bool:
        return bool(self.failed)

    def __str__(self) -> str:
        lines = [f"{name}: {file}" for name, file in self.files.items()]
        return "\n".join([*lines, *(f"{name} failed: {why}" for name, why in self.failed.items())])


def download(
    names: Annotated[Sequence[str] | str, _NAMES],
    data_root: Annotated[storage.Name, Flag("where they go; by default $HINT_DATA_ROOT", "DIR")] = "",
) -> Downloaded:
    """Saves data sets as `NAME.jsonl` under the data root, for a machine with no network. It replaces no file."""
    show_logs()
    root = benchmarks.data_root(os.fspath(data_root))
    if not root:
        raise HintRLError(f"Name the folder with --data_root, or set ${benchmarks.ROOT_VARIABLE}.")
    sets: dict[str, str] = {}
    for entry in [names] if isinstance(names, str) else names:
        sets.update(_sets_of(entry))
    storage.locate(root).mkdir(parents=True, exist_ok=True)

    downloaded = Downloaded({}, {})
    for name, source in sets.items():
        try:
            with activity(f"Downloading {name}"):
                downloaded.files[name] = _saved(name, source, root)
        except HintRLError as error:
            downloaded.failed[name] = str(error)
    return downloaded


def _sets_of(entry: str) -> dict[str, str]:
    file = entry.partition(":")[0]
    if file in shipped_experiments() or ("=" not in entry and file.endswith(".py")):
        return {source: source for source in named_sets(read_design(entry).tasks).values() if source in BENCHMARKS}
    sets = named_sets([entry])
    for source in sets.values():
        if "=" not in entry and source not in BENCHMARKS:
            known = suggest(source, [*BENCHMARKS, *shipped_experiments()])
            raise HintRLError(f"There is no benchmark or experiment {source}. {known} Any other set is NAME=hf:ID.")
    return sets


def _saved(name: str, source: str, root: str) -> str:
    """The set's file, which is written unless there is one."""
    file = storage.locate(root) / f"{storage.folder_name(name)}.jsonl"
    found = benchmarks.file_under(root, name) if name in BENCHMARKS else ""
    if found or file.exists():
        return found or str(file)
    dataset = read_dataset(BENCHMARKS[source].hub if source in BENCHMARKS else source)
    content = writer.as_file(file, dataset.rows)
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as draft:
        draft.write(content)
        draft.flush()
        if fingerprint(read_dataset(draft.name).problems) != fingerprint(dataset.problems):
            raise HintRLError("As JSON lines, its rows would give other problems.")
    storage.write_whole(file, content)
    return str(file)
