"""Wrote `fingerprints.json`, with release 3 installed: python fingerprint_layouts.py"""

import contextlib
import json
from pathlib import Path

from hintrl import HintRLError
from hintrl.data.order import fingerprint
from hintrl.data.reader import read_dataset

READINGS = {"grpo": {}, "sft": {"supervised": True}, "reward": {"needs_answer": False}}

if __name__ == "__main__":
    here = Path(__file__).parent
    found = {}
    for file in sorted((here.parent / "cases/layouts").iterdir()):
        for name, how in READINGS.items():
            with contextlib.suppress(HintRLError):  # it refused the file, so it stored nothing
                found[f"{file.name} for {name}"] = fingerprint(read_dataset(str(file), **how).problems)
    (here / "fingerprints.json").write_text(json.dumps(found, indent=0) + "\n")
