"""What an experiment leaves in its folder for the report. docs/experiments.md describes the format."""

import json
from dataclasses import asdict, dataclass, field

from hintrl.support import storage

FILE = "hintrl-experiment.json"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """Paths are relative to the experiment's folder. A folder that holds no experiment has an empty one."""

    title: str = ""
    task: str = ""  # the training data, as it was named before it was prepared
    baseline: str = ""
    target: float = 0.0  # the accuracy whose cost is reported; at 0 the report picks one
    arms: dict[str, str] = field(default_factory=dict)  # of each run, by its workdir
    stages: dict[str, list[str]] = field(default_factory=dict)  # the workdirs that lead up to each run
    trials: dict[str, str] = field(default_factory=dict)  # the arm of each trial of a learning rate, by its workdir
    published: dict[str, dict[str, float]] = field(default_factory=dict)  # percentages, by row and column

    def write(self, folder: storage.Path) -> None:
        if manifest_in(folder) != self:  # every share of an experiment has the same to write
            storage.write_whole(folder / FILE, json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n")


def manifest_in(folder: storage.Path) -> Manifest:
    if not (folder / FILE).exists():
        return Manifest()
    stored = storage.read_versioned(folder / FILE, FORMAT)
    return Manifest(**{name: value for name, value in stored.items() if name != "format"})
