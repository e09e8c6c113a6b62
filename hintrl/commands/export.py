"""`hintrl export`"""

import json
import os
import pathlib
import tempfile

import jax

from hintrl.errors import HintRLError, first_line
from hintrl.model.weights import save_adapters, save_params
from hintrl.parallel import hosts
from hintrl.parallel.layout import make_layout
from hintrl.run.sources import INHERITED, SETTINGS_FILE, SETTINGS_FORMAT, open_checkpoint, split_step
from hintrl.support import storage
from hintrl.support.keys import outside_mix
from hintrl.support.logs import log
from hintrl.text.tokenizer import Tokenizer


@hosts.command
def export(workdir: storage.Name, out: storage.Name, dtype: str = "float32", adapter: bool = False) -> storage.Path:
    """Writes a checkpoint (`DIR`, `DIR@STEP` or `DIR@best`) as a folder that transformers loads.

    LoRA is merged, or with `adapter` is written alone, for PEFT.
    bfloat16 halves the size, but rounds away the small changes of a short run.
    """
    target = storage.locate(out)
    if dtype not in ("float32", "bfloat16"):
        raise HintRLError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    if target.exists() and (not target.is_dir() or storage.children(target)):
        raise HintRLError(f"{target} is not an empty folder. Choose another, so that nothing is overwritten.")
    source = open_checkpoint(os.fspath(workdir))
    remote = storage.is_object_store(target)
    if adapter and not source.lora:
        raise HintRLError(f"{workdir} was trained in full, so it has no adapter to export.")
    in_host_memory = make_layout(1, devices=jax.local_devices(backend="cpu")[:1])
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=None if remote else target.parent, prefix=".export-") as scratch:
            draft = pathlib.Path(scratch) / "model"
            tokenizer = Tokenizer.load(source.folder)
            trained = source.settings
            stop_ids = source.stop_ids(tokenizer, trained["prompt.chat_template"], trained["rollout.stop_ids"])
            source.write_description(draft, tokenizer, dtype, stop_ids)
            if adapter and source.lora:
                (draft / "config.json").unlink()  # transformers would look for whole weights beside it
                base = split_step(source.name)[0].read_record()["config"]["model.path"]
                save_adapters(draft, source.spec, source.lora, source.read_trained(in_host_memory), base, dtype)
            else:
                save_params(draft, source.spec, source.load_params(in_host_memory, dtype), dtype)
            settings = {key: value for key, value in source.settings.items() if key.startswith(INHERITED)}
            stored = {"format": SETTINGS_FORMAT, "step": source.step, "settings": settings}
            (draft / SETTINGS_FILE).write_text(json.dumps(stored, indent=2))
            if remote:
                storage.upload(draft, target)
            else:
                draft.replace(target)
    except OSError as error:
        raise HintRLError(f"Cannot write {target} ({first_line(error)}).") from error
    if any(value for key, value in source.settings.items() if outside_mix(key) in ("task.tools", "task.environment")):
        log.warning("An export names no code. To evaluate it, give task.tools or task.environment again.")
    return target
