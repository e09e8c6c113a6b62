"""`hintrl export`"""

import json
import os
import tempfile
from pathlib import Path

from hintrl.errors import HintRLError, first_line
from hintrl.model.weights import save_params
from hintrl.parallel.layout import make_layout
from hintrl.run.sources import SETTINGS_FILE, SETTINGS_FORMAT, open_checkpoint
from hintrl.text.tokenizer import Tokenizer


def export(workdir: str | os.PathLike[str], out: str | os.PathLike[str], dtype: str = "float32") -> Path:
    """Writes a checkpoint (`DIR`, `DIR@STEP` or `DIR@best`) as a folder that transformers loads.

    bfloat16 halves the size, but rounds away the small changes of a short run.
    """
    out = Path(out).expanduser()
    if dtype not in ("float32", "bfloat16"):
        raise HintRLError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise HintRLError(f"{out} is not an empty folder. Choose another, so that nothing is overwritten.")
    source = open_checkpoint(os.fspath(workdir))
    assert source.checkpoint
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
            draft = Path(scratch) / "model"
            source.write_description(draft, Tokenizer.load(source.folder), dtype)
            save_params(draft, source.spec, source.load_params(make_layout(), dtype), dtype)
            stored = {"format": SETTINGS_FORMAT, "step": source.checkpoint[1], "settings": source.settings}
            (draft / SETTINGS_FILE).write_text(json.dumps(stored, indent=2))
            draft.replace(out)
    except OSError as error:
        raise HintRLError(f"Cannot write {out} ({first_line(error)}).") from error
    return out
